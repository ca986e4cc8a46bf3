"""Range events (overflow, NaN, underflow), and tallies: int32s that count them for each element."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine.instruction import Instruction

_TALLY_BITS = 7  # The width of each kind's field in a tally.
MOST_TALLIED = (1 << _TALLY_BITS) - 1
_MOST_SHAPES_TESTED = 4  # With more tallies, testing each for zeros is too slow to compile.


class Masks(NamedTuple):
    """The elements that had each kind of event in one step, or False for none.

    `fresh_nan` is the part of `invalid` that finite operands gave.
    """

    overflow: Any = False
    invalid: Any = False
    underflow: Any = False
    fresh_nan: Any = False

    def wanted(self, counting: bool, flagging: bool) -> list[Any]:
        """A list: each element's tally if `counting`, then the flag's mask if `flagging`."""
        tally = [self._tally()] if counting else []
        return [*tally, self.overflow | self.invalid] if flagging else tally

    def _tally(self) -> Any:
        marked = ((kind, mask) for kind, mask in enumerate(self) if mask is not False)
        fields = (mask.astype(np.int32) << kind * _TALLY_BITS for kind, mask in marked)
        return functools.reduce(operator.or_, fields)


EVENT_KINDS = Masks._fields
COUNTS = ((len(EVENT_KINDS),), np.dtype(np.int32))  # The shape and dtype of a kernel's counts.


class Events(NamedTuple):
    """A kernel's range events so far. What nobody asked for is None, and is not computed."""

    counts: Any  # In the order of `EVENT_KINDS`.
    flag: Any  # Whether any step overflowed or made a NaN.

    @classmethod
    def none_yet(cls, counting: bool, flagging: bool) -> "Events":
        """A kernel's starting state: zero counts if `counting`, a lowered flag if `flagging`."""
        return cls(np.zeros(*COUNTS) if counting else None, np.False_ if flagging else None)


def count_in(tally: Any, kind: str) -> Any:
    """How many events of one of `EVENT_KINDS` each element of a tally has had."""
    return tally >> EVENT_KINDS.index(kind) * _TALLY_BITS & MOST_TALLIED


def _counted(*tallies: Array) -> Sequence[Array]:
    """The total of each kind of event in the tallies. A quick test skips the usual all-zeros."""

    def count() -> Array:
        joined = jnp.concatenate([tally.ravel() for tally in tallies])
        fields = [count_in(joined, kind) for kind in EVENT_KINDS]
        zeros = [np.int32(0)] * len(fields)
        return jnp.stack(lax.reduce(fields, zeros, lambda a, b: list(map(operator.add, a, b)), [0]))

    if len(tallies) > _MOST_SHAPES_TESTED:
        return [count()]
    some = sum(tally.astype(jnp.float32).max(initial=0.0) for tally in tallies) > 0
    return [lax.cond(some, count, lambda: jnp.zeros(*COUNTS))]


COUNT = Instruction("count", _counted, lambda *_: [COUNTS])  # Totals each kind of event in tallies.
