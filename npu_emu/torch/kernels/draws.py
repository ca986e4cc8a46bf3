"""Dropout, and the distributions that `ne.Tensor` also samples. PyTorch's CPU draws the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.core.numpy_executor.pieces import pieces
from npu_emu.npu import random
from npu_emu.ops.vector.arithmetic import MUL
from npu_emu.ops.vector.elementary import DROPOUT
from npu_emu.state import dry
from npu_emu.torch.execution import generators, origins
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.kernels.casts import cast_overflows
from npu_emu.torch.kernels.elementwise.arithmetic import with_rules
from npu_emu.torch.kernels.elementwise.numbers import goes_through_aclnn
from npu_emu.torch.kernels.elementwise.pointwise import Operand, pointwise
from npu_emu.torch.kernels.registry import composite, instead_of, kernel
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter.numbers import DROPOUT_DIVIDES, KEEP_PROBABILITY


def _takes_draws(x: Tensor) -> bool:
    """Whether our RNG, not PyTorch's, fills `x`: it must hold floats and not be `expand`ed."""
    is_expanded = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.is_floating_point() and not is_expanded


def _is_skipped(x: Tensor) -> bool:
    return dry.is_on and (placeholders.is_large(x) or placeholders.is_hollow(x))


def _fill(x: Tensor, draws: random.Draws, shift: float, scale: float) -> Tensor:
    if _is_skipped(x):
        return placeholders.invent(x)
    for key, part in draws:
        x[key].copy_(torch.as_tensor(shift + scale * part))
    return cast_overflows(x)


def survivors(shape: Sequence[int], dropout: float) -> Tensor:
    """Draw the boolean mask of the elements that dropout keeps."""
    draws = random.uniform(generators.source(None), tuple(shape))
    if dry.is_on:
        return placeholders.invent(placeholders.blank(shape, torch.bool), True)
    mask = torch.empty(tuple(shape), dtype=torch.bool)
    for key, part in draws:
        mask[key].copy_(torch.as_tensor(part >= dropout))
    return mask


@kernel("uniform_", takes_any_dtype=True)
def _uniform(
    x: Tensor, low: float = 0, high: float = 1, *, generator: torch.Generator | None = None
) -> Tensor:
    if not (_takes_draws(x) and low <= high):
        return x.uniform_(low, high)
    _fill(x, random.uniform(generators.source(generator), tuple(x.shape)), low, high - low)
    for key, _ in () if _is_skipped(x) else pieces(tuple(x.shape)):
        part = x[key]
        part.masked_fill_(part == high, low)  # The range excludes `high`; rounding can hit it.
    return x


@kernel("normal_", takes_any_dtype=True)
def _normal(
    x: Tensor, mean: float = 0, std: float = 1, *, generator: torch.Generator | None = None
) -> Tensor:
    if not (_takes_draws(x) and std >= 0):
        return x.normal_(mean, std)
    return _fill(x, random.normal(generators.source(generator), tuple(x.shape)), mean, std)


def _times_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return pointwise(dispatched(MUL), x.where(mask, 0), scale)


def _over_probability(x: Tensor, mask: Tensor, keep: float) -> Tensor:
    """The elements of `x` that `mask` keeps, divided by the probability `keep`, once rounded."""
    return with_rules(DROPOUT, (x.where(mask, 0), None), (keep, KEEP_PROBABILITY))


@kernel("native_dropout_backward")
def _dropout_backward(dy: Tensor, mask: Tensor, scale: float) -> Tensor:
    if scale and goes_through_aclnn():
        return _over_probability(dy, mask, 1 / scale)
    return _times_scale(dy, mask, scale)


@kernel("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = survivors(x.shape, p)
    if p < 1 and goes_through_aclnn() and DROPOUT_DIVIDES.on(origins.current().settings.hardware):
        return _over_probability(x, mask, 1 - p), mask
    return _times_scale(x, mask, 1 / (1 - p) if p < 1 else 0), mask


@composite("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_around(
    mean: Operand = 0.0, std: Operand = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    pattern = torch.broadcast_tensors(*tensors_in([mean, std]))[0]
    return pattern.new_empty(pattern.shape).normal_(generator=generator) * std + mean


@composite("rrelu_with_noise")
def _random_relu(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


composite("rrelu_with_noise_")(lambda x, *rest: x.copy_(_random_relu(x, *rest)))


@instead_of(torch.dropout)
def _as_native_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else NotImplemented
