"""Tracking which elements an overflow damaged (made wrong), from one eager operator to the next.

An array with such elements has a byte of flags, its "marks", for every element. A `Rule` computes a
result's marks from the operands'. Traced code is analysed backwards, in `transform/passes/uses.py`.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu_emu.accuracy.overflows.pending import Claim, TrackedOverflow
from npu_emu.dispatch.observing import damage
from npu_emu.dispatch.observing.damage import Damage, has_no_weight

# Maps the operands' overflow flags to the result's, or to None if an overflowed element is used.
Rule = Callable[..., np.ndarray | None]

UNMARKED = np.zeros((), np.uint8)
# Overflow severity d (a `Damage`) sets the lowest d bits, so that `|` keeps the worst.
_DAMAGE_BITS = np.array([0b000, 0b001, 0b011, 0b111], np.uint8)
_UNABSORBED = np.uint8(1 << 3)  # No softmax has given this overflowed element a weight of 0.
_UNREAD = np.uint8(1 << 4)  # An _UNABSORBED element that no operator has yet passed on or dropped.
_SHIFTED = np.uint8(1 << 5)  # The element went through a subtraction, such as `x - max(x)`.

# For each overflow, the flag arrays in which an element is _UNREAD. They outlive the data arrays.
_unread: weakref.WeakKeyDictionary[TrackedOverflow, dict[int, np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


class Marks:
    """A flag byte for each element of one array: whether, and how, one overflow made it wrong."""

    def __init__(self, overflow: TrackedOverflow, shape: tuple[int, ...]) -> None:
        self.overflow, self.bits = overflow, np.zeros(shape, np.uint8)
        overflow.followers.add(self)

    def write(self, view: np.ndarray, bits: np.ndarray, must_be_read: bool = True) -> None:
        """Store `bits` in `view`, a part of `self.bits`. If `must_be_read`, the overflow counts as
        harmful until an operator has passed on or dropped the elements that it made wrong.
        """
        view[...] = bits | np.where(bits & _UNABSORBED, _UNREAD * must_be_read, UNMARKED)
        _unread.setdefault(self.overflow, {})[id(self.bits)] = self.bits
        _update(self.overflow)


def first_marks(claim: Claim) -> np.ndarray:
    """Per-element flags for the result that first overflowed, from the severities in `claim`."""
    return np.where(claim.damage, _DAMAGE_BITS[claim.damage] | _UNABSORBED, UNMARKED)


def apply(
    rule: Rule, operands: Sequence[Mapping[TrackedOverflow, np.ndarray]]
) -> dict[TrackedOverflow, np.ndarray]:
    """For each overflow, turn its per-element flags on the operands into those on the result."""
    results = {}
    for overflow in {overflow for operand in operands for overflow in operand}:
        marks = [operand.get(overflow, UNMARKED) for operand in operands]
        if not overflow.did_harm and any(bits.any() for bits in marks):
            with np.errstate(all="ignore"):
                result = rule(*marks)
            if result is None:
                overflow.did_harm = True
            else:
                results[overflow] = result
                _update(overflow)
    return results


def _update(overflow: TrackedOverflow) -> None:
    arrays = _unread.get(overflow, {}).items()
    _unread[overflow] = {key: bits for key, bits in arrays if (bits & _UNREAD).any()}
    overflow.is_dropped = not _unread[overflow]


def copied(bits: np.ndarray) -> np.ndarray:
    """Overflow flags for a copy of elements. The originals still await an operator's handling."""
    return np.asarray(bits & ~_UNREAD)


def read(bits: np.ndarray) -> np.ndarray:
    """Copy the overflow flags `bits`, and clear _UNREAD in the original: the caller takes over."""
    if bits is not UNMARKED:
        bits[...] = bits & ~_UNREAD
    return bits.copy()


def _exceeds(bits: np.ndarray, tolerated: np.ndarray | Damage) -> np.ndarray:
    return bits & _DAMAGE_BITS[Damage.RANGE] & ~_DAMAGE_BITS[tolerated] != 0


