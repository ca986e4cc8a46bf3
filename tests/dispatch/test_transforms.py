"""Operators under combinations of JAX's transforms, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.rounding import rounded
from tests.oracles.vector import tree_sum

X, W, BIAS, DY = normal(20, 9), normal(9, 5), normal(5), normal(20, 5)


def hf32_product(a, b):
    return cube.matmul(*(rounded(x, 8, 11, "nearest_away") for x in (a, b)), 8)


def layer(x, w, bias):
    return ne.matmul(x, w, bias=bias, allow_hf32=True)


def scanned(*args):
    return jax.lax.scan(lambda _, x: (None, layer(x, *args[1:])), None, args[0][None])[1][0]


WRAPPERS = {
    "plain": layer,
    "jit": jax.jit(layer),
    "vmap": jax.vmap(layer, (0, None, None)),
    "vmap of jit": jax.vmap(jax.jit(layer), (0, None, None)),
    "checkpoint": jax.checkpoint(layer),
    "scan": scanned,
    "cond": lambda *args: jax.lax.cond(args[0][0, 0] < 99, layer, lambda *_: DY, *args),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_backward_pass_runs_on_the_cube(wrapper, run):
    dx, dw, dbias = run(lambda *args: jax.vjp(WRAPPERS[wrapper], *args)[1](DY))(X, W, BIAS)
    same_bits(dx, hf32_product(DY, W.T))
    same_bits(dw, hf32_product(X.T, DY))
    same_bits(dbias, tree_sum(DY.T))


def test_forward_mode():
    _, tangent = jax.jvp(lambda x, w: layer(x, w, BIAS), (X, W), (X[::-1], W[::-1]))
    same_bits(tangent, hf32_product(X[::-1], W) + hf32_product(X, W[::-1]))
    same_bits(jax.jacfwd(layer)(X[0], W, BIAS), rounded(W.T, 8, 11, "nearest_away"))


def test_per_example_gradients():
    each = jax.vmap(lambda x, dy: jax.vjp(lambda w: layer(x, w, BIAS), W)[1](dy)[0])(X, DY)
    same_bits(each, X[:, :, None] * DY[:, None, :])  # K is 1, so HF32 does not apply.


@pytest.mark.parametrize(
    ("function", "shape", "weight"),
    [
        (ne.mul, (6,), (6,)),
        (lambda x, w: ne.layer_norm(x, 6, w), (6,), (6,)),
        (ne.conv1d, (2, 5), (3, 2, 2)),
        (lambda x, w: ne.embedding((x > 0).astype(np.int32), w), (3,), (2, 4)),
    ],
)
def test_a_shared_weights_gradient_is_that_of_a_real_batch(function, shape, weight):
    x, w = normal(30, *shape, dtype=np.float16), normal(*weight, dtype=np.float16)
    y, pullback = jax.vjp(lambda w: function(x, w), w)
    mapped_y, mapped_pullback = jax.vjp(lambda w: jax.vmap(function, (0, None))(x, w), w)
    same_bits(mapped_y, y)
    same_bits(mapped_pullback(y)[0], pullback(y)[0])


def test_sums_over_a_mapped_axis_saturate():
    def loss(target):
        return jax.vmap(ne.mse_loss, (0, None))(np.full((4, 1), -100, np.float16), target)

    with ne.settings(chip="910A"):
        assert jax.vjp(loss, np.zeros(1, np.float16))[1](np.full(4, 200, np.float16))[0] == 65504


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(outer, inner):
    x, w = np.float64(X[0]), np.float64(W)
    y = np.tanh(x @ w)
    expected = w * (-2 * y * (1 - y**2)) @ w.T
    hessian = jax.jit(outer(inner(lambda x: ne.sum(ne.tanh(ne.matmul(x, W))))))(X[0])
    np.testing.assert_allclose(hessian, expected, atol=1e-5)


def test_linear_operators_may_appear_in_a_users_derivative_rule():
    @jax.custom_jvp
    def sine(x):
        return ne.sin(x)

    sine.defjvp(lambda x, t: (sine(*x), ne.mul(*t, ne.cos(*x))))
    same_bits(jax.grad(sine)(1.0), np.float32(np.cos(1.0)))
    with pytest.raises(TypeError, match="not linear"):
        jax.linear_transpose(ne.exp, 1.0)(1.0)


def test_backward_kernels_use_the_rounded_result_and_their_own_row():
    x, dy = normal(300, dtype=np.float16), normal(300, dtype=np.float16, seed=1)
    y, pullback = jax.vjp(ne.tanh, x)
    expected = np.float16(np.float32(dy) * (1 - np.float32(y) ** 2))
    assert differs(expected, np.float16(dy / np.cosh(np.float64(x)) ** 2))
    same_bits(pullback(dy)[0], expected)

    with ne.settings(
        precision_mode="allow_mix_precision",
        modify_mixlist={"white-list": {"to-add": ["TanhGrad"]}},
    ):
        y, pullback = jax.vjp(ne.tanh, np.float32(x))
    assert differs(y, np.float16(y))
    same_bits(
        pullback(np.float32(dy))[0],
        np.float32(np.float16(np.float32(dy) * (1 - np.float32(np.float16(y)) ** 2))),
    )


def test_a_casts_gradient_underflows_as_the_cast_back_does():
    assert jax.grad(lambda x: jnp.float32(1e-9) * ne.cast(x, "float32"))(np.float16(1)) == 0
