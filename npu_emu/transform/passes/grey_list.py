"""Under mixed precision, a grey operator follows its producer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from npu_emu.dispatch.call import Call, operator_p, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import CAST
from npu_emu.dispatch.primitive import rewritten, unmapped
from npu_emu.transform.graph.nodes import Node, Value
from npu_emu.transform.rules import table
from precision import policy
from precision.formats import FLOAT32, Format
from precision.modes import MixList
from precision.operators import TABLE
from precision.policy.kernel_choice import mix_list, mixes_precision


class _Origin(NamedTuple):
    """Where a value comes from.

    Attributes:
        format: What its producer ended up giving, if it has one.
        backward: Whether that producer belongs to a backward pass.
        constant: Whether it is computed from constants alone.
    """

    format: Format | None = None
    backward: bool = False
    constant: bool = False


_CONSTANT = _Origin(constant=True)


def settled_calls(nodes: Sequence[Node], inputs: Sequence[Value]) -> dict[Node, Call]:
    """Each operator's call, lowered again now that its producer is known."""
    calls: dict[Node, Call] = {}
    origins = dict.fromkeys(inputs, _Origin())
    for node in nodes:
        operands = [origins.get(x, _CONSTANT) for x in node.inputs]
        floats = [origin for origin, x in zip(operands, node.inputs, strict=True) if x.is_float]
        constant = all(origin.constant for origin in operands)
        first = _followed(floats, node.is_backward)
        if node.name == operator_p.name:
            follow = functools.partial(_following, first.format)
            calls[node] = call = rewritten(node.params["call"], follow)
            for value in node.outputs:
                origins[value] = _Origin(_given(call, first, value), node.is_backward, constant)
        else:
            moved = first if table.is_mover(node) else _Origin()
            origins |= dict.fromkeys(node.outputs, moved._replace(constant=constant))
    return calls


def _followed(operands: Sequence[_Origin], backward: bool) -> _Origin:
    """The first operand that is no constant; in a backward pass, the first gradient."""
    if backward:
        return next((origin for origin in operands if origin.backward), _Origin())
    return min(operands, key=lambda x: (x.constant, x.constant and not x.format), default=_Origin())


def _following(producer: Format | None, call: Call) -> Call:
    lowering, settings = call.lowering, call.context.settings
    if not (lowering.traits and mixes_precision(settings)):
        return call
    traits = dataclasses.replace(lowering.traits, producer=producer)
    return dataclasses.replace(
        call, lowering=policy.lower(lowering.operator, lowering.origin, settings, traits)
    )


def _given(call: Call, operand: _Origin, result: Value) -> Format | None:
    given = call.lowering.output
    if widens(call) and mix_list(TABLE[CAST.name], call.context.settings) is not MixList.BLACK:
        given = operand.format or call.lowering.origin
    declared = type_of(result) if result.is_float else None
    if not (isinstance(given, Format) and isinstance(declared, Format)):
        return None
    return given if declared.holds(given) else declared


def widens(call: Call) -> bool:
    """Whether a call is a Cast from a narrower float to float32."""
    source, target = call.lowering.origin, call.lowering.output
    is_narrower = isinstance(source, Format) and source.bits < 32
    return unmapped(call).operator is CAST and is_narrower and target == FLOAT32
