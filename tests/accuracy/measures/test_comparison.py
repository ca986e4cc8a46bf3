import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne


def test_measures_of_known_errors():
    reference = np.float64([[1, 2], [-4, 8]])
    result = ne.compare(np.float32(np.add(reference, [[2**-23, 0], [2**-19, 2**-17]])), reference)
    assert (result.count, result.different, result.worst_index) == (4, 3, (1, 1))
    assert (result.max_abs, result.max_rel, result.max_ulp, result.mean_ulp) == (
        2**-17,
        2**-20,
        8,
        13 / 4,
    )
    assert result.effective_bits == -np.log2((2**-23 + 2**-21) / 2)
    assert result.norm_rel == pytest.approx(np.sqrt((2**-46 + 2**-38 + 2**-34) / 85))


def test_the_reference_keeps_its_float64_bits():
    assert ne.compare(np.float32([1]), [1 + 2**-40]).max_abs == 2**-40


@pytest.mark.parametrize(
    ("actual", "format", "ulps"),
    [
        (np.float16([1.5]), None, 512),
        (np.array([1.5], ml_dtypes.bfloat16), None, 64),
        (np.float32([1.5]), "hf32", 1024),
        (np.int32([4]), None, 3),
    ],
)
def test_whose_ulp(actual, format, ulps):
    assert ne.compare(actual, [1.0], format=format).max_ulp == ulps


def test_subnormals_share_one_ulp():
    assert ne.compare(np.float32([3 * 2**-149]), [0.0]).max_ulp == 3


@pytest.mark.parametrize(
    ("actual", "reference", "events"),
    [
        (np.inf, 1.0, (1, 0, 0)),
        (65504, 65520.0, (1, 0, 0)),
        (65504, np.inf, (1, 0, 0)),
        (np.nan, 1.0, (0, 1, 0)),
        (0, np.nan, (0, 1, 0)),
        (0, 1e-9, (0, 0, 1)),
        (65504, 65519.0, (0, 0, 0)),
    ],
)
def test_range_events_never_look_clean(actual, reference, events):
    result = ne.compare(np.float16([actual, 1]), [reference, 1])
    assert (result.overflow, result.invalid, result.underflow) == events
    assert min(result.max_abs, result.max_rel, result.max_ulp, result.norm_rel) > 0


def test_equal_special_values_are_no_error():
    x = np.float32([np.inf, -np.inf, np.nan, 0])
    result = ne.compare(x, x)
    assert (result.different, result.max_abs, result.max_ulp, result.overflow, result.invalid) == (
        0,
        0,
        0,
        0,
        0,
    )


def test_it_prints_as_text_and_html_with_names_escaped():
    result = ne.compare([1.5], [1.0], format=ne.Format("<b>", 4, 3))
    assert "ULP of <b>" in str(result)
    assert "ULP of &lt;b&gt;" in result._repr_html_()


def test_shapes_must_agree():
    with pytest.raises(ValueError, match=r"\(2,\) and \(2, 1\)"):
        ne.compare([1, 2], [[1], [2]])
