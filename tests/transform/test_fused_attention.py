"""`emulate(..., fuse_attention=True)`."""

import functools

import jax
import numpy as np
import pytest
from jax.nn import dot_product_attention

import npu_emu as ne
from npu_emu.transform import fused_attention
from tests.oracles import differs, normal, same_bits

KERNEL = "FlashAttentionScore"
fused = functools.partial(ne.emulate, fuse_attention=True)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
Q, (K, V) = normal(2, 5, 4, 8), normal(2, 2, 6, 2, 8, seed=1)
HALVES = [np.float16(x) for x in (Q, K, V)]
MASK = (normal(2, 4, 5, 6, seed=2) > 0) | (np.arange(6) == 0)
BIAS = normal(1, 4, 5, 6, seed=3)


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"):  # JAX's own attention needs it for float16.
        yield


def operators(function, *arrays, **options):
    return [step.operator for step in ne.explain(function, *arrays, **options)]


def formula(q, k, v, bias=0, mask=True, scale=8**-0.5, is_causal=False, **limits):
    """Attention in float64, and the logarithm of each row's denominator."""
    q, k, v = (np.float64(x).swapaxes(1, 2) for x in (q, k.repeat(2, 2), v.repeat(2, 2)))
    ahead = np.arange(6) - np.arange(5)[:, None]
    before, after = limits.get("local_window_size", (9, 9))
    keys = np.reshape(limits.get("key_value_seq_lengths", 6), (-1, 1, 1, 1))
    queries = np.reshape(limits.get("query_seq_lengths", 5), (-1, 1, 1, 1))
    mask = mask & (ahead >= -before) & (ahead <= (0 if is_causal else after))
    powers = np.exp(q @ k.mT * scale + bias) * (mask & (np.arange(6) < keys))
    total = powers.sum(-1, keepdims=True)
    y = powers / total @ v * (np.arange(5)[:, None] < queries)
    return y.swapaxes(1, 2), np.log(total[..., 0]).swapaxes(1, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": BIAS, "mask": MASK, "is_causal": True, "scale": 0.3},
        {
            "query_seq_lengths": np.int32([3, 5]),
            "key_value_seq_lengths": np.int32([6, 4]),
            "local_window_size": (1, 2),
        },
        slow({}),
        slow({"mask": MASK[0, 0], "bias": BIAS[0, 0, 0]}),
        slow({"query_seq_lengths": np.int32([0, 4]), "bias": BIAS}),
    ],
)
def test_every_argument_is_heeded(options):
    attention = functools.partial(dot_product_attention, **options)
    assert operators(attention, Q, K, V, fuse_attention=True) == [KERNEL]
    expected = formula(Q, K, V, **options)[0]
    np.testing.assert_allclose(fused(attention)(Q, K, V), expected, atol=2e-6)


@pytest.mark.slow
def test_a_traced_scale_and_the_residual():
    def attention(q, k, v, scale):
        return dot_product_attention(q, k, v, scale=scale, return_residual=True)

    for got, want in zip(fused(attention)(Q, K, V, 0.3), formula(Q, K, V, scale=0.3), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-6)


def test_it_is_the_kernel_only_on_request():
    attention = jax.jit(dot_product_attention)
    plain, heads_first = dot_product_attention(Q, K, V), [x.swapaxes(1, 2) for x in HALVES]
    kernel = ne.scaled_dot_product_attention(*heads_first, enable_gqa=True).swapaxes(1, 2)
    same_bits(fused(attention)(*HALVES), kernel)
    assert KERNEL not in operators(attention, *HALVES)
    assert KERNEL not in operators(attention, *HALVES, fuse_attention=True, chip="910A")
    same_bits(dot_product_attention(Q, K, V), plain)
    with pytest.raises(TypeError, match="fuse_attention must be True or False"):
        ne.emulate(attention, fuse_attention="yes")


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_both_orders_of_grad_use_the_backward_kernel(wrap):
    @wrap
    def loss(q, k, v, bias):
        return (dot_product_attention(q, k, v, bias, is_causal=True) * np.float16(Q[::-1])).sum()

    gradient, arrays = functools.partial(jax.grad, argnums=(0, 1, 2, 3)), (*HALVES, BIAS)
    assert f"{KERNEL}Grad" in operators(gradient(loss), *arrays, fuse_attention=True)
    inside, outside = fused(gradient(loss))(*arrays), gradient(fused(loss))(*arrays)
    plain = gradient(loss)(*map(np.float32, arrays))
    for first, second, want in zip(inside, outside, plain, strict=True):
        same_bits(first, second)
        np.testing.assert_allclose(first, want, atol=1e-2)


@pytest.mark.slow
def test_flax_and_reports():
    from flax import nnx

    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    x = normal(2, 5, 8)
    report = ne.check_accuracy(layer, x, fuse_attention=True)
    assert report.passed
    assert [row.operator for row in report.ops].count(KERNEL) == 1
    assert differs(fused(layer)(x), ne.emulate(layer)(x))
    np.testing.assert_allclose(fused(layer)(x), layer(x), atol=1e-5)


def test_a_query_that_sees_no_key_gives_what_jax_gives():
    options = {"mask": ~np.eye(5, 6, dtype=bool), "query_seq_lengths": np.int32([0, 4])}
    attention = functools.partial(dot_product_attention, is_causal=True, **options)
    y = fused(attention)(Q, K, V)
    np.testing.assert_allclose(y, attention(Q, K, V), atol=2e-6)
    np.testing.assert_allclose(y[1, 0], V[1].mean(0).repeat(2, 0), atol=2e-6)


@pytest.mark.parametrize("name", ["_moved_away", "_dot_product_attention_core", "_get_causal_mask"])
def test_a_jax_whose_private_function_differs_is_refused(monkeypatch, name):
    monkeypatch.setattr(fused_attention, "_PRIVATE_NAME", name)
    monkeypatch.setattr(fused_attention, "_wrap_jax", fused_attention._wrap_jax.__wrapped__)
    with pytest.raises(NotImplementedError, match="does not work with JAX"):
        fused(lambda q: q + 1)(Q)
