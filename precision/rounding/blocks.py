"""MX block scaling: one power-of-two scale for each run of elements along an axis."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array

from precision.formats import E8M0, FLOAT32, FLOAT64, BlockFormat
from precision.formats.codes import exponent_of, power_of_two, split_sign
from precision.rounding import round_float

ScaleRule = Literal["floor", "ceil"]


def choose_scales(x: Array, format: BlockFormat, axis: int, rule: ScaleRule) -> Array:
    """The scale of each block of float64 values. The last block may be short.

    `"floor"` is the OCP rule, under which a block's largest element may clamp. `"ceil"` rounds
    amax / MAX up to a power of two, so that none does.
    """
    x = jnp.moveaxis(x, axis, -1)
    blocks = math.ceil(x.shape[-1] / format.block)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, blocks * format.block - x.shape[-1])])
    x = x.reshape(*x.shape[:-1], blocks, format.block)
    # On bit patterns NaN is the greatest magnitude, whatever order the reduction takes.
    largest = split_sign(x)[1].max(axis=-1)
    if rule == "ceil":
        ratio = round_float(largest.view(jnp.float64) / format.element.max, FLOAT32).value
        exponent = exponent_of(split_sign(ratio)[1] + ((1 << 52) - 1), FLOAT64)
    else:
        exponent = exponent_of(largest, FLOAT64) - (math.frexp(format.element.max)[1] - 1)
    scales = power_of_two(jnp.clip(exponent, E8M0.min_exponent, 1023))
    return jnp.moveaxis(jnp.where(scales > E8M0.max, jnp.nan, scales), -1, axis)


def spread(scales: Array, format: BlockFormat, axis: int, length: int) -> Array:
    """Repeat each block's scale for all of its elements."""
    return jnp.take(scales, jnp.arange(length) // format.block, axis=axis)
