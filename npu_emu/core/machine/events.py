"""Counting overflows, new NaNs and underflows. A tally packs an element's counts in an int32."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine.instruction import Instruction

_TALLY_BITS = 7  # The bits for each count (overflows, NaNs, ...) in an element's packed int32.
MOST_TALLIED = (1 << _TALLY_BITS) - 1
# Beyond this many arrays of overflow counts, a test for "all zero" compiles too slowly.
_MOST_SHAPES_TESTED = 4


class Masks(NamedTuple):
    """The elements that overflowed, became NaN or underflowed in one operation. False means none.

    `invalid` marks the new NaNs, and `fresh_nan` those of them that came from finite operands.
    """

    overflow: Any = False
    invalid: Any = False
    underflow: Any = False
    fresh_nan: Any = False

    def wanted(self, counting: bool, flagging: bool) -> list[Any]:
        """List these masks packed as int32s if `counting`, and overflow-or-NaN if `flagging`."""
        tally = [self._tally()] if counting else []
        return [*tally, self.overflow | self.invalid] if flagging else tally

    def _tally(self) -> Any:
        marked = ((kind, mask) for kind, mask in enumerate(self) if mask is not False)
        fields = (mask.astype(np.int32) << kind * _TALLY_BITS for kind, mask in marked)
        return functools.reduce(operator.or_, fields)


EVENT_KINDS = Masks._fields
COUNTS = ((len(EVENT_KINDS),), np.dtype(np.int32))  # Shape, dtype of overflow/NaN/underflow counts.


class Events(NamedTuple):
    """A kernel's overflow, NaN and underflow counts, and overflow flag, each None if unwanted."""

    counts: Any  # One total per kind of event (overflow, NaN, underflow), in `EVENT_KINDS` order.
    flag: Any  # Whether any operation overflowed or made a NaN.

    @classmethod
    def none_yet(cls, counting: bool, flagging: bool) -> "Events":
        """An empty record: zero overflow counts if `counting`, and a clear flag if `flagging`."""
        return cls(np.zeros(*COUNTS) if counting else None, np.False_ if flagging else None)


def count_in(tally: Any, kind: str) -> Any:
    """Extract the count of `kind` ("overflow", say), a bit field of each int32 in `tally`."""
    return tally >> EVENT_KINDS.index(kind) * _TALLY_BITS & MOST_TALLIED


def _counted(*tallies: Array) -> Sequence[Array]:
    """Total the overflows, NaNs and underflows packed in `tallies`, unless a test finds all 0."""

    def count() -> Array:
        joined = jnp.concatenate([tally.ravel() for tally in tallies])
        fields = [count_in(joined, kind) for kind in EVENT_KINDS]
        zeros = [np.int32(0)] * len(fields)
        return jnp.stack(lax.reduce(fields, zeros, lambda a, b: list(map(operator.add, a, b)), [0]))

    if len(tallies) > _MOST_SHAPES_TESTED:
        return [count()]
    some = sum(tally.astype(jnp.float32).max(initial=0.0) for tally in tallies) > 0
    return [lax.cond(some, count, lambda: jnp.zeros(*COUNTS))]


# Totals the overflows, new NaNs and underflows that are packed in an int32 for each element.
COUNT = Instruction("count", _counted, lambda *_: [COUNTS])
