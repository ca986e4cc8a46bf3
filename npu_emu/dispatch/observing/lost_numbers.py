"""Python numbers that overflowed or vanished as they were rounded, for an accuracy report."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from npu_emu.dispatch.call import Arrays, Call, as_float64
from npu_emu.dispatch.python_numbers import is_lost, rounded_on_host
from precision.formats import FLOAT32


class Loss(NamedTuple):
    """What the rounding of its Python numbers did to one run of an operator.

    Attributes:
        overflowed: The result's elements that a number's overflow reached.
        vanished: Whether a number that became 0 reached the result.
        operand: The position of such a number among the operands, counted from 1. Otherwise 0.
        number: That operand, in float32.
    """

    overflowed: Array
    vanished: Array
    operand: Array
    number: Array


def loss_of(call: Call, operands: Arrays) -> Loss:
    """Find the numbers among `operands` that `call` loses, and where that matters."""
    overflowed = vanished = jnp.zeros((), bool)
    operand = value = jnp.zeros((), jnp.float32)
    for number in call.rounded_numbers(operands):
        reached = _reach(call, operands)
        is_harmful = ((number.overflowed | number.vanished) & reached).any()
        overflowed |= number.overflowed & reached
        vanished |= (number.vanished & reached).any()
        operand = jnp.where(is_harmful, number.position + 1.0, operand)
        lost = jnp.where(number.overflowed | number.vanished, operands[number.position], -jnp.inf)
        value = jnp.where(is_harmful, lost.max() if lost.ndim else lost, value)  # `vmap` adds axes.
    return Loss(overflowed, vanished, operand, value)


def _reach(call: Call, operands: Arrays) -> Array:
    """The elements of `call`'s result that depend on how its numbers are rounded.

    In arithmetic that is all of them. A comparison or a fill may give just what it would have.
    """
    definition = call.operator.definition(call)
    if not (call.operator.moves_data and definition):
        return jnp.ones((), bool)
    given, taken = with_numbers(call, list(map(as_float64, operands)), operands)
    (exact,), (rounded,) = definition(*given), definition(*taken)
    return (exact != rounded) & (exact == exact)


def with_numbers(call: Call, values: Arrays, operands: Arrays) -> tuple[list[Array], list[Array]]:
    """Two copies of `values`: with the numbers among `operands` as given, and as rounded."""
    given, taken = list(values), list(values)
    for number in call.rounded_numbers(operands):
        given[number.position], taken[number.position] = number.given, number.taken
    return given, taken


def note_on(call: Call, position: int, value: float) -> str:
    """What a report says of the lost number `value`, the operand at `position` of `call`."""
    use = call.numbers[position]
    assert use
    number = value if use.exact is None else use.exact
    format = FLOAT32 if is_lost(number, FLOAT32) else use.format_beside(call.lowering.origin)
    result = rounded_on_host(number, format)
    if result == 0:
        advice = f"Use a number of at least {format.smallest:.0e} in size"
    elif number < 0:
        advice = f"For a mask, use the dtype's minimum, {-format.max:g}"
    else:
        advice = f"Use a number of at most {format.max:g}"
    wider = "" if format == FLOAT32 else ", or compute in float32"
    becomes = "0" if result == 0 else f"{result}".replace("inf", "Inf")
    return f"The number {number:g} becomes {becomes} in {format}. {advice}{wider}."
