"""Keeping a model that is older than a dry run from losing its weights in that run."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch

from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.tensor import is_on_device


def _living_tensors() -> list[torch.Tensor]:
    return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]


@contextlib.contextmanager
def sparing_tensors() -> Iterator[None]:
    """A block that spares the tensors that exist, and leaves weights no invented gradients."""
    _spare_those_on_cpu()
    yield
    for x in _living_tensors():
        is_weight = isinstance(x, torch.nn.Parameter) and is_on_device(x)
        is_real = is_weight and placeholders.is_spared(x)
        if is_real and x.grad is not None and placeholders.is_invented(x.grad):
            x.grad = None


def _spare_those_on_cpu() -> None:
    for x in _living_tensors():
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            with contextlib.suppress(RuntimeError):  # Some of PyTorch's own have no storage.
                placeholders.spare(x)


def _check_replacement(old: torch.Tensor, new: torch.Tensor) -> None:
    if placeholders.is_spared(old) and not placeholders.shares_storage(old, new):
        raise RuntimeError(
            "This model is older than the dry run, and would lose its weights if it were moved, "
            "cast or given new ones here. Make it inside the block, or use copy.deepcopy(model)."
        )


def converter(original: Function) -> Function:
    """Wrap the method by which a module replaces each of its tensors `x` by `fn(x)`."""

    @functools.wraps(original)
    def convert(self: torch.nn.Module, fn: Function, *args: Any, **kwargs: Any) -> Any:
        def checked(x: torch.Tensor) -> Any:
            _check_replacement(x, new := fn(x))
            return new

        return original(self, checked, *args, **kwargs)

    return convert


def data(original: property) -> property:
    """Wrap the property `Tensor.data`."""

    def assign(x: torch.Tensor, new: torch.Tensor) -> None:
        if isinstance(x, torch.nn.Parameter) and isinstance(new, torch.Tensor):
            _check_replacement(x, new)
        original.__set__(x, new)

    return original.setter(assign)
