"""What the fused layers share: running one as a kernel, with or without a gradient, and limits."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from npu_emu.dispatch.refusals import refuse
from npu_emu.torch.api.operators.registry import check_operands
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import dtype_name
from precision.chips import Chip
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, data_type

Tensors = tuple[torch.Tensor, ...]
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def current_chip() -> Chip:
    """The chip that a call made now runs on. In a backward pass, that is the forward call's."""
    return origins.here().settings.hardware


def one_kernel(name: str, function: Function, *operands: torch.Tensor | None) -> Tensors:
    """Run the operator `name`, a `function` of arrays. Its first result has a gradient."""
    check_operands(name, *operands)
    return differentiable(function, *operands)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Sequence[torch.Tensor]], *_: object) -> Any:
        ctx.operator = name
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.operator} has no gradient in torch_npu. Call it in the forward method of a "
            "torch.autograd.Function with a backward of your own, or detach its operands."
        )


def without_gradient(
    name: str, run: Callable[[], Sequence[torch.Tensor]], *operands: torch.Tensor | None
) -> Tensors:
    """The results of `run()`, which reads `operands`. A backward pass through them raises."""
    return _WithoutGradient.apply(name, run, *operands)  # type: ignore[no-untyped-call]


def forward_kernel(name: str, function: Function, *operands: torch.Tensor | None) -> Tensors:
    """Run the operator `name`, a `function` of arrays, which has no gradient."""
    return without_gradient(name, lambda: one_kernel(name, function, *operands), *operands)


def check_dtype(name: str, dtypes: Sequence[torch.dtype], **tensors: torch.Tensor | None) -> None:
    """Raise unless each of `tensors`, arguments of the operator `name`, has one of `dtypes`."""
    check_operands(name, *tensors.values())
    for argument, x in tensors.items():
        if x is not None and x.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            raise UnsupportedOnChip(
                f"{name} on {current_chip().name} takes {argument} in {allowed} here, not "
                f"{dtype_name(x.dtype)}. Convert it with .to()."
            )


def check_limit(name: str, what: str, size: int, most: int, remedy: str) -> None:
    """Raise if `size`, which `what` describes, exceeds the `most` that an Ascend chip takes."""
    if size > most and not (chip := current_chip()).is_reference:
        raise UnsupportedOnChip(
            f"{name} on {chip.name} takes {what} of at most {most:,}, not {size:,}. {remedy}"
        )


def axis_to_halve(name: str, x: torch.Tensor, dim: int) -> int:
    """`dim` counted from the end. It must be an axis of `x` with an even length."""
    if not -x.dim() <= dim < x.dim() or x.shape[dim] % 2:
        raise ValueError(f"{name} needs an even length along dim {dim}, not {tuple(x.shape)}.")
    return dim % x.dim() - x.dim()


def warn_of(name: str, x: torch.Tensor, problem: str, remedy: str, fact: str) -> None:
    """Report that a device may not do what the operator `name` is asked to do with `x`."""
    type = data_type(dtype_name(x.dtype)) if x.dtype in FLOATS else FLOAT32
    refuse(origins.here(x.get_device()).context(), name, problem, remedy, fact, type)
