"""Copies, and the Cast that goes with those that change a dtype."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

import npu_emu as ne
from npu_emu.npu.errors import warn_once
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor.rules import NO_DOUBLE
from npu_emu.state.threads import PerThread
from npu_emu.torch.execution import memory_check, origins
from npu_emu.torch.execution.launch import bound, launch_or_defer
from npu_emu.torch.kernels.registry import kernel
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor as DeviceTensor
from npu_emu.torch.tensors.tensor import dtype_name, tensors_in
from npu_emu.torch.tensors.transfers import device_converts

# Whether a copy to or from a CPU tensor is the user's own, so that the host may convert its dtype.
# Any other CPU tensor in a copy was made by PyTorch's C++, in the place of a device tensor.
in_transfer = PerThread(False)
T = TypeVar("T")


def converted(x: Tensor, dtype: torch.dtype, fuses: bool = False) -> Tensor:
    """`x` in `dtype`, by the chip's Cast. With `fuses`, `torch.compile` may defer and fuse it."""
    if x.dtype == dtype:
        return x
    kinds = (x.dtype, dtype)
    # Between integers, and to or from booleans, there is nothing to round.
    is_exact = torch.bool in kinds or dtype in (torch.float64, torch.complex128) or not x.numel()
    if is_exact or not any(d.is_floating_point or d.is_complex for d in kinds):
        with on_host():
            return x.detach().to(dtype)
    if x.is_complex():
        with on_host():  # Also runs operators queued for fusion, whose result `x` may view.
            if not dtype.is_complex:
                return converted(x.real, dtype).clone()
            parts = converted(torch.view_as_real(x.resolve_conj()), dtype.to_real())
            return torch.view_as_complex(parts)
    if dtype.is_complex:
        with on_host():
            return converted(x, dtype.to_real()).to(dtype)
    cast = bound(ne.cast, dtype=dtype_name(dtype))
    # Do not fuse a cast to or from a 64-bit dtype: fused operators cannot hold such values.
    is_wide = 8 in (x.itemsize, dtype.itemsize)
    with memory_check.in_workspace.set(True):
        return launch_or_defer(cast, x, fuses=fuses and not is_wide)


def may_have_overflowed(x: Tensor) -> bool:
    """Whether `x` holds floats that are not finite. It makes no large tensor to tell."""
    if not (x.is_floating_point() and x.itemsize > 1 and x.numel()):
        return False
    return not (math.isfinite(x.amin().item()) and math.isfinite(x.amax().item()))


def cast_overflows(results: T) -> T:
    """In place, replace Infs in CPU-drawn random `results` by the chip's Cast of a huge value."""
    with on_host():
        for x in tensors_in([results]):
            if may_have_overflowed(x) and (beyond := x.isinf()).any():
                largest_doubles = x[beyond].double().nan_to_num()
                x[beyond] = converted(largest_doubles, x.dtype)
    return results


@kernel("_to_copy", takes_any_dtype=True, fuses=True)
def _to_copy(
    x: Tensor, *, dtype: torch.dtype | None = None, memory_format: Any = None, **_: object
) -> Tensor:
    if dtype == torch.float64 != x.dtype and not origins.owes_float64_gradient():
        warn_once(NO_DOUBLE)
        dtype = torch.float32
    dtype = dtype or x.dtype
    memory_check.check_room(x.shape, dtype)
    values = converted(x, dtype, fuses=True)
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    if values is not x and is_plain:
        return values
    with on_host():
        return torch.empty_like(x, dtype=values.dtype, memory_format=memory_format).copy_(values)


@kernel("copy_", takes_any_dtype=True)
def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    is_within_devices = isinstance(target, DeviceTensor) and isinstance(source, DeviceTensor)
    if isinstance(source, Tensor) and (
        is_within_devices
        or not in_transfer.value
        or (non_blocking and device_converts(source.dtype, target.dtype))
    ):
        source = converted(source, target.dtype)
    return target.copy_(source)


@kernel("copy", takes_any_dtype=True)
def _copied(pattern: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return torch.empty_like(pattern).copy_(converted(source, pattern.dtype))


@kernel("histc", takes_any_dtype=True)
def _histogram(x: Tensor, *args: int) -> Tensor:
    counts = torch.histc(x.double(), *args)  # PyTorch's CPU kernel lacks integers.
    return converted(counts.long(), x.dtype)


@kernel("_local_scalar_dense", takes_any_dtype=True)
def _item(x: Tensor) -> complex:
    RUNTIME.note_synchronizing()
    return x.item()
