"""Every monkey patch that we make to PyTorch's own modules and classes, and its reason.

The tables are in `device`, `ranks`, `dry_run` and `redirection`. This module applies them.
Where PyTorch has a registration API, as for kernels and storage loaders, we use that instead.
"""

import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Mapping
from typing import NamedTuple

from npu_emu.torch import imports, private
from npu_emu.torch.patches import device, dry_run, ranks, redirection
from npu_emu.torch.patches.changes import Change, Owner
from npu_emu.torch.tensors.tensor import Tensor, device_types


class Patch(NamedTuple):
    """Changes to the members of one module or class."""

    reason: str
    owner: Owner
    changes: Mapping[str, Change]
    for_cuda: bool = False  # Whether the patch is made only by `transfer_to_npu`.


def table() -> list[Patch]:
    """The patches, in the order in which they are made."""
    return [
        Patch(reason, owner, changes, for_cuda=part is redirection)
        for part in (device, ranks, dry_run, redirection)
        for reason, owners in part.reasons().items()
        for owner, changes in owners.items()
    ]


def apply(for_cuda: bool = False) -> None:
    """Apply the import-time patches to PyTorch, or with `for_cuda` those of `transfer_to_npu`."""
    private.factories()  # Fill PyTorch's cached list of tensor factories before they are patched.
    for patch in (patch for patch in table() if patch.for_cuda == for_cuda):
        if isinstance(patch.owner, str):
            imports.when_imported(patch.owner.partition(":")[0], functools.partial(_make, patch))
        else:
            _make(patch)


def _make(patch: Patch) -> None:
    owner = patch.owner
    if isinstance(owner, str):
        module, _, member = owner.partition(":")  # Its package may not have it as an attribute yet.
        owner = getattr(sys.modules[module], member) if member else sys.modules[module]
    for name, change in patch.changes.items():
        original = inspect.getattr_static(owner, name, None)
        new = change(original)
        if builtin := private.find_script_builtin(original):  # Keep the patch scriptable.
            private.register_script_builtin(new, builtin)
        if isinstance(original, types.BuiltinFunctionType) and inspect.ismodule(owner):
            new.__module__, new.__qualname__ = owner.__name__, name  # For pickle.
        setattr(owner, name, new)


def redirect_cuda() -> None:
    """Send devices named "cuda", `.cuda()` and `torch.cuda` to the NPU, for good."""
    if "cuda" not in device_types:
        device_types.add("cuda")
        apply(for_cuda=True)
        Tensor.is_cuda = True


class CudaRedirector(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the module `torch_npu.contrib.transfer_to_npu`, whose import calls `redirect_cuda`."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_ours = name == "torch_npu.contrib.transfer_to_npu"
        return importlib.machinery.ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: types.ModuleType) -> None:
        redirect_cuda()
