"""Runs a formula on the emulated units, one rounded step at a time.

A formula is an ordinary JAX function of float64 arrays. Called directly, it is an operator's
mathematical definition, and JAX can differentiate it. Run here, each arithmetic step is rounded to
the kernel's compute format, each sum is a tree, and each matrix product goes to the Cube. So one
definition gives both the reference and the kernel, and XLA has no order or fusion left to choose.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from npu_emu.core.cube import product
from npu_emu.core.formulas import numbers
from npu_emu.core.machine import carriers, step
from npu_emu.core.machine.events import Events
from npu_emu.core.machine.machine import Machine
from npu_emu.core.vector import arithmetic, reductions
from precision.formats import FLOAT32, FLOAT64, Format
from precision.policy.lowering import Lowering

MOVERS = frozenset(
    """select_n stop_gradient copy broadcast_in_dim reshape squeeze transpose rev slice pad
    concatenate split stack unstack tile gather dynamic_slice dynamic_update_slice
    """.split()  # noqa: SIM905
)
# These only choose or move values, so there is nothing to round.
EXACT = MOVERS | frozenset(
    """abs neg sign floor ceil round clamp iota sort cummax cummin scatter-max scatter-min
    """.split()  # noqa: SIM905
)
# The host's float64 result is rounded once.
_ROUNDED_ONCE = ("convert_element_type", "integer_pow", "square", "one_minus_square", "rem")
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


@dataclasses.dataclass(frozen=True)
class FormulaRunner:
    """A machine, and the lowering of the operator that it is running."""

    machine: Machine
    lowering: Lowering

    @property
    def format(self) -> Format:
        """The format of each step."""
        assert isinstance(self.lowering.compute, Format)
        return self.lowering.compute

    @property
    def silent(self) -> "FormulaRunner":
        """The same kernel, for steps whose range events are none of the device's."""
        machine = self.machine
        quiet = Machine(machine.chip, machine.saturation, Events(None, None), machine.variation)
        return FormulaRunner(quiet, self.lowering)

    def computing_in(self, format: Format) -> "FormulaRunner":
        """The same kernel, for a stretch that keeps another format."""
        return FormulaRunner(self.machine, dataclasses.replace(self.lowering, compute=format))

    def run(self, formula: Callable[..., Any], *arrays: Array) -> Any:
        """Evaluate `formula(*arrays)` step by step."""
        traced, shapes = traced_plainly(formula, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), self._evaluate(traced, arrays))

    def _evaluate(self, closed: Any, arrays: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))
        values |= dict(zip(jaxpr.invars, arrays, strict=True))

        def read(atom: Any) -> Any:
            return self._constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in needed(jaxpr):
            results = self._step(equation, [read(atom) for atom in equation.invars])
            results = results if equation.primitive.multiple_results else [results]
            values |= dict(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or np.asarray(value).dtype != np.float64:
            return value
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(self.format.dtype).astype(np.float64)

    def _step(self, equation: Any, operands: list[Any]) -> Any:
        name, params = equation.primitive.name, equation.params
        machine, format = self.machine, self.format
        if numbers.is_number(equation):  # It is rounded as `_constant` would round it.
            (exact,) = equation.primitive.bind(*operands, **params)
            return [self.silent.machine.convert(exact, format, saturate=False)]
        if name in CALLS:
            return self._evaluate(params[CALLS[name]], operands)
        floats = [
            v.aval.dtype for v in equation.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating)
        ]
        assert all(dtype == jnp.float64 for dtype in floats), equation
        if name in EXACT or not floats:
            return equation.primitive.bind(*operands, **params)

        operands = [jnp.asarray(operand) for operand in operands]
        match name:
            case "max":
                return step.maximum(*operands)
            case "min":
                return step.minimum(*operands)
            case _ if name in step.FUNCTIONS:
                return arithmetic.execute(machine, name, format, *operands)
            case "add_any":
                return arithmetic.execute(machine, "add", format, *operands)
            case "reduce_sum" | "reduce_prod":
                combine = "add" if name == "reduce_sum" else "mul"
                return reductions.tree(machine, combine, format, operands[0], params["axes"])
            case "reduce_max" | "reduce_min":
                return reductions.extreme(name.removeprefix("reduce_"), operands[0], params["axes"])
            case "cumsum" | "cumprod":
                combine = "add" if name == "cumsum" else "mul"
                return reductions.running_sum(
                    machine, format, operands[0], params["axis"], params["reverse"], combine
                )
            case "dot_general":
                return self._dot(*operands, dimensions=params["dimension_numbers"])
            case "convert_element_type" if operands[0].dtype in (jnp.float64, jnp.bool_):
                return operands[0].astype(jnp.float64)
            case _ if name in _ROUNDED_ONCE:
                return machine.finish(
                    equation.primitive.bind(*operands, **params), operands, format
                )
            case "scatter-add":
                return machine.convert(equation.primitive.bind(*operands, **params), format)
        raise NotImplementedError(
            f"{self.lowering.operator} uses {name}, which has no rounding rule."
        )

    def _dot(self, *operands: Array, dimensions: Any) -> Array:
        """A product on the Cube. Intermediate operands are narrowed as the kernel's result is."""
        machine, lowering = self.machine, self.lowering
        assert isinstance(lowering.input, Format)
        a, b = (
            carriers.store(machine.convert(x, lowering.input, lowering.output_rounding), FLOAT32)
            for x in operands
        )
        sums = carriers.load(product.dot_general(machine, lowering, a, b, dimensions), FLOAT64)
        return sums if self.format == FLOAT32 else machine.convert(sums, self.format)


def traced_plainly(formula: Callable[..., Any], *arrays: Array) -> tuple[Any, Any]:
    """A formula's jaxpr, and the shapes of its results.

    `jnp` wraps most functions in `jit`, which takes several times as long to trace for a new shape.
    """
    with jax.disable_jit():
        return jax.make_jaxpr(formula, return_shape=True)(*arrays)


def needed(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on. The others must not report range events."""
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            kept.append(equation)
            live.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return kept[::-1]
