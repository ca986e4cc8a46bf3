"""What every kernel shares: the chip, its overflow mode, and the count of range events."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine.events import COUNT, COUNTS, MOST_TALLIED, Events, Masks
from npu_emu.core.machine.instruction import ZEROS_UNLESS, Instruction, Type
from npu_emu.core.machine.step import STEP, Step
from precision.chips import Chip
from precision.formats import FLOAT32, Format
from precision.modes import Rounding


class Variation(NamedTuple):
    """One sample of a rounding band: its random seed, and whether sums round after every term."""

    seed: Array
    sequential: bool

    def order(self, length: int) -> Array:
        """A random permutation of `range(length)`, for the terms of a sum."""
        return jnp.argsort(self._hashed(jnp.arange(length, dtype=jnp.uint64)))

    def choice(self, count: int, question: int) -> Array:
        """A random index below `count`. Each number `question` gives an independent draw."""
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


class Mode(NamedTuple):
    """All of a `Machine` that holds no array, and so can be an instruction's parameter."""

    chip: Chip
    saturation: bool
    counting: bool
    flagging: bool

    @property
    def no_events(self) -> Events:
        """Zero counts and a lowered flag, each None if this mode does not keep it."""
        return Events.none_yet(self.counting, self.flagging)


class Machine:
    """A chip in one overflow mode. It collects a kernel's range events while that is traced."""

    def __init__(
        self, chip: Chip, saturation: bool, events: Events, variation: Variation | None = None
    ) -> None:
        self.chip, self.variation = chip, variation
        self.saturation = saturation
        self._counts, self._flag = events
        self.counting, self.flagging = self._counts is not None, self._flag is not None
        self._latest: tuple[object, object] = None, None  # The last step's value, and its format.
        # Masks of one shape are joined before they are reduced, for a reduction costs far more.
        self._masks: dict[tuple[int, ...], Array] = {}
        self._tallies: dict[tuple[int, ...], list[Array]] = {}

    @property
    def events(self) -> Events:
        """The counts of range events and the overflow flag, over all the steps traced so far."""
        while self._masks and self._flag is not None:
            self._flag = jnp.any(self._masks.popitem()[1]) | self._flag
        if self._tallies and self._counts is not None:
            self._count(COUNT(*self.tallies)[0])
            self._tallies = {}
        return Events(self._counts, self._flag)

    @property
    def tallies(self) -> list[Array]:
        """Each element's events since `events` was last read, packed for `count_in`.

        They have the shapes of the steps that ran. Steps inside loops and branches are left out.
        """
        return [
            functools.reduce(operator.add, tallies[start : start + MOST_TALLIED])
            for tallies in self._tallies.values()
            for start in range(0, len(tallies), MOST_TALLIED)
        ]

    def note(self, **kinds: Array) -> None:
        """Record range events from masks of one shape. The keywords are the fields of `Masks`."""
        self._record(Masks(**kinds).wanted(self.counting, self.flagging))

    def _record(self, events: Sequence[Array]) -> None:
        """Keep a step's `events`, which are its tally if counting, then its mask if flagging."""
        if self.counting:
            self._tallies.setdefault(events[0].shape, []).append(events[0])
        if self.flagging:
            self.raise_flag(events[-1])

    def _count(self, counts: Array) -> None:
        self._counts = counts + self._counts

    def raise_flag(self, mask: Any) -> None:
        """Raise the overflow flag if any element is marked."""
        if self.flagging and mask is not False:
            earlier = self._masks.get(mask.shape)
            self._masks[mask.shape] = mask if earlier is None else earlier | mask

    def count_if(
        self, suspect: Array | bool, steps: Callable[..., object], *operands: Array | bool
    ) -> None:
        """If `suspect`, count the range events of `steps` that ran uncounted, by rerunning them.

        `steps(machine, *operands)` may close over no traced array.
        """
        chip, saturation = self.chip, self.saturation

        def again(*operands: Array) -> list[Array]:
            steps(inner := Machine(chip, saturation, Events.none_yet(True, False)), *operands)
            return [inner.events.counts]

        if self._counts is not None:
            self._count(ZEROS_UNLESS(suspect, *operands, function=again, types=(COUNTS,))[0])

    def with_events(self, events: Events) -> "Machine":
        """A machine like this one, which starts from `events` and keeps its own account of them."""
        return Machine(self.chip, self.saturation, events, self.variation)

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
        """Round a float32 or float64 array to `format`. `saturate` overrides the overflow mode."""
        return self.step(None, format, x, saturate=saturate, rounding=rounding, source=source)

    def finish(
        self, exact: Array, operands: Sequence[Array], format: Format, saturate: bool | None = None
    ) -> Array:
        """Round the float64 result of one arithmetic step on `operands`."""
        sources = operands if self.counting or self.flagging else ()
        return self.step(None, format, exact, *sources, saturate=saturate)

    def step(
        self,
        function: str | None,
        format: Format,
        *operands: Array,
        saturate: bool | None = None,
        **rounding: Any,
    ) -> Array:
        """Apply `function`, if any, round to `format`, and record the range events. See `Step`."""
        saturate = self.saturates(format) if saturate is None else saturate
        step = Step(function, format, saturate, self.counting, self.flagging, **rounding)
        latest, how = self._latest
        only_rounds_latest = function is None and len(operands) == 1 and operands[0] is latest
        if only_rounds_latest and how == (format, saturate):
            return operands[0]  # The value has just been rounded in this very way.
        value, *events = STEP(*operands, step=step)
        self._latest = value, (format, saturate)
        self._record(events)
        return value

    def run(self, loop: "Loop", *operands: Array, **params: object) -> Array:
        """Run a `Loop` instruction, and record the range events of the steps in it."""
        if self.variation:
            return loop.function(self, *operands, **params)
        mode = Mode(self.chip, self.saturation, self.counting, self.flagging)
        value, *events = loop(*operands, mode=mode, **params)
        if self._counts is not None:
            self._count(events[0])
        if self.flagging:
            self.raise_flag(events[-1])
        return value

    def scan(
        self, body: Callable[..., tuple[object, object]], carry: object, xs: object, **options: Any
    ) -> Any:
        """`lax.scan` over `body(machine, carry, x)`, keeping its events."""

        def counted(state: tuple[object, Events], x: object) -> tuple[Any, object]:
            inner = self.with_events(state[1])
            new_carry, y = body(inner, state[0], x)
            return (new_carry, inner.events), y

        (carry, events), ys = lax.scan(counted, (carry, self.events), xs, **options)
        self._counts, self._flag = events
        return carry, ys

    def cond(self, condition: Array, *branches: Callable[["Machine"], Array]) -> Array:
        """`lax.cond` between two functions of a machine, keeping their events."""
        before = self.events

        def counted(branch: Callable[[Machine], Array]) -> tuple[Array, Events]:
            inner = self.with_events(before)
            return branch(inner), inner.events

        result, events = lax.cond(condition, *(functools.partial(counted, x) for x in branches))
        self._counts, self._flag = events
        return result

    def map(self, body: Callable[..., object], xs: object) -> Any:
        """`lax.map` over `body(machine, x)`, keeping its events."""
        return self.scan(lambda machine, _, x: (None, body(machine, x)), None, xs)[1]

    def vmap(self, body: Callable[..., object], in_axes: Sequence[int | None], *args: Array) -> Any:
        """`jax.vmap` over `body(machine, *args)`, keeping its events."""

        def counted(*args: Array) -> tuple[object, Events]:
            inner = self.with_events(Events.none_yet(self.counting, self.flagging))
            return body(inner, *args), inner.events

        results, (counts, flags) = jax.vmap(counted, tuple(in_axes))(*args)
        if counts is not None and self._counts is not None:
            self._count(jnp.sum(counts, axis=0, dtype=jnp.int32))
        self.raise_flag(flags)
        return results


class Loop(Instruction):
    """`function(machine, *operands, **parameters)` as one instruction, for `Machine.run`.

    It gives a value of its first operand's shape and dtype, and then the `Events` that are wanted.
    """

    def __init__(self, name: str, function: Callable[..., Array]) -> None:
        def definition(*operands: Array, mode: Mode, **params: object) -> list[Array]:
            machine = Machine(mode.chip, mode.saturation, mode.no_events)
            return jax.tree.leaves([function(machine, *operands, **params), machine.events])

        def types(first: Array, *_: Array, mode: Mode, **__: object) -> list[Type]:
            return [(x.shape, x.dtype) for x in jax.tree.leaves([first, mode.no_events])]

        super().__init__(name, definition, types)
        self.function = function
