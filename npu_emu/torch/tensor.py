"""Tensors on the device, and the memory that they take there.

To PyTorch's C++ they are CPU tensors with ordinary storage. So views and in-place writes need no
code of ours, and an exception in the backward pass reaches Python. The device guard that PyTorch
gives a Python backend would abort the process instead.
"""

import functools
import math
import mmap
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from npu_emu import npu
from npu_emu.core.layouts import Layout
from npu_emu.npu.state import RUNTIME
from npu_emu.npu.storage import Storage as Block
from npu_emu.npu.tensor import TYPE_NAMES, element_type
from npu_emu.torch import private

NAME = "npu"
device_types = {NAME}  # `transfer_to_npu` adds "cuda".
without_functions = private.without_functions
_BYTE = np.dtype(np.uint8)
_MAPPED_FROM = 1 << 30
_NOT_ON_EVERY_CHIP = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


class _Thread(threading.local):
    in_dynamo = False  # PyTorch's own compiler, which would crash on a device tensor.


thread = _Thread()


class OutOfMemoryError(torch.OutOfMemoryError, npu.OutOfMemoryError):
    """Either front end's handler catches it."""

    __module__ = "torch"


class on_host:
    """Within it, device tensors are the CPU tensors that they are underneath."""

    def __enter__(self) -> None:
        self._guards = (without_functions(), private.without_dispatch())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


class UntypedStorage(torch.UntypedStorage):
    """A storage that holds a block of a device's memory. Its bytes are on the host."""

    block: Block
    claimed: int  # The size that the block was reserved for.
    is_npu = True

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self.block.owner.index)

    def clone(self) -> "UntypedStorage":
        return storage_on(self.block.owner.index, self)


class Tensor(torch.Tensor):
    """A tensor on an emulated device."""

    is_npu, is_cpu = True, False

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """As `Parameter`, for libraries that call a parameter's own type to make another."""
        return torch.nn.Parameter(data, requires_grad)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self.get_device())

    def get_device(self) -> int:
        return storage_of(self).block.owner.index

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.cpu().numpy(force=True)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def type(self, dtype: Any = None, non_blocking: bool = False, **_: Any) -> Any:
        if dtype is None:
            return f"torch.npu.{TYPE_NAMES.get(dtype_name(self.dtype), self.dtype)}Tensor"
        return self.to(dtype) if isinstance(dtype, torch.dtype) else as_type(self, dtype)

    def record_stream(self, stream: Any) -> None:
        storage_of(self).block.record_stream(stream)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        body = repr(self.detach().cpu()).removesuffix(")")
        body, comma, dtype = body.partition("dtype=")
        body = f"{body}device='{self.device}', {comma}{dtype}" if comma else body
        notes = [] if comma else [f"device='{self.device}'"]
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        heading = "Parameter containing:\n" * isinstance(self, torch.nn.Parameter)
        return f"{heading}{', '.join([body, *notes])})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else object.__format__(self, spec)


def as_type(x: torch.Tensor, legacy: Any) -> torch.Tensor:
    """`x` as a legacy type, such as `torch.npu.HalfTensor` or "torch.FloatTensor"."""
    name = legacy if isinstance(legacy, str) else f"{legacy.__module__}.{legacy.__name__}"
    module, _, kind = name.rpartition(".")
    dtypes = {f"{short}Tensor": getattr(torch, dtype) for dtype, short in TYPE_NAMES.items()}
    if kind not in dtypes:
        raise ValueError(f"invalid type: {name!r}")
    if module.removeprefix("torch.") not in device_types:
        return x.cpu().to(dtypes[kind])
    return x.to(x.device if isinstance(x, Tensor) else NAME, dtypes[kind])


def dtype_name(dtype: torch.dtype) -> str:
    """The name that NumPy and `ne` know a dtype by."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def device_class(host_class: type) -> type:
    """The class that a parameter, or a user's kind of tensor, has while it is on a device."""
    if issubclass(host_class, Tensor):
        return host_class
    if host_class is torch.Tensor:
        return Tensor
    members = {"_host_class": host_class}
    if lazy := getattr(host_class, "cls_to_become", None):
        members["cls_to_become"] = device_class(lazy)
    return type(host_class.__name__, (Tensor, host_class), members)


def storage_of(x: torch.Tensor) -> UntypedStorage:
    """A device tensor's storage."""
    with without_functions():
        storage: Any = x.untyped_storage()
        return storage


def index_of(x: object) -> int | None:
    """A tensor's device, or None for anything that is on none."""
    return x.get_device() if isinstance(x, Tensor) else None


def npu_index(device: Any) -> int | None:
    """The index that a `device=` argument stands for, or None if it names no NPU."""
    if device is None:
        return None
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type not in device_types:
        return None
    if thread.in_dynamo:
        raise RuntimeError(
            "This call went to PyTorch's own compiler, as it took only CPU tensors and the device "
            "was not in use. To use the device inside it, move a tensor there beforehand."
        )
    return RUNTIME.device(device.index).index


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among arguments or results, and in their lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def reserve(
    index: int, shape: tuple[int, ...], dtype: Any = _BYTE, layout: Layout = Layout.UNDEFINED
) -> Block:
    """A block of a device's memory. An undefined layout follows the rank of each tensor in it."""
    try:
        return Block(RUNTIME.device(index), shape, dtype, layout)
    except npu.OutOfMemoryError as error:
        raise OutOfMemoryError(*error.args) from None


def claim(storage: Any, index: int, block: Block | None = None) -> UntypedStorage:
    """Count a storage as a device's memory, or count it again if it has been resized."""
    size = storage.nbytes()
    if block is None and type(storage) is UntypedStorage and storage.claimed == size:
        return storage
    block = reserve(index, (size,)) if block is None else block
    storage.__class__ = UntypedStorage
    storage.block, storage.claimed = block, size
    return storage


def storage_on(index: int, storage: torch.UntypedStorage) -> UntypedStorage:
    """A copy of a storage, on a device."""
    with on_host():
        return claim(torch.UntypedStorage(storage.nbytes()).copy_(storage), index)


def adopt(x: torch.Tensor, index: int, block: Block | None = None) -> torch.Tensor:
    """A device tensor that shares the storage of a new CPU tensor. Call it `on_host`."""
    if x.layout is not torch.strided:
        raise NotImplementedError(f"npu-emu has no tensors of the layout {x.layout}.")
    if x.dtype in _NOT_ON_EVERY_CHIP:
        element_type(dtype_name(x.dtype))
    claim(x.untyped_storage(), index, block)
    return x if isinstance(x, Tensor) else private.make_subclass(Tensor, x)


def empty(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, index: int
) -> torch.Tensor:
    """A new tensor. A large one takes host memory only where it is written."""
    count = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    nbytes = count * dtype.itemsize if math.prod(size) > 0 else 0
    block = reserve(index, (nbytes,))
    with on_host():
        if nbytes < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
            return adopt(torch.empty_strided(size, stride, dtype=dtype), index, block)
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13.
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | no_reserve)
        return adopt(torch.frombuffer(pages, dtype=dtype).as_strided(size, stride), index, block)
