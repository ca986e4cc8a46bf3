"""Every change that we make to PyTorch's own modules and classes, and its reason.

What PyTorch offers a place for, such as a kernel or a way to load storages, is registered instead.
"""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from npu_emu.torch import private
from npu_emu.torch.api import cuda, namespaces
from npu_emu.torch.execution import generators
from npu_emu.torch.features import autograd_functions, compilation, refusals, transforms
from npu_emu.torch.routing import autocast
from npu_emu.torch.tensors import storage_calls, transfers
from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import NAME, Tensor, device_types

Change = Callable[[Any], Any]  # From PyTorch's member, or None if there is none, to ours.

_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal"
_FACTORIES = f"""{_LIKE} empty empty_permuted empty_strided zeros ones full scalar_tensor eye arange
range linspace logspace rand randn randint randperm tril_indices triu_indices bartlett_window
blackman_window hamming_window hann_window kaiser_window"""


class Patch(NamedTuple):
    """Changes to members of one module or class. Those `for_cuda` wait for `transfer_to_npu`."""

    reason: str
    owner: Any
    changes: Mapping[str, Change]
    for_cuda: bool = False


def _each(names: str, change: Change) -> dict[str, Change]:
    return dict.fromkeys(names.split(), change)


def _become(**members: Any) -> dict[str, Change]:
    return {name: functools.partial(lambda new, _: new, new) for name, new in members.items()}


