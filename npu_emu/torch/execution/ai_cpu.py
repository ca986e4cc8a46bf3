"""Operators in dtypes that have no emulated kernel, such as float64, but that a device runs.

A device uses IEEE arithmetic for them, mostly on its AI CPU, so PyTorch's CPU kernels stand in.
"""

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import dry, observers
from npu_emu.torch import private
from npu_emu.torch.execution import cpu_fallback, new_faults, origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.tensor import dtype_name
from precision.adapter.refusals import Treatment
from precision.modes import Overflow, Unit
from precision.policy.steps import amend, in_one_type

# For each treatment that this module carries out: the unit, and who computes, in words.
UNITS = {
    Treatment.AI_CPU: (Unit.AI_CPU, "the AI CPU"),
    Treatment.AI_CORE: (Unit.VECTOR, "the vector unit"),
    Treatment.HOST: (Unit.HOST, "PyTorch's CPU kernel"),
}


def run(
    op: Operator, args: Args, kwargs: Kwargs, dtype: torch.dtype, treatment: Treatment, fact: str
) -> object:
    """Run `op`, which computes in `dtype`, and give reports a row that cites the fact `fact`."""
    context = origins.context_of_row()
    unit, worker = UNITS[treatment]
    has_flag = unit is Unit.VECTOR and context.settings.overflow is Overflow.SATURATION
    if not (context.run.recording or has_flag):
        return cpu_fallback.run(op, args, kwargs)

    result, overflowed = new_faults.run_and_find(op, args, kwargs)
    if overflowed and has_flag:
        observers.publish(messages.FlagRaised(private.schema(op).name, context))
    reason = f"{worker} computes it in {dtype_name(dtype)}"
    name, type = private.schema(op).name, cpu_fallback.element_format(dtype)
    lowering = amend(in_one_type(name, type, context.settings, unit, reason), fact)
    note = f"{reason[0].upper()}{reason[1:]}."
    verdict = "unjudged" if dry.is_on else "overflow" if overflowed else "ok"
    observers.publish(messages.UnmeasuredCall(context, lowering, verdict, note))
    return result
