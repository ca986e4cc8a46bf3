"""How a tape runs one node of a compiled program: as the chip does, or in float64."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from npu_emu.core.tracing.walker import Body
from npu_emu.dispatch import executors
from npu_emu.dispatch.call import Call, as_float64, is_float, operator_p
from npu_emu.dispatch.primitive import anonymous
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED, Environment, Graph, Node, Place
from npu_emu.transform.rules import table
from npu_emu.transform.stepwise import Kernels
from precision.formats import FLOAT32, BlockFormat

Run = Callable[..., Sequence[Array]]
Arithmetic = Callable[[Node], Run]

_MOST_FOR_NUMPY = 1 << 16  # Elements of operands. Smaller calls never repay XLA's compiling.


def as_the_chip(node: Node) -> Run:
    """A function from a node's operands to its results, as `emulate` computes them."""
    if node.name in jaxprs.CONTROL_FLOW:
        return jax.jit(lambda *operands: jaxprs.rebind(node.equation, operands))
    return _uncompiled_if_small(node, Kernels(node.place.context).of(node))


def in_float64(node: Node) -> Run:
    """A function from a node's operands to its results, with nothing rounded to under float64."""
    if node.name != operator_p.name:
        exact = functools.partial(_exact, node)
        if node.name in jaxprs.CONTROL_FLOW:
            return jax.jit(exact)
        variant = ("float64", *(x.dtype for x in node.inputs))
        run = Kernels(node.place.context).in_place_of(node, exact, variant)
        return _uncompiled_if_small(node, run)
    definition = _definition_of(node)
    return _uncompiled_if_small(
        node, lambda *operands: executors.execute(definition, operands, node.place.context)
    )


def _uncompiled_if_small(node: Node, run: Run) -> Run:
    is_small = sum(math.prod(x.shape) for x in node.inputs) <= _MOST_FOR_NUMPY

    def chosen(*operands: Array) -> Sequence[Array]:
        with executors.only("host") if is_small else contextlib.nullcontext():
            return run(*operands)

    return chosen


def _definition_of(node: Node) -> Run:
    """An operator in float64. One that has no such form runs as it is, with a warning."""
    call: Call = anonymous(node.params["call"])
    if definition := _defined(call):
        return definition
    if call.operator.on_device and any(x.is_float for x in node.outputs):
        warnings.warn(
            f"{call.operator.name} has no float64 form, so the error that it adds is not counted.",
            stacklevel=2,
        )
    dtypes = [x.dtype for x in node.inputs]
    return lambda *operands: list(map(as_float64, call(*map(_as_declared, operands, dtypes))))


@functools.lru_cache(1024)
def _defined(call: Call) -> Run | None:
    """The function that `call` approximates. It is cached so that like calls share a trace."""
    if isinstance(call.lowering.input, BlockFormat):  # Scaling by blocks is only a rounding.
        call = dataclasses.replace(call, lowering=dataclasses.replace(call.lowering, input=FLOAT32))
    definition = call.operator.definition(call)
    if definition is None:
        return None
    return lambda *operands: list(map(as_float64, definition(*map(as_float64, operands))))


def _as_declared(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if is_float(x) else x


def _exact(node: Node, *operands: Array) -> Sequence[Array]:
    dtypes, wide = tuple(x.dtype for x in node.inputs), list(map(as_float64, operands))
    if node.name == operator_p.name:
        return _definition_of(node)(*operands)
    if node.name == EMULATED:
        return _exact_body(node.place, node.params["program"].compiled, wide)
    if node.name in jaxprs.CONTROL_FLOW:
        inside = functools.partial(_exact_body, node.place)
        return jaxprs.rebind_bodies(node.equation, wide, inside, _widened)
    if node.name == "convert_element_type" and is_float(node.inputs[0]) and is_float(node.output):
        return wide
    if table.only_moves_data(node):
        return jaxprs.rebind(node.equation, wide)
    results = jaxprs.rebind(node.equation, list(map(_as_declared, operands, dtypes)))
    return list(map(as_float64, results))


def _exact_body(place: Place, body: Body, arguments: Sequence[Array]) -> list[Array]:
    graph = Graph(body, place, checkpoints=True, reruns=True)
    values = Environment(zip(graph.inputs, arguments, strict=True))
    values.run(graph.nodes, lambda node: _exact(node, *values.of(node.inputs)))
    return list(map(as_float64, values.of(graph.outputs)))


def _widened(aval: Any) -> Any:
    return aval.update(dtype=jnp.dtype("float64")) if is_float(aval) else aval
