"""What every kernel shares: the chip, its overflow mode, and the count of range events."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from precision.chips import Chip
from precision.formats import FLOAT32, Format
from precision.modes import Rounding
from precision.rounding import round_float

EVENT_KINDS = ("overflow", "invalid", "underflow")


class Events(NamedTuple):
    """A kernel's range events so far. What nobody asked for is None, and is not computed."""

    counts: Array | None  # In the order of `EVENT_KINDS`.
    flag: Array | None  # Whether any step overflowed or made a NaN.

    @classmethod
    def none_yet(cls, counting: bool, flagging: bool) -> "Events":
        """The events of a kernel that has not started."""
        counts = jnp.zeros(len(EVENT_KINDS), jnp.int32)
        return cls(counts if counting else None, jnp.array(False) if flagging else None)


class Machine:
    """A chip in one overflow mode, for as long as one kernel is being traced."""

    def __init__(self, chip: Chip, saturation: bool, events: Events) -> None:
        self.chip = chip
        self.saturation = saturation
        self._counts, self._flag = events
        self.counting, self.flagging = self._counts is not None, self._flag is not None
        # Masks of one shape are joined before they are reduced, for a reduction costs far more.
        self._masks: dict[tuple[int, ...], Any] = {}

    @property
    def events(self) -> Events:
        """The events so far."""
        while self._masks and self._flag is not None:
            self._flag |= jnp.any(self._masks.popitem()[1])
        return Events(self._counts, self._flag)

    def note(self, overflow: Any = False, invalid: Any = False, underflow: Any = False) -> None:
        """Record the elements that these masks mark."""
        if self._counts is not None:
            masks = (overflow, invalid, underflow)
            self._counts += jnp.stack([jnp.sum(mask, dtype=jnp.int32) for mask in masks])
        self.raise_flag(overflow | invalid)

    def raise_flag(self, mask: Any) -> None:
        """Raise the overflow flag if any element is marked."""
        if self.flagging and mask is not False:
            self._masks[mask.shape] = self._masks.get(mask.shape, False) | mask

    @contextlib.contextmanager
    def flag_muted(self) -> Iterator[None]:
        """For steps whose caller has a cheaper way to raise the flag."""
        flagging, self.flagging = self.flagging, False
        yield
        self.flagging = flagging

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
            self.note(overflow=jnp.isinf(exact) & finite, invalid=jnp.isnan(exact) & ~any_nan)
        return self.convert(exact, format, saturate=saturate)

    def scan(
        self, body: Callable[..., tuple[Any, Any]], carry: Any, xs: Any, **options: Any
    ) -> Any:
        """`lax.scan` over `body(machine, carry, x)`, keeping its events."""

        def counted(state: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
            inner = Machine(self.chip, self.saturation, state[1])
            new_carry, y = body(inner, state[0], x)
            return (new_carry, inner.events), y

        (carry, events), ys = lax.scan(counted, (carry, self.events), xs, **options)
        self._counts, self._flag = events
        return carry, ys

    def map(self, body: Callable[..., Any], xs: Any) -> Any:
        """`lax.map` over `body(machine, x)`, keeping its events."""
        return self.scan(lambda machine, _, x: (None, body(machine, x)), None, xs)[1]

    def vmap(self, body: Callable[..., Any], in_axes: Sequence[int | None], *args: Array) -> Any:
        """`jax.vmap` over `body(machine, *args)`, keeping its events."""

        def counted(*args: Array) -> tuple[Any, Events]:
            inner = Machine(
                self.chip, self.saturation, Events.none_yet(self.counting, self.flagging)
            )
            return body(inner, *args), inner.events

        results, (counts, flags) = jax.vmap(counted, tuple(in_axes))(*args)
        if counts is not None and self._counts is not None:
            self._counts += jnp.sum(counts, axis=0, dtype=jnp.int32)
        self.raise_flag(flags)
        return results
