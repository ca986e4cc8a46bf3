"""Running a program beside its float64 twin, which shows the error accumulated so far.

The twin takes the chip's integers and decisions, so both walk the same path.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.tracing.configuration import kernel_config
from npu_emu.dispatch.call import Call, is_float, operator_p
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.measures import as_float64
from npu_emu.dispatch.observing.reference import relative_error
from npu_emu.dispatch.primitive import anonymous
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED, Environment, Graph, Node, Place
from npu_emu.transform.rules import table

Pair = tuple[Array, Array]  # A value on the chip, and its twin.

_serials = itertools.count()


def with_shadow(place: Place, body: jaxprs.Body, arguments: Sequence[Array]) -> list[Array]:
    """Apply a compiled body, and report each operator's distance from its twin."""
    with kernel_config():
        return [x for x, _ in _run(place, body, list(map(_fresh, arguments)))]


def _fresh(x: Array) -> Pair:
    return x, x  # It is widened when it is read, so that weights are not held twice.


def _wide(pairs: Sequence[Pair]) -> list[Pair]:
    return [(x, as_float64(twin)) for x, twin in pairs]


class _Pairs(Environment):
    def __missing__(self, value: Any) -> Pair:
        return _fresh(super().__missing__(value))


def _run(place: Place, body: jaxprs.Body, arguments: Sequence[Pair]) -> list[Pair]:
    graph = Graph(body, place, opens=[False, True])
    pairs = _Pairs(zip(graph.inputs, arguments, strict=True))
    pairs.run(graph.nodes, lambda node: _apply(node, pairs.of(node.inputs)))
    return pairs.of(graph.outputs)


def _apply(node: Node, operands: list[Pair]) -> Sequence[Pair]:
    actual, twins = [x for x, _ in operands], [twin for _, twin in operands]
    if node.name == operator_p.name:
        return _operate(node.params["call"], actual, twins)
    if node.name == EMULATED:
        return _run(node.place, node.params["program"].compiled, operands)
    if node.name in ("scan", "while", "cond"):
        return _control(node, operands)
    results = jaxprs.rebind(node.equation, actual)
    if table.is_mover(node) and any(x is not twin for x, twin in operands):
        return list(
            zip(results, jaxprs.rebind(node.equation, list(map(as_float64, twins))), strict=True)
        )
    return list(map(_fresh, results))


def _operate(call: Call, actual: Sequence[Array], twins: Sequence[Array]) -> Sequence[Pair]:
    call = dataclasses.replace(call, context=call.context._replace(serial=next(_serials)))
    results = call(*actual)
    if call.operator.definition(call) is None or not call.context.run.recording:
        return list(map(_fresh, results))
    exact, error = _twin(anonymous(call), results, twins)
    callbacks.report_accumulated(call, error)
    return [(y, twin if is_float(y) else y) for y, twin in zip(results, exact, strict=True)]


@functools.partial(jax.jit, static_argnums=0)
def _twin(call: Call, results: Sequence[Array], twins: Sequence[Array]) -> tuple[Any, Array]:
    definition = call.operator.definition(call)
    assert definition
    exact = [x.astype(jnp.float64) for x in definition(*map(as_float64, twins))]
    return exact, relative_error(results, exact).astype(jnp.float32)


def _control(node: Node, operands: list[Pair]) -> Sequence[Pair]:
    def body(which: jaxprs.Body, *parts: Sequence[Pair]) -> list[Pair]:
        return _wide(_run(node.place, which, [pair for part in parts for pair in part]))

    bodies, params = jaxprs.bodies(node.equation), node.params
    if node.name == "cond":
        branches = [functools.partial(body, branch, operands[1:]) for branch in bodies]
        return lax.switch(operands[0][0], branches)
    if node.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        if bodies[0].out_avals[0].shape:  # Under `vmap` each item stops by itself.
            return list(map(_fresh, jaxprs.rebind(node.equation, [x for x, _ in operands])))
        return lax.while_loop(
            lambda state: body(bodies[0], operands[:first], state)[0][0],
            lambda state: body(bodies[1], operands[first:second], state),
            _wide(operands[second:]),
        )

    shared, carried = jaxprs.scan_layout(node.equation)

    def step(state: list[Pair], items: list[Pair]) -> tuple[list[Pair], list[Pair]]:
        results = body(bodies[0], operands[:shared], state, items)
        return results[:carried], results[carried:]

    start, items = _wide(operands[shared : shared + carried]), operands[shared + carried :]
    state, stacked = lax.scan(step, start, items, params["length"], params["reverse"])
    return [*state, *stacked]
