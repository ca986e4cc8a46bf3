"""Finding the Infs and NaNs that one of PyTorch's CPU kernels makes from finite operands."""

import cmath
import functools
from collections.abc import Iterable, Sequence

import torch

from npu_emu.torch import schemas
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import tensors_in


def run_and_find(op: Operator, args: Args, kwargs: Kwargs) -> tuple[object, bool]:
    """Run `op` on the CPU. Return its result, and whether it made a new Inf or NaN."""
    with on_host():
        read = [x for name, x in kwargs.items() if name not in schemas.out_names(op)]
        excused = _excuses([*args, *read], torch.Tag.pointwise in op.tags)
        result = op(*args, **kwargs)
        written = [schemas.by_name(op, args, kwargs)[name] for name in schemas.written_names(op)]
        return result, any(_has_new_faults(y, *excused) for y in _inexact([result, *written]))


def _inexact(values: Iterable[object]) -> list[torch.Tensor]:
    """The float and complex tensors among `values`. Those of 8 bits, which lack `isinf`, widen."""
    found = (x for x in tensors_in(values) if x.is_floating_point() or x.is_complex())
    return [x.float() if x.itemsize == 1 else x for x in found]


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
