"""Which tensors of a dry run have no true values, and what is read in their place.

A storage is *invented* if its values are placeholders. A large one is also *hollow*: its memory is
never read or written, and so costs the host nothing. One number stands for all its elements.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from npu_emu.state import dry, observers
from npu_emu.torch import private

MOST_FLOATS = 1 << 16  # The elements of the largest tensor of floats that holds values.
_MOST_EXACT_BYTES = 8 << 20  # The same for integers and booleans, such as tokens and masks.
_MOST_PICKLED_BYTES = 256 << 20  # The same for a vector of bytes, as object collectives send.
_MAPPED_FROM = 1 << 30
_INVENTED, _FILLER = "is_invented", "filler"  # Attributes of a storage.
LEFT_OVER = "This tensor is from a dry run, so it has no values. Make it again outside that run."
# The real storages that this dry run has marked or written, each with any copy to restore it from.
_spared = weakref.WeakKeyDictionary[Any, torch.UntypedStorage | None]()
hollow_storages = weakref.WeakSet[Any]()


def is_large(x: torch.Tensor) -> bool:
    """Whether a dry run keeps no values for a tensor of this shape and dtype."""
    if x.is_floating_point() or x.is_complex():
        return x.numel() > MOST_FLOATS
    is_pickle = x.dtype == torch.uint8 and x.dim() == 1
    return x.numel() * x.itemsize > (_MOST_PICKLED_BYTES if is_pickle else _MOST_EXACT_BYTES)


def _storage(x: torch.Tensor | torch.UntypedStorage) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    with private.without_functions():
        has_storage = x.layout is torch.strided and not private.is_wrapper(x)
        return x.untyped_storage() if has_storage else None


def is_hollow(x: torch.Tensor | torch.UntypedStorage) -> bool:
    """Whether the memory of `x` holds nothing."""
    return hasattr(_storage(x), _FILLER)


def is_invented(x: torch.Tensor | torch.UntypedStorage) -> bool:
    """Whether the values of `x` are placeholders, or were computed from some."""
    return getattr(_storage(x), _INVENTED, False)


def is_spared(x: torch.Tensor | torch.UntypedStorage) -> bool:
    """Whether `x` is older than the dry run, which must then not spoil its values."""
    return not getattr(_storage(x), "is_of_dry_run", True)


def spare(x: torch.Tensor) -> None:
    """Note that the CPU tensor `x` is older than the dry run. Device storages know their age."""
    if (storage := _storage(x)) is not None and not is_invented(storage):
        vars(storage).setdefault("is_of_dry_run", False)


def shares_storage(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether the two tensors are views of the same memory."""
    return _storage(x) is _storage(y)


def restore_afterwards(x: torch.Tensor) -> None:
    """If `x` is spared, give it its present values again when the dry run ends."""
    if is_spared(x) and _spared.get(storage := _storage(x)) is None:
        _spared[storage] = torch.UntypedStorage(storage.nbytes(), device="cpu")
        _bytes(_spared[storage]).copy_(_bytes(storage))


def _bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def is_unknown(x: torch.Tensor) -> bool:
    """Whether a dry run computes no floats from `x`: it is large, invented or a parameter."""
    return is_large(x) or is_invented(x) or x.requires_grad or isinstance(x, torch.nn.Parameter)


def filler(x: torch.Tensor) -> float:
    """The placeholder for an element of `x`: by default 1 for floats, and otherwise 0."""
    if x.is_floating_point() or x.is_complex():
        return 1
    return getattr(_storage(x), _FILLER, 0)


def mark_invented(x: torch.Tensor | torch.UntypedStorage) -> None:
    """Note that the values in the storage of `x` are not those of a real run."""
    if (storage := _storage(x)) is not None:
        setattr(storage, _INVENTED, True)
        if is_spared(storage):
            _spared.setdefault(storage, None)


def mark_hollow(x: torch.Tensor | torch.UntypedStorage, value: float = 0) -> None:
    """Note that a write to `x` was skipped. If it holds no floats, it reads as `value`."""
    mark_invented(x)
    setattr(_storage(x), _FILLER, value)
    hollow_storages.add(_storage(x))


def _restore_spared(_: dry.Switched) -> None:
    while _spared:
        storage, before = _spared.popitem()
        hollow_storages.discard(storage)
        for mark in (_INVENTED, _FILLER):
            vars(storage).pop(mark, None)
        if before is not None:
            with private.without_functions(), private.without_dispatch():
                size = min(before.nbytes(), storage.nbytes())
                _bytes(storage)[:size].copy_(_bytes(before)[:size])


observers.subscribe(dry.Switched, _restore_spared)


def copy_storage(target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
    """Copy a storage into another of its size, with what a dry run has noted of it."""
    if is_hollow(source):
        mark_hollow(target, getattr(source, _FILLER))
        return
    target.copy_(source)
    if is_invented(source):
        mark_invented(target)


def invent(x: torch.Tensor, value: float | None = None) -> torch.Tensor:
    """Give `x` placeholders, by default `filler`'s, in place of a result. Return `x`."""
    with private.without_functions(), private.without_dispatch():
        value = filler(x) if value is None else value
        if is_large(x) or is_hollow(x) or is_spared(x):
            mark_hollow(x, value)
        else:
            x.detach().fill_(value)
            mark_invented(x)
    return x


def invent_positions(indices: torch.Tensor, extent: int) -> torch.Tensor:
    """Fill `indices` with the positions on an axis of length `extent` in turn, from its middle.

    So experts get equal shares, and a chosen token is not one of the special ones at either end.
    """
    with private.without_functions(), private.without_dispatch():
        if is_large(indices) or is_hollow(indices) or not extent:
            return invent(indices, 0)
        turns = torch.arange(indices.numel(), device="cpu") + extent // 2
        mark_invented(indices.copy_((turns % extent).view(indices.shape)))
    return indices


def readable(x: torch.Tensor) -> torch.Tensor:
    """`x`, or if it is hollow, a view of its shape on one placeholder."""
    if not is_hollow(x):
        return x
    with private.without_functions(), private.without_dispatch():
        one = torch.full((), filler(x), dtype=x.dtype, device="cpu")
        return one.expand(x.shape)


def zero_pages(size: int) -> torch.UntypedStorage:
    """A storage of zeros that takes host memory only where it is written. It cannot be resized."""
    if not (size and hasattr(mmap, "MAP_PRIVATE")):
        return torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # `mmap` has this name from Python 3.13.
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def unwritten(size: int) -> torch.UntypedStorage:
    """A new storage. A very large one is mapped, as the host may refuse to allocate so much."""
    is_mapped = size >= _MAPPED_FROM and hasattr(mmap, "MAP_PRIVATE")
    return zero_pages(size) if is_mapped else torch.UntypedStorage(size, device="cpu")


def blank(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A contiguous CPU tensor with unwritten values."""
    with private.without_functions(), private.without_dispatch():
        storage = unwritten(math.prod(shape) * dtype.itemsize)
        strides = torch.empty(tuple(shape), device="meta").stride()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def hollow_like(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A hollow CPU tensor, laid out as a clone of `x` is. To the CPU's kernels it holds zeros."""
    with private.without_functions(), private.without_dispatch():
        pattern = torch.empty_like(x, dtype=dtype, device="meta")
        storage = zero_pages(pattern.untyped_storage().nbytes())
        mark_hollow(storage, filler(x))
        empty = torch.empty(0, dtype=pattern.dtype, device="cpu")
        return empty.set_(storage, 0, pattern.shape, pattern.stride())
