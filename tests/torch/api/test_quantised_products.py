"""torch_npu's products of quantised matrices."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu
from ml_dtypes import bfloat16

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.quantised import integers, pack, requantised, short_scale
from tests.oracles.rounding import hifloat8_value
from tests.torch.helpers import to_numpy, to_torch

f16, f32 = np.float16, np.float32
A, B = integers(2, 5, 48), integers(48, 16)
SUMS, BIAS = A.astype(np.int64) @ B, integers(16, bits=12, dtype=np.int32)
SCALE, TOKENS, OFFSET = normal(16, scale=1e-3), normal(5), normal(16, seed=1, scale=20)
TORCH = {f16: torch.float16, bfloat16: torch.bfloat16}


def call(function, *args, **kwargs):
    def given(x):
        return to_torch(x) if isinstance(x, np.ndarray) else x

    return to_numpy(function(*map(given, args), **{name: given(x) for name, x in kwargs.items()}))


def matmul(x1=A, x2=B, scale=SCALE, **options):
    return call(torch_npu.npu_quant_matmul, x1, x2, scale, **options)


def parameters(scale, offset=None):
    return call(torch_npu.npu_trans_quant_param, scale, offset)


@pytest.mark.parametrize("chip", ["910B", "310P", "950"])
def test_int8_is_the_default_result(chip):
    with ne.settings(chip=chip):
        got = matmul(offset=OFFSET, bias=BIAS)
    assert np.abs(got - np.clip((SUMS + BIAS) * SCALE + OFFSET, -128, 127)).max() < 1.2
    same_bits(got, requantised(SUMS + BIAS, SCALE, OFFSET))


def test_a_packed_scale_holds_the_offset():
    packed, want = parameters(SCALE, OFFSET), requantised(SUMS, SCALE, OFFSET)
    same_bits(matmul(scale=packed), want)
    same_bits(matmul(scale=packed, offset=OFFSET), want)
    with pytest.raises(NotImplementedError, match="Pass the offset"):
        matmul(scale=parameters(SCALE), offset=OFFSET)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="drops the offset"):
        matmul(scale=packed, output_dtype=torch.half)


def test_a_float16_result_reads_ten_bits_of_the_scale():
    want = (SUMS.astype(f32) * short_scale(SCALE)).astype(f16)
    assert differs(want, (SUMS.astype(f32) * SCALE).astype(f16))
    for scale in SCALE, parameters(SCALE):
        same_bits(matmul(scale=scale, output_dtype=torch_npu.float16), want)


def test_a_bfloat16_result_reads_the_whole_scale():
    bias = normal(2, 1, 16, dtype=bfloat16)
    want = (SUMS.astype(f32) * SCALE + bias.astype(f32)).astype(bfloat16)
    same_bits(matmul(bias=bias, output_dtype=torch.bfloat16), want)


@pytest.mark.parametrize("dtype", [f16, bfloat16])
def test_scales_for_tokens_with_either_bias(dtype):
    scale = SCALE if dtype is f16 else SCALE[:1].astype(dtype)
    for first, last in (BIAS, 0), (0, OFFSET):
        bias = BIAS if first is BIAS else OFFSET
        with ne.record() as report:
            got = matmul(scale=scale, pertoken_scale=TOKENS, bias=bias, output_dtype=TORCH[dtype])
        exact = (SUMS + first) * scale.astype(float) * TOKENS[:, None] + last
        np.testing.assert_allclose(got.astype(float), exact, 2**-8, 1e-4)
        steps = (SUMS + first).astype(f32) * scale.astype(f32) * TOKENS[:, None] + f32(last)
        same_bits(got, steps.astype(dtype))
        (row,) = report.ops
        assert (row.operator, row.verdict, row.error < 2**-8) == ("QuantBatchMatmulV3", "ok", True)


def test_int32_sums_are_exact_and_not_scaled():
    a, b = np.full((1, 2001), 127, np.int8), np.full((2, 2001, 1), 127, np.int8)
    assert matmul(a, b, f32([1]), output_dtype=torch.int32).ravel().tolist() == [2001 * 127**2] * 2
    with pytest.warns(UserWarning, match="does not scale"):
        same_bits(matmul(bias=BIAS, output_dtype=torch.int32), (SUMS + BIAS).astype(np.int32))


def test_int4_is_packed_along_the_innermost_axis():
    a, b = A >> 4, B >> 4
    want = ((a.astype(int) @ b).astype(f32) * short_scale(SCALE)).astype(f16)
    for x2 in pack(b, np.int32), to_torch(pack(b.T, np.int32)).T:
        same_bits(matmul(pack(a, np.int32), x2, output_dtype=torch.half), want)


def test_an_overflow_of_the_result_fails_a_report():
    with ne.record() as report:
        assert np.isinf(matmul(scale=f32([8]), output_dtype=torch.half)).any()
    assert [row.verdict for row in report.failures] == ["overflow"]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "hifloat8"])
def test_8_bit_floats_on_950(name):
    a, b = (x.view(np.uint8) & 0xBF | 0x10 for x in (A[0], B))
    values = [hifloat8_value(code) for code in range(256)]
    if name != "hifloat8":
        values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    types = dict.fromkeys(("x1_dtype", "x2_dtype"), getattr(torch_npu, name))
    with ne.settings(chip="950"), ne.record() as report:
        got = matmul(a, b, pertoken_scale=TOKENS, bias=OFFSET, output_dtype=torch.float32, **types)
    sums = cube.matmul(np.take(values, a), np.take(values, b), 32)
    same_bits(got, sums * SCALE * TOKENS[:, None] + OFFSET)
    assert report.passed


@pytest.mark.parametrize(("dst_type", "format"), [(292, "mxfp8_e4m3"), (296, "mxfp4_e2m1")])
def test_mx_operands_come_from_dynamic_mx_quant(dst_type, format):
    a, b = normal(3, 128, dtype=f16), normal(128, 4, dtype=f16)
    options = {
        **dict.fromkeys(("x1_dtype", "x2_dtype"), dst_type),
        **dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), torch_npu.float8_e8m0fnu),
        "group_sizes": [1, 1, 32],
        "output_dtype": torch.float32,
    }
    with ne.settings(chip="950"), ne.record() as report:
        left, right = ne.mx_quantize(a, format), ne.mx_quantize(b, format, axis=0)
        want = cube.matmul(left.dequantize(), right.dequantize(), 32 if dst_type == 292 else 64)
        x1, tokens = torch_npu.npu_dynamic_mx_quant(to_torch(a), dst_type=dst_type)
        x2, scale = torch_npu.npu_dynamic_mx_quant(to_torch(b), dst_type=dst_type, axis=0)
        same_bits(matmul(x1, x2, scale, pertoken_scale=tokens, **options), want)
        x2, scale = torch_npu.npu_dynamic_mx_quant(to_torch(b).T, dst_type=dst_type)
        same_bits(matmul(x1, x2.T, scale.transpose(0, 1), pertoken_scale=tokens, **options), want)
    assert report.ops[-1].verdict == "ok"


HALF = {"output_dtype": torch.half}


@pytest.mark.parametrize(
    ("chip", "message", "changes"),
    [
        ("910A", "on 910A: the chip has no such operator", {}),
        ("310P", "no pertoken_scale", {"pertoken_scale": TOKENS, **HALF}),
        ("310P", "type of x1 must be int8", {"x1": pack(A, np.int32)}),
        ("910B", "type of x1", {"x1": A.astype(f16)}),
        ("910B", "type of x1", {"x1_dtype": torch_npu.hifloat8}),
        ("910B", "K differs", {"x2": B[1:]}),
        ("910B", "rank of x1", {"x1": A[0, 0]}),
        ("910B", "65535", {"x1": A[0, :1, :1], "x2": np.ones((1, 65536), np.int8)}),
        ("910B", "output_dtype", {"output_dtype": torch.float32}),
        ("910B", "pertoken_scale needs", {"pertoken_scale": TOKENS}),
        ("910B", "shape of pertoken_scale", {"pertoken_scale": TOKENS[:, None], **HALF}),
        ("910B", "offset needs an int8", {"offset": OFFSET, **HALF}),
        ("910B", "dtype of scale", {"scale": SCALE.astype(bfloat16), **HALF}),
        ("910B", "shape of scale", {"scale": SCALE[:5]}),
        ("910B", "dtype of bias", {"bias": OFFSET}),
        ("910B", "does not emulate int8 by int4", {"x2": pack(B, np.int32)}),
        ("950", "does not emulate group_sizes", {"group_sizes": [1, 128, 128]}),
        ("950", "does not emulate y_scale", {"y_scale": SCALE}),
    ],
)
def test_what_quant_matmul_refuses(chip, message, changes):
    with ne.settings(chip=chip), pytest.raises(RuntimeError, match=message):
        matmul(**changes)


def test_combinations_that_the_vendors_table_lacks():
    with pytest.warns(ne.RefusedOnDeviceWarning, match="float bias"):
        matmul(bias=OFFSET, **HALF)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="int64 scale"):
        matmul(scale=parameters(SCALE), output_dtype=torch.bfloat16)
    with ne.settings(chip="950"):
        matmul(scale=parameters(SCALE), output_dtype=torch.bfloat16)


X, WEIGHT, STEPS = normal(5, 80, dtype=f16), integers(80, 16), normal(16, dtype=f16, scale=0.02)


def weight_only(x=X, weight=WEIGHT, scale=STEPS, **options):
    return call(torch_npu.npu_weight_quant_batchmatmul, x, weight, scale, **options)


@pytest.mark.parametrize(
    ("chip", "dtype", "shape", "group"),
    [("910B", f16, (16,), 0), ("910B", bfloat16, (3, 16), 32), ("950", f16, (1,), 0)],
)
def test_the_weight_is_rounded_before_the_product(chip, dtype, shape, group):
    x, bias = X.astype(dtype), OFFSET.astype(f16 if dtype is f16 else f32)
    scale, offset = normal(*shape, dtype=dtype, scale=0.02), normal(*shape, dtype=dtype, seed=1)
    options = {"antiquant_offset": offset, "bias": bias, "antiquant_group_size": group}
    with ne.settings(chip=chip), ne.record() as report:
        got = weight_only(x, scale=scale, **options)
    if group:
        scale, offset = scale[np.arange(80) // group], offset[np.arange(80) // group]
    exact = x.astype(float) @ ((WEIGHT + offset.astype(float)) * scale.astype(float)) + bias
    assert np.abs(got - exact).max() < np.abs(exact).max() * ml_dtypes.finfo(dtype).eps
    weight = (WEIGHT + offset.astype(f32)) * scale.astype(f32)
    same_bits(got, cube.matmul(x, weight.astype(dtype), 16, bias).astype(dtype))
    assert differs(got, cube.matmul(x, weight, 16, bias).astype(dtype))
    assert [row.verdict for row in report.ops] == ["ok"]


def test_int4_weights_and_an_int8_result():
    weight, scale = WEIGHT >> 4, normal(1, 16, scale=30)
    want = requantised(cube.matmul(X, weight * STEPS, 16), scale, OFFSET)
    packed = parameters(scale, OFFSET)
    same_bits(weight_only(weight=pack(weight, np.int32), quant_scale=packed), want)
    transposed = to_torch(pack(weight.T, np.int32)).T
    same_bits(weight_only(weight=transposed, quant_scale=scale, quant_offset=OFFSET[None]), want)


def test_weight_only_on_310p_and_with_hifloat8():
    with ne.settings(chip="310P"):
        same_bits(weight_only(), cube.matmul(X, WEIGHT * STEPS, 16).astype(f16))
    codes = WEIGHT.view(np.uint8) & 0xBF | 0x10
    weight = np.vectorize(hifloat8_value)(codes).astype(f16) * STEPS
    with ne.settings(chip="950"):
        got = weight_only(weight=codes, weight_dtype=torch_npu.hifloat8)
    same_bits(got, cube.matmul(X, weight, 16).astype(f16))


@pytest.mark.parametrize(
    ("chip", "message", "changes"),
    [
        ("910A", "910A has no WeightQuant", {}),
        ("310P", "no quant_scale", {"quant_scale": SCALE}),
        ("310P", "type of weight", {"weight": pack(WEIGHT, np.int32)}),
        ("910B", "cannot take float32", {"x": X.astype(f32)}),
        ("910B", "ranks", {"x": X[None]}),
        ("910B", "K differs", {"weight": B}),
        ("910B", "dtype of antiquant_scale", {"scale": SCALE}),
        ("910B", "shape of antiquant_offset", {"antiquant_offset": STEPS[:1]}),
        ("910B", "shape of antiquant_scale", {"antiquant_group_size": 32}),
        ("910B", "multiple of 32 below K", {"antiquant_group_size": 96}),
        ("910B", "dtype of bias", {"bias": OFFSET}),
        ("910B", "needs quant_scale", {"quant_offset": OFFSET}),
        ("910B", "inner_precise", {"inner_precise": 2}),
        ("910B", "type of weight", {"weight_dtype": torch_npu.hifloat8}),
    ],
)
def test_what_the_weight_only_product_refuses(chip, message, changes):
    with ne.settings(chip=chip), pytest.raises(RuntimeError, match=message):
        weight_only(**changes)


def test_a_backward_pass_says_that_there_is_no_gradient():
    x, weight = to_torch(X).requires_grad_(), to_torch(WEIGHT)
    y, tokens = torch_npu.npu_dynamic_quant(x)
    results = {
        "npu_weight_quant": torch_npu.npu_weight_quant_batchmatmul(x, weight, to_torch(STEPS)),
        "npu_quant_matmul": torch_npu.npu_quant_matmul(
            y, weight, to_torch(SCALE), pertoken_scale=tokens, **HALF
        ),
    }
    for name, result in results.items():
        with pytest.raises(RuntimeError, match=f"{name}.* has no gradient"):
            result.sum().backward()
