"""Operands that were Python numbers, which a device's host may round before the kernel runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.machine import casts, ranges
from npu_emu.core.machine.machine import Machine
from npu_emu.core.machine.step import STEP, Step
from precision.adapter.numbers import CLOSE, Handling, NumberRule
from precision.formats import FLOAT32, DataType, Format
from precision.policy.numbers import handling_of, rules_apply
from precision.policy.settings import Settings

_ROUNDING = (Handling.ROUNDED, Handling.ROUNDED_IF_CLOSE, Handling.ROUNDED_STEPS)


class NumberUse(NamedTuple):
    """How an operator takes a Python number, which reaches its kernel as a float32 scalar.

    Attributes:
        rule: The adapter's rule for the number, or the format to which JAX rounds it.
        exact: The number, if it overflowed or vanished in float32. Otherwise None, so that a new
            value is not traced again.
    """

    rule: NumberRule | Format
    exact: float | None = None

    def format_beside(self, origin: DataType) -> Format:
        """The format to which the number is rounded, if at all, beside `origin` tensors."""
        format = self.rule if isinstance(self.rule, Format) else origin
        assert isinstance(format, Format)
        return format


class NumberOperand(NamedTuple):
    """A Python number as an operand of a `VectorOperator`: its float32 `value`, and its `use`."""

    value: Array
    use: NumberUse


NumberUses = tuple[NumberUse | None, ...]  # For the first operands. None: not a Python number.


def unwrapped(operands: Sequence[Array | NumberOperand]) -> tuple[Sequence[Array], NumberUses]:
    """The operands' arrays, and the uses of those that are numbers. No numbers give no uses."""
    arrays = [x.value if isinstance(x, NumberOperand) else x for x in operands]
    uses = tuple(x.use if isinstance(x, NumberOperand) else None for x in operands)
    return arrays, uses if any(uses) else ()


def wrapped(arrays: Sequence[Array], uses: NumberUses) -> list[Array | NumberOperand]:
    """The inverse of `unwrapped`: `arrays`, with a `NumberOperand` for each that has a use."""
    pairs = itertools.zip_longest(arrays, uses)
    return [NumberOperand(x, use) if use else x for x, use in pairs]


def rules_of(uses: NumberUses) -> tuple[NumberRule, ...]:
    """The adapter's rules among `uses`."""
    return tuple(use.rule for use in uses if use and not isinstance(use.rule, Format))


class RoundedNumber(NamedTuple):
    """The operand at `position`, as it was `given` and as it is `taken`, both in float64."""

    position: int
    given: Array
    taken: Array

    @property
    def overflowed(self) -> Array:
        """Whether the number was finite, and became Inf."""
        return (jnp.abs(self.taken) == jnp.inf) & (jnp.abs(self.given) < jnp.inf)

    @property
    def vanished(self) -> Array:
        """Whether the number was not 0, and became 0."""
        return (self.taken == 0) & (self.given != 0)

    def note(self, machine: Machine, raises_flag: bool) -> None:
        """Count the number's overflow or underflow. If `raises_flag`, an Inf raises the flag."""
        if machine.counting:
            machine.count(overflow=self.overflowed, underflow=self.vanished)
        if machine.flagging and raises_flag:
            machine.raise_flag(ranges.not_finite(self.taken))


def rounded_numbers(
    uses: NumberUses, operands: Sequence[Array], origin: DataType, settings: Settings
) -> Iterator[RoundedNumber]:
    """Round those `operands` that `uses` say are rounded, beside tensors of the dtype `origin`."""
    for position, (use, x) in enumerate(zip(uses, operands, strict=False)):
        if use is None:
            continue
        rule, handling = use.rule, Handling.ROUNDED
        if not isinstance(rule, Format):
            handling = handling_of(rule, origin, settings)
        format = use.format_beside(origin) if handling in _ROUNDING else FLOAT32
        if format == FLOAT32 and (use.exact is None or not rules_apply(settings)):
            continue
        wide = casts.wide(x)
        taken = STEP(wide, step=Step(None, format, False, False, False))[0]
        if handling is Handling.ROUNDED_IF_CLOSE:
            taken = jnp.where(jnp.abs(taken - wide) <= CLOSE, taken, wide)
        given = wide if use.exact is None else jnp.full_like(wide, use.exact)
        yield RoundedNumber(position, given, taken)


def rounded_on_host(number: float, format: Format) -> float:
    """`number` rounded to float32 and then to `format`, without saturation."""
    with np.errstate(over="ignore", under="ignore"):
        return float(np.float32(number).astype(format.dtype))


def is_lost(number: float, format: Format) -> bool:
    """Whether `number` overflows or vanishes as it is rounded to `format`."""
    if format.smallest <= abs(number) <= format.max or number == 0 or not math.isfinite(number):
        return False
    return abs(rounded_on_host(number, format)) in (0, math.inf)
