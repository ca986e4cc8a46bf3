"""The vendor graph compiler's choices, such as fusion, that depend on an operator's neighbours."""

import dataclasses
import functools
from collections.abc import Sequence

from jax import Array

from npu_emu.core.tracing.walker import Body
from npu_emu.dispatch.call import Call
from npu_emu.ops.cube.matmul import MATMUL, MATMUL_OF_TRANSPOSE
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Environment, Graph, Node, Place, Value
from npu_emu.transform.options import Options
from npu_emu.transform.passes.fusion import FusedKernel, find_kernels
from npu_emu.transform.passes.grey_list import calls_following_producers
from npu_emu.transform.passes.kernel_checks import add_check


class Compiler:
    """Fuses a jaxpr's operators, drops unused ones, and picks grey-list operators' dtypes."""

    def __init__(self, options: Options, *, in_order: bool) -> None:
        self.options, self.in_order = options, in_order
        self._count = 0

    def run(
        self, place: Place, body: Body, arguments: Sequence[Array], constants: int = 0
    ) -> list[Array]:
        """Run the jaxpr `body`, compiled. Its first `constants` arguments count as constants."""
        graph = Graph(body, place, checkpoints=True)
        nodes, values = graph.needed(), Environment(zip(graph.inputs, arguments, strict=True))
        calls = {
            node: dataclasses.replace(call, context=call.context._replace(in_order=self.in_order))
            for node, call in calls_following_producers(nodes, graph.inputs[constants:]).items()
        }
        fused: dict[Node, FusedKernel] = {}
        kernels = self._kernels(nodes, calls)
        for kernel in kernels.values():
            if len(kernel) > 1:
                fused |= dict.fromkeys(kernel, FusedKernel(values, calls[kernel[0]].context))

        def apply(node: Node) -> Sequence[Array]:
            call = calls.get(node)
            if node in fused:
                return fused[node].apply(node, call)
            if call and (weights := _transposed_weights(node, call)):
                swapped = dataclasses.replace(call, operator=MATMUL_OF_TRANSPOSE)
                return swapped(values[node.inputs[0]], values[weights])
            operands, inside = values.of(node.inputs), functools.partial(self.run, node.place)
            return (
                call(*operands) if call else jaxprs.rebind_bodies(node.equation, operands, inside)
            )

        values.run(nodes, apply)
        if checker := self.options.checker:
            for number, kernel in kernels.items():
                add_check(checker, number, kernel, calls, values)
        return values.of(graph.outputs)

    def _kernels(self, nodes: Sequence[Node], calls: dict[Node, Call]) -> dict[int, list[Node]]:
        """The nodes of each fused kernel (without fusion, of each operator), by kernel id."""
        kernels = find_kernels(nodes, calls) if self.options.fuse else [[node] for node in calls]
        numbered, unfused = enumerate(kernels, self._count), self.options.unfused
        self._count += len(kernels)
        return {n: kernel for n, kernel in numbered if unfused is not None and n not in unfused}


def without_unused(place: Place, body: Body, arguments: Sequence[Array]) -> list[Array]:
    """Evaluate the jaxpr `body`, skipping the operators whose results nothing reads."""
    graph, inside = Graph(body, place), functools.partial(without_unused, place)
    values = Environment(zip(graph.inputs, arguments, strict=True))
    values.run(
        graph.needed(), lambda n: jaxprs.rebind_bodies(n.equation, values.of(n.inputs), inside)
    )
    return values.of(graph.outputs)


def _transposed_weights(node: Node, call: Call) -> Value | None:
    """For a node `a @ b.T` that is quicker as `(b @ a.T).T`, return `b`. Otherwise return None."""
    if call.operator is not MATMUL:
        return None
    a, b, *bias = node.inputs
    transpose = b.made_by("transpose")
    if transpose and not bias and MATMUL_OF_TRANSPOSE.suits(call, a, b):
        return transpose.inputs[0] if transpose.params["permutation"] == (1, 0) else None
    return None
