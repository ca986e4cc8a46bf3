"""The random draws that `ne.Tensor` has too, and dropout. PyTorch makes the others."""

from typing import Any

import torch

import npu_emu as ne
from npu_emu.npu import random
from npu_emu.torch import generators
from npu_emu.torch.kernels.casts import cast_overflows
from npu_emu.torch.kernels.pointwise import pointwise
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.tensor import tensors_in


def _draws(draw: Any, like: torch.Tensor, generator: Any) -> torch.Tensor:
    return torch.as_tensor(draw(generators.source(generator), tuple(like.shape)))


def survivors(shape: Any, dropout: float) -> torch.Tensor:
    """Which elements dropout leaves."""
    return torch.as_tensor(random.uniform(generators.source(None), tuple(shape)) >= dropout)


@kernel("uniform_", takes_any_dtype=True)
def _uniform(x: Any, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if not (x.is_floating_point() and low <= high):
        return x.uniform_(low, high)
    cast_overflows(x.copy_(low + (high - low) * _draws(random.uniform, x, generator)))
    return x.masked_fill_(x == high, low)  # Rounding must not reach the open end.


@kernel("normal_", takes_any_dtype=True)
def _normal(x: Any, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    if not (x.is_floating_point() and std >= 0):
        return x.normal_(mean, std)
    return cast_overflows(x.copy_(mean + std * _draws(random.normal, x, generator)))


@kernel("native_dropout_backward")
def _scaled_survivors(x: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return pointwise(ne.mul, x.where(mask, 0), scale)


@kernel("native_dropout")
def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = survivors(x.shape, p)
    return _scaled_survivors(x, mask, 1 / (1 - p) if p < 1 else 0), mask


@composite("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_around(mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> torch.Tensor:
    pattern = torch.broadcast_tensors(*tensors_in([mean, std]))[0]
    return pattern.new_empty(pattern.shape).normal_(generator=generator) * std + mean


@composite("rrelu_with_noise")
def _random_relu(
    x: Any,
    noise: Any,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


composite("rrelu_with_noise_")(lambda x, *rest: x.copy_(_random_relu(x, *rest)))
