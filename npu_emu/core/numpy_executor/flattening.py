"""A traced program as one straight list of the equations that matter, with every call opened."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, Primitive

from npu_emu.core.machine import carriers
from npu_emu.core.numpy_executor.values import Host, constant
from npu_emu.core.tracing.configuration import opened

# The primitives of the layers above, each with a function from its equation to the program in it.
OPENERS: dict[Primitive, Callable[[Any], Any]] = {}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_UNCHANGED = ("optimization_barrier", "stop_gradient", "copy", "device_put", "stage")


class Equation(NamedTuple):
    """One of JAX's equations, and the numbers of the values that it reads and makes."""

    traced: Any
    inputs: list[int]
    outputs: list[int]


class FlatProgram(NamedTuple):
    """A program over numbered values."""

    equations: list[Equation]
    inputs: list[int]
    outputs: list[int]
    constants: dict[int, Host]


def flatten(program: Any) -> FlatProgram:
    """Open a closed jaxpr, and leave out what neither its results nor its effects need."""
    numbers, constants, equations = itertools.count(), dict[int, Host](), list[Equation]()

    def fixed(value: Any, aval: Any) -> int:
        constants[number := next(numbers)] = constant(value, aval.dtype)
        return number

    def add(body: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, values = opened(body)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {v: fixed(x, v.aval) for v, x in zip(jaxpr.constvars, values, strict=True)}

        def number_of(atom: Any) -> int:
            return fixed(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for traced in jaxpr.eqns:
            primitive, inputs = traced.primitive, list(map(number_of, traced.invars))
            if _changes_nothing(traced):
                outputs = inputs
            elif primitive in OPENERS:
                outputs = add(OPENERS[primitive](traced), inputs)
            elif primitive.name in _CALLS:
                outputs = add(traced.params[_CALLS[primitive.name]], inputs)
            else:
                outputs = [next(numbers) for _ in traced.outvars]
                equations.append(Equation(traced, inputs, outputs))
            known.update(zip(traced.outvars, outputs, strict=True))
        return list(map(number_of, jaxpr.outvars))

    inputs = [next(numbers) for _ in opened(program)[0].invars]
    outputs = add(program, inputs)
    live, kept = set(outputs), []
    for equation in reversed(equations):
        if equation.traced.effects or live.intersection(equation.outputs):
            live.update(equation.inputs)
            kept.append(equation)
    return FlatProgram(kept[::-1], inputs, outputs, constants)


def _changes_nothing(equation: Any) -> bool:
    """Whether the host may hold its results as it holds its operands."""
    name = equation.primitive.name
    if name in ("convert_element_type", "broadcast_in_dim"):
        before, after = equation.invars[0].aval, equation.outvars[0].aval
        return before.dtype == after.dtype and before.shape in ((), after.shape)
    return name in _UNCHANGED or equation.primitive is carriers.LOAD
