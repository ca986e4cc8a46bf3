import gfloat
import gfloat.formats
import jax
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import awkward_float32, every, same_bits
from tests.oracles import rounding as oracle

GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
    "ceil": gfloat.RoundMode.TowardPositive,
    "trunc": gfloat.RoundMode.TowardZero,
}
GFLOAT_FORMATS = {
    "float16": gfloat.formats.format_info_binary16,
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
}
DTYPES = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
IEEE_LIKE = {
    "hf32_11": (8, 11),
    "hf32_10": (8, 10),
    "tf32": (8, 10),
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "e5m2": (5, 2),
}

with np.errstate(invalid="ignore"):
    SAMPLES = np.concatenate(
        [every(np.float16), every(ml_dtypes.bfloat16), awkward_float32(200_000)],
        dtype=np.float32,
        casting="unsafe",
    )


@pytest.mark.parametrize("mode", GFLOAT_MODES)
@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_rounding_equals_gfloat(name, mode):
    x = SAMPLES[np.isfinite(SAMPLES)]
    expected = gfloat.round_ndarray(
        GFLOAT_FORMATS[name], x.astype(np.float64), GFLOAT_MODES[mode], sat=name == "e2m1"
    )
    same_bits(ne.round_to(x, name, rounding=mode), expected.astype(np.float32))


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("name", IEEE_LIKE)
def test_rounding_equals_exact_fractions(name, mode):
    x = awkward_float32(4000, seed=1)
    same_bits(ne.round_to(x, name, rounding=mode), oracle.rounded(x, *IEEE_LIKE[name], mode))


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_and_codes_equal_ml_dtypes(dtype):
    with np.errstate(all="ignore"):
        expected = SAMPLES.astype(dtype)
    with ne.settings(chip="950"):
        same_bits(ne.cast(SAMPLES, dtype), expected)
        same_bits(np.asarray(ne.encode(SAMPLES, dtype)).view(dtype), expected)
    with ne.settings(chip="950", overflow="saturation"), np.errstate(invalid="ignore"):
        overflowed = np.isnan(expected) & ~np.isnan(SAMPLES)  # E4M3 has no infinity.
        signed = np.where(overflowed, np.copysign(448, SAMPLES).astype(dtype), expected)
        same_bits(ne.cast(SAMPLES, dtype), oracle.saturated(signed))


@pytest.mark.parametrize("dtype", [*DTYPES, "float4_e2m1fn", "float8_e8m0fnu"])
def test_every_code_decodes_and_encodes(dtype):
    values = every(dtype)[: 2 ** ml_dtypes.finfo(dtype).bits]
    codes = values.view(f"u{values.itemsize}")
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
    same_bits(ne.decode(codes, dtype), wide)
    same_bits(ne.round_to(values, "float32"), wide)
    same_bits(np.asarray(ne.encode(wide, dtype))[~np.isnan(wide)], codes[~np.isnan(wide)])


def test_e1m2_is_steps_of_a_quarter():
    grid = np.arange(8, dtype=np.float32) / 4
    same_bits(ne.decode(np.arange(16), "e1m2"), np.concatenate([grid, -grid]))
    x = SAMPLES[~np.isnan(SAMPLES)].astype(np.float64)
    same_bits(ne.round_to(x, "e1m2"), np.clip(np.rint(x * 4) / 4, -1.75, 1.75).astype(np.float32))
    assert ne.round_to([np.nan, np.inf], "e1m2").tolist() == [0, 1.75]


@pytest.mark.parametrize("mode", ["nearest_away", "floor", "ceil", "trunc"])
def test_e8m0_is_the_powers_of_two(mode):
    x = SAMPLES[np.isfinite(SAMPLES) & (SAMPLES > 0)].astype(np.float64)
    fraction, exponent = np.frexp(x)
    up = {"nearest_away": fraction >= 0.75, "ceil": fraction > 0.5}.get(mode, False)
    expected = np.clip(exponent - 1 + up + 127, 0, 254).astype(np.uint8)
    same_bits(ne.encode(x.astype(np.float32), "e8m0", rounding=mode), expected)


def test_e8m0_edges():
    assert ne.encode([0.0, -1.0, np.inf, np.nan, 3.0, 6.0], "e8m0").tolist() == [
        0,
        255,
        254,
        255,
        128,
        130,
    ]


def test_every_hifloat8_code():
    values = np.float32([oracle.hifloat8_value(code) for code in range(256)])
    same_bits(ne.decode(np.arange(256), "hifloat8"), values)
    same_bits(ne.encode(values, "hifloat8"), np.arange(256, dtype=np.uint8))


