"""Float64 values kept beside a storage, so that views and in-place writes share them.

They are host memory, and are freed with the storage or when the last report ends. Call everything
here within `on_host_deferred()`.
"""

import dataclasses
import weakref

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.torch.execution import fusion

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass
class _Shadow:
    """A storage's elements in the float64 run, and the chip's bits that they stand for.

    An element whose bits have changed since, as by a collective, starts afresh from the chip's
    value. `bits` is None while the storage awaits a fused kernel.
    """

    dtype: torch.dtype
    values: torch.Tensor
    bits: torch.Tensor | None


_shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow] = weakref.WeakKeyDictionary()
observers.subscribe(messages.ReportsEnded, lambda _: _shadows.clear())
observers.subscribe(observers.Reset, lambda _: _shadows.clear())


def _beside(x: torch.Tensor) -> _Shadow | None:
    if x.layout is not torch.strided or x.is_neg():
        return None
    storage = x.untyped_storage()
    found = _shadows.get(storage)
    fits = found and (found.dtype, len(found.values)) == (x.dtype, storage.nbytes() // x.itemsize)
    return found if fits else None


def _part(elements: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return elements.as_strided(x.shape, x.stride(), x.storage_offset())


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(_WORDS[x.itemsize])


def has_shadow(x: torch.Tensor) -> bool:
    """Whether `x` may differ in the float64 run."""
    return _beside(x) is not None


def read(x: torch.Tensor) -> torch.Tensor:
    """A copy of `x` as the float64 run has it. Integers and masks are the chip's.

    Raises NotImplementedError for a tensor that has neither a shadow nor, as yet, values.
    """
    shadow = _beside(x)
    if fusion.is_waiting(x):
        if shadow is None:
            raise NotImplementedError("The tensor awaits a fused kernel.")
        return _part(shadow.values, x).clone()
    own = x.double() if x.is_floating_point() and x.dtype != torch.float64 else x.clone()
    if shadow is None or shadow.bits is None:
        return own
    is_current = _part(shadow.bits, x) == _bits(x)
    return torch.where(is_current, _part(shadow.values, x), own, out=own)


def write(x: torch.Tensor, values: torch.Tensor) -> None:
    """Make `values` the shadow of `x`, which a kernel has just written or is queued to write."""
    is_expanded = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
    if is_expanded or x.is_neg():
        return
    waits = fusion.is_waiting(x)
    if (shadow := _beside(x)) is None:
        if not waits and torch.equal(x.double(), values):
            return
        whole = _whole(x.untyped_storage(), x.dtype)
        wide = torch.empty_like(whole, dtype=torch.float64).copy_(whole)
        shadow = _Shadow(x.dtype, wide, None if waits else _bits(whole).clone())
        _shadows[x.untyped_storage()] = shadow
    _part(shadow.values, x).copy_(values)
    if shadow.bits is not None:
        _part(shadow.bits, x).copy_(_bits(x))


def filled(storage: torch.UntypedStorage) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Note that a fused kernel has written `storage`. Return its values and shadow, if any."""
    if (shadow := _shadows.get(storage)) is None:
        return None
    whole = _whole(storage, shadow.dtype)
    shadow.bits = _bits(whole).clone()
    return whole, shadow.values


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
