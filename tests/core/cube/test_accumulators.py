"""`Accumulator`, `mmad`, the GPU profiles, and all that follows a chip's accumulator."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import asc
from tests.core.cube.gpu_results import AMX, RESULTS
from tests.oracles import accumulators, cube, differs, normal, same_bits
from tests.oracles.rounding import rounded

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
A100, H100 = ne.Accumulator(8, 24, "trunc"), ne.Accumulator(16, 25, "trunc")
HALF = (-14, -14)


def from_hex(text, dtype):
    size = np.dtype(dtype).itemsize
    return np.frombuffer(bytes.fromhex(text), f">u{size}").astype(f"u{size}").view(dtype)


@pytest.mark.parametrize(("chip", "format"), RESULTS)
def test_a_real_gpus_result(chip, format):
    operand = np.float32 if format == "tf32" else jnp.dtype(format)
    a, b, c, d = map(from_hex, RESULTS[chip, format], (operand, operand, np.float32, np.float32))
    with ne.settings(chip=chip):
        same_bits(ne.mmad(a[None], b[:, None], c, operand_format=format)[0], d)


def test_a_result_of_intels_amx():
    a, b, d = (from_hex(text, BF16) for text in AMX)
    sums = ne.mmad(a[None], b[:, None], accumulator=ne.Accumulator(32, lanes=2))
    same_bits(np.asarray(sums)[0].astype(BF16), d)


def test_a_subnormal_aligns_by_its_own_formats_least_exponent():
    a, b = np.array([[2**-9, 2**-6]], E4M3), np.array([[2**8], [7 * 2**-14]], E5M2)
    unit = ne.Accumulator(2, 20, "trunc")
    expected = accumulators.mmad(a, b, 0, unit, (-6, -14))
    assert differs(expected, accumulators.mmad(a, b, 0, unit, (-14, -14)))
    same_bits(ne.mmad(a, b, accumulator=unit), expected)
    same_bits(ne.mmad(b.T, a.T, accumulator=unit), expected)


def test_mmad_broadcasts_and_maps(run):
    a, b, c = normal(2, 1, 3, 20, dtype=BF16), normal(3, 20, 4, dtype=BF16), normal(3, 1)
    a[0, 0, 0] = 2.0**-130  # XLA would flush these.
    expected = accumulators.mmad(a, b, c, H100)
    with ne.settings(chip="H200"):
        same_bits(run(ne.mmad)(a, b, c), expected)
        same_bits(jax.vmap(ne.mmad, (0, None, None))(a, b, c), expected)
        same_bits(ne.mmad(a[..., :0], b[:, :0], c), np.broadcast_to(c, expected.shape))


def test_no_policy_reaches_mmad():
    a, b = normal(3, 20), normal(20, 4)
    lowered = {"precision_mode": "force_fp16", "matmul_allow_hf32": True, "accumulate": "host"}
    with ne.settings(**lowered), ne.npu.amp.autocast():
        same_bits(ne.mmad(a, b), cube.matmul(a, b, 4))


def test_truncation_overflows_to_infinity():
    with ne.settings(chip="A100"), ne.range_events() as events:
        assert ne.mmad(np.array([[3e38, 3e38]], BF16), np.ones((2, 1), BF16)) == np.inf
    assert events.overflow == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ne.Accumulator(0), ValueError, "block must be an int from 1"),
        (lambda: ne.Accumulator(4.0), ValueError, "block must be"),
        (lambda: ne.Accumulator(4, 41), ValueError, "alignment_bits must be"),
        (lambda: ne.Accumulator(4, rounding="hybrid"), ValueError, "HiFloat8"),
        (lambda: ne.Accumulator(4, result_bits=24), ValueError, "result_bits must be"),
        (lambda: ne.Accumulator(4, lanes=3), ValueError, "does not divide"),
        (lambda: ne.Accumulator(4, 23, lanes=2), ValueError, "leave alignment_bits"),
        (lambda: setattr(A100, "block", 2), dataclasses.FrozenInstanceError, "block"),
        (lambda: ne.mmad([1.0], [1.0]), ValueError, r"\[..., M, K\]"),
        (lambda: ne.mmad([[1.0]], [[1.0]], [1.0, 2.0]), ValueError, "does not fit"),
        (lambda: ne.mmad([[1.0]], [[1.0]], accumulator=16), TypeError, "ne.Accumulator"),
        (lambda: ne.mmad(np.int8([[1]]), np.int8([[1]])), TypeError, "use matmul"),
        (lambda: ne.mmad(np.float16([[1]]), np.float32([[1]])), TypeError, "float16 with float32"),
        (lambda: ne.mmad(np.ones((1, 1), E4M3), [[1.0]]), ne.UnsupportedOnChip, "H100"),
        (lambda: ne.explain("MatMul", BF16, chip="V100"), ne.UnsupportedOnChip, "A100"),
        (lambda: ne.explain("MatMul", E4M3, chip="A800"), ne.UnsupportedOnChip, "L40S"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_gpu_adds_its_bias_to_the_finished_sum():
    a, b, bias = normal(3, 20, dtype=np.float16), normal(20, 4, dtype=np.float16), normal(4)
    expected = accumulators.mmad(a, b, 0, A100, HALF) + bias
    assert differs(expected, accumulators.mmad(a, b, bias, A100, HALF))
    with ne.settings(chip="A100"):
        same_bits(ne.matmul(a, b, bias=bias, out_dtype="float32"), expected)
        same_bits(ne.matmul(a, b, bias=bias), np.float16(expected))


def test_a_gpus_float32_is_multiply_adds_or_tf32():
    a, b = normal(3, 20), normal(20, 4)
    narrow = (rounded(x, 8, 10) for x in (a, b))
    with ne.settings(chip="H20"):
        same_bits(ne.matmul(a, b), accumulators.mmad(a, b, 0, ne.Accumulator(1)))
        expected = accumulators.mmad(*narrow, 0, ne.Accumulator(8, 25, "trunc"))
        same_bits(ne.matmul(a, b, allow_hf32=True), expected)
    assert ne.explain("MatMul", allow_hf32=True, chip="V100").input.name == "float32"


def test_convolution_and_asc_follow_the_accumulator():
    x, w = normal(1, 32, 1, 3, dtype=np.float16), normal(2, 32, 1, 1, dtype=np.float16)
    expected = accumulators.mmad(w[..., 0, 0], x[0, :, 0], 0, A100, HALF)
    assert differs(expected, cube.matmul(w[..., 0, 0], x[0, :, 0], 8))
    with ne.settings(chip="A100"):
        same_bits(ne.conv2d(x, w, out_dtype="float32")[0, :, 0], expected)
        with asc.interactive():
            a = asc.local(w[0, :16, 0, 0], pos=asc.TPosition.A2)
            b = asc.local(x[0, :16, 0, 1], pos=asc.TPosition.B2)
            c = asc.LocalTensor(asc.float32, asc.TPosition.CO1, 0, 256)
            asc.mmad(c, a, b, asc.MmadParams(1, 1, 16))
            expected = accumulators.mmad(w[:1, :16, 0, 0], x[0, :16, 0, 1:2], 0, A100, HALF)
            same_bits(c.numpy()[:1], expected[0])


def test_attention_follows_the_accumulator():
    # The scores are 4096 and 4096 + 8 * 2^-13. An A100 cuts the small products away.
    q = np.float16([[64, *[2**-6] * 7]] * 1)
    k = np.float16([[64, *[0] * 7], [64, *[2**-7] * 7]])
    v = np.float16([[-1024], [1024]])
    outputs = []
    for chip in ("A100", "cpu", "910B"):
        with ne.settings(chip=chip):
            outputs.append(ne.scaled_dot_product_attention(q, k, v, scale=64.0).item())
    assert outputs[:2] == [0, 0]  # The CPU's chain loses each of them too.
    assert outputs[2] == pytest.approx(1024 * np.tanh(64 * 2**-10 / 2), rel=0.02)


def test_bounds_and_reports_follow_the_accumulator():
    a, unit = np.abs(normal(2, 512)).astype(E4M3), ne.Accumulator(32, 13, "trunc", 13)
    with ne.settings(chip="H100"), ne.record() as report:
        ne.matmul(a, a.T)
        ne.mmad(a, a.T, 1e6)  # The first value is truncated again at every block.
    assert [(row.verdict, row.lowering.accumulator) for row in report.ops] == [("ok", unit)] * 2
    assert report.ops[0].error > 2**-13  # Far beyond any bound of float32's.
    report.save("report.json")
    assert ne.Report.load("report.json").ops == report.ops


@pytest.mark.parametrize(
    ("chip", "dtype", "sizes", "split", "shuffle"),
    [
        ("910B", "float16", (64, 4096, 64), False, False),
        ("910B", "float32", (64, 6144, 64), True, False),
        ("910B", "float16", (512, 9216, 256), True, True),
        ("910B", "float16", (512, 9216, 512), False, True),
        ("910A", "float16", (64, 512, 64), True, False),
        ("950", "float32", (4096, 2048, 4096), True, False),
        ("950", "float16", (128, 2048, 128), False, False),
    ],
)
def test_explain_says_where_a_device_may_choose_its_order(chip, dtype, sizes, split, shuffle):
    text = " ".join(str(ne.explain("MatMul", dtype, chip=chip, sizes=sizes)).split())
    assert ("may split K" in text, "shuffle K" in text) == (split, shuffle)


def test_a_bands_samples_include_a_split_and_a_shuffle():
    a, b, k = normal(129, 9216, dtype=np.float16), normal(9216, 1, dtype=np.float16), 9216
    samples = []

    def product(a, b):
        y = ne.matmul(a, b, out_dtype="float32")
        jax.debug.callback(lambda y: samples.append(np.asarray(y)[:4].tobytes()), y)
        return y

    ne.rounding_band(product, a, b)
    jax.effects_barrier()
    split = sum(cube.matmul(a[:4, i : i + 384], b[i : i + 384], 16) for i in range(0, k, 384))
    assert split.tobytes() in samples
    orders = np.array([np.roll(np.arange(k), -first) for first in range(128, k, 128)])
    shuffles = cube.matmul(a[:4, orders].swapaxes(0, 1), b[orders], 16)
    assert {x.tobytes() for x in shuffles} & set(samples)


def test_a_gpu_target_keeps_the_gpu():
    ne.configure(chip="H100")
    ne.set_context(device_target="GPU")
    assert ne.current_settings().chip == "H100"


def test_errors_that_compound_are_within_the_bound():
    upwards = ne.Accumulator(1, None, "ceil", 4)
    ones = np.ones((1, 256), np.float16)
    assert ne.check_accuracy(lambda a: ne.mmad(a, a.T, accumulator=upwards), ones).passed


def test_a_gpus_band_holds_promoted_partial_sums():
    a = np.abs(normal(4, 1024)).astype(E4M3)
    band = ne.rounding_band(lambda a: ne.matmul(a, a.T), a, chip="H100", samples=16)
    with ne.settings(chip="H100"):
        promoted = sum(np.asarray(ne.mmad(part, part.T)) for part in np.split(a, 8, 1))
    assert band.check(promoted).inside
    assert not band.check(promoted * 1.1).inside
