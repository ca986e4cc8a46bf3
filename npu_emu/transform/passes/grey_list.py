"""Under mixed precision, a grey-listed operator runs in the format of its input's producer."""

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


class _Producer(NamedTuple):
    """What is known of the operator that made a value.

    Attributes:
        format: The value's number format as the operator gave it. None for a program's input.
        backward: Whether the operator belongs to a backward pass.
        constant: Whether the value is computed from constants alone.
    """

    format: Format | None = None
    backward: bool = False
    constant: bool = False


_CONSTANT = _Producer(constant=True)


def calls_following_producers(nodes: Sequence[Node], inputs: Sequence[Value]) -> dict[Node, Call]:
    """Re-choose each operator's formats, as mixed precision's grey list follows its input's."""
    calls: dict[Node, Call] = {}
    origins = dict.fromkeys(inputs, _Producer())
    for node in nodes:
        operands = [origins.get(x, _CONSTANT) for x in node.inputs]
        floats = [origin for origin, x in zip(operands, node.inputs, strict=True) if x.is_float]
        constant = all(origin.constant for origin in operands)
        first = _followed(floats, node.is_backward)
        if node.name == operator_p.name:
            follow = functools.partial(_following, first.format)
            calls[node] = call = rewritten(node.params["call"], follow)
            for value in node.outputs:
                origins[value] = _Producer(_given(call, first, value), node.is_backward, constant)
        else:
            moved = first if table.only_moves_data(node) else _Producer()
            origins |= dict.fromkeys(node.outputs, moved._replace(constant=constant))
    return calls


def _followed(operands: Sequence[_Producer], backward: bool) -> _Producer:
    """The operand whose format to take: the first non-constant, or first gradient if `backward`."""
    if backward:
        return next((origin for origin in operands if origin.backward), _Producer())
    return min(
        operands, key=lambda x: (x.constant, x.constant and not x.format), default=_Producer()
    )


def _following(producer: Format | None, call: Call) -> Call:
    lowering, settings = call.lowering, call.context.settings
    if not (lowering.traits and mixes_precision(settings)):
        return call
    traits = dataclasses.replace(lowering.traits, producer=producer)
    return dataclasses.replace(
        call, lowering=policy.lower(lowering.operator, lowering.origin, settings, traits)
    )


def _given(call: Call, operand: _Producer, result: Value) -> Format | None:
    """The format that `call` really gives `result` in, which may be narrower than its dtype."""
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
