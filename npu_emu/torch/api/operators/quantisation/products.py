"""torch_npu's products of quantised matrices."""

from collections.abc import Sequence

import numpy as np
import torch

from npu_emu.dispatch.arguments import integer
from npu_emu.npu import Format
from npu_emu.npu.errors import invalid_parameter, warn_once
from npu_emu.ops.quantised.matmul import ProductTypes, quant_matmul
from npu_emu.ops.quantised.parameters import offsets_in, whole_offsets
from npu_emu.ops.quantised.weight_only import weight_only_matmul
from npu_emu.torch.api.dtypes import DtypeArgument
from npu_emu.torch.api.formats import get_npu_format
from npu_emu.torch.api.operators.arguments import integers, values_of
from npu_emu.torch.api.operators.checks import check_operands, current_chip, warn_of
from npu_emu.torch.api.operators.quantisation.tensors import (
    as_int32_pairs,
    held_type,
    is_packed,
    matrix_form,
    named_type,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import forward_kernel
from npu_emu.torch.execution.launch import dispatched
from precision.adapter.quantised import PRODUCTS
from precision.errors import NoRule
from precision.formats import BFLOAT16, INT4, INT8, INT32, Integer


def _check_offset_is_packed(
    name: str, scale: torch.Tensor | None, offset: torch.Tensor | None
) -> None:
    """Raise if `offset` comes beside a 64-bit `scale` that holds other offsets."""
    if scale is None or offset is None or not is_packed(scale):
        return
    if (whole_offsets(values_of(offset)) != _packed_offsets(scale)).any():
        raise NoRule(
            f"{name}: npu-emu does not emulate an offset that differs from the one in an int64 "
            "scale. Pass the offset to npu_trans_quant_param."
        )


def _packed_offsets(scale: torch.Tensor) -> np.ndarray:
    return offsets_in(values_of(scale).view(np.int64) >> 32)


def _porting_problem(
    types: ProductTypes, scale: torch.Tensor, bias: torch.Tensor | None
) -> tuple[str, str] | None:
    """What a device does wrong with these arguments of `npu_quant_matmul`, and the remedy."""
    if not isinstance(types.a.type, Integer):
        return None
    has_float_bias = bias is not None and bias.is_floating_point()
    if has_float_bias and not (types.token_scale or types.result == BFLOAT16):
        problem = "A device takes a float bias only with pertoken_scale or a bfloat16 result."
        return problem, "Give an int32 bias, or a pertoken_scale of ones."
    if types.has_packed_scale:
        results = PRODUCTS.on(current_chip()).packed_scale_results
        if types.token_scale or types.result not in results:
            given = "pertoken_scale" if types.token_scale else f"a result of {types.result}"
            return f"A device takes no int64 scale with {given}.", "Give the scale as float32."
        if types.result != INT8 and _packed_offsets(scale).any():
            problem = f"A device drops the offset in the int64 scale of a {types.result} result."
            return problem, "Add the offset to the result."
    return None


@operator
def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    offset: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: DtypeArgument = None,
    x1_dtype: DtypeArgument = None,
    x2_dtype: DtypeArgument = None,
    pertoken_scale_dtype: DtypeArgument = None,
    scale_dtype: DtypeArgument = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """QuantBatchMatmulV3: `(x1 @ x2 + bias) * scale * pertoken_scale + offset`.

    Args:
        x1: `[..., M, K]` of int8, or of int32 that packs int4. The 950 adds 8-bit floats and FP4.
        x2: `[..., K, N]`, likewise. 4-bit values are packed along N, or if it is transposed, K.
        scale: `[1]` or `[N]`, of float32, bfloat16, or int64 from `npu_trans_quant_param`. Unless
            there is a `pertoken_scale` or a bfloat16 result, only 10 fraction bits are read.
        offset: For an int8 result: `[1]` or `[N]` of float32, rounded to whole numbers.
        pertoken_scale: `[M]` of float32, for a floating-point result.
        bias: `[N]` or `[batch, 1, N]` of int32. A floating-point one is added after scaling.
        output_dtype: int8 by default, or float16, bfloat16, or int32, which is not scaled.
        x1_dtype: The type that the bytes of `x1` hold, if that is HiFloat8 or FP4.
        x2_dtype: The same for `x2`.
        pertoken_scale_dtype: E8M0 if `pertoken_scale` is `x1`'s from `npu_dynamic_mx_quant`.
        scale_dtype: The same for `scale` and `x2`.
        group_sizes: `[1, 1, 32]` for MX scales. Other groups are not emulated.
        y_scale: Not emulated.

    >>> x = torch.tensor([[3, 4]], dtype=torch.int8).npu()
    >>> torch_npu.npu_quant_matmul(x, x.T, torch.tensor([0.5]).npu(), output_dtype=torch.half)
    tensor([[12.5000]], device='npu:0', dtype=torch.float16)
    """
    name = "npu_quant_matmul"
    check_operands(name, x1, x2, scale, offset, pertoken_scale, bias)
    if y_scale is not None:
        raise NoRule(f"{name}: npu-emu does not emulate y_scale. Multiply the result by it.")
    token_type = None
    if pertoken_scale is not None:
        token_type = held_type(pertoken_scale, pertoken_scale_dtype, "pertoken_scale_dtype")
    types = ProductTypes(
        matrix_form(x1, x1_dtype, "x1_dtype"),
        matrix_form(x2, x2_dtype, "x2_dtype"),
        held_type(scale, scale_dtype, "scale_dtype"),
        token_type,
        INT8 if output_dtype is None else named_type(output_dtype, "output_dtype"),
    )
    groups = tuple(integers(group_sizes, "group_sizes"))
    function = dispatched(quant_matmul, types=types, group_sizes=groups)
    operands = (x1, x2, as_int32_pairs(scale), offset, pertoken_scale, bias)
    (result,) = forward_kernel(name, function, *operands)

    _check_offset_is_packed(name, scale, offset)
    if found := _porting_problem(types, scale, bias):
        warn_of(name, x1, *found, PRODUCTS.fact)
    elif types.result == INT32 and (values_of(scale) != 1).any():
        warn_once(f"{name} does not scale an int32 result. Multiply the result by scale.")
    return result


@operator
def npu_weight_quant_batchmatmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    antiquant_scale: torch.Tensor,
    antiquant_offset: torch.Tensor | None = None,
    quant_scale: torch.Tensor | None = None,
    quant_offset: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: DtypeArgument = None,
) -> torch.Tensor:
    """WeightQuantBatchMatmulV2: `x @ ((weight + antiquant_offset) * antiquant_scale) + bias`.

    Args:
        x: `[M, K]` of float16 or bfloat16. The dequantised weight and the result have its dtype.
        weight: `[K, N]` of int8, or of int32 that packs int4 along N, or if it is transposed, K.
            The 950 adds 8-bit floats.
        antiquant_scale: `[1]`, `[N]`, `[1, N]`, or a row for each group, in `x`'s dtype.
        antiquant_offset: Shaped and typed like `antiquant_scale`.
        quant_scale: If given, the result is int8 of `y * quant_scale + quant_offset`. It is
            float32, of which 10 fraction bits are read, or int64 from `npu_trans_quant_param`.
        quant_offset: float32, rounded to whole numbers.
        bias: `[N]` or `[1, N]`: float16 for float16, and float32 for bfloat16.
        antiquant_group_size: The rows of `weight` that share a scale: a multiple of 32, or 0.
        inner_precise: 1 asks for a faster kernel, which only grouped int4 weights in the format
            NZ have. That kernel is not emulated.
        weight_dtype: `torch_npu.hifloat8`, if the bytes of `weight` hold that type.

    >>> x, weight = torch.ones(1, 2).half().npu(), torch.tensor([[3], [4]]).char().npu()
    >>> torch_npu.npu_weight_quant_batchmatmul(x, weight, torch.tensor([0.5]).half().npu())
    tensor([[3.5000]], device='npu:0', dtype=torch.float16)
    """
    name, leading = "npu_weight_quant_batchmatmul", (x, weight, antiquant_scale, antiquant_offset)
    check_operands(name, *leading, quant_scale, quant_offset, bias)
    form = matrix_form(weight, weight_dtype, "weight_dtype")
    group = integer(antiquant_group_size, "antiquant_group_size")
    if inner_precise not in (0, 1):
        raise invalid_parameter(f"{name}: inner_precise must be 0 or 1, not {inner_precise}.")
    has_fast_kernel = group and form.type == INT4 and get_npu_format(weight) == Format.FRACTAL_NZ
    if inner_precise and has_fast_kernel:
        raise NoRule(f"{name}: npu-emu does not emulate the fast int4 kernel. Use inner_precise=0.")
    if is_packed(antiquant_scale):
        raise NoRule(f"{name}: npu-emu does not emulate an int64 antiquant_scale. Give {x.dtype}.")
    function = dispatched(
        weight_only_matmul, form=form, group=group, has_packed_scale=is_packed(quant_scale)
    )
    (result,) = forward_kernel(
        name, function, *leading, as_int32_pairs(quant_scale), quant_offset, bias
    )
    _check_offset_is_packed(name, quant_scale, quant_offset)
    return result
