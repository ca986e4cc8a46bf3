"""Pooling and resampling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

import npu_emu as ne
from npu_emu.torch import private
from npu_emu.torch.execution.gradients import Pullback, through_autograd
from npu_emu.torch.execution.launch import Function, bound, launch
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.kernels.scatters import accumulated

aten = torch.ops.aten


def _max_pooling(
    rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Function:
    window = {"kernel_size": size, "stride": stride or None, "padding": padding}
    function = getattr(ne, f"max_pool{rank}d")
    return bound(function, **window, dilation=dilation, ceil_mode=ceil, return_indices=True)


def _max_pool(rank: int, x: Any, *window: Any) -> Any:
    values, places = launch(_max_pooling(rank, *window), x)
    return values, places.long()


def _max_pool_backward(rank: int, dy: Any, x: Any, *window: Any) -> Any:
    return launch(Pullback(_max_pooling(rank, *window[:-1])), x, dy)[0]


def _avg_pooling(rank: int, size: Any, stride: Any = (), *rest: Any) -> Function:
    names = ("padding", "ceil_mode", "count_include_pad", "divisor_override")
    given = dict(zip(names, rest, strict=False))
    return bound(getattr(ne, f"avg_pool{rank}d"), kernel_size=size, stride=stride or None, **given)


def _avg_pool(rank: int, x: Any, *window: Any) -> Any:
    return launch(_avg_pooling(rank, *window), x)


def _avg_pool_backward(rank: int, dy: Any, x: Any, *window: Any) -> Any:
    return launch(Pullback(_avg_pooling(rank, *window)), x, dy)[0]


def _adaptive_max_pool_backward(rank: int, dy: Any, x: Any, places: Any) -> Any:
    area = math.prod(x.shape[-rank:])
    planes = torch.arange(0, x.numel(), area).view(*x.shape[:-rank], *[1] * rank)
    return accumulated(x.new_zeros(x.shape), planes + places, dy)


_function: Function
for _rank in (2, 3):
    for _name, _function in (
        ("max_pool{}d_with_indices", _max_pool),
        ("max_pool{}d_with_indices_backward", _max_pool_backward),
        ("avg_pool{}d", _avg_pool),
        ("avg_pool{}d_backward", _avg_pool_backward),
        ("adaptive_max_pool{}d_backward", _adaptive_max_pool_backward),
    ):
        kernel(_name.format(_rank))(functools.partial(_function, _rank))


def _resizing(size: Sequence[int], align_corners: bool, *factors: Any) -> Function:
    how = {"scale_factor": factors} if factors and all(factors) else {"size": size}
    return bound(ne.interpolate, mode="bilinear", align_corners=align_corners, **how)


@kernel("upsample_bilinear2d.default")
def _bilinear(x: Any, *how: Any) -> Any:
    return launch(_resizing(*how), x)


@kernel("upsample_bilinear2d_backward")
def _bilinear_backward(dy: Any, size: Any, shape: Any, *how: Any) -> Any:
    return launch(Pullback(_resizing(size, *how)), dy.new_zeros(shape), dy)[0]


def _returned(mover: Any, dy: torch.Tensor, shape: Sequence[int], *args: Any) -> torch.Tensor:
    """The gradient of an operator that copies elements: each goes back to where it came from."""
    places = mover(torch.arange(math.prod(shape), dtype=torch.float64).view(shape), *args)
    return accumulated(dy.new_zeros(shape), places.long(), dy)


def _nearest_backward(mover: Any, dy: Any, size: Any, shape: Any, *factors: Any) -> Any:
    return _returned(mover, dy, shape, size, *factors)


def _pad_backward(mover: Any, dy: Any, x: Any, padding: Any) -> Any:
    return _returned(mover, dy, x.shape, padding)


for _rank in (1, 2, 3):
    for _name, _function in (
        (f"upsample_nearest{_rank}d", _nearest_backward),
        (f"_upsample_nearest_exact{_rank}d", _nearest_backward),
        (f"reflection_pad{_rank}d", _pad_backward),
        (f"replication_pad{_rank}d", _pad_backward),
    ):
        kernel(f"{_name}_backward")(functools.partial(_function, getattr(aten, _name).default))


def _through(forward: Any, dy: torch.Tensor, operands: Sequence[Any], *args: Any) -> Any:
    """The gradients of an operator of which PyTorch decomposes only the forward pass."""
    decomposed = private.decompositions[forward]
    return through_autograd(lambda *xs: decomposed(*xs, *args), dy, *operands)


def _resampling_backward(forward: Any, dy: Any, size: Any, shape: Any, *how: Any) -> Any:
    return _through(forward, dy, [dy.new_zeros(shape)], size, *how)[0]


for _name in ("upsample_linear1d", "upsample_bicubic2d", "upsample_trilinear3d"):
    _forward = getattr(aten, _name).default
    composite(f"{_name}_backward")(functools.partial(_resampling_backward, _forward))


@composite("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(dy: Any, x: Any) -> Any:
    return _through(private.adaptive_avg_pool2d.default, dy, [x], dy.shape[-2:])[0]


@composite("grid_sampler_2d_backward")
def _grid_sampler_backward(dy: Any, x: Any, grid: Any, *modes: Any) -> Any:
    return _through(aten.grid_sampler_2d.default, dy, [x, grid], *modes[:-1])


@composite("_adaptive_avg_pool3d")
def _adaptive_avg_pool3d(x: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    depth, count = x.shape[-3], size[0]
    planes = private.adaptive_avg_pool2d(x.float().flatten(0, -3), size[1:]).unflatten(
        0, x.shape[:-2]
    )
    spans = (slice(i * depth // count, math.ceil((i + 1) * depth / count)) for i in range(count))
    return torch.stack([planes[..., span, :, :].mean(-3) for span in spans], -3).to(x.dtype)


@composite("_adaptive_avg_pool3d_backward")
def _adaptive_avg_pool3d_backward(dy: Any, x: Any) -> Any:
    return through_autograd(lambda x: _adaptive_avg_pool3d(x, dy.shape[-3:]), dy, x)[0]
