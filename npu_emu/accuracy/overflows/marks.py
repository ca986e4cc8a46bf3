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

# Maps operands' per-element overflow flags to the result's, or to None if an overflow did harm.
Rule = Callable[..., np.ndarray | None]

UNMARKED = np.zeros((), np.uint8)
# An element's overflow severity d, 0 to 3, is stored as d low bits, so that `|` keeps the worst.
_DAMAGE_BITS = np.array([0b000, 0b001, 0b011, 0b111], np.uint8)
_UNABSORBED = np.uint8(1 << 3)  # Flag: the element overflowed, and no softmax has zeroed it yet.
_UNREAD = np.uint8(1 << 4)  # No operator has yet read this overflowed, still harmful element.
_SHIFTED = np.uint8(1 << 5)  # Flag: the overflowed element was in a subtraction, as `x - max(x)`.

# Per overflow, the flag arrays with an overflowed element not yet read. They outlive the data.
_unread: weakref.WeakKeyDictionary[TrackedOverflow, dict[int, np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


class Marks:
    """A flag byte for each element of an array: whether, and how, a given overflow spoilt it."""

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
    """Per-element overflow flags for the result where an overflow began, from `claim.damage`."""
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
    """Overflow flags `bits` for a copy of the data. Only the original stays flagged as unread."""
    return np.asarray(bits & ~_UNREAD)


def read(bits: np.ndarray) -> np.ndarray:
    """Note in per-element overflow flags `bits` that an operator has read them; return a copy."""
    if bits is not UNMARKED:
        bits[...] = bits & ~_UNREAD
    return bits.copy()


def _exceeds(bits: np.ndarray, tolerated: np.ndarray | Damage) -> np.ndarray:
    return bits & _DAMAGE_BITS[Damage.RANGE] & ~_DAMAGE_BITS[tolerated] != 0


def _is_hidden_mask(bits: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    return is_hidden & ~_exceeds(bits, Damage.MASK)


def any_use(*marks: np.ndarray) -> None:
    """Default overflow-tracking rule: return None, meaning any overflowed operand does harm."""


def tolerating(tolerated: np.ndarray | Damage, *marks: np.ndarray) -> np.ndarray | None:
    """Clear overflow flags for a result, or None if any operand's flag exceeds `tolerated`."""
    return None if any(_exceeds(bits, tolerated).any() for bits in marks) else UNMARKED


def pointwise(*marks: np.ndarray) -> np.ndarray:
    """OR together `marks`, each operand's per-element overflow flags, for an elementwise result."""
    return functools.reduce(np.bitwise_or, map(read, marks))


def selection(
    condition: np.ndarray, chosen: np.ndarray, other: np.ndarray, *of_condition: np.ndarray
) -> np.ndarray:
    """The per-element overflow flags of a `where`'s result, from those of its two branches."""
    return np.where(condition, read(chosen), read(other))


def subtraction(*marks: np.ndarray) -> np.ndarray:
    """Merge the operands' overflow flags, and note that this may be a softmax's `x - max(x)`."""
    bits = pointwise(*marks)
    return np.where(bits, bits | _SHIFTED, UNMARKED)


def exponential(x: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Track overflow through `exp(x)`. As in a softmax, an overflowed mask (such as -1e9) is
    harmless if it has been through a subtraction and now gives 0.
    """
    bits = read(marks)
    return np.where(_is_hidden_mask(bits, has_no_weight(x)) & (bits & _SHIFTED != 0), 0, bits)


def comparison(operands: Sequence[np.ndarray], *marks: np.ndarray) -> np.ndarray | None:
    """The per-element overflow flags of a comparison or Inf/NaN test, given operand flags `marks`:
    all clear, or None if an overflow may have changed the answer.
    """
    pairs = zip(map(damage.tolerated_by_comparison, operands), marks, strict=True)
    return None if any(_exceeds(bits, most).any() for most, bits in pairs) else UNMARKED


def replacement(x: np.ndarray, marks: np.ndarray) -> np.ndarray | None:
    """Update `marks`, flags on overflowed elements, for `nan_to_num(x)` as `isfinite` + `where`."""
    if comparison([x], np.where(np.isfinite(x), UNMARKED, marks)) is None:
        return None
    return np.where(np.isfinite(x), read(marks), UNMARKED)


def maximum(x: np.ndarray, axes: tuple[int, ...], marks: np.ndarray) -> np.ndarray | None:
    """Track overflow through `max`: it is harmless only in a mask (-1e9) far below the maximum."""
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
    """Attention's per-element overflow flags; None (harm) unless only ignored `mask` overflowed."""
    is_ignored = damage.is_ignored_by_attention(mask, visible)
    return _absorbing(is_ignored, marks[3], marks[:3] + marks[4:])


def cross_entropy(
    scores: np.ndarray, labels: np.ndarray, marks: np.ndarray, *others: np.ndarray
) -> np.ndarray | None:
    """Update `marks`, flags on overflowed scores. Harmless: masked classes that no label names."""
    axis = min(scores.ndim - 1, 1)  # The axis of classes.
    is_ignored = damage.is_ignored_by_loss(np.moveaxis(scores, axis, -1), labels)
    return _absorbing(np.moveaxis(is_ignored, -1, axis), marks, others)
