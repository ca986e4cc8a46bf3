"""Pooling and resampling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_emu as ne
from npu_emu.torch import private
from npu_emu.torch.execution.gradients import Pullback, through_autograd
from npu_emu.torch.execution.launch import bound, launch
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.kernels.scatters import accumulated
from npu_emu.torch.schemas import Function

aten = torch.ops.aten
Ints = Sequence[int]


def _max_pooling(rank: int, size: Ints, stride: Ints = (), *rest: object) -> Function:
    given = dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=False))
    function = ne.max_pool2d if rank == 2 else ne.max_pool3d
    return bound(function, kernel_size=size, stride=stride or None, return_indices=True, **given)


def _max_pool(rank: int, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    values, places = launch(_max_pooling(rank, *window), x)
    return values, places.long()


def _max_pool_backward(rank: int, dy: Tensor, x: Tensor, *window: Any) -> Tensor:
    return launch(Pullback(_max_pooling(rank, *window[:-1])), x, dy)[0]


def _avg_pooling(rank: int, size: Ints, stride: Ints = (), *rest: object) -> Function:
    names = ("padding", "ceil_mode", "count_include_pad", "divisor_override")
    given = dict(zip(names, rest, strict=False))
    function = ne.avg_pool2d if rank == 2 else ne.avg_pool3d
    return bound(function, kernel_size=size, stride=stride or None, **given)


def _avg_pool(rank: int, x: Tensor, *window: Any) -> Tensor:
    return launch(_avg_pooling(rank, *window), x)


def _avg_pool_backward(rank: int, dy: Tensor, x: Tensor, *window: Any) -> Tensor:
    return launch(Pullback(_avg_pooling(rank, *window)), x, dy)[0]


def _adaptive_max_pool_backward(rank: int, dy: Tensor, x: Tensor, places: Tensor) -> Tensor:
    area = math.prod(x.shape[-rank:])
    planes = torch.arange(0, x.numel(), area).view(*x.shape[:-rank], *[1] * rank)
    return accumulated(x.new_zeros(x.shape), planes + places, dy)


for _rank in (2, 3):
    kernel(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    kernel(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    kernel(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    kernel(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    kernel(f"adaptive_max_pool{_rank}d_backward")(partial(_adaptive_max_pool_backward, _rank))


def _resizing(size: Ints, align_corners: bool, *factors: object) -> Function:
    how = {"scale_factor": factors} if factors and all(factors) else {"size": size}
    return bound(ne.interpolate, mode="bilinear", align_corners=align_corners, **how)


@kernel("upsample_bilinear2d.default")
def _bilinear(x: Tensor, *how: Any) -> Tensor:
    return launch(_resizing(*how), x)


@kernel("upsample_bilinear2d_backward")
def _bilinear_backward(dy: Tensor, size: Ints, shape: Ints, *how: Any) -> Tensor:
    return launch(Pullback(_resizing(size, *how)), dy.new_zeros(shape), dy)[0]


def _scattered_back(forward: Function, dy: Tensor, shape: Ints, *args: object) -> Tensor:
    """The gradient of an operator that copies elements: each goes back to where it came from."""
    places = forward(torch.arange(math.prod(shape), dtype=torch.float64).view(shape), *args)
    return accumulated(dy.new_zeros(shape), places.long(), dy)


def _nearest_backward(
    forward: Function, dy: Tensor, size: Ints, shape: Ints, *factors: object
) -> Tensor:
    return _scattered_back(forward, dy, shape, size, *factors)


def _pad_backward(forward: Function, dy: Tensor, x: Tensor, padding: Ints) -> Tensor:
    return _scattered_back(forward, dy, x.shape, padding)


for _rank in (1, 2, 3):
    for _name in (f"upsample_nearest{_rank}d", f"_upsample_nearest_exact{_rank}d"):
        kernel(f"{_name}_backward")(partial(_nearest_backward, getattr(aten, _name).default))
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        kernel(f"{_name}_backward")(partial(_pad_backward, getattr(aten, _name).default))


def _through(
    forward: private.Operator, dy: Tensor, operands: list[Tensor], *args: object
) -> Sequence[Tensor]:
    """The gradients of `forward`, by autograd through PyTorch's decomposition of it."""
    decomposed = private.decompositions[forward]
    return through_autograd(lambda *xs: decomposed(*xs, *args), dy, *operands)


def _resampling_backward(
    forward: Function, dy: Tensor, size: Ints, shape: Ints, *how: Any
) -> Tensor:
    return _through(forward, dy, [dy.new_zeros(shape)], size, *how)[0]


for _name in ("upsample_linear1d", "upsample_bicubic2d", "upsample_trilinear3d"):
    _forward = getattr(aten, _name).default
    composite(f"{_name}_backward")(partial(_resampling_backward, _forward))


@composite("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(dy: Tensor, x: Tensor) -> Tensor:
    return _through(private.adaptive_avg_pool2d.default, dy, [x], dy.shape[-2:])[0]


@composite("grid_sampler_2d_backward")
def _grid_sampler_backward(dy: Tensor, x: Tensor, grid: Tensor, *modes: object) -> Sequence[Tensor]:
    return _through(aten.grid_sampler_2d.default, dy, [x, grid], *modes[:-1])


@composite("_adaptive_avg_pool3d")
def _adaptive_avg_pool3d(x: Tensor, size: Ints) -> Tensor:
    depth, count = x.shape[-3], size[0]
    planes = private.adaptive_avg_pool2d(x.float().flatten(0, -3), size[1:])
    planes = planes.unflatten(0, x.shape[:-2])
    spans = (slice(i * depth // count, math.ceil((i + 1) * depth / count)) for i in range(count))
    return torch.stack([planes[..., span, :, :].mean(-3) for span in spans], -3).to(x.dtype)


@composite("_adaptive_avg_pool3d_backward")
def _adaptive_avg_pool3d_backward(dy: Tensor, x: Tensor) -> Tensor:
    return through_autograd(lambda x: _adaptive_avg_pool3d(x, dy.shape[-3:]), dy, x)[0]
