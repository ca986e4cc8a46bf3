"""Copies, and the Cast that goes with those that change a dtype."""

from typing import Any

import torch

import npu_emu as ne
from npu_emu.npu.errors import warn_once
from npu_emu.npu.state import RUNTIME
from npu_emu.npu.tensor import NO_DOUBLE
from npu_emu.torch import fusion
from npu_emu.torch.kernels.registry import kernel
from npu_emu.torch.launch import bound, launch_flat
from npu_emu.torch.tensor import Tensor, dtype_name


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` in a dtype. Between integers, and to or from booleans, there is nothing to round."""
    if x.dtype == dtype:
        return x
    kinds = (x.dtype, dtype)
    is_exact = torch.bool in kinds or dtype == torch.float64 or not x.numel()
    if is_exact or any(d.is_complex for d in kinds) or not any(d.is_floating_point for d in kinds):
        fusion.flush()
        return x.detach().to(dtype)
    cast = bound(ne.cast, dtype=dtype_name(dtype))
    # A fused program has no 64-bit values.
    is_wide = 8 in (x.itemsize, dtype.itemsize)
    return launch_flat(cast, x, fuses=not is_wide)


@kernel("_to_copy", takes_any_dtype=True, fuses=True)
def _to_copy(x: torch.Tensor, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    if dtype == torch.float64 != x.dtype:
        warn_once(NO_DOUBLE)
        dtype = torch.float32
    values = converted(x, dtype or x.dtype)
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    if values is not x and is_plain:
        return values
    fusion.flush()
    return torch.empty_like(x, dtype=values.dtype, memory_format=memory_format).copy_(values)


@kernel("copy_", takes_any_dtype=True)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if isinstance(target, Tensor) and isinstance(source, Tensor):  # Otherwise the host converts.
        source = converted(source, target.dtype)
        fusion.flush()
    return target.copy_(source)


@kernel("copy", takes_any_dtype=True)
def _copied(pattern: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    values = converted(source, pattern.dtype)
    fusion.flush()
    return torch.empty_like(pattern).copy_(values)


@kernel("_local_scalar_dense", takes_any_dtype=True)
def _item(x: torch.Tensor) -> Any:
    RUNTIME.note_synchronizing()
    return x.item()
