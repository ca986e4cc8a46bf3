"""Operators in dtypes that have no emulated kernel, such as float64, but that a device runs.

A device uses IEEE arithmetic for them, mostly on its AI CPU, so PyTorch's CPU kernels stand in.
"""

import cmath
import functools
from collections.abc import Iterable, Sequence

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import cpu_fallback, origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import dtype_name, tensors_in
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
    context = origins.current().context()
    unit, worker = UNITS[treatment]
    has_flag = unit is Unit.VECTOR and context.settings.overflow is Overflow.SATURATION
    if not (context.run.recording or has_flag):
        return cpu_fallback.run(op, args, kwargs)

    with on_host():
        read = [x for name, x in kwargs.items() if name not in schemas.out_names(op)]
        excused = _excuses([*args, *read], torch.Tag.pointwise in op.tags)
        result = op(*args, **kwargs)
        written = [schemas.by_name(op, args, kwargs)[name] for name in schemas.written_names(op)]
        overflowed = any(_has_new_faults(y, *excused) for y in _inexact([result, *written]))
    if overflowed and has_flag:
        observers.publish(messages.FlagRaised(origins.current().device))
    reason = f"{worker} computes it in {dtype_name(dtype)}"
    name, type = private.schema(op).name, cpu_fallback.element_format(dtype)
    lowering = amend(in_one_type(name, type, context.settings, unit, reason), fact)
    note = f"{reason[0].upper()}{reason[1:]}."
    verdict = "overflow" if overflowed else "ok"
    observers.publish(messages.UnmeasuredCall(context, lowering, verdict, note))
    return result


def _inexact(values: Iterable[object]) -> list[torch.Tensor]:
    return list(filter(cpu_fallback.is_inexact, tensors_in(values)))


def _excuses(operands: Sequence[object], by_element: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Masks of where a result may be Inf, and NaN, because one of the `operands` already is."""
    numbers = [x for x in operands if isinstance(x, float | complex) and not cmath.isfinite(x)]
    tensors = [*_inexact(operands), *(torch.tensor(x, device="cpu") for x in numbers)]

    def either(masks: Iterable[torch.Tensor]) -> torch.Tensor:
        masks = masks if by_element else (mask.any() for mask in masks)
        return functools.reduce(torch.logical_or, masks, torch.tensor(False, device="cpu"))

    return either(~x.isfinite() for x in tensors), either(x.isnan() for x in tensors)


def _has_new_faults(y: torch.Tensor, may_be_inf: torch.Tensor, may_be_nan: torch.Tensor) -> bool:
    """Whether `y` holds an Inf or a NaN outside the masks that excuse them."""
    return bool((y.isinf() & ~may_be_inf).any() or (y.isnan() & ~may_be_nan).any())
