"""Copies, and the Cast that goes with those that change a dtype."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

import npu_emu as ne
from npu_emu.npu.errors import warn_once
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor import NO_DOUBLE
from npu_emu.torch.execution import fusion, memory_check
from npu_emu.torch.execution.launch import bound, launch_or_defer
from npu_emu.torch.kernels.registry import kernel
from npu_emu.torch.tensors.tensor import Tensor, dtype_name, on_host, tensors_in


class _Thread(threading.local):
    in_transfer = False


_thread = _Thread()


@contextlib.contextmanager
def transferring() -> Iterator[None]:
    """Within it, a copy to or from a CPU tensor is the user's, and so the host converts.

    Any other CPU tensor in a copy was made by PyTorch's C++, in the place of a device tensor.
    """
    before, _thread.in_transfer = _thread.in_transfer, True
    try:
        yield
    finally:
        _thread.in_transfer = before


def converted(x: torch.Tensor, dtype: torch.dtype, fuses: bool = False) -> torch.Tensor:
    """`x` in a dtype. With `fuses`, its values may come only with the next flush."""
    if x.dtype == dtype:
        return x
    kinds = (x.dtype, dtype)
    # Between integers, and to or from booleans, there is nothing to round.
    is_exact = torch.bool in kinds or dtype in (torch.float64, torch.complex128) or not x.numel()
    if is_exact or not any(d.is_floating_point or d.is_complex for d in kinds):
        fusion.flush()
        return x.detach().to(dtype)
    if x.is_complex() and dtype.is_complex:
        parts = converted(torch.view_as_real(x.resolve_conj()), dtype.to_real())
        return torch.view_as_complex(parts)
    if x.is_complex():
        return converted(x.real, dtype).clone()
    if dtype.is_complex:
        real = converted(x, dtype.to_real())
        fusion.flush()
        return real.to(dtype)
    cast = bound(ne.cast, dtype=dtype_name(dtype))
    # A fused program has no 64-bit values.
    is_wide = 8 in (x.itemsize, dtype.itemsize)
    with memory_check.workspace():
        return launch_or_defer(cast, x, fuses=fuses and not is_wide)


def may_have_overflowed(x: torch.Tensor) -> bool:
    """Whether it holds floats that are not finite. Unlike `isinf`, this makes no large tensor."""
    if not (x.is_floating_point() and x.itemsize > 1 and x.numel()):
        return False
    return not (math.isfinite(x.amin().item()) and math.isfinite(x.amax().item()))


def cast_overflows(results: Any) -> Any:
    """Give the Cast the values that the host drew beyond their dtype's range, in place."""
    with on_host():
        for x in tensors_in([results]):
            if may_have_overflowed(x) and (beyond := x.isinf()).any():
                largest_doubles = x[beyond].double().nan_to_num()
                x[beyond] = converted(largest_doubles, x.dtype)
    return results


@kernel("_to_copy", takes_any_dtype=True, fuses=True)
def _to_copy(x: torch.Tensor, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    if dtype == torch.float64 != x.dtype:
        warn_once(NO_DOUBLE)
        dtype = torch.float32
    dtype = dtype or x.dtype
    memory_check.check_room(x.numel() * dtype.itemsize)
    values = converted(x, dtype, fuses=True)
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    if values is not x and is_plain:
        return values
    fusion.flush()
    return torch.empty_like(x, dtype=values.dtype, memory_format=memory_format).copy_(values)


@kernel("copy_", takes_any_dtype=True)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    is_within_devices = isinstance(target, Tensor) and isinstance(source, Tensor)
    if isinstance(source, torch.Tensor) and (is_within_devices or not _thread.in_transfer):
        source = converted(source, target.dtype)
    return target.copy_(source)


@kernel("copy", takes_any_dtype=True)
def _copied(pattern: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    return torch.empty_like(pattern).copy_(converted(source, pattern.dtype))


@kernel("histc", takes_any_dtype=True)
def _histogram(x: torch.Tensor, *args: Any) -> torch.Tensor:
    counts = torch.histc(x.double(), *args)  # PyTorch's CPU kernel lacks integers.
    return converted(counts.long(), x.dtype)


@kernel("_local_scalar_dense", takes_any_dtype=True)
def _item(x: torch.Tensor) -> Any:
    RUNTIME.note_synchronizing()
    return x.item()
