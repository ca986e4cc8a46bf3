"""How far rounding alone can take a formula from its exact value.

This is running error analysis, to first order. Each step adds its own rounding, and passes on its
operands' errors through its derivative. So a bound grows with cancellation, and for a product with
K and the sum of the terms' magnitudes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from npu_emu.core.formulas import numbers
from npu_emu.core.formulas.evaluation import CALLS, EXACT, needed, traced_plainly
from precision.chips.accumulators import Accumulator
from precision.formats import FLOAT16
from precision.rounding import round_float

_CHOICES = ("max", "min", "reduce_max", "reduce_min")


class Steps(NamedTuple):
    """How a kernel rounds.

    Attributes:
        unit: The relative error of one step.
        floor: Its absolute error near zero.
        accumulator: How products are added.
        least_operand: For an accumulator that aligns, the size that a subnormal operand counts as.
        operand_unit: The relative error of a computed operand on its way to the Cube.
        starts_from_bias: Whether what is added to a product is its accumulator's first value.
    """

    unit: float
    floor: float
    accumulator: Accumulator
    least_operand: float
    operand_unit: float
    starts_from_bias: bool = False


class _Known(NamedTuple):
    value: Any
    error: Any = None  # None for an exact value.
    start_error: float = 0.0  # For a product, the relative error of its accumulator's first value.


def bounded(
    formula: Callable[..., Sequence[Array]], steps: Steps, *operands: Array
) -> tuple[list[Array], list[Array]]:
    """A formula's results from exact float64 operands, and a bound on each one's error."""
    results = _evaluate(traced_plainly(formula, *operands)[0], steps, list(map(_Known, operands)))
    return [x.value for x in results], list(map(_error, results))


def _error(x: _Known) -> Array:
    return jnp.zeros(jnp.shape(x.value)) if x.error is None else x.error


def _evaluate(closed: Any, steps: Steps, operands: Sequence[_Known]) -> list[_Known]:
    def constant(value: Any) -> _Known:
        value = np.asarray(value)
        with np.errstate(all="ignore"):
            is_exact = value.dtype != np.float64 or (value == value.astype(np.float16)).all()
        return _Known(jnp.asarray(value), None if is_exact else jnp.abs(value) * steps.unit)

    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(constant, closed.consts), strict=True))
    known |= dict(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> _Known:
        return constant(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in needed(jaxpr):
        name, inputs = equation.primitive.name, list(map(read, equation.invars))
        if numbers.is_number(equation):  # It errs as a constant does.
            (x,) = equation.primitive.bind(inputs[0].value, **equation.params)
            is_exact = x == round_float(x, FLOAT16).value
            results = [_Known(x, jnp.where(is_exact, 0.0, jnp.abs(x) * steps.unit))]
        elif name in CALLS:
            results = _evaluate(equation.params[CALLS[name]], steps, inputs)
        else:
            results = _step(equation, steps, inputs)
        known |= dict(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _step(equation: Any, steps: Steps, operands: list[_Known]) -> list[_Known]:
    name, values = equation.primitive.name, [x.value for x in operands]

    def apply(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(equation.primitive.bind(*arrays, **equation.params))

    def passed_on(errors: dict[int, Array]) -> list[Array]:
        def along(*changing: Array) -> list[Array]:
            given = dict(zip(errors, changing, strict=True))
            return apply(*(given.get(i, value) for i, value in enumerate(values)))

        return jax.jvp(along, [values[i] for i in errors], list(errors.values()))[1]

    results = apply(*values)
    errors = {i: x.error for i, x in enumerate(operands) if x.error is not None}
    if results[0].dtype != jnp.float64:
        return list(map(_Known, results))
    if name in EXACT or name in _CHOICES or name == "convert_element_type":
        moved = passed_on(errors) if errors else [None] * len(results)
        return [
            _Known(x, None if error is None or x.dtype != jnp.float64 else jnp.abs(error))
            for x, error in zip(results, moved, strict=True)
        ]

    (result,), roundings = results, _roundings(equation)
    floor, start_error = steps.floor, 0.0
    if name in ("dot_general", "conv_general_dilated"):
        sizes = [
            jnp.where(x == 0, 0.0, jnp.maximum(jnp.abs(x), steps.least_operand)) for x in values
        ]
        terms, start_error = apply(*sizes)[0], steps.accumulator.error_bound(roundings)
        floor = max(floor, steps.accumulator.format.smallest)
        error = terms * (start_error + steps.unit if steps.unit else 0.0)  # Integer sums are exact.
        if errors:
            grown = [
                size if x.error is None else size * (1 + steps.operand_unit) + x.error
                for size, x in zip(sizes, operands, strict=True)
            ]
            error += apply(*grown)[0] - terms
    elif name in ("reduce_sum", "cumsum", "scatter-add"):
        slack = [
            _error(x) + jnp.abs(x.value) * (roundings * steps.unit)
            if x.value.dtype == jnp.float64
            else x.value
            for x in operands
        ]
        error = apply(*slack)[0]
    else:
        parts = (jnp.abs(passed_on({i: error})[0]) for i, error in errors.items())
        error = functools.reduce(jnp.add, parts, jnp.abs(result) * (roundings * steps.unit))
        if (
            name == "add"
            and steps.starts_from_bias
            and (of_start := max(x.start_error for x in operands))
        ):
            error += sum(jnp.abs(x.value) for x in operands if not x.start_error) * of_start
    # An infinite value, such as a mask's, is exact.
    return [_Known(result, jnp.where(error < jnp.inf, error, 0.0) + roundings * floor, start_error)]


def _roundings(equation: Any) -> int:
    """The most roundings that lie between an operand and the result. For a product, that is K."""
    params, shapes = equation.params, [atom.aval.shape for atom in equation.invars]
    match equation.primitive.name:
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            return math.prod(shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        case "reduce_sum":
            return math.prod(shapes[0][axis] for axis in params["axes"]).bit_length()
        case "reduce_prod":
            return math.prod(shapes[0][axis] for axis in params["axes"])
        case "cumsum" | "cumprod":
            return int(shapes[0][params["axis"]])
        case "scatter-add":
            return math.prod(shapes[1][:-1])
        case _:
            return 1
