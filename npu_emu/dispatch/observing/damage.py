"""Which elements an overflow has spoilt, and which uses of those do no harm.

A kernel marks each spoilt element of its result with a `Damage`. A front end then follows the
marks, and the overflow is excused if every use of every marked element tolerates its damage.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.machine import casts
from precision.formats.codes import format_of

MASK_LEVEL = -1e9
_NO_WEIGHT = -104.0  # Below this, exp gives 0 in float32.


class Damage(enum.IntEnum):
    """What has happened to an element. A use that tolerates one kind tolerates those before it."""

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


def has_no_weight(scores: Any, axes: int | Sequence[int] | None = None) -> Any:
    """Where a softmax along `axes` gives exactly 0. With None, the scores are shifted already.

    The scores are a NumPy or a JAX array, of float32 or wider.
    """
    top = 0.0 if axes is None else scores.max(axes, keepdims=True, initial=-jnp.inf)
    return scores - top < _NO_WEIGHT


def tolerated_by_comparison(x: Any) -> Any:
    """The worst damage that a comparison of each element tolerates.

    A test for Inf or NaN finds a pole as it would in exact arithmetic, unless saturation has
    hidden it. After an overflow of the range it decides otherwise, so the overflow has had effect.
    """
    is_finite = abs(x) < jnp.inf
    return Damage.POLE.value - is_finite.astype("int8")


def is_ignored_by_loss(scores: Any, labels: Any) -> Any:
    """Where a cross-entropy gives a class no weight, and no label names it. Classes come last."""
    return has_no_weight(scores, -1) & (labels[..., None] != np.arange(scores.shape[-1]))


def is_ignored_by_attention(mask: Any, visible: Any) -> Any:
    """Where no query gives an additive mask's element weight. Both broadcast to the scores."""
    numpy = mask.__array_namespace__()
    is_ignored = ~visible | has_no_weight(numpy.where(visible, mask, -np.inf), -1)
    shape = (1,) * (is_ignored.ndim - mask.ndim) + mask.shape
    spread = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return is_ignored.all(spread).reshape(mask.shape)
