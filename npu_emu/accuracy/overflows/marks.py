"""Following the elements that an overflow damaged forwards, from one eager operator to the next.

An array with such elements has a byte of flags, its "marks", for every element. A `Rule` computes a
result's marks from the operands'. Under `emulate`, `transform/passes/uses.py` works backwards.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu_emu.accuracy.overflows.pending import Claim, TrackedOverflow
from npu_emu.dispatch.observing import damage
from npu_emu.dispatch.observing.damage import Damage, has_no_weight

# From the marks of each operand to those of the result, or to None if a damaged element is used.
Rule = Callable[..., np.ndarray | None]

UNMARKED = np.zeros((), np.uint8)
# A `Damage` of value d sets the lowest d bits, so that `|` keeps the worst.
_DAMAGE_BITS = np.array([0b000, 0b001, 0b011, 0b111], np.uint8)
_UNABSORBED = np.uint8(1 << 3)  # No softmax has absorbed the element by giving it weight 0.
_UNREAD = np.uint8(1 << 4)  # It is unabsorbed, and no operator has propagated or dropped this copy.
_SHIFTED = np.uint8(1 << 5)  # The element went through a subtraction, such as `x - max(x)`.

# For each overflow, the arrays of marks with an _UNREAD element. They outlive the marked arrays.
_unread: weakref.WeakKeyDictionary[TrackedOverflow, dict[int, np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


class Marks:
    """A flag byte for each element of one array, saying how one overflow has damaged it."""

    def __init__(self, overflow: TrackedOverflow, shape: tuple[int, ...]) -> None:
        self.overflow, self.bits = overflow, np.zeros(shape, np.uint8)
        overflow.followers.add(self)

    def write(self, view: np.ndarray, bits: np.ndarray, must_be_read: bool = True) -> None:
        """Set a view of `self.bits`. If `must_be_read`, the overflow fails until that is read."""
        view[...] = bits | np.where(bits & _UNABSORBED, _UNREAD * must_be_read, UNMARKED)
        _unread.setdefault(self.overflow, {})[id(self.bits)] = self.bits
        _update(self.overflow)


def first_marks(claim: Claim) -> np.ndarray:
    """The flag bytes for the elements of the result in which a claimed overflow began."""
    return np.where(claim.damage, _DAMAGE_BITS[claim.damage] | _UNABSORBED, UNMARKED)


def apply(
    rule: Rule, operands: Sequence[Mapping[TrackedOverflow, np.ndarray]]
) -> dict[TrackedOverflow, np.ndarray]:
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


def _update(overflow: TrackedOverflow) -> None:
    arrays = _unread.get(overflow, {}).items()
    _unread[overflow] = {key: bits for key, bits in arrays if (bits & _UNREAD).any()}
    overflow.is_dropped = not _unread[overflow]


def copied(bits: np.ndarray) -> np.ndarray:
    """The marks for a copy of some elements. The originals stay unread, and so still pending."""
    return np.asarray(bits & ~_UNREAD)


def read(bits: np.ndarray) -> np.ndarray:
    """Return the marks `bits` and clear their unread flag in place: the caller takes them over."""
    if bits is not UNMARKED:
        bits[...] = bits & ~_UNREAD
    return bits.copy()


def _exceeds(bits: np.ndarray, tolerated: np.ndarray | Damage) -> np.ndarray:
    return bits & _DAMAGE_BITS[Damage.RANGE] & ~_DAMAGE_BITS[tolerated] != 0


def _is_hidden_mask(bits: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    return is_hidden & ~_exceeds(bits, Damage.MASK)


def any_use(*marks: np.ndarray) -> None:
    """The rule of most operators: any damaged element in an operand counts as used."""


def tolerating(tolerated: np.ndarray | Damage, *marks: np.ndarray) -> np.ndarray | None:
    """The rule of an operator that is unharmed by damage up to `tolerated`, but drops nothing."""
    return None if any(_exceeds(bits, tolerated).any() for bits in marks) else UNMARKED


def pointwise(*marks: np.ndarray) -> np.ndarray:
    """The rule of elementwise operators: a result element is damaged if an operand's is."""
    return functools.reduce(np.bitwise_or, map(read, marks))


def selection(
    condition: np.ndarray, chosen: np.ndarray, other: np.ndarray, *of_condition: np.ndarray
) -> np.ndarray:
    """The rule of `where`, which discards the elements that it does not choose."""
    return np.where(condition, read(chosen), read(other))


def subtraction(*marks: np.ndarray) -> np.ndarray:
    """The rule of subtraction: elementwise, and noted as perhaps a softmax's `x - max(x)`."""
    bits = pointwise(*marks)
    return np.where(bits, bits | _SHIFTED, UNMARKED)


def exponential(x: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The rule of `exp(x)`. A subtracted mask that gives 0 is dropped, as by a softmax."""
    bits = read(marks)
    return np.where(_is_hidden_mask(bits, has_no_weight(x)) & (bits & _SHIFTED != 0), 0, bits)


def comparison(operands: Sequence[np.ndarray], *marks: np.ndarray) -> np.ndarray | None:
    """The rule of comparisons and of tests for Inf or NaN, whose results carry no marks."""
    pairs = zip(map(damage.tolerated_by_comparison, operands), marks, strict=True)
    return None if any(_exceeds(bits, most).any() for most, bits in pairs) else UNMARKED


def replacement(x: np.ndarray, marks: np.ndarray) -> np.ndarray | None:
    """The rule of `nan_to_num(x)`, which is a test for Inf and NaN and a `where`."""
    if comparison([x], np.where(np.isfinite(x), UNMARKED, marks)) is None:
        return None
    return np.where(np.isfinite(x), read(marks), UNMARKED)


def maximum(x: np.ndarray, axes: tuple[int, ...], marks: np.ndarray) -> np.ndarray | None:
    """The rule of `max(x, axes)`, which tolerates overflowed masks far below the maximum."""
    return tolerating(has_no_weight(x, axes) * Damage.MASK.value, marks)


def softmax(x: np.ndarray, axis: int, is_logarithm: bool, marks: np.ndarray) -> np.ndarray:
    """The rule of (log-)softmax: masks of weight 0 are absorbed. Other damage fills its row."""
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
    """The rule of attention: its fourth operand, `mask`, may be damaged where it has no weight."""
    is_ignored = damage.is_ignored_by_attention(mask, visible)
    return _absorbing(is_ignored, marks[3], marks[:3] + marks[4:])


def cross_entropy(
    scores: np.ndarray, labels: np.ndarray, marks: np.ndarray, *others: np.ndarray
) -> np.ndarray | None:
    """The rule of cross-entropy: masked classes that no label names are absorbed."""
    axis = min(scores.ndim - 1, 1)  # The axis of classes.
    is_ignored = damage.is_ignored_by_loss(np.moveaxis(scores, axis, -1), labels)
    return _absorbing(np.moveaxis(is_ignored, -1, axis), marks, others)
