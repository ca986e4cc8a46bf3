"""The second pass: the graph compiler's choices, which depend on an operator's neighbours."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from npu_emu.ops.call import Call, Context, is_float, operator_p, type_of
from npu_emu.ops.kernel_operator import CAST, convert
from npu_emu.ops.matmul import MATMUL, MATMUL_OF_TRANSPOSE
from npu_emu.ops.primitive import rewritten, unmapped
from npu_emu.ops.vector_operator import VectorOperator
from npu_emu.transform import jaxprs, rules
from npu_emu.transform.graph import Environment, Graph, Node, Place, Value
from precision import policy
from precision.formats import FLOAT32, Format
from precision.kernel_choice import mix_list, mixes_precision
from precision.modes import MixList, Unit
from precision.operators import TABLE


class _Origin(NamedTuple):
    """Where a value comes from. Constants have none.

    Attributes:
        format: What its producer ended up giving. A body's inputs have no producer.
        backward: Whether that producer belongs to a backward pass.
    """

    format: Format | None = None
    backward: bool = False


class Compiler:
    """Applies the grey list and fusion to a program of operators, and drops what is unused."""

    def __init__(self, *, fuse: bool, in_order: bool) -> None:
        self.fuse, self.in_order = fuse, in_order

    def run(
        self, place: Place, body: jaxprs.Body, arguments: Sequence[Array], constants: int = 0
    ) -> list[Array]:
        """Apply a body whose first arguments are `constants` in number."""
        graph = Graph(body, place)
        nodes = graph.needed(lambda node: node.inputs)
        values = Environment(zip(graph.inputs, arguments, strict=True))
        origins = dict.fromkeys(graph.inputs[constants:], _Origin())
        fusion = _Fusion(nodes, values) if self.fuse else None
        for node in nodes:
            with node.replaced():
                call = self._settled(node, origins) if node.name == operator_p.name else None
                results = fusion.apply(node, call) if fusion else None
                if results is None:
                    results = self._apply(node, call, values)
            values.update(zip(node.outputs, results, strict=True))
            origins |= _origins(node, call, origins)
        return [values[x] for x in graph.outputs]

    def _apply(self, node: Node, call: Call | None, values: Environment) -> Sequence[Array]:
        operands = [values[x] for x in node.inputs]
        if call and (weights := _transposed_weights(node, call)):
            swapped = dataclasses.replace(call, operator=MATMUL_OF_TRANSPOSE)
            return swapped(operands[0], values[weights])
        if node.name in jaxprs.CONTROL_FLOW:
            inside = functools.partial(self.run, node.place)
            return jaxprs.rebind_bodies(node.equation, operands, inside)
        return call(*operands) if call else jaxprs.rebind(node.equation, operands)

    def _settled(self, node: Node, origins: dict[Value, _Origin]) -> Call:
        def settle(call: Call) -> Call:
            context, lowering = call.context._replace(in_order=self.in_order), call.lowering
            if lowering.site and mixes_precision(context.settings):
                producer = _first_origin(node, context.backward, origins).format
                site = dataclasses.replace(lowering.site, producer=producer)
                lowering = policy.lower(lowering.operator, lowering.origin, context.settings, site)
            return dataclasses.replace(call, context=context, lowering=lowering)

        return rewritten(node.params["call"], settle)


def without_unused(place: Place, body: jaxprs.Body, arguments: Sequence[Array]) -> list[Array]:
    """Apply a body as it is, less the operators whose results nothing reads."""
    graph = Graph(body, place)
    values = Environment(zip(graph.inputs, arguments, strict=True))
    for node in graph.needed(lambda node: node.inputs):
        operands, inside = (
            [values[x] for x in node.inputs],
            functools.partial(without_unused, place),
        )
        with node.replaced():
            if node.name in jaxprs.CONTROL_FLOW:
                results = jaxprs.rebind_bodies(node.equation, operands, inside)
            else:
                results = jaxprs.rebind(node.equation, operands)
        values.update(zip(node.outputs, results, strict=True))
    return [values[x] for x in graph.outputs]


def _transposed_weights(node: Node, call: Call) -> Value | None:
    """For `a @ b.T`, `b`, where copying it would cost more than transposing the result."""
    if (
        call.operator is not MATMUL
        or call.lowering.variant
        or call.context.settings.runtime.watchers
    ):
        return None
    a, b, *bias = node.inputs
    transpose = b.made_by("transpose")
    is_matrix = len(a.shape) == len(b.shape) == 2 and a.dtype == b.dtype and not bias
    if transpose and is_matrix and 2 * a.shape[0] < a.shape[1] < b.shape[1]:
        return transpose.inputs[0] if transpose.params["permutation"] == (1, 0) else None
    return None


def _first_origin(node: Node, backward: bool, origins: dict[Value, _Origin]) -> _Origin:
    """That of the first operand that is no constant; in a backward pass, of the first gradient."""
    candidates = (origins[x] for x in node.inputs if x.is_float and x in origins)
    return next((x for x in candidates if x.backward or not backward), _Origin())


def _origins(node: Node, call: Call | None, origins: dict[Value, _Origin]) -> dict[Value, _Origin]:
    if not any(x in origins for x in node.inputs):
        return {}
    if call is None:
        moved = node.name in rules.MOVERS
        origin = _first_origin(node, node.place.backward, origins) if moved else _Origin()
        return dict.fromkeys(node.outputs, origin)

    settings, backward, lowering = call.context.settings, call.context.backward, call.lowering
    source, given = lowering.origin, lowering.output
    if _widens(call) and mix_list(TABLE[CAST.name], settings) is not MixList.BLACK:
        given = _first_origin(node, backward, origins).format or source

    def format_of(value: Value) -> Format | None:
        declared = type_of(value) if value.is_float else None
        if not (isinstance(given, Format) and isinstance(declared, Format)):
            return None
        return given if declared.holds(given) else declared

    return {value: _Origin(format_of(value), backward) for value in node.outputs}


def _widens(call: Call) -> bool:
    source, target = call.lowering.origin, call.lowering.output
    return unmapped(call).operator is CAST and isinstance(source, Format) and target == FLOAT32


class _Fusion:
    """Keeps a float32 twin of each value inside a chain of vector operators."""

    def __init__(self, nodes: Sequence[Node], values: Environment) -> None:
        self._values = values
        self._wide: dict[Value, Array] = {}
        self._chained: set[Node] = set()
        sources: dict[Value, tuple[Node, ...]] = {}
        for node in nodes:
            before = [source for x in node.inputs for source in sources.get(x, ())]
            if _is_fusible(node):
                same_pass = [x for x in before if _is_backward(x) == _is_backward(node)]
                self._chained.update(same_pass, [node] if same_pass else [])
                sources |= dict.fromkeys(node.outputs, (node,))
            elif _carries(node):
                sources |= dict.fromkeys(node.outputs, tuple(dict.fromkeys(before)))
        self._sources = sources

    def _twin(self, value: Value, backward: bool) -> Array | None:
        same_pass = all(_is_backward(x) == backward for x in self._sources.get(value, ()))
        return self._wide.get(value) if same_pass else None

    def apply(self, node: Node, call: Call | None) -> Sequence[Array] | None:
        """A chained operator's results. For any other node, None."""
        if call and node in self._chained:
            return self._in_float32(node, call)
        if _carries(node) and any(x in self._wide for x in node.inputs):
            context = Context(node.place.settings, node.place.backward)
            operands = [
                self._wide[x] if x in self._wide else _widened(context, self._values[x], x)
                for x in node.inputs
            ]
            twins = operands if call else jaxprs.rebind(node.equation, operands)
            self._wide.update(zip(node.outputs, twins, strict=True))
        return None

    def _in_float32(self, node: Node, call: Call) -> Sequence[Array]:
        context, lowering = call.context, call.lowering

        def entering(value: Value) -> Any:
            if (twin := self._twin(value, context.backward)) is not None:
                return twin
            x = self._values[value]
            lowered = value.is_float and lowering.narrows_input
            assert isinstance(lowering.input, Format)
            return convert(context, x, lowering.input) if lowered else x

        def fused(call: Call) -> Call:
            wide = policy.lower_fused(call.lowering, context.settings)
            types = (FLOAT32,) * len(call.result_types)
            return dataclasses.replace(call, lowering=wide, result_types=types)

        def leaving(x: Array, value: Value) -> Array:
            if not is_float(x):
                return x
            self._wide[value] = x
            if lowering.output != lowering.origin:
                x = convert(context, x, lowering.output)
            return convert(context, x, type_of(value), lowering.output_rounding)

        results = rewritten(call, fused)(*map(entering, node.inputs))
        return list(map(leaving, results, node.outputs))


def _widened(context: Context, x: Any, value: Value) -> Array:
    return convert(context, x, FLOAT32) if value.is_float else x


def _is_backward(node: Node) -> bool:
    return bool(node.params["call"].context.backward)


def _is_fusible(node: Node) -> bool:
    if node.name != operator_p.name:
        return False
    call = unmapped(node.params["call"])
    operator, lowering = call.operator, call.lowering
    computes = isinstance(operator, VectorOperator) and not operator.moves_data
    return (
        computes
        and lowering.unit is Unit.VECTOR
        and policy.can_fuse(lowering, call.context.settings)
    )


def _carries(node: Node) -> bool:
    """Whether a chain goes on through a node: one that moves values, or widens them."""
    if node.name == operator_p.name:
        call = node.params["call"]
        return _widens(call) or unmapped(call).operator in rules.GRAPH_MOVERS.values()
    return node.name in rules.MOVERS
