"""Reductions, softmax, scans and sorting."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.vector import activations, elementary
from npu_emu.ops.vector.statistics import row_variances
from npu_emu.state import dry
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import through_autograd
from npu_emu.torch.execution.launch import bound, dense, dispatched, launch, launch_or_defer
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.registry import composite, fusing, kernel
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.host import on_host, on_host_deferred
from precision.adapter.norms import VARIANCE, Variance
from precision.policy.kernel_choice import eager_choice

Dims = int | Sequence[int] | None
Pair = tuple[Tensor, Tensor]  # Values and their indices.


def _axes(x: Tensor, dims: Dims) -> list[int]:
    listed, rank = [dims] if isinstance(dims, int) else dims or range(x.dim()), max(x.dim(), 1)
    axes = sorted({dim % rank for dim in listed if -rank <= dim < rank})
    if len(axes) != len(listed):
        raise ValueError(f"{dims} are not distinct axes.")
    return axes[: x.dim()]


def _as_rows(x: Tensor, axes: list[int]) -> Tensor:
    moved = x.movedim(axes, list(range(-len(axes), 0)))
    return dense(moved).view(-1, math.prod(x.shape[axis] for axis in axes))


def _reduced_shape(x: Tensor, axes: list[int], keepdim: bool) -> list[int]:
    return [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes
    ]


def _reduce(
    function: Function,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x, axes = converted(x, dtype or x.dtype), _axes(x, dim)
    if not x.is_floating_point():
        axis_arguments = () if dim is None else (dim, keepdim)
        with on_host():
            return getattr(torch, function.__name__)(x, *axis_arguments, dtype=dtype)
    sizes = _reduced_shape(x, axes, keepdim)
    return launch_or_defer(bound(function, axis=-1), _as_rows(x, axes)).view(sizes)


fusing("sum")(functools.partial(_reduce, ne.sum))
fusing("prod")(functools.partial(_reduce, ne.prod))
fusing("mean")(functools.partial(_reduce, ne.mean))
fusing("amax max.default")(functools.partial(_reduce, ne.amax))
fusing("amin min.default")(functools.partial(_reduce, ne.amin))


@kernel("max.dim")
def _max(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _reduce(ne.amax, x, dim, keepdim), x.argmax(dim, keepdim)


@kernel("min.dim")
def _min(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _reduce(ne.amin, x, dim, keepdim), x.argmin(dim, keepdim)


def _along(function: Function, dim: int, *xs: Tensor) -> Tensor:
    axes = _axes(xs[0], dim)
    rows = launch_or_defer(function, *(_as_rows(x, axes) for x in xs))
    last = list(range(-len(axes), 0))
    return dense(rows.view(xs[0].movedim(axes, last).shape).movedim(last, axes))


def _softmax(function: Function, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = converted(x, torch.float32) if half_to_float else x
    return _along(function, dim, x)


def _softmax_backward(operator: Any, dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    function = dispatched(operator.gradient_from_result, axis=-1)
    return converted(_along(function, dim, dy, y), dtype)


fusing("_softmax")(functools.partial(_softmax, ne.softmax))
fusing("_log_softmax")(functools.partial(_softmax, ne.log_softmax))
fusing("_softmax_backward_data")(functools.partial(_softmax_backward, activations.SOFTMAX))
fusing("_log_softmax_backward_data")(functools.partial(_softmax_backward, activations.LOG_SOFTMAX))


@kernel("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(x, dtype or x.dtype)
    if not x.is_floating_point():
        return x.cumsum(dim, dtype=dtype)
    return launch(bound(ne.cumsum, axis=dim), torch.atleast_1d(x)).view(x.shape)


@kernel("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(x, dtype or x.dtype)
    if not x.is_floating_point():
        return x.cumprod(dim, dtype=dtype)
    return _along(dispatched(elementary.SCANS["cumprod"], axis=-1), dim, x)


def _ordered(function: Function, x: Tensor, dim: int) -> Pair:
    values, order = launch(function, torch.atleast_1d(x))
    if dry.is_on and x.dim() and placeholders.is_invented(order):
        placeholders.invent_positions(order.movedim(dim, -1), x.size(dim))
    return (values, order.long()) if x.dim() else (values.view(()), order.long().view(()))


@kernel("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: object = None) -> Pair:
    return _ordered(bound(ne.sort, axis=dim, descending=descending), x, dim)


@kernel("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    return _ordered(bound(ne.topk, k=k, axis=dim, largest=largest), x, dim)


def _variance(
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    root: bool = False,
    with_mean: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`var`, or with `root`, `std`. With `with_mean`, `var_mean` or `std_mean`."""
    way = eager_choice(VARIANCE, origins.current().settings)
    if not x.is_floating_point() or (way is Variance.FLOAT32_STEPS and (root or with_mean)):
        return NotImplemented
    try:
        axes = _axes(x, dim)
    except ValueError:
        return NotImplemented  # PyTorch's decomposition raises its own error.
    count = math.prod(x.shape[axis] for axis in axes)
    degrees = max(count - (1 if correction is None else correction), 0)
    if way is Variance.FLOAT32_STEPS:
        wide = x.float()
        centred = wide - wide.mean(axes, keepdim=True)
        return ((centred * centred).sum(axes, keepdim) / degrees).to(x.dtype)

    how = {"stores_mean": way is Variance.STORED_MEAN, "root": root, "with_mean": with_mean}
    function = dispatched(row_variances, degrees=float(degrees), **how)
    with on_host_deferred():
        results = launch_or_defer(function, _as_rows(x, axes))
        results = tuple(y.view(_reduced_shape(x, axes, keepdim)) for y in results)
    return results if with_mean else results[0]


composite("var.correction", fuses=True)(_variance)
composite("std.correction", fuses=True)(functools.partial(_variance, root=True))
composite("var_mean.correction", fuses=True)(functools.partial(_variance, with_mean=True))
composite("std_mean.correction", fuses=True)(
    functools.partial(_variance, root=True, with_mean=True)
)


@composite("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, compute_mode: object) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@composite("_cdist_backward")
def _distances_backward(dy: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return through_autograd(lambda a: _distances(a, b.detach(), p, None), dy, a)[0]
