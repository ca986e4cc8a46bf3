"""Instructions that inspect an array's range: its finiteness, and least and largest magnitudes."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.machine import casts
from npu_emu.core.machine.instruction import Instruction
from precision.formats import FLOAT32, codes


def _least_exponent(x: Array) -> list[Array]:
    # Subtract 1 from the bits: zeros wrap, so the minimum skips them. Exponents drop by 1 at most.
    keys = (codes.split_sign(x := casts.carrier(x))[1] - 1).ravel()
    # XLA vectorises no integer reduction: take element-wise minima of slices, then reduce floats.
    keys = functools.reduce(jnp.minimum, jnp.split(keys, math.gcd(keys.size, 8)))
    exponents = codes.exponent_of(keys, codes.format_of(x))
    return [exponents.astype(jnp.float32).min().astype(jnp.int32)]


def _largest(x: Array, *, above: float) -> list[Array]:
    x = casts.carrier(x)
    is_normal = jnp.abs(x) >= 2.0**FLOAT32.min_exponent  # XLA reads subnormals as zero anyway.
    sizes = jnp.where((x > above) & (x < jnp.inf) & is_normal, jnp.abs(x), 0.0)
    return [sizes.max(initial=0.0).astype(jnp.float64)]


NOT_FINITE = Instruction(
    "not_finite",
    lambda x: [~jnp.isfinite(casts.carrier(x))],
    lambda x: [(x.shape, np.dtype(bool))],
    elementwise=True,
)
LEAST_EXPONENT = Instruction("least_exponent", _least_exponent, lambda x: [((), np.dtype("int32"))])
LARGEST = Instruction("largest", _largest, lambda x, **_: [((), np.dtype("float64"))])


def not_finite(x: Array) -> Array:
    """Where floating-point values are Inf or NaN."""
    return NOT_FINITE(x)[0]


def least_exponent(x: Array) -> Array:
    """The exponent of the smallest non-zero magnitude, or a huge one if there is none."""
    return LEAST_EXPONENT(x)[0]


def largest(x: Array, above: float = -math.inf) -> Array:
    """The largest finite magnitude among the values greater than `above`, as float64, or 0."""
    return LARGEST(x, above=above)[0]
