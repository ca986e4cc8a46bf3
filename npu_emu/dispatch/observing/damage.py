"""The kinds of overflow (`Damage`) that an element can have, and the uses in which they do no harm.

A kernel labels each element of its result, and the report follows the elements to their uses. An
overflow that every use tolerates is harmless. A "mask" is a finite stand-in for -Inf, such as -1e9.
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
    """Kinds of overflow, mildest first. An operator unharmed by one is unharmed by milder ones."""

    NONE = 0
    MASK = 1  # A finite stand-in for -Inf, such as an attention mask's -1e9, overflowed downwards.
    POLE = 2  # Exact arithmetic has no finite result either, as for log(0) or 0 / 0.
    RANGE = 3  # The exact result is finite, but too large for the format.


def mask_level(x: Array) -> float:
    """The value at or below which `x` counts as a mask's -Inf: max(-1e9, the dtype's minimum)."""
    has_masks = jnp.issubdtype(x.dtype, jnp.floating) and format_of(x).bits >= 16
    return max(MASK_LEVEL, -format_of(x).max) if has_masks else -np.inf


def is_mask_value(x: Array) -> Array:
    """Which elements are finite stand-ins for -Inf, such as an attention mask's -1e9."""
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
    """For each element of `x`, the worst kind of overflow that leaves a comparison's answer right.

    A test for Inf or NaN is right about `Damage.POLE`, such as log(0), unless saturation made it
    finite, and never about `Damage.RANGE`, a finite exact result too large for the format.
    """
    is_finite = abs(x) < jnp.inf
    return Damage.POLE.value - is_finite.astype("int8")


def is_ignored_by_loss(scores: Values, labels: Values) -> Values:
    """Mask of the logits (classes last) with negligible softmax weight that are not the label."""
    return has_no_weight(scores, -1) & (labels[..., None] != np.arange(scores.shape[-1]))


def is_ignored_by_attention(mask: Values, visible: Values) -> Values:
    """Elements of an additive `mask` that no query attends to. Both arrays broadcast to scores."""
    numpy = mask.__array_namespace__()
    is_ignored = ~visible | has_no_weight(numpy.where(visible, mask, -np.inf), -1)
    shape = (1,) * (is_ignored.ndim - mask.ndim) + mask.shape
    spread = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return is_ignored.all(spread).reshape(mask.shape)