@pytest.mark.parametrize("mode", ["nearest_away", "ceil"])
def test_hifloat8_rounds_to_a_neighbour(mode):
    x = SAMPLES[~np.isnan(SAMPLES) & (SAMPLES >= 0 if mode == "ceil" else True)]
    size, below, above = oracle.hifloat8_neighbours(x.astype(np.float64))
    up = size > below if mode == "ceil" else size - below >= above - size
    same_bits(
        ne.round_to(x, "hifloat8", rounding=mode),
        oracle.signed_hifloat8(np.where(up, above, below), x),
    )


@pytest.mark.parametrize(
    "x", [every(np.float16), awkward_float32(50_000)], ids=["float16", "float32"]
)
def test_hybrid_rounding_compares_discarded_bits_with_low_bits(x):
    x = x[np.isfinite(x)]
    size, below, above = oracle.hifloat8_neighbours(x.astype(np.float64))
    share = (size - below) / (above - below)
    if x.dtype == np.float16:
        by_threshold = np.floor(share * 4) >= 2 * (x.view(np.uint16) & 1) + 1
    else:
        by_threshold = np.floor(share * 2**14) >= x.view(np.uint32) & 0x3FFF
    tapered = (size >= 16) | ((size < 2**-3) & (size >= 2**-22))
    up = np.where(tapered, by_threshold, share >= 0.5)
    same_bits(
        ne.round_to(x, "hifloat8", rounding="hybrid"),
        oracle.signed_hifloat8(np.where(up, above, below), x),
    )


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize(
    ("name", "layout"), [("float32", (8, 23)), ("hf32", (8, 11)), ("float16", (5, 10))]
)
def test_float64_is_rounded_once(name, layout, mode):
    with np.errstate(invalid="ignore"):
        near = awkward_float32(1000).astype(np.float64)
    x = np.concatenate(
        [near * (1 + 2**-40), near * (1 - 2**-40), near * (1 + 2**-24), [1e300, -1e-300, 5e-324]]
    )
    same_bits(ne.round_to(x, name, rounding=mode), oracle.rounded(x, *layout, mode))


@pytest.mark.parametrize(
    ("exponent_bits", "fraction_bits", "bias"), [(3, 4, 3), (6, 9, 40), (7, 20, 120), (2, 1, -3)]
)
def test_a_users_format(exponent_bits, fraction_bits, bias):
    format = ne.Format("mine", exponent_bits, fraction_bits, bias)
    theirs = gfloat.FormatInfo(
        "mine", k=1 + exponent_bits + fraction_bits, precision=fraction_bits + 1, bias=bias,
        is_signed=True, domain=gfloat.Domain.Extended, has_nz=True, has_subnormals=True,
        num_high_nans=2**fraction_bits - 1, is_twos_complement=False,
    )  # fmt: skip
    x = SAMPLES[np.isfinite(SAMPLES)]
    expected = gfloat.round_ndarray(theirs, x.astype(np.float64)).astype(np.float32)
    same_bits(ne.round_to(x, format), expected)
    same_bits(ne.decode(ne.encode(x, format), format), expected)


def test_hf32_follows_the_chip():
    x = np.float32(1 + 2**-11)
    for chip, expected in [("910B", x), ("A3", x), ("950", 1)]:
        with ne.settings(chip=chip):
            assert ne.round_to(x, "hf32") == expected
    with ne.settings(chip="910A"), pytest.raises(ne.UnsupportedOnChip, match="hf32_11"):
        ne.round_to(x, "hf32")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("RINT", 2), ("none", 2), ("Round", 3), ("NEAREST_ZERO", 3), ("CAST_CEIL", 3), ("ODD", 3)],
)
def test_the_vendors_names_for_modes(name, expected):
    assert ne.round_to(2.5, "e2m1", rounding=name) == expected


def test_the_gradient_passes_straight_through():
    assert jax.grad(lambda x: 3 * ne.round_to(x, "e4m3"))(0.3) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ne.round_to(1.0, "flaot16"), ValueError, "Did you mean 'float16'"),
        (
            lambda: ne.round_to(1.0, "float16", rounding="nearest"),
            ValueError,
            "nearest_even, nearest_away",
        ),
        (lambda: ne.round_to(1.0, "float16", rounding="hybrid"), ValueError, "hifloat8 only"),
        (lambda: ne.round_to(1.0, np.float64), ValueError, "fit float32"),
        (lambda: ne.round_to(1j, "float16"), TypeError, "complex"),
        (lambda: ne.round_to(1.0, ne.Format("wide", 9, 3)), ValueError, "fit float32"),
        (lambda: ne.Format("bad", 4, 0), ValueError, "fraction_bits"),
        (lambda: ne.decode([256], "e4m3"), ValueError, "0 to 255"),
        (lambda: ne.decode([1.0], "e4m3"), TypeError, "integer codes"),
        (lambda: ne.cast(1.0, "hifloat8"), ValueError, "round_to"),
        (lambda: ne.cast(1.0, "e4m3"), ne.UnsupportedOnChip, "910B.*950"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
