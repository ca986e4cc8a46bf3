"""Published device output. The model was chosen with it in view, so this shows consistency only."""

import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits


@pytest.mark.parametrize("seed", range(3))
def test_hf32_error_on_a_910b3(seed):
    """Published: 2.36e-2. The maximum of a million errors varies by seed, within 25%."""
    a, b = normal(2, 1024, 1024, seed=seed)
    exact = np.float64(a) @ np.float64(b)

    def error(chip):
        with ne.settings(chip=chip):
            return np.abs(np.asarray(ne.matmul(a, b, allow_hf32=True)) - exact).max()

    assert error("Ascend910B3") == pytest.approx(2.36e-2, rel=0.25)
    assert error("950") > 2.36e-2 * 1.5  # So ten fraction bits would not fit.


@pytest.mark.parametrize(
    ("chip", "allow_hf32", "bits"),
    [("910B", True, 12.7), ("910B", False, 23.9), ("cpu", False, 23.0)],
)
def test_effective_bits_of_a_64_by_64_matmul(chip, allow_hf32, bits):
    """Published to one decimal. The bound is 0.15 bit."""
    a, b = normal(2, 16, 64, 64)
    exact = np.float64(a) @ np.float64(b)
    with ne.settings(chip=chip):
        result = np.asarray(ne.matmul(a, b, allow_hf32=allow_hf32))
    assert -np.log2(np.median(np.abs(result / exact - 1))) == pytest.approx(bits, abs=0.15)


def test_a_tie_on_a_950():
    with ne.settings(chip="950"):
        assert ne.round_to(1 + 2**-11, "hf32", rounding="NEAREST_ZERO") == 1.0009765625
        assert ne.round_to(1 + 2**-11, "hf32", rounding="NEAREST_EVEN") == 1.0


def test_a_310p3_rounds_operands_and_keeps_a_float32_result():
    a, b, x, w = normal(6, 40), normal(40, 5), normal(1, 3, 6, 6), normal(2, 3, 3, 3)
    with ne.settings(chip="Ascend310P3"):
        product, image = ne.matmul(a, b), ne.conv2d(x, w)
    same_bits(product, cube.matmul(np.float16(a), np.float16(b), 16))
    same_bits(image, cube.convolve(np.float16(x), np.float16(w), group=16, block=16))
    assert differs(image, np.float16(image))


@pytest.mark.parametrize(("function", "rank"), [(ne.conv3d, 3), (ne.conv_transpose2d, 2)])
def test_a_310p3_rounds_the_sum_and_then_adds_a_float16_bias(function, rank):
    x, w, bias = normal(1, 4, *[5] * rank), normal(4, 4, *[1] * rank), normal(4)
    matrix = np.float16(w).reshape(4, 4)
    sums = cube.matmul(matrix if rank == 3 else matrix.T, np.float16(x).reshape(4, -1), 16)
    expected = np.float16(sums) + np.float16(bias)[:, None]
    assert differs(expected, np.float16(sums + bias[:, None]))
    with ne.settings(chip="Ascend310P3"):
        same_bits(function(x, w, bias), np.float32(expected).reshape(x.shape))


def test_the_estimates_error_on_a_910b3():
    """Published: about 3e-3."""
    x = np.linspace(1, 4, 100_001, dtype=np.float32)
    assert 2.7e-3 < np.abs(np.float64(ne.vector.reciprocal(x)) * x - 1).max() < 3.3e-3
    assert 2.7e-3 < np.abs(np.float64(ne.vector.rsqrt(x)) * np.sqrt(x) - 1).max() < 3.3e-3
