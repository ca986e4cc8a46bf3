import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, normal

K, TILE = 256, 16


def truncated(exact, dtype):
    rounded = exact.astype(dtype)
    return np.where(np.abs(rounded) > np.abs(exact), np.nextafter(rounded, dtype(0)), rounded)


def truncating_matmul(a, b, group):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(0, K, group):
        total = truncated(
            total + a[:, k : k + group].astype(np.float64) @ b[k : k + group], np.float32
        )
    return truncated(total, a.dtype.type)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_reorderings_fall_inside_and_small_bugs_outside(dtype):
    outcomes = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        a, b = normal(12, K, dtype=dtype, seed=seed), normal(K, 12, dtype=dtype, seed=seed)
        band = ne.rounding_band(jnp.matmul, a, b, seed=seed, samples=16)
        order, group = random.permutation(K), random.choice([1, 4, 16, 64])
        kept = np.arange(K) // TILE != random.integers(K // TILE)
        outputs = (
            cube.matmul(a[:, order], b[order], group),
            cube.matmul(a[:, kept], b[kept], 16),
            truncating_matmul(a, b, 4),
        )
        outcomes.append([output.astype(dtype) in band for output in outputs])
    honest, dropped, truncating = np.mean(outcomes, 0)
    assert honest >= 0.95
    assert max(dropped, truncating) <= 0.05


def test_a_model_with_elementary_functions_and_several_outputs():
    def f(x, w):
        y = jax.nn.gelu(x @ w)
        return {"y": y, "p": jax.nn.softmax(y), "top": y.argmax(1)}

    x, w = normal(8, 64), normal(64, 32, scale=0.2)
    band, host = ne.rounding_band(f, x, w), f(x, w)
    assert band.check(host).inside
    assert (band.lower["y"] < host["y"]).all()
    assert (host["y"] < band.upper["y"]).all()

    wrong = band.check(host | {"p": host["p"].at[2, 3].add(1e-4)})
    assert (bool(wrong), wrong.reason) == (False, "the output['p'] at (2, 3)")
    assert wrong.excess > 10
    assert not band.check(host | {"top": host["top"].at[0].add(1)})
    assert not band.check(host | {"y": host["y"].at[0, 0].set(np.nan)})


def test_a_large_row_does_not_hide_a_small_one():
    a, b = normal(2, 32) * np.float32([[1e6], [1e-3]]), normal(32, 12)
    band = ne.rounding_band(jnp.matmul, a, b)
    assert [(a @ b) * np.float32([[1], [sign]]) in band for sign in (1, -1)] == [True, False]


def test_prefix_sums_and_scatters_vary_too():
    def f(x, groups):
        return jnp.cumsum(x), jax.ops.segment_sum(x, groups, 2)

    x, groups = normal(256), np.arange(256) % 2
    exact = np.cumsum(x, dtype=np.float64), np.bincount(groups, x)
    assert ne.rounding_band(f, x, groups).check(exact).inside


def test_the_seed_decides_and_last_bits_vary():
    x = normal(500)
    first, again, other = (ne.rounding_band(jnp.exp, x, seed=seed).centre for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    np.testing.assert_allclose(first, np.exp(x.astype(np.float64)), rtol=2.0**-23)


def test_infinities_must_match_and_shapes_too():
    band = ne.rounding_band(jnp.exp, np.float16([1, 12]))
    assert np.float16([np.e, np.inf]) in band
    assert np.float16([np.e, 65504]) not in band
    with pytest.raises(ValueError, match="has the shape"):
        band.check(np.ones(3))
