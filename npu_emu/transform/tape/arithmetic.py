"""How a tape runs one node of a compiled program: as the chip does, or in float64."""

import contextlib
import functools
import math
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
    definition = _defined(anonymous(node.params["call"]), tuple(x.dtype for x in node.inputs))
    return _uncompiled_if_small(
        node, lambda *operands: executors.execute(definition, operands, node.place.context)
    )


def _uncompiled_if_small(node: Node, run: Run) -> Run:
    is_small = sum(math.prod(x.shape) for x in node.inputs) <= _MOST_FOR_NUMPY

    def chosen(*operands: Array) -> Sequence[Array]:
        with executors.only("host") if is_small else contextlib.nullcontext():
            return run(*operands)

    return chosen


@functools.lru_cache(1024)
def _defined(call: Call, dtypes: tuple[Any, ...]) -> Run:
    """An operator's definition. One that has none, such as a quantiser, takes `dtypes` and runs."""
    definition = call.operator.definition(call)

    def exact(*operands: Array) -> Sequence[Array]:
        if definition:
            return list(map(as_float64, definition(*map(as_float64, operands))))
        return list(map(as_float64, call(*map(_as_declared, operands, dtypes))))

    return exact


def _as_declared(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if is_float(x) else x


def _exact(node: Node, *operands: Array) -> Sequence[Array]:
    dtypes, wide = tuple(x.dtype for x in node.inputs), list(map(as_float64, operands))
    if node.name == operator_p.name:
        return _defined(anonymous(node.params["call"]), dtypes)(*operands)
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
