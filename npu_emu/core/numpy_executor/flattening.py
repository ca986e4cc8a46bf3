"""A traced program as one list of equations, with calls inlined and unused equations dropped."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from npu_emu.core.machine import carriers
from npu_emu.core.numpy_executor.values import constant
from npu_emu.core.tracing.walker import Body, body_of_call, needed, opened, types_of, walk

# Primitives that other modules add, each with a function from its equation to the jaxpr to inline.
OPENERS: dict[Primitive, Callable[[JaxprEqn], Body]] = {}
_UNCHANGED = ("optimization_barrier", "stop_gradient", "copy", "device_put", "stage")


class Equation(NamedTuple):
    """A jaxpr equation, and the integer ids of the values that it reads and makes."""

    traced: JaxprEqn
    inputs: list[int]
    outputs: list[int]


class FlatProgram(NamedTuple):
    """A list of equations, in which every input, output and constant is known by a number."""

    equations: list[Equation]
    inputs: list[int]
    outputs: list[int]
    constants: dict[int, np.ndarray]


def flatten(program: Body) -> FlatProgram:
    """Inline a jaxpr's calls, and leave out what neither its results nor its effects need."""
    numbers, constants, equations = itertools.count(), dict[int, np.ndarray](), list[Equation]()

    def fixed(value: object, variable: Var | Literal) -> int:
        constants[number := next(numbers)] = constant(value, types_of([variable])[0].dtype)
        return number

    def add(traced: JaxprEqn, inputs: list[int]) -> list[int]:
        if _changes_nothing(traced):
            return inputs
        equations.append(Equation(traced, inputs, [next(numbers) for _ in traced.outvars]))
        return equations[-1].outputs

    def inlined(traced: JaxprEqn) -> Body | None:
        return OPENERS.get(traced.primitive, body_of_call)(traced)

    inputs = [next(numbers) for _ in opened(program)[0].invars]
    outputs = walk(program, inputs, fixed, add, inlined)
    kept = needed(
        equations, outputs, lambda x: x.inputs, lambda x: x.outputs, lambda x: x.traced.effects
    )
    return FlatProgram(kept, inputs, outputs, constants)


def _changes_nothing(equation: JaxprEqn) -> bool:
    """Whether an equation is a no-op in NumPy, where widening and broadcasting stay implicit."""
    name = equation.primitive.name
    if name in ("convert_element_type", "broadcast_in_dim"):
        before, after = types_of([equation.invars[0], equation.outvars[0]])
        return before.dtype == after.dtype and before.shape in ((), after.shape)
    return name in _UNCHANGED or equation.primitive is carriers.LOAD
