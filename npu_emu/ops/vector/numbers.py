"""Calling element-wise operators with Python numbers, by the rules of `precision.adapter`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.dispatch.python_numbers import (
    NumberOperand,
    NumberUse,
    NumberUses,
    is_lost,
    rounded_on_host,
)
from npu_emu.state.context import Context
from precision.adapter import numbers
from precision.adapter.numbers import CLOSE, Handling, NumberRule
from precision.formats import FLOAT32, Format
from precision.policy.numbers import handling_of
from precision.policy.settings import Settings

Rules = Sequence[NumberRule | None]  # For each operand. With None, a number stays in float32.


@dataclasses.dataclass(frozen=True, eq=False)
class WithNumbers:
    """A function for `dispatch`: an element-wise `operator` whose numbers have these `uses`."""

    operator: VectorOperator
    uses: NumberUses
    pointwise = True

    @property
    def name(self) -> str:
        """The operator's type."""
        return self.operator.name

    def __call__(self, context: Context, *operands: Array) -> Any:
        pairs = zip(operands, self.uses, strict=True)
        return self.operator(
            context, *(NumberOperand(x, use) if use and x.weak_type else x for x, use in pairs)
        )


_with_numbers = functools.lru_cache(maxsize=1024)(WithNumbers)


def dispatch_by_rules(operator: VectorOperator, rules: Rules, /, *operands: object) -> Any:
    """Run `operator`, treating each Python number among `operands` by its entry in `rules`."""
    uses = tuple(map(_use, rules, operands))
    return dispatch(_with_numbers(operator, uses) if any(uses) else operator, *operands)


def _use(rule: NumberRule | None, x: object) -> NumberUse | None:
    if rule is None:
        return None
    if isinstance(x, int | float):
        return NumberUse(rule, x if is_lost(x, FLOAT32) else None)
    # `jit` turns a Python number into a weakly typed scalar.
    return NumberUse(rule) if isinstance(x, Array) and x.weak_type and not x.ndim else None


def divisor_rule(divisor: object, is_contiguous: bool = True) -> NumberRule:
    """The rule for the Python number `divisor`, by its type and the layout of the dividend."""
    if isinstance(divisor, int) or (isinstance(divisor, Array) and divisor.dtype.kind == "i"):
        return numbers.INTEGER_DIVISOR
    return numbers.DIVISOR if is_contiguous else numbers.STRIDED_DIVISOR


class Comparand(NamedTuple):
    """A float32 `value` to compare with in a number's place, and if the number became 0 or Inf."""

    value: float
    is_lost: bool


def comparand(name: str, number: float, format: Format, settings: Settings) -> Comparand:
    """What a tensor of `format` is compared with, for `number` and a comparison such as "gt"."""
    is_lower_bound = name in ("gt", "ge") and isinstance(number, float)
    rule = numbers.LOWER_BOUND if is_lower_bound else numbers.COMPARED
    rounded = rounded_on_host(number, format)
    is_conditional = handling_of(rule, format, settings) is Handling.ROUNDED_IF_CLOSE
    if is_conditional and abs(rounded - number) > CLOSE:
        return Comparand(float32_stand_in(name, number), False)
    return Comparand(rounded, is_lost(number, format))


def float32_stand_in(name: str, number: float) -> float:
    """A float32 value for which the comparison `name` answers as for the float64 `number`.

    That holds with any float32 value on the left, and this one on the right.
    """
    nearest = rounded_on_host(number, FLOAT32)
    if nearest == number or math.isnan(number):
        return nearest
    if name in ("eq", "ne"):
        return math.nan
    towards = -math.inf if name in ("gt", "le") else math.inf
    if (nearest < number) == (towards < 0):
        return nearest
    with np.errstate(over="ignore", under="ignore"):
        return float(np.nextafter(np.float32(nearest), np.float32(towards)))
