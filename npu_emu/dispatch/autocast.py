"""Autocast: the casts that go before a forward operator."""

from typing import Any

from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.state.context import Context
from precision.formats import FLOAT16, FLOAT32
from precision.operators.autocast import BANNED, TO_AUTOCAST_DTYPE, TO_FLOAT32
from precision.policy import TENSOR_FORMATS


def unsafe_to_autocast(operator: str) -> RuntimeError:
    """The error for an operator that autocast refuses."""
    return RuntimeError(
        f"{operator} is unsafe to autocast. Use binary_cross_entropy_with_logits, "
        "or switch autocast off for it."
    )


def autocast(context: Context, operator: str, *operands: Any) -> tuple[Context, Any]:
    """Cast an operator's operands, and switch autocast off for it and its derivatives."""
    settings, runtime = context.settings, context.run
    if not runtime.autocast_enabled:
        return context, operands
    if operator in BANNED:
        raise unsafe_to_autocast(operator)
    context = context.with_run(autocast_enabled=False, autocast_format=None)
    if operator not in TO_AUTOCAST_DTYPE | TO_FLOAT32:
        return context, operands

    target = FLOAT32 if operator in TO_FLOAT32 else runtime.autocast_format or FLOAT16
    settings.hardware.require(target, f"{operator} under autocast")

    def is_eligible(x: Any) -> bool:
        return x is not None and is_float(x) and type_of(x) in TENSOR_FORMATS

    return context, [convert(context, x, target) if is_eligible(x) else x for x in operands]
