"""Fused kernels: chains of vector operators whose intermediate results stay in float32."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import Array

from npu_emu.dispatch.call import Call, is_float, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.dispatch.primitive import rewritten, unmapped
from npu_emu.state.context import Context
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Environment, Node, Value
from npu_emu.transform.passes.grey_list import widens
from npu_emu.transform.rules import table
from precision import policy
from precision.formats import FLOAT32, Format
from precision.modes import Unit

Calls = Mapping[Node, Call]


class _Stage(NamedTuple):
    """Forward or backward, and the Cube operators and loops before a node. Only equals fuse."""

    backward: bool
    depth: int


def find_kernels(nodes: Sequence[Node], calls: Calls) -> list[list[Node]]:
    """Group the nodes to fuse: two or more vector operators, and the data movement between them."""
    stages: dict[Value, _Stage] = {}
    kernels: dict[Node, list[Node]] = {}  # The nodes of a kernel share one list.
    for node in nodes:
        call, backward = calls.get(node), node.is_backward
        before = (stages.get(x) for x in node.inputs)
        depth = max((s.depth for s in before if s and s.backward == backward), default=0)
        waits = not _is_local_vector_work(call) if call else node.name in jaxprs.CONTROL_FLOW
        stage = _Stage(backward, depth + waits)
        stages |= dict.fromkeys(node.outputs, stage)

        feeding = [x.node for x in node.inputs if x.node in kernels and stages[x] == stage]
        if _computes(call) or (feeding and _carries(node, call)):
            kernels[node] = [node]
            for other in filter(None, feeding):
                small, large = sorted((kernels[node], kernels[other]), key=len)
                if small is not large:
                    large += small
                    kernels |= dict.fromkeys(small, large)
    distinct = {id(kernel): kernel for kernel in kernels.values()}.values()
    return [
        sorted(kernel, key=lambda node: node.index)
        for kernel in distinct
        if sum(_computes(calls.get(node)) for node in kernel) > 1
    ]


def _is_local_vector_work(call: Call) -> bool:
    """Whether `call` waits for neither the Cube nor other ranks."""
    return call.lowering.unit is Unit.VECTOR and call.lowering.rank_order is None


def _computes(call: Call | None) -> bool:
    if call is None or not _is_local_vector_work(call):
        return False
    operator = unmapped(call).operator
    is_arithmetic = isinstance(operator, VectorOperator) and not operator.moves_data
    return is_arithmetic and policy.has_float32_kernel(call.lowering)


def _carries(node: Node, call: Call | None) -> bool:
    if call:
        return widens(call) or unmapped(call).operator in table.DATA_MOVEMENT_OPERATORS.values()
    return table.only_moves_data(node)


class FusedKernel:
    """Evaluates one fused kernel's nodes, which read each other's results in float32, unrounded."""

    def __init__(self, values: Environment, context: Context) -> None:
        self._values, self._context = values, context
        self._unrounded: dict[Value, Array] = {}

    def apply(self, node: Node, call: Call | None) -> Sequence[Array]:
        """Evaluate `node`. Return its results rounded to their dtypes, for unfused nodes."""
        if call and _computes(call):
            return self._in_float32(node, call)
        stored = self._values.of(node.inputs)
        wide = [
            self._unrounded[value] if value in self._unrounded else _widened(self._context, x)
            for value, x in zip(node.inputs, stored, strict=True)
        ]
        unrounded = wide if call else jaxprs.rebind(node.equation, wide)
        self._unrounded.update(zip(node.outputs, unrounded, strict=True))
        return call(*stored) if call else jaxprs.rebind(node.equation, stored)

    def _in_float32(self, node: Node, call: Call) -> Sequence[Array]:
        context, lowering = call.context, call.lowering

        def entering(value: Value) -> Array:
            if value in self._unrounded:
                return self._unrounded[value]
            assert isinstance(lowering.input, Format)
            x, lowered = self._values[value], value.is_float and lowering.narrows_input
            return convert(context, x, lowering.input) if lowered else x

        def fused(call: Call) -> Call:
            wide = policy.lower_fused(call.lowering, context.settings)
            types = (FLOAT32,) * len(call.result_types)
            return dataclasses.replace(call, lowering=wide, result_types=types)

        def leaving(x: Array, value: Value) -> Array:
            if not is_float(x):
                return x
            self._unrounded[value] = x
            if lowering.output != lowering.origin:
                x = convert(context, x, lowering.output)
            return convert(context, x, type_of(value), lowering.output_rounding)

        results = rewritten(call, fused)(*map(entering, node.inputs))
        return list(map(leaving, results, node.outputs))


def _widened(context: Context, x: Array) -> Array:
    return convert(context, x, FLOAT32) if is_float(x) else x
