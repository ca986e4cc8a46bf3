"""torch_npu's operators that quantise and pack."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu
from ml_dtypes import bfloat16

import npu_emu as ne
from tests.oracles import normal, same_bits
from tests.oracles.quantised import integers, pack, short_scale
from tests.oracles.rounding import hifloat8_neighbours, hifloat8_value, signed_hifloat8
from tests.torch.helpers import to_numpy, to_torch

f32 = np.float32


def quotients(z, largest, axis=-1):
    scale = np.abs(z).max(axis, keepdims=True) / f32(largest)
    return z / scale, np.atleast_1d(scale.squeeze(axis))


def raw(y):
    return y.cpu().view(torch.uint8).numpy()


@pytest.mark.parametrize(
    ("chip", "dtype"), [("910B", bfloat16), ("910A", np.float16), ("950", np.float16)]
)
def test_dynamic_quant(chip, dtype):
    x, smooth = normal(2, 50, 40, dtype=dtype), normal(40, dtype=dtype)
    with ne.settings(chip=chip):
        y, scale = torch_npu.npu_dynamic_quant(to_torch(x), smooth_scales=to_torch(smooth))
    y, scale = to_numpy(y), to_numpy(scale)
    exact = x.astype(float) * smooth.astype(float)
    np.testing.assert_allclose(scale, np.abs(exact).max(-1) / 127, 1e-6)
    assert np.abs(y - exact / scale[..., None]).max() < 0.5001
    want, want_scale = quotients(x.astype(f32) * smooth.astype(f32), 127)
    same_bits(y, np.rint(want).astype(np.int8))
    same_bits(scale, want_scale)


def test_ties_go_to_even_and_a_row_of_zeros_is_no_fault():
    x = to_torch(np.float16([[127, 0.5, 1.5, -2.5], [0, 0, 0, 0]]))
    with ne.record() as report:
        y, scale = torch_npu.npu_dynamic_quant(x)
    assert (y.tolist(), scale.tolist()) == ([[127, 0, 2, -2], [0] * 4], [1, 0])
    assert report.passed


def test_int4_with_a_group_for_each_expert():
    x, smooth = normal(2, 3, 16, dtype=np.float16), normal(3, 16, dtype=np.float16)
    y, scale = torch_npu.npu_dynamic_quant(
        to_torch(x),
        smooth_scales=to_torch(smooth),
        group_index=to_torch(np.int32([2, 2, 6])),
        dst_type=torch.quint4x2,
    )
    want, want_scale = quotients(x.astype(f32) * smooth[[[0, 0, 2], [2, 2, 2]]], 7)
    same_bits(to_numpy(y), pack(np.rint(want), np.int32))
    same_bits(to_numpy(scale), want_scale)


@pytest.mark.parametrize(
    ("name", "mode", "axis"),
    [("float8_e4m3fn", "perchannel", -2), ("float8_e5m2", "pertensor", (0, 1, 2))],
)
def test_8_bit_floats_by_column_or_tensor(name, mode, axis):
    x, smooth, dtype = normal(2, 6, 8, dtype=np.float16), normal(8), getattr(ml_dtypes, name)
    smooth = (smooth[:6, None] if mode == "perchannel" else smooth).astype(np.float16)
    with ne.settings(chip="950"):
        y, scale = torch_npu.npu_dynamic_quant(
            to_torch(x),
            smooth_scales=to_torch(smooth.ravel()),
            dst_type=getattr(torch_npu, name),
            quant_mode=mode,
        )
    want, want_scale = quotients(x.astype(f32) * smooth, ml_dtypes.finfo(dtype).max, axis)
    assert y.dtype == getattr(torch, name)
    same_bits(raw(y).view(dtype), want.astype(dtype))
    same_bits(to_numpy(scale), want_scale)


@pytest.mark.parametrize("largest", [0, 16.0])
def test_hifloat8_travels_as_bytes(largest):
    x = np.float16([[16, 1.0625, -0.3, 1e-4]])
    with ne.settings(chip="950"):
        y, _ = torch_npu.npu_dynamic_quant(
            to_torch(x), dst_type=torch_npu.hifloat8, dst_type_max=largest
        )
    want, _ = quotients(x[0].astype(f32), largest or 32768)
    size, below, above = hifloat8_neighbours(want)
    nearest = signed_hifloat8(np.where(size - below < above - size, below, above), want)
    assert (y.dtype, list(map(hifloat8_value, y[0].tolist()))) == (torch.uint8, nearest.tolist())


def mx_scales(x, block, scale_of):
    """The scale of each block of the last axis, and of each element."""
    starts = range(0, x.shape[-1], block)
    scales = scale_of(np.maximum.reduceat(np.abs(x.astype(float)), starts, -1))
    return scales, np.repeat(scales, block, -1)[..., : x.shape[-1]]


def paired(scales):
    codes = np.pad(np.log2(scales) + 127, [(0, 0), (0, scales.shape[1] % 2)])
    return codes.astype(np.uint8).reshape(len(scales), -1, 2)


@pytest.mark.parametrize(
    ("name", "options", "scale_of"),
    [
        ("float8_e4m3fn", {}, lambda top: 2 ** (np.floor(np.log2(top)) - 8)),
        ("float8_e5m2", {"block_size": 64}, lambda top: 2 ** (np.floor(np.log2(top)) - 15)),
        (
            "float8_e4m3fn",
            {"scale_alg": 1, "max_low_bound": 1.8},
            lambda top: 2 ** np.ceil(np.log2(np.maximum(top, 1.8) / 448)),
        ),
    ],
)
def test_mxfp8_along_the_first_axis(name, options, scale_of):
    x, dtype = normal(5, 70, dtype=bfloat16), getattr(ml_dtypes, name)
    with ne.settings(chip="950"):
        y, scale = torch_npu.npu_dynamic_mx_quant(
            to_torch(x).T, axis=0, dst_type=getattr(torch, name), **options
        )
    scales, each = mx_scales(x, options.get("block_size", 32), scale_of)
    top = float(ml_dtypes.finfo(dtype).max)
    same_bits(raw(y).view(dtype).T, np.clip(x.astype(float) / each, -top, top).astype(dtype))
    same_bits(to_numpy(scale), paired(scales).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("dst_type", "mode"), [(296, "rint"), (296, "floor"), (296, "round"), (297, "rint")]
)
def test_mxfp4(dst_type, mode):
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]) if dst_type == 296 else np.arange(8) / 4
    x = integers(3, 96, bits=6, dtype=np.float16)
    with ne.settings(chip="950"), ne.record() as report:
        y, scale = torch_npu.npu_dynamic_mx_quant(to_torch(x), dst_type=dst_type, round_mode=mode)
    scales, each = mx_scales(x, 32, lambda top: 2 ** (np.log2(top) // 1 - np.log2(grid[7]) // 1))
    place = np.interp(np.abs(x / each), grid, np.arange(8))
    index = {
        "rint": np.rint(place),
        "round": np.floor(place + 0.5),
        "floor": np.where(x < 0, np.ceil(place), np.floor(place)),
    }[mode]
    same_bits(to_numpy(y), pack(index + 8 * (x < 0), np.uint8))
    same_bits(to_numpy(scale), paired(scales))
    assert report.passed


def test_trans_quant_param():
    scale, offset = f32([0.1, -3.3, 1 + 3 * 2**-11, 1e-40]), f32([-1.2, 2.5, 300, -300])
    fields = np.int64([511, 2, 255, 256]) << 37 | 1 << 46
    got = torch_npu.npu_trans_quant_param(to_torch(scale), to_torch(offset))
    same_bits(to_numpy(got), fields | scale.view(np.uint32) >> 13 << 13)
    assert to_numpy(got).astype(np.uint32).view(f32)[0] == short_scale(scale)[0]
    got = torch_npu.npu_trans_quant_param(to_torch(scale[None, :3]), round_mode=1)
    nearest = scale[None, :3].astype(np.float16).astype(f32)
    same_bits(to_numpy(got), nearest.view(np.uint32) | np.int64(1 << 46))


def test_packing_a_weight():
    weight = integers(3, 16, bits=4, dtype=np.int32)
    got = torch_npu.npu_convert_weight_to_int4pack(to_torch(weight))
    same_bits(to_numpy(got), pack(weight, np.int32))
    with pytest.raises(RuntimeError, match="-8 to 7"):
        torch_npu.npu_convert_weight_to_int4pack(to_torch(weight * 2))


def halves(*shape):
    return torch.ones(shape, dtype=torch.half).npu()


@pytest.mark.parametrize(
    ("chip", "message", "changes"),
    [
        ("910B", "float32 on 910B", lambda: {"input": halves(2, 8).float()}),
        ("910B", "two axes", lambda: {"input": halves(8)}),
        ("910B", "multiple of 8", lambda: {"input": halves(2, 4), "dst_type": torch_npu.int4}),
        ("910B", "int8 or int4, not float8", lambda: {"dst_type": torch.float8_e5m2}),
        ("310P", "on 310P: dst_type must be int8", lambda: {"dst_type": torch.quint4x2}),
        ("910B", "quant_mode", lambda: {"quant_mode": "pertensor"}),
        ("950", "only hifloat8", lambda: {"dst_type_max": 15.0}),
        ("910B", "shape of smooth_scales", lambda: {"smooth_scales": halves(2, 8)}),
        ("910B", "running totals", lambda: {"group_index": to_torch(np.int32([1, 1]))}),
        ("910B", "needs smooth_scales", lambda: {"group_index": to_torch(np.int32([1, 2]))}),
    ],
)
def test_what_dynamic_quant_refuses(chip, message, changes):
    with ne.settings(chip=chip), pytest.raises(RuntimeError, match=message):
        torch_npu.npu_dynamic_quant(**{"input": halves(2, 8), **changes()})


@pytest.mark.parametrize(
    ("chip", "message", "options"),
    [
        ("910B", "910B has no DynamicMxQuant.*950", {}),
        ("950", "round_mode", {"dst_type": 292, "round_mode": "floor"}),
        ("950", "scale_alg", {"scale_alg": 1}),
        ("950", "does not emulate", {"scale_alg": 2}),
        ("950", "dst_type_max", {"dst_type": 297, "dst_type_max": 6.0}),
        ("950", "max_low_bound", {"max_low_bound": 1.0}),
        ("950", "multiple of 32", {"block_size": 48}),
        ("950", "dst_type", {"dst_type": torch.int8}),
    ],
)
def test_what_mx_quant_refuses(chip, message, options):
    with ne.settings(chip=chip), pytest.raises(RuntimeError, match=message):
        torch_npu.npu_dynamic_mx_quant(halves(2, 64), **options)


def test_a_backward_pass_says_that_there_is_no_gradient():
    _, scale = torch_npu.npu_dynamic_quant(halves(2, 8).requires_grad_())
    with pytest.raises(RuntimeError, match="npu_dynamic_quant has no gradient"):
        scale.sum().backward()
