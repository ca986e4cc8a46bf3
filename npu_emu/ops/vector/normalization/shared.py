"""The formula that most norms share: standardise over some axes, then scale and shift."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from npu_emu.dispatch.arguments import (
    Axes,
    Sizes,
    check_shape,
)
from npu_emu.dispatch.call import Arrays
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, as_kernel
from npu_emu.ops.vector.statistics import scaled_sum, standardised
from precision.policy.lowering import Variant

WITH_CHANNELS, WITH_SPACE = range(2, 33), range(3, 33)  # Ranks of [N, C, ...] and [N, C, L, ...].


def norm_and_statistics(
    x: Array, weight: Array, bias: Array, *, axes: Axes, eps: float, refine: bool = True
) -> Arrays:
    """`standardised`, with its first result multiplied by `weight`, and `bias` added."""
    unit, mean, scale = standardised(x, axes, eps, refine)
    return unit * weight + bias, mean, scale


def norm_gradients(dy: Array, unit: Array, scale: Array, weight: Array, axes: Axes) -> Arrays:
    """A norm's gradients by input, weight and bias, the last two not yet summed.

    `unit` is the input standardised over `axes`, and `scale` is one over its standard deviation.
    """
    weighted = dy * weight
    dx = scale * (weighted - scaled_sum(weighted, axes) - unit * scaled_sum(weighted * unit, axes))
    return dx, dy * unit, dy


def _norm(*operands: Array, **attributes: Any) -> Array:
    return norm_and_statistics(*operands, **attributes)[0]


def _norm_gradient(
    dy: Array, y: Array, x: Array, weight: Array, bias: Array, *, axes: Axes, eps: float
) -> Arrays:
    unit, _, scale = standardised(x, axes, eps)
    return norm_gradients(dy, unit, scale, weight, axes)


def norm_operator(name: str) -> VectorOperator:
    """The operator of type `name` that takes `(x, weight, bias)`, and standardises `x`."""
    two_passes = as_kernel(functools.partial(_norm, refine=False))
    return VectorOperator(
        name,
        _norm,
        data=1,
        kernels={Variant.TWO_PASSES: two_passes},
        gradient=_norm_gradient,
        broadcasts=True,
    )


def affine_operands(
    name: str, weight: Array | None, bias: Array | None, given: Sizes, shape: Sizes
) -> tuple[Array, Array]:
    """Check that weight and bias have the shape `given`, and reshape them to `shape`.

    Missing ones are 1 and -0, which change no bit.
    """
    check_shape(weight, given, f"{name}'s weight")
    check_shape(bias, given, f"{name}'s bias")
    return (
        jnp.float32(1) if weight is None else weight.reshape(shape),
        jnp.float32(-0.0) if bias is None else bias.reshape(shape),
    )
