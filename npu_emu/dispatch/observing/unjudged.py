"""Reporting the operators of a program that is traced, but never run."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr

from npu_emu.dispatch.call import Call, operator_p
from npu_emu.dispatch.observing import callbacks, messages
from npu_emu.state import observers


def _calls_in(program: Any) -> Iterator[Call]:
    """The operator calls that a report would list, in a jaxpr and in the jaxprs within it."""
    for equation in program.eqns:
        if equation.primitive is operator_p:
            if equation.params["call"].is_reported:
                yield equation.params["call"]
            continue
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _calls_in(inner)


def report(program: ClosedJaxpr) -> None:
    """Give any open report a row for each operator of `program`, with formats and no judgement."""
    for call in _calls_in(program):
        if call.context.run.recording:
            context = callbacks.named(call).context
            observers.publish(messages.UnmeasuredCall(context, call.lowering, "unjudged"))
