"""Reporting the operators of a program that is traced, but never run."""

from collections.abc import Iterator
from typing import Any

from npu_emu.dispatch.call import Call, operator_p
from npu_emu.dispatch.observing import callbacks, messages
from npu_emu.state import observers


def calls_in(program: Any) -> Iterator[Call]:
    """The operator calls that a report would list, in a jaxpr and in the jaxprs within it."""
    for equation in program.eqns:
        if equation.primitive is operator_p:
            if equation.params["call"].is_reported:
                yield equation.params["call"]
            continue
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from calls_in(inner)


def report(call: Call) -> None:
    """Give any open report a row for `call`, with its formats and no judgement."""
    if call.context.run.recording:
        context = callbacks.named(call).context
        observers.publish(messages.UnmeasuredCall(context, call.lowering, "unjudged"))
