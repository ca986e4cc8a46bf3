"""Copies, and the Cast that goes with those that change a dtype."""

import functools
from collections.abc import Sequence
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


def converted(x: torch.Tensor, dtype: torch.dtype, fuses: bool = False) -> torch.Tensor:
    """`x` in a dtype. With `fuses`, its values may come only with the next flush."""
    if x.dtype == dtype:
        return x
    kinds = (x.dtype, dtype)
    # Between integers, and to or from booleans, there is nothing to round.
    is_exact = torch.bool in kinds or dtype == torch.float64 or not x.numel()
    if is_exact or any(d.is_complex for d in kinds) or not any(d.is_floating_point for d in kinds):
        fusion.flush()
        return x.detach().to(dtype)
    cast = bound(ne.cast, dtype=dtype_name(dtype))
    # A fused program has no 64-bit values.
    is_wide = 8 in (x.itemsize, dtype.itemsize)
    return launch_flat(cast, x, fuses=fuses and not is_wide)


@kernel("_to_copy", takes_any_dtype=True, fuses=True)
def _to_copy(x: torch.Tensor, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    if dtype == torch.float64 != x.dtype:
        warn_once(NO_DOUBLE)
        dtype = torch.float32
    values = converted(x, dtype or x.dtype, fuses=True)
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    if values is not x and is_plain:
        return values
    fusion.flush()
    return torch.empty_like(x, dtype=values.dtype, memory_format=memory_format).copy_(values)


@kernel("copy_", takes_any_dtype=True)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if isinstance(target, Tensor) and isinstance(source, Tensor):  # Otherwise the host converts.
        source = converted(source, target.dtype)
    return target.copy_(source)


@kernel("copy", takes_any_dtype=True)
def _copied(pattern: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    return torch.empty_like(pattern).copy_(converted(source, pattern.dtype))


@kernel("where.self", takes_any_dtype=True)
def _where(condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(chosen, other)
    return torch.where(condition, _promoted(chosen, dtype), _promoted(other, dtype))


@kernel("cat.default", takes_any_dtype=True)
def _cat(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in parts))
    return torch.cat([_promoted(x, dtype) for x in parts], dim)


def _promoted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An operand of an operator that only moves data. Only a narrowing needs the chip."""
    widens = x.is_floating_point() and x.itemsize < dtype.itemsize
    return x if widens or not isinstance(x, Tensor) else converted(x, dtype)


@kernel("histc", takes_any_dtype=True)
def _histogram(x: torch.Tensor, *args: Any) -> torch.Tensor:
    return torch.histc(x.double(), *args).to(x.dtype)  # PyTorch's CPU kernel lacks integers.


@kernel("_local_scalar_dense", takes_any_dtype=True)
def _item(x: torch.Tensor) -> Any:
    RUNTIME.note_synchronizing()
    return x.item()
