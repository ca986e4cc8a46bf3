"""What every kernel shares: the chip, its overflow mode, and the count of range events."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from precision.chips import Chip
from precision.formats import FLOAT32, Format
from precision.modes import Rounding
from precision.rounding import round_float

# The last is the part of "invalid" that finite operands gave.
EVENT_KINDS = ("overflow", "invalid", "underflow", "fresh_nan")
_TALLY_BITS = 7  # Each element counts its kinds of event in one integer.
_MOST_TALLIED = (1 << _TALLY_BITS) - 1
_MOST_SHAPES_TESTED = 4  # A tree has a shape for each level, and each test is slow to compile.


class Events(NamedTuple):
    """A kernel's range events so far. What nobody asked for is None, and is not computed."""

    counts: Array | None  # In the order of `EVENT_KINDS`.
    flag: Array | None  # Whether any step overflowed or made a NaN.

    @classmethod
    def none_yet(cls, counting: bool, flagging: bool) -> "Events":
        """The events of a kernel that has not started."""
        counts = jnp.zeros(len(EVENT_KINDS), jnp.int32)
        return cls(counts if counting else None, jnp.array(False) if flagging else None)


class Variation(NamedTuple):
    """One legal way to round differently: a seed, and whether sums round after every term."""

    seed: Array
    sequential: bool

    def order(self, length: int) -> Array:
        """A permutation of a sum's terms."""
        return jnp.argsort(self._hashed(jnp.arange(length, dtype=jnp.uint64)))

    def choice(self, count: int, question: int) -> Array:
        """One of `range(count)`. Each question has an answer of its own."""
        return (self._hashed(jnp.uint64(2**63 + question)) % count).astype(jnp.int64)

    def nudged(self, x: Array, format: Format) -> Array:
        """Float64 values moved by up to half a last place, so that they may round the other way."""
        noise = (self._hashed(lax.bitcast_convert_type(x, jnp.uint64)) >> 40) / 2.0**23 - 1
        return x * (1 + noise * 2.0 ** -(format.fraction_bits + 1))

    def _hashed(self, x: Array) -> Array:
        # SplitMix64's mixing. `jax.random` would take longer to compile than the kernel.
        x += (self.seed.astype(jnp.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> 31)


class Machine:
    """A chip in one overflow mode, for as long as one kernel is being traced."""

    def __init__(
        self, chip: Chip, saturation: bool, events: Events, variation: Variation | None = None
    ) -> None:
        self.chip, self.variation = chip, variation
        self.saturation = saturation
        self._counts, self._flag = events
        self.counting, self.flagging = self._counts is not None, self._flag is not None
        # Masks of one shape are joined before they are reduced, for a reduction costs far more.
        self._masks: dict[tuple[int, ...], Any] = {}
        self._tallies: dict[tuple[int, ...], list[Array]] = {}

    @property
    def events(self) -> Events:
        """The events so far."""
        while self._masks and self._flag is not None:
            self._flag |= jnp.any(self._masks.popitem()[1])
        if self._tallies and self._counts is not None:
            self._counts += _counted(self.tallies)
            self._tallies = {}
        return Events(self._counts, self._flag)

    @property
    def tallies(self) -> list[Array]:
        """Each element's events since `events` was last read, packed for `count_in`.

        They have the shapes of the steps that ran. Steps inside loops and branches are left out.
        """
        return [
            functools.reduce(operator.add, tallies[start : start + _MOST_TALLIED])
            for tallies in self._tallies.values()
            for start in range(0, len(tallies), _MOST_TALLIED)
        ]

    def note(
        self,
        overflow: Any = False,
        invalid: Any = False,
        underflow: Any = False,
        fresh_nan: Any = False,
    ) -> None:
        """Record the elements that these masks mark."""
        if self._counts is not None:
            masks = (overflow, invalid, underflow, fresh_nan)
            for kind, mask in enumerate(masks):
                if mask is not False:
                    tally = mask.astype(jnp.int32) << kind * _TALLY_BITS
                    self._tallies.setdefault(mask.shape, []).append(tally)
        self.raise_flag(overflow | invalid)

    def raise_flag(self, mask: Any) -> None:
        """Raise the overflow flag if any element is marked."""
        if self.flagging and mask is not False:
            self._masks[mask.shape] = self._masks.get(mask.shape, False) | mask

    def count_if(self, suspect: Array | bool, steps: Callable[["Machine"], object]) -> None:
        """Count the events of steps that ran on a `silent` machine, by running them again."""

        def again() -> Array | None:
            steps(inner := Machine(self.chip, self.saturation, Events.none_yet(True, False)))
            return inner.events.counts

        if self._counts is not None:
            self._counts += lax.cond(suspect, again, lambda: Events.none_yet(True, False).counts)

    @property
    def silent(self) -> "Machine":
        """The same machine, for steps whose caller has a cheaper way to their events."""
        return Machine(self.chip, self.saturation, Events(None, None), self.variation)

    def saturates(self, format: Format) -> bool:
        """Whether results in `format` saturate."""
        return self.saturation and self.chip.saturates(format)

    def convert(
        self,
        x: Array,
        format: Format,
        rounding: Rounding = Rounding.NEAREST_EVEN,
        *,
        saturate: bool | None = None,
        source: Format = FLOAT32,
    ) -> Array:
        """Round a carrier to `format`. `saturate` overrides the overflow mode."""
        saturate = self.saturates(format) if saturate is None else saturate
        rounded = round_float(x, format, rounding, saturate, source)
        self.note(overflow=rounded.overflow, underflow=rounded.underflow)
        return rounded.value

    def finish(
        self, exact: Array, operands: Sequence[Array], format: Format, saturate: bool | None = None
    ) -> Array:
        """Round the float64 result of one arithmetic step on `operands`."""
        if self.counting or self.flagging:
            finite = functools.reduce(operator.and_, map(jnp.isfinite, operands))
            any_nan = functools.reduce(operator.or_, map(jnp.isnan, operands))
            is_nan = jnp.isnan(exact)
            self.note(jnp.isinf(exact) & finite, is_nan & ~any_nan, fresh_nan=is_nan & finite)
        return self.convert(exact, format, saturate=saturate)

    def scan(
        self, body: Callable[..., tuple[Any, Any]], carry: Any, xs: Any, **options: Any
    ) -> Any:
        """`lax.scan` over `body(machine, carry, x)`, keeping its events."""

        def counted(state: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
            inner = Machine(self.chip, self.saturation, state[1], self.variation)
            new_carry, y = body(inner, state[0], x)
            return (new_carry, inner.events), y

        (carry, events), ys = lax.scan(counted, (carry, self.events), xs, **options)
        self._counts, self._flag = events
        return carry, ys

    def cond(self, condition: Array, *branches: Callable[["Machine"], Array]) -> Array:
        """`lax.cond` between two functions of a machine, keeping their events."""
        before = self.events

        def counted(branch: Callable[[Machine], Array]) -> tuple[Array, Events]:
            inner = Machine(self.chip, self.saturation, before, self.variation)
            return branch(inner), inner.events

        result, events = lax.cond(condition, *(functools.partial(counted, x) for x in branches))
        self._counts, self._flag = events
        return result

    def map(self, body: Callable[..., Any], xs: Any) -> Any:
        """`lax.map` over `body(machine, x)`, keeping its events."""
        return self.scan(lambda machine, _, x: (None, body(machine, x)), None, xs)[1]

    def vmap(self, body: Callable[..., Any], in_axes: Sequence[int | None], *args: Array) -> Any:
        """`jax.vmap` over `body(machine, *args)`, keeping its events."""

        def counted(*args: Array) -> tuple[Any, Events]:
            inner = Machine(
                self.chip,
                self.saturation,
                Events.none_yet(self.counting, self.flagging),
                self.variation,
            )
            return body(inner, *args), inner.events

        results, (counts, flags) = jax.vmap(counted, tuple(in_axes))(*args)
        if counts is not None and self._counts is not None:
            self._counts += jnp.sum(counts, axis=0, dtype=jnp.int32)
        self.raise_flag(flags)
        return results


def count_in(tally: Array, kind: str) -> Array:
    """How many events of one of `EVENT_KINDS` each element of a tally has had."""
    return tally >> EVENT_KINDS.index(kind) * _TALLY_BITS & _MOST_TALLIED


def _counted(totals: Sequence[Array]) -> Array:
    """The counts in some tallies. Most have none, which one quick reduction shows."""
    kinds = EVENT_KINDS

    def count() -> Array:
        joined = jnp.concatenate([total.ravel() for total in totals])
        fields = [count_in(joined, kind) for kind in kinds]
        zeros = [np.int32(0)] * len(kinds)
        return jnp.stack(lax.reduce(fields, zeros, lambda a, b: list(map(operator.add, a, b)), [0]))

    if len(totals) > _MOST_SHAPES_TESTED:
        return count()
    some = sum(total.astype(jnp.float32).max(initial=0.0) for total in totals) > 0
    return lax.cond(some, count, lambda: jnp.zeros(len(kinds), jnp.int32))
