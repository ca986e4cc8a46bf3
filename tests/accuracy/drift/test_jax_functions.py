"""`ne.drift` of JAX functions, against twins that are computed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npu_emu as ne

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 32), np.float32)
WEIGHTS = RNG.standard_normal((4, 32, 32), np.float32) / np.float32(32**0.5)
X16, WEIGHTS16 = X.astype(np.float16), WEIGHTS.astype(np.float16)


def error(ours, theirs):
    ours, theirs = np.float64(ours), np.float64(theirs)
    return pytest.approx(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), rel=1e-3)


def by_name(drift):
    return {module.name: module for module in drift.modules}


def layer(w, x):
    return jnp.tanh(x @ w)


def network(weights, x):
    for number, w in enumerate(weights):
        with jax.named_scope(f"layer{number}"):
            x = layer(w, x)
    return x


def loss(weights, x):
    return network(weights, x).sum()


def test_errors_equal_those_of_a_float64_twin():
    drift = ne.drift(network, list(WEIGHTS16), X16, against="float64")
    ours, exact, on_chip = X16, np.float64(X16), ne.emulate(layer)
    for w, module in zip(WEIGHTS16, drift.modules, strict=True):
        alone = np.tanh(np.float64(ours) @ np.float64(w))
        ours, exact = on_chip(w, ours), np.tanh(exact @ np.float64(w))
        assert (module.error, module.own) == (error(ours, exact), error(ours, alone))
        assert module.gradient_error is None
    assert drift.error == error(ours, exact)
    assert not drift.beyond_rounding


def test_gradients_equal_those_of_a_float64_twin():
    def bilinear(w, x):
        with jax.named_scope("first"):
            x = x @ w[0]
        with jax.named_scope("second"):
            return (x @ w[1]).sum()

    def flat(*arrays):
        return np.concatenate([np.ravel(x) for x in arrays])

    w, x = list(WEIGHTS16[:2]), X16
    (dw0, dw1), dx = jax.grad(ne.emulate(bilinear), (0, 1))(w, x)
    w0, w1, wide, ones = *np.float64(w), np.float64(x), np.ones(x.shape)
    dy = ones @ w1.T
    exact = flat(wide.T @ dy, dy @ w0.T)
    given = np.float64(ne.matmul(np.float16(ones), w[1].T))
    alone = flat(wide.T @ given, given @ w0.T)
    drift = ne.drift(bilinear, w, x, against="float64")
    assert drift.gradient_error == error(flat(dw0, dx, dw1), flat(exact, (wide @ w0).T @ ones))
    for found in drift, ne.drift(jax.grad(bilinear, (0, 1)), w, x, against="float64"):
        first = by_name(found)["first"]
        assert first.gradient_error == error(flat(dw0, dx), exact)
        assert first.gradient_own == error(flat(dw0, dx), alone)
    assert ne.drift(bilinear, w, x, against="float64", gradients=False).gradient_error is None


@pytest.mark.parametrize("against", ["A100", "cpu"])
def test_the_error_is_that_of_two_separate_runs(against):
    theirs = network if against == "cpu" else ne.emulate(network, chip=against)
    how = {"precision_mode": "allow_mix_precision", "fuse": True}
    drift = ne.drift(network, list(WEIGHTS), X, against=against, **how)
    assert drift.error == error(ne.emulate(network, **how)(WEIGHTS, X), theirs(WEIGHTS, X))
    assert drift.beyond_rounding
    assert not ne.drift(network, list(WEIGHTS), X, against=against).beyond_rounding


@pytest.mark.slow
def test_a_lowered_layer_comes_first():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        weights = list(rng.standard_normal((6, 32, 32), np.float32) / np.float32(32**0.5))
        chosen = f"layer{rng.integers(6)}"
        others = [f"layer{n}" for n in range(6) if f"layer{n}" != chosen]
        drift = ne.drift(network, weights, X, precision_mode="force_fp16", keep_dtype=others)
        assert drift.worst[0].name == chosen
        assert drift.worst[0].own > 100 * drift.worst[1].own


def test_operators_outside_scopes_stand_for_themselves():
    def bare(x, *, shift):
        return jnp.exp(x) - shift

    drift = ne.drift(bare, np.float16([0.01, 0.02]), against="float64", shift=1)
    assert [(x.name, x.kind) for x in drift.worst] == [("Exp", "Exp"), ("Sub", "Sub")]
    assert __file__ in drift.worst[0].source


def test_scopes_that_jax_opens_are_no_modules():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda t, _, x: t * jnp.cos(x))

    @jax.named_scope("fc")
    def dense(w, x):
        return sine(jnp.einsum("ij,jk", x, w))

    assert [x.name for x in ne.drift(dense, WEIGHTS16[0], X16).worst] == ["fc"]


def test_a_scan_over_layers_equals_the_written_out_loop():
    def scanned(weights, x):
        step = jax.checkpoint(jax.named_scope("layer")(jax.jit(layer)))
        return lax.scan(lambda x, w: (step(w, x), None), x, weights)[0].sum()

    stack = jax.named_scope("stack")(scanned)
    found = by_name(ne.drift(stack, WEIGHTS16, X16, against="float64"))["stack/layer"]
    layers = ne.drift(loss, list(WEIGHTS16), X16, against="float64").modules[:4]
    for field in ("error", "own", "gradient_error", "gradient_own"):
        assert getattr(found, field) == pytest.approx(max(getattr(x, field) for x in layers))


@pytest.mark.slow
def test_long_loops_branches_keys_and_integers():
    turns = 130

    def program(given, key, count):
        def body(state):
            with ne.node("body"):
                return state[0] + 1, state[1] + ne.tanh(state[1])

        _, x = lax.while_loop(lambda state: state[0] < count, body, (0, given["x"]))
        x = lax.scan(lambda x, _: (x + 1, None), x, length=turns)[0]
        x = lax.cond(count > 1, jax.named_scope("taken")(jnp.sqrt), jnp.negative, x * x)
        return jnp.where(jax.random.key_data(key)[0] == 0, x, 0).max()

    arguments = ({"x": X16}, jax.random.key(0), np.int32(turns))
    exact = np.float64(X16)
    for _ in range(turns):
        exact = exact + np.tanh(exact)
    drift = ne.drift(program, *arguments, against="float64")
    assert drift.error == error(ne.emulate(program)(*arguments), np.abs(exact + turns).max())
    assert by_name(drift)["body"].calls == 128
    assert "taken" in by_name(drift)
    assert drift.gradient_error is None


def test_an_overflow_is_blamed_on_the_module_where_it_begins():
    def program(x):
        with jax.named_scope("grow"):
            x = jnp.exp(x) / 1024
        with jax.named_scope("shrink"):
            return jnp.log(x)

    drift = ne.drift(program, np.float16([1, 12]), against="float64")
    grow, shrink = drift.modules
    assert drift.error == grow.own == shrink.error == np.inf
    assert shrink.own < 1e-3
    assert "First Inf or NaN: grow" in repr(drift)


@pytest.mark.slow
def test_a_kernel_that_only_the_chip_runs_is_one_module():
    def program(q):
        with jax.named_scope("attention"), jax.numpy_dtype_promotion("standard"):
            q = jax.nn.dot_product_attention(q, q, q)
        with jax.named_scope("double"):
            return q * 2

    drift = ne.drift(program, X16.reshape(1, 8, 2, 16), fuse_attention=True)
    attention, double = drift.modules
    assert 0 < attention.own == pytest.approx(drift.error)
    assert double.own == 0


@pytest.mark.slow
def test_flax_and_equinox_models():
    eqx, linen, nnx = map(pytest.importorskip, ("equinox", "flax.linen", "flax.nnx"))
    model = linen.Sequential([linen.Dense(32), linen.Dense(32)])
    dense = {"kernel": WEIGHTS[0], "bias": X[0]}
    variables = {"params": {"layers_0": dense, "layers_1": dense}}
    drift = ne.drift(
        model.apply, variables, X, precision_mode="force_fp16", keep_dtype=["layers_0"]
    )
    assert drift.worst[0].name == "Sequential/layers_1"

    mlp = eqx.nn.MLP(32, 8, 8, 1, key=jax.random.key(0))
    drift = ne.drift(mlp, X[0], gradients=True, precision_mode="force_fp16")
    assert {x.name for x in drift.worst} >= {
        x.name for x in ne.explain(mlp, X[0]) if "Linear" in x.name
    }
    assert drift.gradients_beyond_rounding

    rngs = nnx.Rngs(0)
    stateful = nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    drift = ne.drift(lambda model, x: jnp.exp(model(x)).sum(), stateful, X)
    assert drift.error < 1e-5
    assert drift.gradient_error < 1e-5
    assert not stateful.layers[1].mean[...].any()


def test_a_block_scaled_product_is_compared_with_the_exact_one():
    def product(x, w):
        return ne.matmul(x, w, operand_format="mxfp8_e4m3")

    drift = ne.drift(product, X, WEIGHTS[0], against="float64", chip="950")
    ours = ne.emulate(product, chip="950")(X, WEIGHTS[0])
    assert drift.error == error(ours, np.float64(X) @ np.float64(WEIGHTS[0]))


@pytest.mark.slow
def test_keywords_reach_the_function_in_every_tool():
    def scaled(x, *, scale, mode):
        return x * scale if mode == "on" else x

    x, keywords = np.float16([300]), {"scale": 300.0, "mode": "on"}
    assert ne.drift(scaled, x, against="float64", **keywords).error == np.inf
    assert not ne.check_accuracy(scaled, x, **keywords).passed
    assert np.float32([90000]) in ne.rounding_band(scaled, np.float32(x), samples=8, **keywords)
    ne.tune_precision(scaled, np.float32(x), metric=lambda y: y[0] == 90000, **keywords)


def test_a_scope_is_not_charged_for_the_rounding_of_its_input():
    def network(x):
        with jax.named_scope("low"):
            x = (x * 3).astype(jnp.bfloat16)
        with jax.named_scope("plain"):
            return x.astype(jnp.float32) * 7

    x = np.random.default_rng(0).standard_normal(64, np.float32)
    low, plain = ne.drift(network, x, against="float64").modules
    assert low.own > 1e-3
    assert plain.own == 0
