"""How the quantised operators read their tensors, and run without a gradient."""

from typing import Any, NoReturn

import numpy as np
import torch

from npu_emu.npu.errors import coded, invalid_type
from npu_emu.ops.quantised.storage import Stored
from npu_emu.torch.api.dtypes import dtype_argument
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array, dtype_name
from precision.formats import E1M2, E2M1, HIFLOAT8, INT4, DataType, data_type

DtypeArgument = int | torch.dtype | None
_WITHOUT_ARRAY_DTYPE = {"hifloat8": HIFLOAT8, "float4_e2m1fn_x2": E2M1, "float4_e1m2fn_x2": E1M2}


def _type_called(name: str) -> DataType:
    return _WITHOUT_ARRAY_DTYPE.get(name) or data_type(np.dtype(name))


def named_type(value: int | torch.dtype, argument: str) -> DataType:
    """The type that `value`, given for the dtype argument called `argument`, stands for."""
    return _type_called(dtype_argument(value, argument))


def held_type(x: torch.Tensor, declared: DtypeArgument, argument: str) -> DataType:
    """The type of `x`'s values: its dtype, unless the dtype `argument` has `declared` another."""
    own = _type_called(dtype_name(x.dtype))
    if declared is None or (type := named_type(declared, argument)) == own:
        return own
    carrier = torch.int32 if type == INT4 else torch.uint8
    if type.bits > 8 or x.itemsize != carrier.itemsize:
        raise invalid_type(f"{argument} is {type}, which a tensor of {x.dtype} cannot hold.")
    return type


def matrix_form(x: torch.Tensor, declared: DtypeArgument, argument: str) -> Stored:
    """How `x` holds quantised matrices. int32 means int4, along the axis innermost in memory."""
    type = held_type(x, declared, argument)
    is_transposed = x.dim() >= 2 and x.stride()[-2:] == (1, x.shape[-2]) and x.shape[-2:] != (1, 1)
    return Stored(INT4 if x.dtype == torch.int32 else type, -2 if is_transposed else -1)


def is_packed(scale: torch.Tensor | None) -> bool:
    """Whether `scale` holds the 64-bit parameters of `npu_trans_quant_param`."""
    return scale is not None and scale.dtype in (torch.int64, torch.uint64)


def in_halves(scale: torch.Tensor | None) -> torch.Tensor | None:
    """A 64-bit `scale` as pairs of int32 along a new last axis. Any other is returned as it is."""
    return scale[..., None].view(torch.int32) if scale is not None and is_packed(scale) else scale


def values_of(x: torch.Tensor) -> np.ndarray:
    """A copy of a device tensor's values, for a check that a device does not make."""
    with on_host():
        return np.array(as_array(x))


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, function: Function, *operands: torch.Tensor | None) -> Any:
        ctx.operator = name
        readable = (
            x.view(torch.uint8) if x is not None and x.dtype == torch.float4_e2m1fn_x2 else x
            for x in operands
        )
        return differentiable(function, *readable)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        message = (
            f"{ctx.operator} has no gradient, on a device or here. Detach its operands, or call "
            "it under torch.no_grad()."
        )
        raise NotImplementedError(coded(message, "feature not supported"))


def without_gradient(
    name: str, function: Function, *operands: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    """Run a `function` of arrays as the operator `name`. A backward pass through it raises."""
    return _WithoutGradient.apply(name, function, *operands)  # type: ignore[no-untyped-call]
