"""For the Inductor accuracy checker: adding a second, reference run of each kernel to a program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.call import Arrays, Call, Operator, as_float64, is_float, type_of
from npu_emu.dispatch.primitive import with_context
from npu_emu.state.context import RunState
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Environment, Node
from npu_emu.transform.inductor import CheckedKernel, Checker
from npu_emu.transform.passes.fusion import FusedKernel
from precision.formats import BFLOAT16, FLOAT16, Format, codes
from precision.rounding import round_float


@dataclasses.dataclass(frozen=True)
class _Exact(Operator):
    """An operator's mathematical formula in float64, rounded once to its results' types."""

    inner: Call
    types: tuple[Any, ...]
    name = "Reference"

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        definition = self.inner.operator.definition(self.inner)
        assert definition
        return [
            codes.store(round_float(x, type).value, type) if isinstance(type, Format) else x
            for x, type in zip(definition(*map(as_float64, operands)), self.types, strict=True)
        ]


def _silent(call: Call) -> Call:
    """A copy of `call` that reports nothing and sets no overflow flag. Injected faults remain."""
    run = call.context.run
    quiet = RunState(silent=True, device=run.device, corrupted_bits=run.corrupted_bits)
    return with_context(call, call.context._replace(run=quiet))


def add_check(
    checker: Checker,
    number: int,
    nodes: Sequence[Node],
    calls: Mapping[Node, Call],
    values: Environment,
) -> None:
    """Compare a fused kernel with its unfused run, or a lone operator with its float64 formula."""
    inside, quiet = set(nodes), {node: _silent(calls[node]) for node in nodes if node in calls}
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside))
    outputs = [x for node in nodes for x in node.outputs if x.is_float and set(x.users) - inside]
    first, is_fused = next(iter(quiet.values())), len(nodes) > 1
    if not outputs or not (is_fused or first.operator.definition(first)):
        return
    types = {type_of(x) for x in inputs if x.is_float}

    def run(fused: bool, arrays: Arrays) -> list[Array]:
        local = Environment(zip(inputs, arrays, strict=True))
        kernel = FusedKernel(local, first.context)
        for node in nodes:
            call, operands = quiet.get(node), local.of(node.inputs)
            if fused:
                results = kernel.apply(node, call)
            else:
                results = call(*operands) if call else jaxprs.rebind(node.equation, operands)
            local.update(zip(node.outputs, results, strict=True))
        return local.of(outputs)

    def reference(*arrays: Array) -> list[Array]:
        if is_fused:  # The vendor checker's reference widens bfloat16 to float32, not float16.
            return run(BFLOAT16 in types and FLOAT16 not in types, arrays)
        (node,) = nodes
        given = dict(zip(inputs, arrays, strict=True))
        exact = _Exact(first, tuple(type_of(x) if is_float(x) else None for x in node.outputs))
        faultless = first.context._replace(run=RunState(silent=True))
        call = dataclasses.replace(first, operator=exact, context=faultless)
        results = dict(zip(node.outputs, call(*(given[x] for x in node.inputs)), strict=True))
        return [results[x] for x in outputs]

    kinds = dict.fromkeys(call.operator.name.lower() for call in quiet.values())
    prefix = f"{checker.prefix}_fused" if is_fused else checker.prefix
    checked = CheckedKernel(
        checker,
        "_".join([prefix, *list(kinds)[:6], str(number)]),
        [node.place.node or call.operator.name for node, call in quiet.items()],
        lambda *arrays: (run(is_fused, arrays), reference(*arrays)),
    )
    arrays = values.of(inputs)
    jax.debug.callback(checked, arrays, values.of(outputs), reference(*arrays))
