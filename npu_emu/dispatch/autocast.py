"""Autocast: the casts that go before a forward operator."""

from typing import Any

from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.state.context import Context
from precision.formats import FLOAT16, FLOAT32
from precision.operators import AUTOCAST, Autocast
from precision.policy import TENSOR_FORMATS


def unsafe_to_autocast(operator: str) -> RuntimeError:
    """The error for an operator that autocast refuses."""
    return RuntimeError(
        f"{operator} is unsafe to autocast. Use binary_cross_entropy_with_logits, "
        "or switch autocast off for it."
    )


def autocast(context: Context, operator: str, *operands: Any) -> tuple[Context, Any]:
    """If autocast is on, cast `operands` as its lists demand for the operator named `operator`.

    Return a context with autocast off, for the operator and its derivatives, and the operands.
    """
    settings, runtime = context.settings, context.run
    if not runtime.autocast_enabled:
        return context, operands
    kind = AUTOCAST.get(operator)
    if kind is Autocast.BANNED:
        raise unsafe_to_autocast(operator)
    context = context.with_run(autocast_enabled=False, autocast_format=None)
    if kind in (None, Autocast.PROMOTE):
        return context, operands

    target = (runtime.autocast_format or FLOAT16) if kind is Autocast.LOWER else FLOAT32
    settings.hardware.require(target, f"{operator} under autocast")

    def is_eligible(x: object) -> bool:
        return x is not None and is_float(x) and type_of(x) in TENSOR_FORMATS

    return context, [convert(context, x, target) if is_eligible(x) else x for x in operands]
