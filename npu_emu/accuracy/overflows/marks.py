"""Following spoilt elements forwards, from one eager operator to the next.

Each array that holds any has a byte of marks for every element. A `Rule` says what an operator
does with its operands' marks. Under `emulate`, `transform/passes/uses.py` does this job backwards.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu_emu.accuracy.overflows.pending import Claim, Overflow
from npu_emu.dispatch.observing.damage import (
    Damage,
    has_no_weight,
    is_ignored_by_attention,
    is_ignored_by_loss,
    tolerated_by_comparison,
)

# From the marks of each operand to those of the result, or to None if a spoilt element is used.
Rule = Callable[..., np.ndarray | None]

UNMARKED = np.zeros((), np.uint8)
# A damage of d sets the lowest d bits, so that `|` keeps the worst.
_DAMAGE_BITS = np.array([0b000, 0b001, 0b011, 0b111], np.uint8)
_UNTAKEN = np.uint8(1 << 3)  # No softmax has taken it.
_UNREAD = np.uint8(1 << 4)  # It is untaken, and no operator has carried this copy on or dropped it.
_SHIFTED = np.uint8(1 << 5)  # It has been through a subtraction, as in a softmax written out.

# For each overflow, the arrays of marks that have an unread element. They outlive their values.
_unread: weakref.WeakKeyDictionary[Overflow, dict[int, np.ndarray]] = weakref.WeakKeyDictionary()


class Marks:
    """The marks that one overflow has left on the elements of one piece of memory."""

    def __init__(self, overflow: Overflow, shape: tuple[int, ...]) -> None:
        self.overflow, self.bits = overflow, np.zeros(shape, np.uint8)
        overflow.followers.add(self)

    def write(self, view: np.ndarray, bits: np.ndarray, must_be_read: bool = True) -> None:
        """Set a view of `self.bits`. Unless a rule reads those marks later, the overflow fails."""
        view[...] = bits | np.where(bits & _UNTAKEN, _UNREAD * must_be_read, UNMARKED)
        _unread.setdefault(self.overflow, {})[id(self.bits)] = self.bits
        _update(self.overflow)


def first_marks(claim: Claim) -> np.ndarray:
    """The marks of the result in which an overflow began."""
    return np.where(claim.damage, _DAMAGE_BITS[claim.damage] | _UNTAKEN, UNMARKED)


def apply(
    rule: Rule, operands: Sequence[Mapping[Overflow, np.ndarray]]
) -> dict[Overflow, np.ndarray]:
    """Each overflow's marks on an operator's result, given views of those on its operands."""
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


def _update(overflow: Overflow) -> None:
    arrays = _unread.get(overflow, {}).items()
    _unread[overflow] = {key: bits for key, bits in arrays if (bits & _UNREAD).any()}
    overflow.is_dropped = not _unread[overflow]


def copied(bits: np.ndarray) -> np.ndarray:
    """The marks that a copy of some elements inherits. The originals still have to be read."""
    return np.asarray(bits & ~_UNREAD)


def read(bits: np.ndarray) -> np.ndarray:
    """The same, for an operator that accounts for all those elements."""
    if bits is not UNMARKED:
        bits[...] = bits & ~_UNREAD
    return bits.copy()


def _exceeds(bits: np.ndarray, tolerated: np.ndarray | Damage) -> np.ndarray:
    return bits & _DAMAGE_BITS[Damage.RANGE] & ~_DAMAGE_BITS[tolerated] != 0


def _is_hidden_mask(bits: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    return is_hidden & ~_exceeds(bits, Damage.MASK)


def any_use(*marks: np.ndarray) -> None:
    """The rule of most operators: whatever spoilt element they are given, they use."""


def tolerating(tolerated: np.ndarray | Damage, *marks: np.ndarray) -> np.ndarray | None:
    """The rule of an operator that does no harm up to some damage, but drops nothing."""
    return None if any(_exceeds(bits, tolerated).any() for bits in marks) else UNMARKED


def pointwise(*marks: np.ndarray) -> np.ndarray:
    """Each element of the result is spoilt if an operand's is."""
    return functools.reduce(np.bitwise_or, map(read, marks))


def selection(
    condition: np.ndarray, chosen: np.ndarray, other: np.ndarray, *of_condition: np.ndarray
) -> np.ndarray:
    """`where`, which discards what it does not choose."""
    return np.where(condition, read(chosen), read(other))


def subtraction(*marks: np.ndarray) -> np.ndarray:
    """As `pointwise`. It may be the shift of a softmax."""
    bits = pointwise(*marks)
    return np.where(bits, bits | _SHIFTED, UNMARKED)


def exponential(x: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """As `pointwise`, but after a subtraction it counts as a softmax written out."""
    bits = read(marks)
    return np.where(_is_hidden_mask(bits, has_no_weight(x)) & (bits & _SHIFTED != 0), 0, bits)


def comparison(operands: Sequence[np.ndarray], *marks: np.ndarray) -> np.ndarray | None:
    """A comparison, or a test for Inf or NaN."""
    pairs = zip(map(tolerated_by_comparison, operands), marks, strict=True)
    return None if any(_exceeds(bits, most).any() for most, bits in pairs) else UNMARKED


def replacement(x: np.ndarray, marks: np.ndarray) -> np.ndarray | None:
    """`nan_to_num`, which is a test for Inf and NaN and a `where`."""
    if comparison([x], np.where(np.isfinite(x), UNMARKED, marks)) is None:
        return None
    return np.where(np.isfinite(x), read(marks), UNMARKED)


def maximum(x: np.ndarray, axes: tuple[int, ...], marks: np.ndarray) -> np.ndarray | None:
    """The largest of each row, which a softmax written out starts with."""
    return tolerating(has_no_weight(x, axes) * Damage.MASK.value, marks)


def softmax(x: np.ndarray, axis: int, is_logarithm: bool, marks: np.ndarray) -> np.ndarray:
    """It takes the masks to which it gives no weight. Any other damage spoils the whole row."""
    bits = read(marks)
    is_taken = _is_hidden_mask(bits, has_no_weight(x, axis))
    row = np.bitwise_or.reduce(np.where(is_taken, UNMARKED, bits), axis, keepdims=True)
    row = np.where(row, row | _DAMAGE_BITS[Damage.POLE] | _UNTAKEN, UNMARKED)
    return row | np.where(is_taken & is_logarithm, bits & ~_UNTAKEN, UNMARKED)


def _taking(
    is_ignored: np.ndarray, scores: np.ndarray, others: Sequence[np.ndarray]
) -> np.ndarray | None:
    is_used = _exceeds(read(scores), is_ignored * Damage.MASK.value).any()
    return None if is_used or any(bits.any() for bits in others) else UNMARKED


def attention(mask: np.ndarray, visible: np.ndarray, *marks: np.ndarray) -> np.ndarray | None:
    """Attention's softmax takes its additive mask, which is the fourth operand."""
    return _taking(is_ignored_by_attention(mask, visible), marks[3], marks[:3] + marks[4:])


def cross_entropy(
    scores: np.ndarray, labels: np.ndarray, marks: np.ndarray, *others: np.ndarray
) -> np.ndarray | None:
    """It takes the masked classes that no label names. Classes are the second axis, or the only."""
    axis = min(scores.ndim - 1, 1)
    is_ignored = np.moveaxis(is_ignored_by_loss(np.moveaxis(scores, axis, -1), labels), -1, axis)
    return _taking(is_ignored, marks, others)
