"""`ne.bits`, against NumPy's and ml_dtypes' own bit patterns."""

import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("number", [0.1, -2.0, 0.0, -0.0, "smallest", "largest"])
def test_code_and_neighbours(dtype, number):
    limits = ml_dtypes.finfo(dtype)
    x = dtype({"smallest": limits.smallest_subnormal, "largest": limits.max}.get(number, number))
    shown = ne.bits(x)
    assert (shown.code, shown.value) == (x.view(f"u{x.itemsize}"), float(x))
    assert list(map(len, shown.fields.split())) == [1, limits.nexp, limits.nmant]
    assert int(shown.fields.replace(" ", ""), 2) == shown.code
    with np.errstate(over="ignore"):
        beside = [float(np.nextafter(x, dtype(end))) for end in (-np.inf, np.inf)]
    assert [shown.below.value, shown.above.value] == beside


def test_the_ends_of_formats():
    largest = ne.bits(448, "e4m3")
    assert (largest.fields, largest.below.value, largest.above) == ("0 1111 110", 416, None)
    infinite, not_a_number = ne.bits(1e5, "float16"), ne.bits(np.nan, "float16")
    assert (infinite.below.value, infinite.above) == (65504, None)
    assert (not_a_number.below, not_a_number.above) == (None, None)
    assert ne.bits(1e5, "float16", overflow="saturation").value == 65504
    assert ne.bits(0.1, "float16", rounding="ceil").code == 0x2E67


def test_formats_without_a_dtype():
    assert ne.bits(1, "hf32").above.value == 1 + 2**-11
    assert ne.bits(3, ne.Format("mine", 2, 1)).fields == "0 10 1"
    one, sixteen = ne.bits(1, "hifloat8"), ne.bits(16, "hifloat8")
    assert (one.fields, one.below.value, one.above.value) == ("0 0001 000", 0.9375, 1.125)
    assert (sixteen.fields, sixteen.below.value, sixteen.above.value) == ("0 10 000 00", 15, 20)
    assert "<td" in one._repr_html_()


def test_what_is_not_one_number_in_one_format():
    with pytest.raises(ValueError, match="one number"):
        ne.bits([1.0, 2.0])
    with pytest.raises(ValueError, match="element format"):
        ne.bits(1.0, "mxfp4_e2m1")
