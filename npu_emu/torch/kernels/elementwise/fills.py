"""Operators that put a Python number into a tensor, where it may become Inf or 0."""

from typing import Any

import torch
from torch import Tensor

from npu_emu.dispatch.python_numbers import is_lost
from npu_emu.ops.vector import elementary
from npu_emu.state.store import current_context
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.launch import launch
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.elementwise.arithmetic import FORMATS, by_rules, item_of
from npu_emu.torch.kernels.elementwise.pointwise import Operand
from npu_emu.torch.kernels.registry import kernel
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor as DeviceTensor
from npu_emu.torch.tensors.tensor import moved, tensors_in
from precision.adapter import numbers

# The functions whose numbers PyTorch's C++ rounds before any operator sees them.
ROUND_EARLY = frozenset(("where", "__setitem__"))


@kernel("masked_fill", takes_any_dtype=True)
def _masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    value = _fill_value(x, value)
    if not _loses(x.dtype, value):
        return x.masked_fill(mask, value)
    result = x.masked_fill(mask, 0)  # PyTorch checks the mask, and lays out the result.
    fill = by_rules(elementary.MASKED_FILL, None, numbers.FILL, None)
    return result.copy_(launch(fill, x, value, mask)) if result.numel() else result


@kernel("masked_fill_", takes_any_dtype=True)
def _masked_fill_in_place(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    value = _fill_value(x, value)
    if not _loses(x.dtype, value):
        return x.masked_fill_(mask, value)
    x.masked_fill_(mask, 0)  # PyTorch checks that `x` can take the result.
    return x.copy_(_masked_fill(x, mask, value))


def _fill_value(x: Tensor, value: Operand) -> Operand:
    """`value` for filling `x`: a device tensor is Cast to its dtype, and a CPU one is a number."""
    if not isinstance(value, Tensor) or value.dim():
        return value
    if not isinstance(value, DeviceTensor):
        return item_of(value)
    return (
        converted(value, x.dtype) if x.is_floating_point() or value.is_floating_point() else value
    )


def _loses(dtype: torch.dtype, value: object) -> bool:
    """Whether a device takes the number `value` though it is beyond the range of `dtype`."""
    format = FORMATS.get(dtype)
    if not (format and isinstance(value, int | float)):
        return False
    is_beyond = format.max < abs(value) < torch.inf or is_lost(value, format)
    return is_beyond and not origins.settings_here().hardware.is_reference


def report_if_lost(number: object, result: object) -> None:
    """Report a range event if `number`, which PyTorch has put into `result`, became Inf or 0."""
    if not (isinstance(result, Tensor) and current_context().run.counts_events):
        return
    if _loses(result.dtype, number) and result.numel():
        with on_host():
            blank, everywhere = torch.zeros((), dtype=result.dtype), torch.tensor(True)
            launch(by_rules(elementary.FILL, None, numbers.STORED, None), blank, number, everywhere)


def with_lost_numbers_filled(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a function of `ROUND_EARLY`, with a device tensor for each lost number.

    Filling that tensor reports the loss, and lets a report follow the value into the result.
    """
    given = (x for key, x in kwargs.items() if key != "out")
    tensors = tensors_in([*args, *given] if name == "where" else args[:1])
    like = next((x for x in tensors if isinstance(x, DeviceTensor) and x.is_floating_point()), None)
    if like is None or not current_context().run.counts_events:
        return args, kwargs

    def filled(x: Any) -> Any:
        is_number = type(x) is Tensor and like.dim() > x.dim() == 0 and not x.requires_grad
        number = item_of(x) if is_number else x
        if not _loses(like.dtype, number):
            return x
        blank = torch.zeros((), dtype=like.dtype, device="cpu")
        return torch.full_like(moved(blank, like.get_device()), number)

    if name == "where":
        return tuple(map(filled, args)), {key: filled(x) for key, x in kwargs.items()}
    return (*args[:-1], filled(args[-1])), kwargs
