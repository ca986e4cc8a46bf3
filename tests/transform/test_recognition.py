"""Groups of primitives run as the chip's one operator, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import npu_emu as ne
from tests.oracles import differs, normal, same_bits

X, DY = normal(6, 6, dtype=np.float16, scale=2), normal(6, 6, dtype=np.float16, seed=1)
W, B = normal(6, dtype=np.float16), normal(6, dtype=np.float16, seed=2)


def layer_norm(x, w, b):
    x = x.astype(np.float32)
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    w, b = (part.astype(np.float32)[None] for part in (w, b))
    return (w * (x - mean) / jnp.sqrt(variance + 1e-5) + b).astype(np.float16)


def batch_norm(x, w, b):
    mean = x.mean(0)
    scale = lax.rsqrt(jnp.maximum(0, jnp.square(x).mean(0) - jnp.square(mean)) + 2**-10)
    return (x - mean[None]) * (scale[None] * w[None]) + b[None]


def rms_norm(x, w):
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 2**-10) * w[None]


def average(x):
    return lax.reduce_window(x[None], np.float16(0), lax.add, (1, 3, 3), (1, 3, 3), "VALID") / 9


GROUPS = {
    "SoftmaxV2": (lambda x: nn.softmax(x, 0), lambda x: ne.softmax(x, 0), [X]),
    "LogSoftmaxV2": (nn.log_softmax, ne.log_softmax, [X]),
    "Gelu": (nn.gelu, ne.gelu, [X]),
    "GeluV2": (lambda x: nn.gelu(x, False), lambda x: ne.gelu(x, "none"), [X]),
    "Swish": (nn.silu, ne.silu, [X]),
    "Mish": (nn.mish, ne.mish, [X]),
    "Softplus": (nn.softplus, ne.softplus, [X]),
    "Relu": (nn.relu, ne.relu, [X]),
    "Relu6": (nn.relu6, ne.relu6, [X]),
    "LeakyRelu": (lambda x: nn.leaky_relu(x, 0.375), lambda x: ne.leaky_relu(x, 0.375), [X]),
    "Elu": (nn.elu, ne.elu, [X]),
    "Tanh": (jnp.tanh, ne.tanh, [X]),
    "Sigmoid": (nn.sigmoid, ne.sigmoid, [X]),
    "RealDiv": (jnp.divide, ne.div, [X, DY]),
    "ReduceMean": (lambda x: x.mean(0), lambda x: ne.mean(x, 0), [X]),
    "ReduceSum": (lambda x: x.sum(1, keepdims=True), lambda x: ne.sum(x, 1, True), [X]),
    "AvgPool": (average, lambda x: ne.avg_pool2d(x[None], 3), [X]),
    "LayerNorm": (layer_norm, lambda x, w, b: ne.layer_norm(x, 6, w, b), [X, W, B]),
    "RmsNorm": (rms_norm, lambda x, w: ne.rms_norm(x, 6, w, 2**-10), [X, W]),
    "BatchNormV3": (
        batch_norm,
        lambda x, w, b: ne.batch_norm(x, None, None, w, b, True, eps=2**-10),
        [X, W, B],
    ),
}


def both_passes(f):
    def run(*arrays):
        y, pullback = jax.vjp(f, *arrays)
        return y, pullback(jnp.asarray(DY).ravel()[: y.size].reshape(y.shape))

    return run


def types(f, *arrays, **options):
    return [step.operator for step in ne.explain(f, *arrays, **options) if step.operator != "Cast"]


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_has_the_bits_of_its_operator_in_both_orders(name):
    plain, direct, arrays = GROUPS[name]
    assert types(plain, *arrays) == [name]
    expected = jax.jit(both_passes(direct))(*arrays)
    jax.tree.map(same_bits, jax.jit(both_passes(ne.emulate(plain)))(*arrays), expected)
    jax.tree.map(same_bits, ne.emulate(both_passes(plain))(*arrays), expected)


def test_a_gradient_is_found_among_other_terms():
    def block(x):
        return x + nn.gelu(x) * nn.silu(x) + nn.gelu(x)

    inside = ne.emulate(both_passes(block))
    jax.tree.map(same_bits, inside(X), both_passes(ne.emulate(block))(X))
    assert types(inside, X).count("GeluGrad") == 2


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("Gelu", lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))),
        ("GeluV2", lambda x: x * 0.5 * (1 + lax.erf(x / 2**0.5))),
        ("FastGelu", lambda x: x * nn.sigmoid(1.702 * x)),
        ("SoftmaxV2", lambda x: (e := jnp.exp(x - x.max(1)[:, None])) / e.sum(1)[:, None]),
        ("SoftmaxV2", jax.vmap(nn.softmax)),
        ("LayerNorm", nn.standardize),
    ],
)
def test_other_spellings(name, f):
    assert types(f, X) == [name]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (e := jnp.exp(x - x.max(1)[None])) / e.sum(1)[None],  # Along the wrong axis.
        lambda x: (e := jnp.exp(x - x.max(1)[:, None])) / e.sum(0)[None],
        lambda x: (e := jnp.exp(x - x.T.max(1)[:, None])) / e.sum(1)[:, None],
        lambda x: (x - x.mean(1)[None]) * lax.rsqrt(x.var(1)[None] + 1),
        lambda x: (x - x.mean(1)[:, None]) * lax.rsqrt(x.var(1, ddof=1)[:, None] + 1),
        lambda x: (x - x.mean(1)[:, None]) / (x.std(1)[:, None] + 1),
        lambda x: (x - lax.stop_gradient(x.mean(1))[:, None]) * lax.rsqrt(x.var(1)[:, None] + 1),
        lambda x: 0.5 * x * (1 + jnp.tanh(0.79 * (x + 0.044715 * x**3))),
        lambda x: x * nn.sigmoid(x.T),
        lambda x: nn.softmax(x, (0, 1)),
    ],
)
def test_near_misses_stay_steps(f):
    found = types(f, X.astype(np.float32))
    assert not {"SoftmaxV2", "LayerNorm", "BatchNormV3", "BNInfer", "Gelu", "Swish"} & set(found)


def test_a_residual_is_not_a_bias_and_a_cast_before_the_weight_is_kept():
    assert types(lambda x, w: nn.standardize(x) * w[None] + x, X, W) == ["LayerNorm", "Add"]

    def llama(x, w):
        x = x.astype(np.float32)
        return w[None] * (x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(w.dtype)

    assert types(llama, X, W) == ["RmsNorm", "Mul"]


def test_a_softmax_that_the_program_widens_stays_wide():
    wide = ne.emulate(lambda x: nn.softmax(x.astype(np.float32)).astype(x.dtype))(X)
    same_bits(wide, ne.cast(ne.softmax(X.astype(np.float32)), "float16"))
    assert differs(wide, ne.softmax(X))


def test_steps_run_where_the_chip_lacks_the_operator_or_the_user_asks():
    assert "Erfc" in types(lambda x: nn.gelu(x, False), X, chip="910A")
    steps = ["ReduceMax", "Sub", "Exp", "ReduceSum", "RealDiv"]
    assert types(nn.softmax, X, recognise=False) == steps


def test_runs_as_replaces_a_function_only_under_emulate():
    @jax.jit
    @ne.runs_as(ne.scaled_dot_product_attention)
    def attention(q, k, v):
        return nn.softmax(q @ k.mT / 2) @ v

    q = normal(1, 1, 5, 4, dtype=np.float16)
    plain = attention(q, q, q)
    same_bits(ne.emulate(attention)(q, q, q), ne.scaled_dot_product_attention(q, q, q))
    same_bits(attention(q, q, q), plain)
    assert differs(plain, ne.scaled_dot_product_attention(q, q, q))


def test_softmaxes_along_two_axes_keep_their_own_gradients():
    def f(x):
        return (nn.softmax(x, 0) * DY).sum() + (nn.softmax(x, 1) * DY.T).sum()

    with jax.softmax_custom_jvp(True):
        same_bits(ne.emulate(jax.grad(f))(X), jax.grad(ne.emulate(f))(X))


def test_a_formula_is_not_joined_across_settings_or_a_transpose():
    def swish(x):
        with ne.settings(precision_mode="force_fp32"):
            gate = nn.sigmoid(x)
        return x * gate

    assert types(swish, X) == ["Sigmoid", "Mul"]
    cube = np.ones((3, 3, 3), np.float32)
    transposed = types(lambda x: lax.broadcast_in_dim(x.sum(0), (3, 3, 1), (1, 0)) / 3, cube)
    assert transposed == ["ReduceSum", "RealDiv"]


def test_gradients_are_found_in_a_checkpoint_and_missed_aloud_in_a_loop():
    @jax.named_scope("block")
    def f(x):
        return jax.checkpoint(lambda x: nn.softmax(nn.standardize(x * 100)))(x)

    jax.tree.map(same_bits, ne.emulate(both_passes(f))(X), both_passes(ne.emulate(f))(X))
    with pytest.warns(UserWarning, match=r"derivative of Gelu .* jax.grad\(ne.emulate"):
        ne.explain(both_passes(lambda x: lax.map(nn.gelu, x)), X)
