"""Tracking overflowed elements through eager calls of npu_emu's functions, by each array's `id`."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from npu_emu.accuracy.overflows import marks
from npu_emu.accuracy.overflows.marks import Marks, Rule
from npu_emu.accuracy.overflows.pending import UNCLAIMED
from npu_emu.dispatch.observing import messages
from npu_emu.ops.cube.attention import attend
from npu_emu.ops.vector.activations import LOG_SOFTMAX, SOFTMAX
from npu_emu.ops.vector.arithmetic import EXP, SUB
from npu_emu.ops.vector.conversions import cast_to
from npu_emu.ops.vector.indexing import select
from npu_emu.ops.vector.losses import classify
from npu_emu.ops.vector.numbers import WithNumbers
from npu_emu.ops.vector.reductions import REDUCE_MAX
from npu_emu.state import observers

_marked: dict[int, list[Marks]] = {}  # Per-element overflow flags, by each live array's `id`.
_overflows_seen = 0


def _rule(body: object, attributes: Mapping[str, Any], operands: Sequence[Any]) -> Rule:

    def values(position: int) -> np.ndarray:
        return np.asarray(operands[position], np.float32)

    operator = body.operator if isinstance(body, WithNumbers) else attributes.get("operator", body)
    if operator in (SOFTMAX, LOG_SOFTMAX):
        is_logarithm = operator is LOG_SOFTMAX
        return functools.partial(marks.softmax, values(0), attributes["axis"], is_logarithm)
    if operator is REDUCE_MAX and attributes["axis"] is not None:
        return functools.partial(marks.maximum, values(0), attributes["axis"])
    if operator is EXP:
        return functools.partial(marks.exponential, values(0))
    if body is select:
        return functools.partial(marks.selection, np.asarray(operands[2]))
    if operator is SUB:
        return marks.subtraction
    if body is attend and operands[3] is not None:
        queries, keys = (np.shape(x)[-2] for x in operands[:2])
        visible = np.tri(queries, keys, 0 if attributes["causal"] else keys, bool)
        return functools.partial(marks.attention, values(3), visible)
    if body is classify and np.ndim(operands[2]) < np.ndim(operands[0]):
        if not attributes.get("smoothing"):
            return functools.partial(marks.cross_entropy, values(0), np.asarray(operands[2]))
    elif body is cast_to or getattr(body, "pointwise", False):
        return marks.pointwise
    return marks.any_use


def _on_direct_call(call: messages.DirectCall) -> None:
    global _overflows_seen
    body, attributes, operands, result = call
    is_array = isinstance(result, jax.Array) and not isinstance(result, jax.core.Tracer)
    found = {}
    if any(id(x) in _marked for x in operands):
        given = [{own.overflow: own.bits for own in _marked.get(id(x), ())} for x in operands]
        found = marks.apply(_rule(body, attributes, operands) if is_array else marks.any_use, given)
    if not is_array:
        return

    jax.effects_barrier()
    after, _overflows_seen = _overflows_seen, UNCLAIMED.count
    if after < _overflows_seen and (claim := UNCLAIMED.claim(np.asarray(result), after)):
        found[claim.overflow] = marks.first_marks(claim)
    for overflow, bits in found.items():
        if bits.any():
            if id(result) not in _marked:
                weakref.finalize(result, _marked.pop, id(result))
            own = Marks(overflow, result.shape)
            own.write(own.bits, bits)
            _marked.setdefault(id(result), []).append(own)


observers.subscribe(messages.DirectCall, _on_direct_call)
