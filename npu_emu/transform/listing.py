"""The operators of a program, in order, and what they read from each other."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from npu_emu.core.tracing.walker import Body
from npu_emu.dispatch.call import Call, operator_p
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED, Graph, Node, Place, Value
from npu_emu.transform.program import Program
from precision.errors import first_few
from precision.formats import BlockFormat, Format
from precision.policy.config_files import Rules, reach
from precision.policy.lowering import Lowering

Reads = frozenset[int]  # The list positions of the operators that a value was computed from.
_RULE_SETTINGS = ("keep_dtype", "customize_dtypes", "op_precision_mode", "modify_mixlist")


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of a chip operator, as `ne.explain` lists it.

    Attributes:
        name: The graph node's name, by which settings such as `keep_dtype` can select it.
        operator: The operator's type, such as "MatMul".
        backward: Whether it belongs to a backward pass.
        lowering: The number formats that it runs in, and the reason for them.
        casts: The conversions that the precision mode puts before and after its kernel.
        shape: The shape of its first result.
        reads: The positions, in the listing, of the operators whose results it reads.
    """

    name: str
    operator: str
    backward: bool
    lowering: Lowering
    casts: tuple[str, ...]
    shape: tuple[int, ...]
    reads: tuple[int, ...]
    _traceback: Any = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def source(self) -> str:
        """The line of the user's code that this operator came from, as "file:line"."""
        return jaxprs.source_line(self._traceback)


def steps_of(program: Program) -> list[Step]:
    """Every operator that a program runs. A loop's body is listed once."""
    steps: list[Step] = []
    _list(program.compiled, program.place, [Reads()] * len(program.input_types), steps)
    return steps


def _list(body: Body, place: Place, given: Sequence[Reads], steps: list[Step]) -> list[Reads]:
    """Append the jaxpr's operators to `steps`. Return each output's producers, as indices there."""
    graph = Graph(body, place)
    reads: dict[Value, Reads] = dict(zip(graph.inputs, given, strict=True))
    for node in graph.nodes:
        each = [reads.get(value, Reads()) for value in node.inputs]
        results = [together := Reads().union(*each)] * len(node.outputs)
        if node.name == operator_p.name and not node.params["call"].context.run.silent:
            results = [Reads([len(steps)])] * len(node.outputs)
            steps.append(_step(node, together))
        elif node.name == EMULATED:
            inner = node.params["program"]
            results = _list(inner.compiled, inner.place, each, steps)
        elif bodies := jaxprs.bodies(node.equation):
            # A sub-jaxpr's inputs are the equation's last operands. The sub-jaxpr of a `while`'s
            # condition is dropped below, since its result count differs from the equation's.
            ends = [_list(b, node.place, each[len(each) - len(jaxprs.input_types(b)) :], steps)
                    for b in bodies]  # fmt: skip
            ends = [end for end in ends if len(end) == len(results)]
            results = [Reads().union(*options) for options in zip(*ends, strict=True)]
        reads.update(zip(node.outputs, results, strict=True))
    return [reads.get(value, Reads()) for value in graph.outputs]


def _step(node: Node, reads: Reads) -> Step:
    call: Call = node.params["call"]
    name, operator = node.place.node or call.operator.name, call.operator.name
    about = (call.context.backward, call.lowering, tuple(_casts(node, call.lowering)))
    return Step(name, operator, *about, node.output.shape, tuple(sorted(reads)), node.traceback)


def _casts(node: Node, lowering: Lowering) -> Iterator[str]:
    if lowering.traits is None:  # No precision mode applies, as for a Cast that the user wrote.
        return
    floats = isinstance(lowering.input, Format | BlockFormat)
    if floats and lowering.input != lowering.origin:
        yield f"{lowering.origin} > {lowering.input} before"
    if node.output.is_float and str(node.output.dtype) != str(lowering.output.dtype):
        yield f"{lowering.output} > {node.output.dtype} after"


def unmatched_rules(program: Program) -> Iterator[str]:
    """A warning for each per-operator setting, like `keep_dtype`, with an entry that is unused."""
    settings = program.options.context.settings
    if not any(getattr(settings, setting) for setting in _RULE_SETTINGS):
        return
    steps = steps_of(program)
    types = {name for step in steps for name in (step.operator, step.lowering.operator)}
    # `grad(emulate(f))` has no backward pass yet: don't warn of unmatched gradient settings.
    to_come = () if any(step.backward for step in steps) else ("Grad", "Backprop")
    for setting in _RULE_SETTINGS:
        rules: Rules[object] = getattr(settings, setting) or Rules()
        unmatched = [
            name
            for name, _ in rules.by_name
            if not name.startswith(("Gradients",) if to_come else ())
            and not any(reach(name, step.name) for step in steps)
        ]
        unmatched += [
            f"OpType::{name}"
            for name, _ in rules.by_type
            if name not in types and not any(part in name for part in to_come)
        ]
        if unmatched:
            yield (
                f"{setting}: nothing in this function matches {first_few(unmatched)}. "
                "ne.explain(fn, *args) lists its nodes and their types."
            )
