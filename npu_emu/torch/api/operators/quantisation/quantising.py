"""torch_npu's operators that quantise values, or pack them for a quantised product."""

import math

import numpy as np
import torch

from npu_emu.dispatch.arguments import integer, real
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.npu import Format
from npu_emu.npu.errors import invalid_parameter
from npu_emu.ops.quantised import storage
from npu_emu.ops.quantised.dynamic import dynamic_mx_quant, dynamic_quant
from npu_emu.ops.quantised.parameters import trans_quant_param
from npu_emu.torch.api.dtypes import CONSTANTS, DtypeArgument
from npu_emu.torch.api.formats import get_npu_format
from npu_emu.torch.api.operators.arguments import values_of
from npu_emu.torch.api.operators.checks import check_operands
from npu_emu.torch.api.operators.quantisation.tensors import named_type
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import forward_kernel
from npu_emu.torch.execution.launch import dispatched
from precision.errors import NoRule
from precision.formats import HIFLOAT8, INT4, INT8


def _unless_zero(value: float, argument: str, most: float) -> np.float32 | None:
    """An option from 0 to `most` as an operand, so that a new value is not traced. None for 0."""
    if not 0 <= real(value, argument) <= most:
        raise invalid_parameter(f"{argument} must be from 0 to {most}, not {value}.")
    return np.float32(value) if value else None


@operator
def npu_dynamic_quant(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DtypeArgument = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, ...]:
    """DynamicQuant: each row over its scale, and the float32 scales, `max(abs(row)) / 127`.

    Args:
        input: float16 or bfloat16, with two axes or more.
        smooth_scales: Multiplies `input` first: `[H]`, or with `group_index`, `[E, H]`.
        group_index: int32 running totals of the rows that each row of `smooth_scales` is for.
        dst_type: int8 by default. `torch.quint4x2` packs eight int4 in each int32. The 950 adds
            8-bit floats. The type's largest value takes the place of 127.
        quant_mode: On the 950, also "perchannel", for a scale for each column, or "pertensor".
        dst_type_max: For HiFloat8, a largest value other than the type's own.

    >>> torch_npu.npu_dynamic_quant(torch.tensor([[254.0, 5.0]]).half().npu())
    (tensor([[127,   2]], device='npu:0', dtype=torch.int8), tensor([2.], device='npu:0'))
    """
    name, tensors = "npu_dynamic_quant", (input, smooth_scales, group_index)
    check_operands(name, *tensors)
    if group_index is not None:
        _check_running_totals(group_index, math.prod(input.shape[:-1]))
    target = INT8 if dst_type is None else named_type(dst_type, "dst_type")
    largest = _unless_zero(dst_type_max, "dst_type_max", HIFLOAT8.max)

    def run(*arrays: np.ndarray | None) -> object:
        return dispatch(dynamic_quant, *arrays, largest, target=target, mode=quant_mode)

    return forward_kernel(name, run, *tensors)


def _check_running_totals(group_index: torch.Tensor, rows: int) -> None:
    totals = values_of(group_index).ravel().tolist()
    if (
        group_index.dtype != torch.int32
        or totals[-1:] != [rows]
        or [0, *totals] != sorted([0, *totals])
    ):
        raise invalid_parameter(
            f"npu_dynamic_quant: group_index must be int32 running totals that end at the {rows} "
            f"rows of input, not {totals} of {group_index.dtype}. Use counts.cumsum(0).int()."
        )


@operator
def npu_dynamic_mx_quant(
    input: torch.Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int | torch.dtype = CONSTANTS["float4_e2m1fn_x2"],
    block_size: int = 32,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[torch.Tensor, ...]:
    """The 950's DynamicMxQuant: MX elements, and each block's E8M0 scale in a uint8.

    Two FP4 elements of the last axis share a uint8. The scales of two neighbouring blocks lie
    along a new last axis.

    Args:
        input: float16 or bfloat16, or with blocks of 32, float32.
        axis: The axis to cut into blocks.
        round_mode: "rint", or for FP4 also "floor" or "round", which takes ties away from zero.
        dst_type: An FP4 or FP8 type.
        block_size: A multiple of 32, up to 1,024.
        scale_alg: 0 for the OCP scale. For FP8, 1 rounds the scale up so that nothing clamps.
        dst_type_max: Only 0 is emulated.
        max_low_bound: With `scale_alg=1`, the least value that a block's maximum counts as.

    >>> with ne.settings(chip="950"):
    ...     y, scale = torch_npu.npu_dynamic_mx_quant(torch.tensor([12.0, -1.0]).half().npu())
    >>> hex(y.item()), scale.tolist()
    ('0x97', [[128, 0]])
    """
    name = "npu_dynamic_mx_quant"
    least = _unless_zero(max_low_bound, "max_low_bound", math.inf)
    options = {
        "target": named_type(dst_type, "dst_type"),
        "axis": integer(axis, "axis"),
        "round_mode": round_mode,
        "block_size": integer(block_size, "block_size"),
        "scale_alg": integer(scale_alg, "scale_alg"),
        "has_own_maximum": bool(dst_type_max),
    }
    return forward_kernel(name, lambda x: dispatch(dynamic_mx_quant, x, least, **options), input)


@operator
def npu_trans_quant_param(
    scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int = 0
) -> torch.Tensor:
    """Pack each scale, cut to 10 fraction bits, and its offset into an int64 for a product.

    Args:
        scale: float32, with one or two axes.
        offset: float32: one, or one for each scale. It is rounded to a whole number, -256 to 255.
        round_mode: 0 truncates the scale, and 1 rounds it to nearest even.

    >>> hex(torch_npu.npu_trans_quant_param(torch.tensor([0.1]).npu()).item())
    '0x40003dccc000'
    """
    name = "npu_trans_quant_param"
    check_operands(name, scale, offset)
    function = dispatched(trans_quant_param, round_mode=integer(round_mode, "round_mode"))
    return forward_kernel(name, function, scale, offset)[0].view(torch.int64)[..., 0]


@operator
def npu_convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int = 0) -> torch.Tensor:
    """Pack each eight values of a matrix's last axis into an int32, for a quantised product.

    Args:
        weight: A contiguous int32 matrix in the format ND, of values from -8 to 7.
        inner_k_tiles: Reserved by torch_npu. It must be 0.

    >>> hex(torch_npu.npu_convert_weight_to_int4pack(torch.arange(8).int().npu()[None]).item())
    '0x76543210'
    """
    name = "npu_convert_weight_to_int4pack"
    check_operands(name, weight)
    if get_npu_format(weight) == Format.FRACTAL_NZ:
        raise NoRule(f"{name}: npu-emu does not pack the format NZ. Keep the weight in ND.")
    if inner_k_tiles or not weight.is_contiguous():
        raise invalid_parameter(f"{name} needs a contiguous weight, and inner_k_tiles=0.")
    (result,) = forward_kernel(name, dispatched(storage.pack_weight), weight)
    if not np.isin(values_of(weight), range(INT4.min, INT4.max + 1)).all():
        raise invalid_parameter(f"{name} takes values from -8 to 7. Clamp the weight.")
    return result
