"""A sketch estimates a distance, and is exact about equal bits."""

import math

import numpy as np
import pytest

from npu_emu.accuracy.against.sketches import Gap, sketch_of


def error(x, y):
    return Gap.between(sketch_of(x), sketch_of(y)).error


@pytest.mark.parametrize("where", [np.s_[:], np.s_[:, 7], np.s_[3], np.s_[5, 5]])
@pytest.mark.parametrize("is_biased", [False, True])
def test_the_estimate_is_near_the_distance(where, is_biased):
    rng = np.random.default_rng(0)
    y = rng.standard_normal((600, 256), np.float32)
    x = y.copy()
    x[where] += 1e-3 if is_biased else 1e-3 * rng.standard_normal(x[where].shape)
    exact = np.linalg.norm(x.astype(float) - y) / np.linalg.norm(y.astype(float))
    assert error(x, y) == pytest.approx(exact, rel=0.15)


def test_only_equal_bits_are_at_distance_zero():
    x = np.float16([[0, 1, np.inf], [2, 3, np.nan]])
    assert error(x, np.asfortranarray(x)) == 0
    assert 0 < error(np.float32([0.0, 1]), np.float32([-0.0, 1])) < 1e-15
    assert error(x, x[::-1, ::-1]) == error(x, x.reshape(3, 2)) == math.inf
    assert error(np.float32([]), np.float32([])) == error(np.int64(3), np.int64(3)) == 0
