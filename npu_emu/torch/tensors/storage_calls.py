"""Calls that make, move, swap or resize storages, as PyTorch's C++ has no NPU allocator."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.types import Device

from npu_emu.torch import private
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.storages import UntypedStorage, allocate, claim, storage_on
from npu_emu.torch.tensors.tensor import NAME, Tensor, npu_index, storage_of


def constructor(original: Function) -> Function:
    """Wrap `UntypedStorage.__new__`, so that it can allocate on a device."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_ours = cls is UntypedStorage
        index = npu_index(kwargs.get("device", NAME if is_ours else None))
        if index is None:
            return original(torch.UntypedStorage if is_ours else cls, *args, **kwargs)
        if len(args) == 1 and hasattr(args[0], "__index__"):
            return allocate(index, operator.index(args[0]))
        return claim(original(torch.UntypedStorage, *args, **kwargs | {"device": "cpu"}), index)

    return staticmethod(new)


def to(original: Function) -> Function:
    """Wrap `UntypedStorage.to`, so that it can copy to a device."""

    def move(self: torch.UntypedStorage, *, device: Device, non_blocking: bool = False) -> object:
        if (index := npu_index(device)) is None:
            return original(self, device=device, non_blocking=non_blocking)
        return self if self.device == torch.device(NAME, index) else storage_on(index, self)

    return move


def to_device(self: Any, device: Device = None, non_blocking: bool = False) -> object:
    """The method `npu()` of a typed or untyped storage, which copies it to an NPU."""
    if (index := npu_index(NAME if device is None else device)) is None:
        raise RuntimeError(f"Invalid device, must be npu device: {device}")
    return self.to(device=torch.device(NAME, index))


def rewrapper(original: Function) -> Function:
    """Wrap the method by which a `TypedStorage` makes another, to accept device storages."""

    def wrap(self: torch.TypedStorage, storage: torch.UntypedStorage) -> Any:
        if isinstance(storage, UntypedStorage):
            return private.wrap_storage(storage, self.dtype)
        return original(self, storage)

    return wrap


def prepare(op: private.Operator, args: Sequence[Any]) -> None:
    """Before `set_` or `resize_` runs, check the new storage's device, or enlarge the storage."""
    name, target = op.name().partition(".")[0], args[0] if args else None
    if not isinstance(target, Tensor):
        return
    if name == "aten::set_" and args[1:] and not isinstance(args[1], Tensor | UntypedStorage):
        raise RuntimeError(
            f"A tensor on {target.device} cannot be set to memory on {args[1].device}. "
            "Move that to the device first."
        )
    if name in ("aten::resize_", "aten::resize_as_"):
        shape = args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
        needed = (int(target.storage_offset()) + math.prod(shape)) * target.itemsize
        is_laid_out = tuple(shape) == target.shape and not target.is_contiguous()
        storage = storage_of(target)
        if min(shape, default=1) > 0 and not is_laid_out and needed > storage.nbytes():
            with on_host():
                storage.resize_(needed)


@functools.cache
def touches_memory(op: private.Operator) -> bool:
    """Whether an operator needs its operands' elements, and not only their shapes."""
    name = private.operator_name(op)
    return not (name.endswith("_like") or name.startswith(("new_", "resize_")))
