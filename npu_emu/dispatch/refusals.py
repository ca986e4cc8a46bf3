"""Calls that the emulator can run, but that would not work on a device."""

import warnings

from npu_emu.dispatch.observing import messages
from npu_emu.dispatch.sources import calling_line
from npu_emu.state import observers
from npu_emu.state.context import Context
from precision.errors import RefusedOnDeviceWarning, UnsupportedOnChip
from precision.formats import FLOAT32, DataType
from precision.policy import lower_refused

# Python's record of the warnings that it has shown, so that each line of a script warns once.
_shown: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}
observers.subscribe(observers.Reset, lambda _: _shown.clear())


def refuse(
    context: Context, operator: str, problem: str, remedy: str, fact: str, type: DataType = FLOAT32
) -> None:
    """Warn of a porting problem and add a `refused` row to reports, or under `strict` raise.

    The caller then runs the call, so that one run finds all of a script's problems. Call this
    outside `dispatch`'s bodies, which run only when they are traced. The CPU and GPU profiles
    refuse nothing.

    Args:
        context: The call's context.
        operator: The name of the operator or function.
        problem: A sentence that says what a device does, such as "A device takes at most 8 axes."
        remedy: A sentence that says how to avoid the problem.
        fact: The key of the fact behind the refusal.
        type: The dtype of the operands.
    """
    settings = context.settings
    if settings.hardware.is_reference:
        return
    message = f"{operator} on {settings.chip}: {problem} {remedy}"
    context = context._replace(source=context.source or calling_line())
    lowering = lower_refused(operator, type, settings, fact)
    observers.publish(messages.UnmeasuredCall(context, lowering, "refused", f"{problem} {remedy}"))
    if settings.strict:
        raise UnsupportedOnChip(f"{message} To run it anyway, switch the setting strict off.")
    file, _, line = (context.source or "").rpartition(":")
    shown = _shown.setdefault(file, {})
    warnings.warn_explicit(message, RefusedOnDeviceWarning, file, int(line or 0), registry=shown)
