"""Running PyTorch's CPU kernels on device tensors, and reporting the kernels that round."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.execution import new_faults, origins
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors.host import on_host, synchronize
from npu_emu.torch.tensors.tensor import Tensor, dtype_name, storage_of, tensors_in
from precision.adapter.refusals import HostRule
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, FLOATS, INTEGERS, DataType
from precision.modes import Unit
from precision.policy import lower_to_host
from precision.policy.steps import amend, in_one_type

FORMATS = {format.dtype.name: format for format in FLOATS if format.dtype}
_TYPES = {type.dtype.name: type for type in (*FLOATS, *INTEGERS) if type.dtype}
_FORBIDS_FALLBACKS = "TORCH_NPU_FALLBACK_CPU_DISABLE"
write_count = PerThread(0)  # Counts dispatched operators' writes, to spot unemulated C++ writes.


class HostFallbackWarning(UserWarning):
    """An operator ran in PyTorch's CPU arithmetic.

    The message says whether a device would send it to its host too, or it is only not emulated.

    >>> with pytest.warns(npu_emu.torch.HostFallbackWarning, match="aten::lgamma"):
    ...     _ = torch.ones(1).npu().lgamma()
    """

    __module__ = "npu_emu.torch"


def is_inexact(x: torch.Tensor) -> bool:
    """Whether a tensor holds floating-point values, real or complex."""
    return x.is_floating_point() or x.is_complex()


def element_format(dtype: torch.dtype) -> DataType:
    """The format that a row shows for `dtype`: its parts' if complex, and float32 if unknown."""
    return _TYPES.get(dtype_name(dtype.to_real()), FLOAT32)


def run(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call one of PyTorch's functions, with device tensors treated as plain CPU tensors."""
    with on_host():
        return function(*args, **kwargs)


def raise_pytorchs_error(function: Function, args: Args, kwargs: Kwargs) -> None:
    """If PyTorch refuses a call on a CPU, raise its error. No argument is changed."""
    if any(private.is_dtensor_class(type(x)) for x in tensors_in([*args, *kwargs.values()])):
        return  # A DTensor has no memory of its own for the CPU to read.
    with on_host(), torch.no_grad():
        copies, named = private.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        function(*copies, **named)


def name_fallback(name: str, tensors: Sequence[torch.Tensor]) -> None:
    """Warn, and tell the reports, that the current operator ran in the CPU's arithmetic."""
    write_count.value += 1
    dtype = next((dtype_name(x.dtype) for x in tensors if is_inexact(x)), "")
    context = origins.context_of_row()
    lowering = lower_to_host(name, FORMATS.get(dtype, FLOAT32), context.settings)
    observers.publish(messages.UnmeasuredCall(context, lowering, "fallback"))
    warnings.warn(
        f"The operator {name} is not emulated, and falls back to the host. Its results are "
        "PyTorch's on a CPU.",
        HostFallbackWarning,
        stacklevel=1,  # Always this location, so that Python warns once for each operator.
    )


def run_as_device_does(op: private.Operator, args: Args, kwargs: Kwargs, rule: HostRule) -> Any:
    """Run an operator that a device sends to its host because of `rule`, and report that."""
    context, name = origins.context_of_row(), private.schema(op).name
    absence = f"The operator {name} has no kernel on {context.settings.chip}"
    if not rule.is_silent and os.environ.get(_FORBIDS_FALLBACKS) == "1":
        raise UnsupportedOnChip(
            f"{absence}, and {_FORBIDS_FALLBACKS}=1 forbids running it on the host. "
            "Compute it on .cpu() copies, or unset that variable."
        )
    write_count.value += 1
    if context.run.recording:
        result, overflowed = new_faults.run_and_find(op, args, kwargs)
    else:
        result, overflowed = run(op, args, kwargs), False
    type = element_format(next(tensors_in([*args, *kwargs.values()])).dtype)
    lowering = in_one_type(name, type, context.settings, Unit.HOST, "a device runs it on its host")
    note = f"A device {'silently ' * rule.is_silent}runs it on the host too."
    verdict = "overflow" if overflowed else "fallback"
    observers.publish(messages.UnmeasuredCall(context, amend(lowering, rule.fact), verdict, note))
    if not rule.is_silent:
        message = f"{absence}, and falls back to the host. A device does the same, which is slow."
        warnings.warn(message, HostFallbackWarning, stacklevel=1)  # Once for each operator.
    return result


def run_watched(
    name: str, function: Callable[[], Any], tensors: Sequence[torch.Tensor], writes: bool
) -> Any:
    """Run an operator's composite implementation, which may compute on the CPU unemulated.

    C++ can read the memory of `tensors` directly. `function` is reported as the CPU fallback `name`
    if it returns a CPU tensor, or returns or `writes` values that no dispatched operator made.
    """
    synchronize()
    before, result = write_count.value, function()
    with private.without_functions():
        tensors = list(map(private.local_part, tensors))
        given = [storage_of(x) for x in tensors]
        made = [
            x
            for x in map(private.local_part, tensors_in([result]))
            if is_inexact(x) and x.numel() and not any(storage_of(x) is old for old in given)
        ]
        is_unexplained = write_count.value == before and (made or writes)
        if is_unexplained or not all(isinstance(x, Tensor) for x in made):
            with origins.running(origins.of_operands(tensors)):
                name_fallback(name, [*tensors, *made])
    return result
