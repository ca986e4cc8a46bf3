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
_MOST_SHAPES_TESTED = 4  # With more arrays of counts, testing each for zeros compiles too slowly.


class Masks(NamedTuple):
    """The elements that overflowed, became NaN or underflowed in one operation. False means none.

    `fresh_nan` is the part of `invalid` that finite operands gave.
    """

    overflow: Any = False
    invalid: Any = False
    underflow: Any = False
    fresh_nan: Any = False

    def wanted(self, counting: bool, flagging: bool) -> list[Any]:
        """Packed counts per element if `counting`, then an overflow-or-NaN mask if `flagging`."""
        tally = [self._tally()] if counting else []
        return [*tally, self.overflow | self.invalid] if flagging else tally

    def _tally(self) -> Any:
        marked = ((kind, mask) for kind, mask in enumerate(self) if mask is not False)
        fields = (mask.astype(np.int32) << kind * _TALLY_BITS for kind, mask in marked)
        return functools.reduce(operator.or_, fields)


EVENT_KINDS = Masks._fields
COUNTS = ((len(EVENT_KINDS),), np.dtype(np.int32))  # Shape and dtype of the totals, one per kind.


class Events(NamedTuple):
    """A kernel's overflow, NaN and underflow counts, and overflow flag, each None if unwanted."""

    counts: Any  # In the order of `EVENT_KINDS`.
    flag: Any  # Whether any operation overflowed or made a NaN.

    @classmethod
    def none_yet(cls, counting: bool, flagging: bool) -> "Events":
        """Zero counts if `counting`, and a clear overflow flag if `flagging`. Otherwise None."""
        return cls(np.zeros(*COUNTS) if counting else None, np.False_ if flagging else None)


def count_in(tally: Any, kind: str) -> Any:
    """Unpack one `kind` of count, such as "overflow", from each int32 of `tally`."""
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


COUNT = Instruction("count", _counted, lambda *_: [COUNTS])  # Totals per-element packed counts.
