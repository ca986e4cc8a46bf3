"""How an overflow has damaged an element, and which uses of such elements do no harm.

A kernel gives each element of its result a `Damage`, which a front end then follows. The overflow
is harmless if every use tolerates it. A "mask" is a finite stand-in for -Inf, such as -1e9.
"""

import enum

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.machine import casts
from precision.formats.codes import format_of
from precision.tolerances import Values

MASK_LEVEL = -1e9
_NO_WEIGHT = -104.0  # Below this, exp gives 0 in float32.


class Damage(enum.IntEnum):
    """What an overflow did to an element, mildest first. Tolerating one tolerates milder ones."""

    NONE = 0
    MASK = 1  # A finite stand-in for -Inf has overflowed downwards.
    POLE = 2  # Exact arithmetic has no finite result either, as for log(0) or 0 / 0.
    RANGE = 3  # The exact result is finite, and beyond the format.


def mask_level(x: Array) -> float:
    """The greatest finite stand-in for -Inf in an array: -1e9, or its dtype's minimum."""
    has_masks = jnp.issubdtype(x.dtype, jnp.floating) and format_of(x).bits >= 16
    return max(MASK_LEVEL, -format_of(x).max) if has_masks else -np.inf


def is_mask_value(x: Array) -> Array:
    """Where an array has a finite stand-in for -Inf."""
    if (level := mask_level(x)) == -np.inf:
        return jnp.zeros(x.shape, bool)
    values = casts.carrier(x)
    return (values <= level) & jnp.isfinite(values)


def has_no_weight(scores: Values, axes: int | tuple[int, ...] | None = None) -> Values:
    """Where a softmax along `axes` gives exactly 0. The scores are float32 or wider.

    With no `axes`, the scores' maximum has been subtracted already.
    """
    top = 0.0 if axes is None else scores.max(axes, keepdims=True, initial=-jnp.inf)
    return scores - top < _NO_WEIGHT


def tolerated_by_comparison(x: Values) -> Values:
    """The worst `Damage` that a comparison tolerates, for each element of its operand `x`.

    A test for Inf or NaN finds a pole as exact arithmetic would, unless saturation made it finite.
    RANGE is never tolerated: there the test's answer differs from that of exact arithmetic.
    """
    is_finite = abs(x) < jnp.inf
    return Damage.POLE.value - is_finite.astype("int8")


def is_ignored_by_loss(scores: Values, labels: Values) -> Values:
    """Where a cross-entropy gives a class no weight, and no label names it. Classes come last."""
    return has_no_weight(scores, -1) & (labels[..., None] != np.arange(scores.shape[-1]))


def is_ignored_by_attention(mask: Values, visible: Values) -> Values:
    """Where no query gives an additive `mask` weight. It and `visible` broadcast to the scores."""
    numpy = mask.__array_namespace__()
    is_ignored = ~visible | has_no_weight(numpy.where(visible, mask, -np.inf), -1)
    shape = (1,) * (is_ignored.ndim - mask.ndim) + mask.shape
    spread = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return is_ignored.all(spread).reshape(mask.shape)
