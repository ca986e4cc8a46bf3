"""Device storages: the bytes are in host memory, and the emulated allocator only counts them."""

import concurrent.futures
import math
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from npu_emu import npu
from npu_emu.core.layouts import Layout
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor.storage import Storage as Block
from npu_emu.state import dry
from npu_emu.torch import private
from npu_emu.torch.tensors import placeholders

_BYTE = np.dtype(np.uint8)


class OutOfMemoryError(torch.OutOfMemoryError, npu.OutOfMemoryError):
    """Caught both as `torch.OutOfMemoryError` and as `ne.npu.OutOfMemoryError`."""

    __module__ = "torch"


class UntypedStorage(torch.UntypedStorage):
    """A storage whose bytes count as an allocation in an emulated device's memory."""

    block: Block
    claimed: int  # The storage's size in bytes when its device memory was last reserved.
    has_shrunk = False  # Whether any storage has shrunk, and so may be too small for its views.
    # The bytes that collectives on other threads are still to write, and when each has done so.
    arriving: Sequence[tuple[range, concurrent.futures.Future[None]]] = ()
    is_of_dry_run = False  # Whether it was made in a dry run.
    is_npu = True

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(self.block.device)

    def new(self) -> "UntypedStorage":
        return allocate(self.block.owner.index, 0)

    def clone(self) -> "UntypedStorage":
        """A copy on the same device. It keeps the storage format, unless this is only a slice."""
        block = self.block
        index, shape = block.owner.index, block.unpadded_shape
        if math.prod(shape) * block.dtype.itemsize != self.nbytes():
            return storage_on(index, self)
        copy = allocate(index, self.nbytes(), reserve(index, shape, block.dtype, block.layout))
        placeholders.copy_storage(copy, self)
        return copy

    def resize_(self, size: int) -> "UntypedStorage":
        """Resize to `size` bytes. As on a device, the new block is reserved before the old goes."""
        if (size := operator.index(size)) != self.nbytes():
            self._await_values(range(self.nbytes()))
            resized = allocate(self.block.owner.index, size)
            if (kept := min(size, self.nbytes())) and not placeholders.is_hollow(self):
                resized[:kept].copy_(self[:kept])
            # PyTorch cannot resize mmap memory, and swaps unequal storages only if one is empty.
            private.swap_bytes(self, torch.UntypedStorage())
            private.swap_bytes(self, resized)
            claim(self, self.block.owner.index, resized.block)
        return self

    def expect_values(self, x: torch.Tensor, written: concurrent.futures.Future[None]) -> None:
        """Have any use of the memory of `x` wait until another thread has `written` it."""
        self.arriving = [*self.arriving, (_byte_range(x), written)]

    def _await_values(self, needed: range) -> None:
        for span, written in self.arriving:
            if max(span.start, needed.start) < min(span.stop, needed.stop):
                written.result()
        self.arriving = [(s, f) for s, f in self.arriving if not f.done() or f.exception()]

    def check_holds(self, x: torch.Tensor) -> None:
        """Wait for the values of `x`. Raise if this storage has shrunk too far to hold them."""
        if self.is_of_dry_run and not dry.is_on and placeholders.is_invented(self):
            raise RuntimeError(placeholders.LEFT_OVER)
        if self.arriving:
            self._await_values(_byte_range(x))
        # Update the device's count of used memory: PyTorch's C++ may have resized this storage.
        claim(self, self.block.owner.index)
        if self.has_shrunk:
            needed = bytes_spanned(x.shape, x.stride(), x.dtype, int(x.storage_offset()))
            if needed > self.nbytes():
                raise RuntimeError(
                    f"A tensor of shape {list(x.shape)} needs {needed} bytes, but its storage was "
                    f"resized to {self.nbytes()}. Resize the storage again before using the tensor."
                )

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)  # type: ignore[no-untyped-call]
        if isinstance(part, UntypedStorage):  # A slice is a view, and shares the allocation.
            part.block, part.claimed = self.block, part.nbytes()
        return part

    def __reduce__(self) -> Any:
        copy = torch.UntypedStorage(self.nbytes()).copy_(self)
        as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(copy)
        return _unpickled, (self.block.owner.index, as_bytes.numpy())


def _unpickled(index: int, as_bytes: np.ndarray) -> UntypedStorage:
    return storage_on(index, torch.from_numpy(as_bytes).untyped_storage())


def bytes_spanned(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> int:
    """The size of the least storage that holds a tensor."""
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    return 0 if 0 in size else (last + 1) * dtype.itemsize


def _byte_range(x: torch.Tensor) -> range:
    """The bytes of a tensor's storage from its first element to its last."""
    offset = int(x.storage_offset())
    return range(offset * x.itemsize, bytes_spanned(x.shape, x.stride(), x.dtype, offset))


def reserve(
    index: int, shape: tuple[int, ...], dtype: np.dtype = _BYTE, layout: Layout = Layout.UNDEFINED
) -> Block:
    """Reserve memory on device `index`. `Layout.UNDEFINED` means the untiled (base) format."""
    try:
        return Block(RUNTIME.device(index), shape, dtype, layout)
    except npu.OutOfMemoryError as error:
        raise OutOfMemoryError(*error.args) from None


def check_room_on(index: int, size: int) -> None:
    """Raise `OutOfMemoryError` if device `index` cannot allocate `size` bytes. Allocate nothing."""
    try:
        RUNTIME.device(index).check_room(size)
    except npu.OutOfMemoryError as error:
        raise OutOfMemoryError(*error.args) from None


def claim(storage: Any, index: int, block: Block | None = None) -> UntypedStorage:
    """Reserve memory on device `index` for a host storage, or reserve anew after a resize."""
    size = storage.nbytes()
    if type(storage) is UntypedStorage:
        if block is None and storage.claimed == size:
            return storage
        storage.has_shrunk |= size < storage.claimed
    elif dry.is_on:
        storage.is_of_dry_run = True
    block = reserve(index, (size,)) if block is None else block
    storage.__class__ = UntypedStorage
    storage.block, storage.claimed = block, size
    return storage


def allocate(index: int, size: int, block: Block | None = None) -> UntypedStorage:
    """A new storage, in `block` if given. A large one takes host memory only where written."""
    if size < 0:
        raise RuntimeError(f"A storage cannot have the negative size {size}.")
    block = reserve(index, (size,)) if block is None else block
    return claim(placeholders.unwritten(size), index, block)


def storage_on(index: int, storage: torch.UntypedStorage) -> UntypedStorage:
    """A copy of a storage, on a device."""
    copy = allocate(index, storage.nbytes())
    placeholders.copy_storage(copy, storage)
    return copy


def _after_fork() -> None:
    """Leave a forked child, such as a DataLoader's worker, able to read device tensors."""
    if RUNTIME.devices:  # Our copies have started OpenMP's threads, which a child would wait for.
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
# JAX warns that a forked child may deadlock, but emulated operators refuse to run in one.
warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
