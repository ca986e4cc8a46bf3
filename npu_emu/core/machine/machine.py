"""What every kernel shares: the chip, its overflow mode, and overflow, NaN and underflow counts."""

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
    """A rerun to sample rounding noise: its random seed, and if sums round after every term."""

    seed: Array
    sequential: bool

    def order(self, length: int) -> Array:
        """A random permutation of `range(length)`, for the terms of a sum."""
        return jnp.argsort(self._hashed(jnp.arange(length, dtype=jnp.uint64)))

    def choice(self, count: int, question: int) -> Array:
        """A random index below `count`, fixed by the seed and independent for each `question`."""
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
    """A chip, and whether to saturate, count and flag overflows, as a JAX primitive's parameter."""

    chip: Chip
    saturation: bool
    counting: bool
    flagging: bool

    @property
    def no_events(self) -> Events:
        """Overflow, NaN and underflow counts of 0 and a clear overflow flag; None if untracked."""
        return Events.none_yet(self.counting, self.flagging)


class Machine:
    """A chip in one overflow mode. It collects a traced kernel's overflows, NaNs and underflows."""

    def __init__(
        self, chip: Chip, saturation: bool, events: Events, variation: Variation | None = None
    ) -> None:
        self.chip, self.variation = chip, variation
        self.saturation = saturation
        self._counts, self._flag = events
        self.counting, self.flagging = self._counts is not None, self._flag is not None
        self._latest: tuple[object, object] = None, None  # The last result, and how it was rounded.
        # Overflow masks, ORed together by shape, since an `any` over each would cost far more.
        self._masks: dict[tuple[int, ...], Array] = {}
        self._tallies: dict[tuple[int, ...], list[Array]] = {}

    @property
    def events(self) -> Events:
        """The overflow, NaN and underflow counts and the overflow flag, over all traced so far."""
        while self._masks and self._flag is not None:
            self._flag = jnp.any(self._masks.popitem()[1]) | self._flag
        if self._tallies and self._counts is not None:
            self._count(COUNT(*self.tallies)[0])
            self._tallies = {}
        return Events(self._counts, self._flag)

    @property
    def tallies(self) -> list[Array]:
        """Each element's overflow, NaN and underflow counts since `events` was last read.

        An int32 packs all three, in each operation's shape. Loops and branches are left out.
        """
        return [
            functools.reduce(operator.add, tallies[start : start + MOST_TALLIED])
            for tallies in self._tallies.values()
            for start in range(0, len(tallies), MOST_TALLIED)
        ]

    def note(self, **kinds: Array) -> None:
        """Record overflows, new NaNs and underflows from same-shaped masks, named as in `Masks`."""
        self._record(Masks(**kinds).wanted(self.counting, self.flagging))

    def count(self, **kinds: Array) -> None:
        """As `note`, but never raise the overflow flag. Call it only if `counting`."""
        (tally,) = Masks(**kinds).wanted(counting=True, flagging=False)
        self._tallies.setdefault(tally.shape, []).append(tally)

    def _record(self, events: Sequence[Array]) -> None:
        """Keep packed overflow/NaN/underflow counts if `counting`; flag overflow if `flagging`."""
        if self.counting:
            self._tallies.setdefault(events[0].shape, []).append(events[0])
        if self.flagging:
            self.raise_flag(events[-1])

    def _count(self, counts: Array) -> None:
        self._counts = counts + self._counts

    def raise_flag(self, mask: Any) -> None:
        """Raise the overflow flag if any element of `mask` is true."""
        if self.flagging and mask is not False:
            earlier = self._masks.get(mask.shape)
            self._masks[mask.shape] = mask if earlier is None else earlier | mask

    def count_if(
        self, suspect: Array | bool, steps: Callable[..., object], *operands: Array | bool
    ) -> None:
        """If `suspect`, rerun the function `steps` to count its overflows, NaNs and underflows.

        `steps(machine, *operands)` may close over no traced array.
        """
        chip, saturation = self.chip, self.saturation

        def again(*operands: Array) -> list[Array]:
            steps(inner := Machine(chip, saturation, Events.none_yet(True, False)), *operands)
            return [inner.events.counts]

        if self._counts is not None:
            self._count(ZEROS_UNLESS(suspect, *operands, function=again, types=(COUNTS,))[0])

    def with_events(self, events: Events) -> "Machine":
        """A copy of this machine with its own overflow counts and flag, starting from `events`."""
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
        """Round `exact`, the float64 result of one operation on `operands`, to `format`."""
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
        """Apply `function` if given, round to `format`, and record overflows, NaNs, underflows."""
        saturate = self.saturates(format) if saturate is None else saturate
        step = Step(function, format, saturate, self.counting, self.flagging, **rounding)
        latest, how = self._latest
        only_rounds_latest = function is None and len(operands) == 1 and operands[0] is latest
        if only_rounds_latest and how == (format, saturate):
            return operands[0]  # Just rounded to this format with this saturation: skip it.
        value, *events = STEP(*operands, step=step)
        self._latest = value, (format, saturate)
        self._record(events)
        return value

    def run(self, loop: "Loop", *operands: Array, **params: object) -> Array:
        """Run the instruction `loop`, and record the overflows, NaNs and underflows inside it."""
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
        """`lax.scan` over `body(machine, carry, x)`, recording overflows, NaNs and underflows."""

        def counted(state: tuple[object, Events], x: object) -> tuple[Any, object]:
            inner = self.with_events(state[1])
            new_carry, y = body(inner, state[0], x)
            return (new_carry, inner.events), y

        (carry, events), ys = lax.scan(counted, (carry, self.events), xs, **options)
        self._counts, self._flag = events
        return carry, ys

    def cond(self, condition: Array, *branches: Callable[["Machine"], Array]) -> Array:
        """`lax.cond` over `branch(machine)`, recording its overflows, NaNs and underflows here."""
        before = self.events

        def counted(branch: Callable[[Machine], Array]) -> tuple[Array, Events]:
            inner = self.with_events(before)
            return branch(inner), inner.events

        result, events = lax.cond(condition, *(functools.partial(counted, x) for x in branches))
        self._counts, self._flag = events
        return result

    def map(self, body: Callable[..., object], xs: object) -> Any:
        """`lax.map` over `body(machine, x)`, recording its overflows, NaNs and underflows here."""
        return self.scan(lambda machine, _, x: (None, body(machine, x)), None, xs)[1]

    def vmap(self, body: Callable[..., object], in_axes: Sequence[int | None], *args: Array) -> Any:
        """`jax.vmap` over `body(machine, *args)`, recording overflows, NaNs and underflows."""

        def counted(*args: Array) -> tuple[object, Events]:
            inner = self.with_events(Events.none_yet(self.counting, self.flagging))
            return body(inner, *args), inner.events

        results, (counts, flags) = jax.vmap(counted, tuple(in_axes))(*args)
        if counts is not None and self._counts is not None:
            self._count(jnp.sum(counts, axis=0, dtype=jnp.int32))
        self.raise_flag(flags)
        return results


class Loop(Instruction):
    """Wraps `function(machine, *operands, **parameters)` as one JAX primitive, for `Machine.run`.

    It returns an array typed like its first operand, then overflow counts and a flag, if tracked.
    """

    def __init__(self, name: str, function: Callable[..., Array]) -> None:
        def definition(*operands: Array, mode: Mode, **params: object) -> list[Array]:
            machine = Machine(mode.chip, mode.saturation, mode.no_events)
            return jax.tree.leaves([function(machine, *operands, **params), machine.events])

        def types(first: Array, *_: Array, mode: Mode, **__: object) -> list[Type]:
            return [(x.shape, x.dtype) for x in jax.tree.leaves([first, mode.no_events])]

        super().__init__(name, definition, types)
        self.function = function
