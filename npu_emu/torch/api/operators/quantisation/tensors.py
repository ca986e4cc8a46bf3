"""How the quantised operators read the types that their tensors hold."""

import numpy as np
import torch

from npu_emu.npu.errors import invalid_type
from npu_emu.ops.quantised.storage import Stored
from npu_emu.torch.api.dtypes import DtypeArgument, dtype_argument
from npu_emu.torch.tensors.tensor import dtype_name
from precision.formats import E1M2, E2M1, HIFLOAT8, INT4, DataType, data_type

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
    # A packed axis may have the length 1, so the strides must be exactly those of a transpose.
    is_transposed = x.dim() >= 2 and x.stride()[-2:] == (1, x.shape[-2]) and x.shape[-2:] != (1, 1)
    return Stored(INT4 if x.dtype == torch.int32 else type, -2 if is_transposed else -1)


def is_packed(scale: torch.Tensor | None) -> bool:
    """Whether `scale` holds the 64-bit parameters of `npu_trans_quant_param`."""
    return scale is not None and scale.dtype in (torch.int64, torch.uint64)


def as_int32_pairs(scale: torch.Tensor | None) -> torch.Tensor | None:
    """A 64-bit `scale` as pairs of int32 along a new last axis. Any other is returned as it is."""
    return scale[..., None].view(torch.int32) if scale is not None and is_packed(scale) else scale