def table() -> list[Patch]:
    """The patches, in the order in which they are made."""
    return [
        # Moving and making tensors
        Patch(
            "A move to the device must give our class, and a move from it a plain tensor.",
            torch.Tensor,
            _become(to=transfers.to, npu=transfers.to_device)
            | _become(type=transfers.to_type, type_as=transfers.to_type_of),
        ),
        Patch(
            "A module moves by assigning `data`, which must change a parameter's class in place.",
            torch.Tensor,
            {"data": lambda original: property(original.__get__, transfers.set_data)},
        ),
        Patch(
            "Their C++ takes 'npu' for 'npu:0', and a device tensor's device for 'cpu'.",
            torch,
            _each("tensor as_tensor asarray", transfers.constructor),
        ),
        Patch(
            "A lazy parameter refuses every method that is not listed, and `to` is now ours.",
            torch.nn.parameter.UninitializedTensorMixin,  # type: ignore[attr-defined]
            {private.METHODS_OF_LAZY_TENSORS: lambda methods: [*methods, transfers.to]},
        ),
        *(
            Patch(
                "Its C++ cannot give a device tensor the class of a lazy one.",
                lazy,
                {"__new__": transfers.lazy_constructor},
            )
            for lazy in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
        ),
        *(
            Patch(
                "`pin_memory=True` asks the device's C++ for an allocator, which it lacks.",
                owner,
                _each(names, transfers.unpinned),
            )
            for owner, names in (
                (torch, _FACTORIES),
                (torch.fft, "fftfreq rfftfreq"),
                (torch.Tensor, transfers.FACTORY_METHODS),
            )
        ),
        Patch(
            "The device's memory is the host's already, so there is nothing to pin.",
            torch.Tensor,
            _become(pin_memory=lambda self, device=None: self.clone()),
        ),
        Patch(
            "Dynamo knows a C++ method only if a tensor still has it under some name.",
            torch.Tensor,
            _become(**transfers.HOST_METHODS),
        ),
        Patch(
            "Its C++ cannot make a generator for a Python backend.",
            torch,
            _become(Generator=generators.Generator),
        ),
        # Storages
        Patch(
            "Its C++ would call an allocator that the device lacks, and crash.",
            torch.UntypedStorage,
            {"__new__": storage_calls.constructor, "to": storage_calls.mover},
        ),
        *(
            Patch(
                "torch_npu gives storages these.",
                owner,
                _become(npu=storage_calls.to_device)
                | _become(is_npu=property(lambda self: self.device.type == NAME)),
            )
            for owner in (torch.UntypedStorage, torch.TypedStorage)
        ),
        Patch(
            "It takes no subclass of `UntypedStorage`.",
            torch.TypedStorage,
            {private.REWRAP_STORAGE: storage_calls.rewrapper},
        ),
        Patch(
            "It knows no subclass of `UntypedStorage`, and `torch.save` asks it.",
            torch,
            {"is_storage": lambda knows: lambda x: knows(x) or isinstance(x, UntypedStorage)},
        ),
        # Autocast and autograd
        Patch(
            "`ne`'s operators read autocast's switch and dtype from our settings.",
            torch,
            {
                "set_autocast_enabled": autocast.switch_setter,
                "set_autocast_dtype": autocast.dtype_setter,
            },
        ),
        Patch(
            "We keep our own cache of cast weights.",
            torch,
            {"clear_autocast_cache": autocast.cache_clearer},
        ),
        Patch(
            "An autograd function's backward pass needs the settings of its forward pass.",
            torch.autograd.Function,
            {"apply": autograd_functions.forward_pass},
        ),
        Patch(
            "For a result that nothing used, PyTorch's C++ makes a gradient of zeros on the CPU.",
            torch.autograd.function.BackwardCFunction,
            {"apply": autograd_functions.backward_pass},
        ),
        *(
            Patch(
                "The wrappers of `torch.func` hide device tensors, unless a mode watches for them.",
                owner,
                {enter: transforms.entering, leave: transforms.leaving},
            )
            for owner, enter, leave in private.TRANSFORM_LEVELS
        ),
        # Compilers, and what cannot use the device
        Patch(
            "Dynamo cannot trace device tensors, so they fuse as their operators arrive.",
            torch,
            _become(compile=compilation.compiled),
        ),
        Patch(
            "Its graph has PyTorch's operators, and not the device's.",
            torch.export,
            {"export": refusals.export},
        ),
        Patch(
            "Dynamo would make a fake CPU tensor of a device tensor.",
            private.FakeTensorDescriber,
            {"describe_tensor": refusals.graphs},
        ),
        Patch(
            "It replays a graph of CPU operators.",
            torch.func,
            {"linearize": refusals.graphs},
        ),
        *(
            Patch(
                "TorchScript's interpreter would miss autocast and the operators that stay whole.",
                owner,
                {"__call__": refusals.torchscript},
            )
            for owner in (torch.ScriptFunction, torch.ScriptMethod)
        ),
        *(
            Patch(
                "It scatters through CUDA's C++.",
                owner,
                {name: refusals.data_parallel},
            )
            for owner, name in (
                (torch.nn.DataParallel, "forward"),
                (torch.nn.parallel, "data_parallel"),
            )
        ),
        Patch(
            "A nested tensor would hide its device tensors from our operators.",
            torch.nested,
            _each("nested_tensor as_nested_tensor nested_tensor_from_jagged", refusals.nested),
        ),
        Patch(
            "Its C++ knows of one device, with no streams and no allocator.",
            torch.accelerator,
            _become(**namespaces.ACCELERATOR),
        ),
        # `transfer_to_npu`
        *(
            Patch(
                "A device named 'cuda' is the NPU.",
                owner,
                _each(names, cuda.redirected),
                for_cuda=True,
            )
            for owner, names in (
                (torch, " ".join({*_FACTORIES.split(), *cuda.factory_names()})),
                (torch, "is_autocast_enabled get_autocast_dtype"),
                (torch.Tensor, f"{transfers.FACTORY_METHODS} new_tensor"),
                (torch.autocast, "__init__"),
                (torch.amp.GradScaler, "__init__"),
                (private.DeviceContext, "__init__"),
                (torch.nn.Module, "to to_empty"),
                (torch.amp, "custom_fwd custom_bwd"),
            )
        ),
        Patch(
            "With no argument it asks about CUDA.",
            torch,
            {"is_autocast_enabled": lambda ask: lambda device_type=NAME: ask(device_type)},
            for_cuda=True,
        ),
        Patch(
            "Its C++ would start CUDA for a type such as 'torch.cuda.FloatTensor'.",
            torch,
            _become(set_default_tensor_type=cuda.set_default_tensor_type),
            for_cuda=True,
        ),
        *(
            Patch(
                "`.cuda()` is `.npu()`.",
                owner,
                _become(cuda=cuda.redirected(getattr(owner, NAME))),
                for_cuda=True,
            )
            for owner in (torch.Tensor, torch.nn.Module)
        ),
        *(
            Patch("`torch.cuda` is `torch.npu`.", owner, _become(**members), for_cuda=True)
            for owner, members in cuda.counterparts()
        ),
    ]


def apply(for_cuda: bool = False) -> None:
    """Make the patches of one kind."""
    private.factories()  # PyTorch lists its factories once, and must list the originals.
    for patch in (patch for patch in table() if patch.for_cuda == for_cuda):
        for name, change in patch.changes.items():
            original = inspect.getattr_static(patch.owner, name, None)
            member = change(original)
            if builtin := private.find_script_builtin(original):  # Keep it known to TorchScript.
                private.register_script_builtin(member, builtin)
            if isinstance(original, types.BuiltinFunctionType) and inspect.ismodule(patch.owner):
                member.__module__, member.__qualname__ = patch.owner.__name__, name  # For pickle.
            setattr(patch.owner, name, member)


def redirect_cuda() -> None:
    """Send devices named "cuda", `.cuda()` and `torch.cuda` to the NPU, for good."""
    if "cuda" not in device_types:
        device_types.add("cuda")
        apply(for_cuda=True)
        Tensor.is_cuda = True
