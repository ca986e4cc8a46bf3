"""Unchanged Flax and Equinox models train under `emulate`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import npu_emu as ne
from tests.oracles import differs, normal

X, LABELS, KEY = normal(4, 4, 4), np.arange(4, dtype=np.int32), jax.random.key(0)


@pytest.fixture(autouse=True)
def _as_libraries_expect(_strict_jax):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class FlaxModel(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "MLP":
            x = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(4)(x)), rng=KEY)
        elif self.kind == "CNN":
            x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x[..., None])), (2, 2), (2, 2))
        elif self.kind == "LSTM":
            x = nn.RNN(nn.OptimizedLSTMCell(4))(x)
        else:
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return nn.Dense(4, name="head")(x.reshape(len(x), -1))


def flax_model(kind):
    model = FlaxModel(kind)
    return jax.jit(model.init)(KEY, X), model.apply


def equinox_model(kind):
    parts = {
        "MLP": lambda: eqx.nn.MLP(16, 16, 4, 1, key=KEY),
        "CNN": lambda: (eqx.nn.Conv2d(1, 4, 3, key=KEY), eqx.nn.GroupNorm(1, 4)),
        "LSTM": lambda: eqx.nn.LSTMCell(4, 4, key=KEY),
        "transformer": lambda: (eqx.nn.MultiheadAttention(2, 4, key=KEY), eqx.nn.LayerNorm(4)),
    }[kind]()

    def apply(model, x):
        parts, head = model
        if kind == "MLP":
            x = parts(x.ravel())
        elif kind == "CNN":
            x = parts[1](jax.nn.relu(parts[0](x[None])))
        elif kind == "LSTM":
            x = jax.lax.scan(lambda s, x: (s := parts(x, s), s[0]), (jnp.zeros(4),) * 2, x)[1]
        else:
            x = jax.vmap(parts[1])(x + parts[0](x, x, x))
        return head(x.ravel())

    weights, rest = eqx.partition((parts, eqx.nn.Linear(16, 4, key=KEY)), eqx.is_array)
    return weights, lambda weights, x: jax.vmap(apply, (None, 0))(eqx.combine(weights, rest), x)


@pytest.mark.parametrize("kind", ["MLP", "CNN", "LSTM", "transformer"])
@pytest.mark.parametrize("build", [flax_model, equinox_model])
@pytest.mark.slow
def test_training_follows_plain_jax(build, kind):
    (weights, apply), optimizer = build(kind), optax.sgd(0.3)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(apply(weights, X), LABELS).mean()

    def train(value_and_grad):
        @jax.jit
        def step(weights):
            value, gradients = value_and_grad(weights)
            updates, _ = optimizer.update(gradients, optimizer.init(weights))
            return optax.apply_updates(weights, updates), value

        current, losses = weights, []
        for _ in range(10):
            current, value = step(current)
            losses.append(value.item())
        return losses

    mode = {"precision_mode": "allow_mix_precision"}
    if build is flax_model:
        emulated = train(ne.emulate(jax.value_and_grad(loss), **mode))
    else:
        emulated = train(jax.value_and_grad(ne.emulate(loss, **mode)))
    plain = train(jax.value_and_grad(loss))
    np.testing.assert_allclose(emulated, plain, rtol=0.01)
    assert differs(emulated, plain)
    assert emulated[-1] < 0.9 * emulated[0]


def test_flax_modules_name_their_nodes():
    weights, apply = flax_model("transformer")
    steps = ne.explain(apply, weights, X, precision_mode="force_fp16", keep_dtype=["head"])
    kept = [step.name for step in steps if not step.casts and step.operator != "Cast"]
    assert kept == ["FlaxModel/head/MatMul", "FlaxModel/head/Add"]
    assert {"LayerNorm", "SoftmaxV2", "BatchMatMul"} < {step.operator for step in steps}


def test_an_nnx_model_sees_new_weights_and_keeps_its_statistics():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, twin = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))
    emulated = ne.emulate(model)
    for scale in (1.0, 3.0):
        model.scale[...] = twin.scale[...] = jnp.full(4, scale)
        np.testing.assert_allclose(emulated(X), twin(X), atol=1e-5)
        np.testing.assert_allclose(model.mean[...], twin.mean[...], rtol=1e-5)


def test_nnx_weights_stay_tied_and_new_variables_are_kept():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Tied(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Param(jnp.ones(2))

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (2 * m.a[...] + 3 * m.b[...]).sum())(model))
        model.seen = nnx.Intermediate(model.a[...])

    model = Tied()
    ne.emulate(step)(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
    assert model.b[...].tolist() == model.seen[...].tolist() == [-4, -4]
