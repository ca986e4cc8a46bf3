from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import awkward_float32, same_bits
from tests.oracles import rounding as oracle


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("dtype", ["int4", "uint8", "int32", "int64", "uint64"])
def test_floats_round_and_clamp(dtype, mode):
    x, limits = awkward_float32(1500), ml_dtypes.iinfo(dtype)
    x = np.append(x[np.isfinite(x)], np.float32([2**31, -(2**31), 2**63, -(2**63), 2**64]))
    whole = [oracle.to_whole(Fraction(value), mode) for value in x.tolist()]
    result = ne.cast(x, dtype, rounding=mode)
    assert result.dtype == dtype
    assert result.tolist() == [min(max(n, limits.min), limits.max) for n in whole]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int64"])
def test_wrapping_keeps_low_bits_of_finite_values(dtype):
    x, limits = awkward_float32(1500), np.iinfo(dtype)
    x = x[np.isfinite(x)]
    expected = [(round(value) - limits.min) % 2**limits.bits + limits.min for value in x.tolist()]
    assert ne.vector.cast(x, dtype, wrap=True).tolist() == expected
    specials = np.float32([np.inf, -np.inf, np.nan])
    assert ne.vector.cast(specials, dtype, wrap=True).tolist() == [limits.max, limits.min, 0]


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize(("dtype", "layout"), [("float32", (8, 23)), ("float64", (11, 52))])
def test_int64_is_rounded_once(dtype, layout, mode):
    ties = [
        sign * (2**top + 2 ** (top - cut) + nudge)
        for top in (54, 60, 62)
        for cut in (24, 53)
        for nudge in (-1, 0, 1)
        for sign in (1, -1)
    ]
    x = [*ties, 0, 2**25 + 3, 2**63 - 1, -(2**63)]
    with ne.settings(chip="950"):
        result = ne.cast(np.int64(x), dtype, rounding=mode)
    same_bits(result, np.array([oracle.round_exactly(n, *layout, mode) for n in x], dtype))


def test_integers_clamp_or_wrap():
    x = np.int32([-70000, -1, 300, 70000])
    assert ne.vector.cast(x, "int16").tolist() == [-32768, -1, 300, 32767]
    assert ne.vector.cast(x, "uint8").tolist() == [0, 0, 255, 255]
    same_bits(ne.vector.cast(x, "int16", wrap=True), x.astype(np.int16))
    assert ne.vector.cast(np.uint64([2**64 - 1]), "int64").tolist() == [2**63 - 1]
