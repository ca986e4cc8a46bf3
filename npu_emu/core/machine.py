"""What every kernel shares: the chip, its overflow mode, and the count of range events."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from precision.chips import Chip
from precision.formats import FLOAT32, Format
from precision.modes import Rounding
from precision.rounding import round_float

EVENT_KINDS = ("overflow", "invalid", "underflow")


class Machine:
    """A chip in one overflow mode, for as long as one kernel is being traced.

    `counts` holds the range events so far, in the order of `EVENT_KINDS`, or None if nobody asked.
    """

    def __init__(self, chip: Chip, saturation: bool, counting: bool) -> None:
        self.chip = chip
        self.saturation = saturation
        self.counts = jnp.zeros(len(EVENT_KINDS), jnp.int32) if counting else None

    @property
    def counting(self) -> bool:
        """Whether range events are wanted."""
        return self.counts is not None

    def note(self, overflow: Any = False, invalid: Any = False, underflow: Any = False) -> None:
        """Count the elements that these masks mark."""
        if self.counts is not None:
            masks = (overflow, invalid, underflow)
            self.counts += jnp.stack([jnp.sum(mask, dtype=jnp.int32) for mask in masks])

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
        if self.counting:
            finite = functools.reduce(operator.and_, map(jnp.isfinite, operands))
            any_nan = functools.reduce(operator.or_, map(jnp.isnan, operands))
            self.note(overflow=jnp.isinf(exact) & finite, invalid=jnp.isnan(exact) & ~any_nan)
        return self.convert(exact, format, saturate=saturate)

    def scan(
        self, body: Callable[..., tuple[Any, Any]], carry: Any, xs: Any, **options: Any
    ) -> Any:
        """`lax.scan` over `body(machine, carry, x)`, keeping its events."""

        def counted(state: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
            inner = self._with_counts(state[1])
            new_carry, y = body(inner, state[0], x)
            return (new_carry, inner.counts), y

        (carry, self.counts), ys = lax.scan(counted, (carry, self.counts), xs, **options)
        return carry, ys

    def map(self, body: Callable[..., Any], xs: Any) -> Any:
        """`lax.map` over `body(machine, x)`, keeping its events."""
        return self.scan(lambda machine, _, x: (None, body(machine, x)), None, xs)[1]

    def vmap(self, body: Callable[..., Any], in_axes: Sequence[int | None], *args: Array) -> Any:
        """`jax.vmap` over `body(machine, *args)`, keeping its events."""

        def counted(*args: Array) -> tuple[Any, Array | None]:
            inner = Machine(self.chip, self.saturation, self.counting)
            return body(inner, *args), inner.counts

        results, counts = jax.vmap(counted, tuple(in_axes))(*args)
        if self.counts is not None:
            self.counts += jnp.sum(jnp.asarray(counts), axis=0, dtype=jnp.int32)
        return results

    def _with_counts(self, counts: Array | None) -> "Machine":
        machine = Machine(self.chip, self.saturation, counting=False)
        machine.counts = counts
        return machine
