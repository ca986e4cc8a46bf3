"""Checking a call against what a device takes. In each function, `name` is the operator's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.dispatch.refusals import refuse
from npu_emu.npu.errors import coded
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.tensor import dtype_name, index_of
from precision.chips import Chip
from precision.errors import UnsupportedOnChip
from precision.formats import data_type

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def current_chip() -> Chip:
    """The chip that a call made now runs on. In a backward pass, that is the forward call's."""
    return origins.here().settings.hardware


def warn_of(name: str, x: Tensor, problem: str, remedy: str, fact: str) -> None:
    """Report a porting problem of a call on `x`. The call goes on, except under `strict`."""
    context = origins.here(x.get_device()).context()
    refuse(context, name, problem, remedy, fact, data_type(dtype_name(x.dtype)))


def check_operands(name: str, *tensors: Tensor | None) -> None:
    """Raise unless the `tensors` are all on one NPU, and none is float64."""
    given = [x for x in tensors if x is not None]
    indices = list(map(index_of, given))
    for x, index in zip(given, indices, strict=True):
        if index is None:
            where = getattr(x, "device", type(x).__name__)
            raise RuntimeError(coded(f"{name} takes npu tensors, but got {where}.", "invalid type"))
        if index != indices[0]:
            raise origins.mixed_devices(given[0], x)
        if x.dtype == torch.float64:
            raise UnsupportedOnChip(f"{name} cannot take float64. Convert it with .float().")


def check_dtype(name: str, dtypes: Sequence[torch.dtype], **tensors: Tensor | None) -> None:
    """Raise unless each of `tensors`, by its argument's name, is on an NPU with one of `dtypes`."""
    check_operands(name, *tensors.values())
    for argument, x in tensors.items():
        if x is not None and x.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            raise UnsupportedOnChip(
                f"{name} on {current_chip().name} takes {argument} in {allowed} here, not "
                f"{dtype_name(x.dtype)}. Convert it with .to()."
            )


def check_limit(name: str, what: str, size: int, most: float, remedy: str) -> None:
    """Raise if `size`, which `what` describes, exceeds the `most` that an Ascend chip takes."""
    if size > most and not (chip := current_chip()).is_reference:
        raise UnsupportedOnChip(
            f"{name} on {chip.name} takes {what} of at most {most:,}, not {size:,}. {remedy}"
        )
