import jax
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.rounding import rounded

ELEMENTS = {
    "mxfp8_e4m3": ("float8_e4m3fn", 8),
    "mxfp8_e5m2": ("float8_e5m2", 15),
    "mxfp4_e2m1": ("float4_e2m1fn", 2),
}


def mx_twin(x, format, algorithm=0):
    """Values and scale codes for blocks along the last axis."""
    dtype, top_exponent = ELEMENTS[format]
    largest = float(ml_dtypes.finfo(dtype).max)
    blocks = np.float64(x).reshape(*x.shape[:-1], -1, 32)
    amax = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-300)
    exponent = (
        np.ceil(np.log2(amax / largest)) if algorithm else np.floor(np.log2(amax)) - top_exponent
    )
    scale = 2.0 ** np.maximum(exponent, -127)
    values = np.clip(blocks / scale, -largest, largest).astype(dtype).astype(np.float64) * scale
    return values.reshape(x.shape), np.uint8(np.log2(scale[..., 0]) + 127)


@pytest.mark.parametrize(
    ("format", "algorithm"), [*((name, 0) for name in ELEMENTS), ("mxfp8_e4m3", 1)]
)
def test_mx_scales_and_elements(format, algorithm):
    x = normal(7, 96) * np.float32([1, 1e30, 1e-30, 1e-39, 0, 448, 5])[:, None]
    values, scales = mx_twin(x, format, algorithm)
    quantised = ne.mx_quantize(x.T, format, axis=0, algorithm=algorithm)
    same_bits(quantised.scales, scales.T)
    same_bits(quantised.dequantize(), np.float32(values.T))
    if algorithm == 0:
        same_bits(ne.round_to(x, format), np.float32(values))


def test_a_block_with_inf_gets_a_nan_scale_and_a_short_block_is_kept():
    quantised = ne.mx_quantize([np.inf] + [1.0] * 31 + [1.3], "mxfp4_e1m2")
    assert (quantised.scales.tolist(), quantised.codes.tolist()) == ([255, 127], [0] * 32 + [5])


@pytest.mark.parametrize(
    ("left", "right", "group"), [("mxfp8_e4m3", "mxfp8_e5m2", 32), ("mxfp4_e2m1", "mxfp4_e2m1", 64)]
)
def test_mx_matmul(left, right, group, run):
    a, b, bias = (
        normal(3, 256) * np.float32(1.05) ** np.arange(256, dtype=np.float32),
        normal(256, 4),
        normal(4),
    )
    expected = cube.matmul(mx_twin(a, left)[0], mx_twin(b.T, right)[0].T, group, bias)
    with ne.settings(chip="950"):
        operands = ne.mx_quantize(a, left), ne.mx_quantize(b, right, axis=0)
        same_bits(run(lambda a, b: ne.mx_matmul(a, b, bias=bias))(*operands), expected)
        if left == right:
            same_bits(ne.matmul(a, b, bias=bias, operand_format=left), expected)


@pytest.mark.parametrize(
    ("chip", "right", "k", "axis", "message"),
    [
        ("910B", "mxfp8_e4m3", 64, 0, "950"),
        ("950", "mxfp4_e2m1", 64, 0, "cannot mix"),
        ("950", "mxfp8_e4m3", 32, 0, "multiple of 64"),
        ("950", "mxfp8_e4m3", 64, 1, "along K"),
    ],
)
def test_mx_matmul_refuses(chip, right, k, axis, message):
    a, b = (
        ne.mx_quantize(normal(2, k), "mxfp8_e4m3"),
        ne.mx_quantize(normal(k, 2), right, axis=axis),
    )
    with ne.settings(chip=chip), pytest.raises(ValueError, match=message):
        ne.mx_matmul(a, b)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("relu", [False, True])
def test_fixpipe_quantises_with_a_truncated_scale(dtype, relu):
    x, scale, offset = (
        np.int32(normal(200, 4, scale=2000)),
        np.float32([0.1, 0.0333, 0.07, 0.2]),
        [0, -128, 5, 200],
    )

    def twin(scale):
        scaled = np.float32(np.maximum(x, 0) if relu else x) * scale
        return np.clip(
            np.clip(np.rint(scaled), -256, 255) + offset, np.iinfo(dtype).min, np.iinfo(dtype).max
        ).astype(dtype)

    expected = twin(rounded(scale, 8, 10, "trunc"))
    assert differs(expected, twin(scale))
    same_bits(ne.fixpipe(x, dtype, scale=scale, offset=offset, relu=relu), expected)


def test_fixpipe_narrows_in_the_overflow_mode():
    x = np.int32([2049, 2051, 10**6])
    assert ne.fixpipe(x, "float16", scale=1.0).tolist() == [2048, 2052, np.inf]
    with ne.settings(chip="950", overflow="saturation"):
        assert jax.jit(lambda x: ne.fixpipe(x, "float16"))(x).tolist() == [2048, 2052, 65504]
        assert ne.fixpipe([17.0, 500.0], "e4m3").tolist() == [16, 448]
        assert ne.fixpipe([18.0, 1e6], "hifloat8").tolist() == [20, 32768]


@pytest.mark.parametrize(
    ("chip", "dtype", "options", "message"),
    [
        ("310P", "float16", {}, "no Fixpipe"),
        ("910B", "e4m3", {}, "only to"),
        ("910B", "float16", {"rounding": "floor"}, "nearest_even only"),
        ("910B", "float16", {"offset": 1}, "offset only"),
        ("910B", "int8", {"offset": 256}, "9-bit"),
    ],
)
def test_fixpipe_refuses(chip, dtype, options, message):
    with ne.settings(chip=chip), pytest.raises(ValueError, match=message):
        ne.fixpipe([1.0], dtype, **options)