def _is_hidden_mask(bits: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    return is_hidden & ~_exceeds(bits, Damage.MASK)


def any_use(*marks: np.ndarray) -> None:
    """The default overflow-tracking rule: any overflowed element in an operand does harm (None)."""


def tolerating(tolerated: np.ndarray | Damage, *marks: np.ndarray) -> np.ndarray | None:
    """None (harm) if an operand's overflow is worse than `tolerated`. No element is discarded."""
    return None if any(_exceeds(bits, tolerated).any() for bits in marks) else UNMARKED


def pointwise(*marks: np.ndarray) -> np.ndarray:
    """Track overflow through an elementwise operator: the result gets all its operands' flags."""
    return functools.reduce(np.bitwise_or, map(read, marks))


def selection(
    condition: np.ndarray, chosen: np.ndarray, other: np.ndarray, *of_condition: np.ndarray
) -> np.ndarray:
    """Track overflow through `where`: the elements that it does not choose are discarded."""
    return np.where(condition, read(chosen), read(other))


def subtraction(*marks: np.ndarray) -> np.ndarray:
    """Track overflow through a subtraction, flagging it as perhaps a softmax's `x - max(x)`."""
    bits = pointwise(*marks)
    return np.where(bits, bits | _SHIFTED, UNMARKED)


def exponential(x: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Track overflow through `exp(x)`. As in a softmax, an overflowed mask (such as -1e9) is
    harmless if it has been through a subtraction and now gives 0.
    """
    bits = read(marks)
    return np.where(_is_hidden_mask(bits, has_no_weight(x)) & (bits & _SHIFTED != 0), 0, bits)


def comparison(operands: Sequence[np.ndarray], *marks: np.ndarray) -> np.ndarray | None:
    """Track overflow through a comparison or Inf/NaN test: None if harmful, else a clean result."""
    pairs = zip(map(damage.tolerated_by_comparison, operands), marks, strict=True)
    return None if any(_exceeds(bits, most).any() for most, bits in pairs) else UNMARKED


def replacement(x: np.ndarray, marks: np.ndarray) -> np.ndarray | None:
    """Track overflow through `nan_to_num(x)`, treated as a test for Inf and NaN and a `where`."""
    if comparison([x], np.where(np.isfinite(x), UNMARKED, marks)) is None:
        return None
    return np.where(np.isfinite(x), read(marks), UNMARKED)


def maximum(x: np.ndarray, axes: tuple[int, ...], marks: np.ndarray) -> np.ndarray | None:
    """Track overflow through `max`: only masks (like -1e9) far below the maximum are harmless."""
    return tolerating(has_no_weight(x, axes) * Damage.MASK.value, marks)


def softmax(x: np.ndarray, axis: int, is_logarithm: bool, marks: np.ndarray) -> np.ndarray:
    """Track overflow through (log-)softmax. An overflowed mask (such as -1e9) of weight 0 is
    harmless. Any other overflowed element spoils its whole row.
    """
    bits = read(marks)
    is_absorbed = _is_hidden_mask(bits, has_no_weight(x, axis))
    row = np.bitwise_or.reduce(np.where(is_absorbed, UNMARKED, bits), axis, keepdims=True)
    row = np.where(row, row | _DAMAGE_BITS[Damage.POLE] | _UNABSORBED, UNMARKED)
    return row | np.where(is_absorbed & is_logarithm, bits & ~_UNABSORBED, UNMARKED)


def _absorbing(
    is_ignored: np.ndarray, scores: np.ndarray, others: Sequence[np.ndarray]
) -> np.ndarray | None:
    is_used = _exceeds(read(scores), is_ignored * Damage.MASK.value).any()
    return None if is_used or any(bits.any() for bits in others) else UNMARKED


def attention(mask: np.ndarray, visible: np.ndarray, *marks: np.ndarray) -> np.ndarray | None:
    """Track overflow through attention: harmless only in entries of `mask` that get no weight."""
    is_ignored = damage.is_ignored_by_attention(mask, visible)
    return _absorbing(is_ignored, marks[3], marks[:3] + marks[4:])


def cross_entropy(
    scores: np.ndarray, labels: np.ndarray, marks: np.ndarray, *others: np.ndarray
) -> np.ndarray | None:
    """Track overflow through cross-entropy: harmless only in masked classes that no label names."""
    axis = min(scores.ndim - 1, 1)  # The axis of classes.
    is_ignored = damage.is_ignored_by_loss(np.moveaxis(scores, axis, -1), labels)
    return _absorbing(np.moveaxis(is_ignored, -1, axis), marks, others)
