import json

import jax
import numpy as np
import optax
import pytest

import npu_emu as ne
from npu_emu import npu
from npu_emu.npu.amp import GradScaler, autocast
from tests.oracles import cube, normal, same_bits

H, F = np.float16, np.float32
SGD = optax.sgd(0.5)
BOTH_MODES = pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])


def test_autocast_follows_the_lists():
    x, image = jax.ShapeDtypeStruct((2, 2), H), jax.ShapeDtypeStruct((1, 2, 2, 2), F)
    lowered = [
        ne.matmul,
        lambda a, b: ne.linear(a, b[0, 0]),
        lambda a, b: ne.addmm(a[0, 0], a[0, 0], b[0, 0]),
        ne.conv2d,
        lambda a, b: ne.scaled_dot_product_attention(a, b, b),
    ]
    widened = [
        ne.exp,
        ne.log,
        ne.rsqrt,
        ne.softmax,
        ne.sum,
        ne.cumsum,
        lambda x: ne.layer_norm(x, 2),
        lambda x: ne.cross_entropy(x, [0, 1]),
        lambda x: ne.pow(x, 2),
    ]
    untouched = [
        ne.relu,
        ne.tanh,
        ne.sqrt,
        ne.mean,
        ne.gelu,
        lambda x: ne.rms_norm(x, 2),
        lambda x: ne.instance_norm(x[None]),
    ]
    with autocast():
        assert {jax.eval_shape(f, image, image).dtype for f in lowered} == {np.dtype(H)}
        assert {jax.eval_shape(f, x).dtype for f in widened} == {np.dtype(F)}
        assert {jax.eval_shape(f, x).dtype for f in untouched} == {np.dtype(H)}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            ne.binary_cross_entropy([0.5], [1.0])
        with autocast(dtype="float32"):
            assert jax.eval_shape(ne.matmul, x, x).dtype == F
        with autocast(enabled=False):
            assert jax.eval_shape(ne.exp, x).dtype == H


def test_the_backward_pass_has_the_forward_passs_dtypes(run):
    a, b, dy = normal(4, 20), normal(20, 3), normal(4, 3, dtype=H)
    forward = autocast()(lambda b: ne.matmul(a, b))
    same_bits(run(lambda b: jax.vjp(forward, b)[1](dy)[0])(b), F(H(cube.matmul(H(a).T, dy, 16))))


def test_autocast_reaches_a_callers_jit_and_needs_the_dtype():
    compiled = jax.jit(lambda x: ne.matmul(x, x))
    assert compiled(F([1])).dtype == F
    with autocast(dtype="bfloat16"):
        assert compiled(F([1])).dtype == "bfloat16"
    with (
        ne.settings(chip="910A"),
        pytest.warns(UserWarning, match="autocast is off"),
        autocast(dtype="bfloat16"),
    ):
        assert not npu.is_autocast_enabled()
    for call in (lambda: npu.set_autocast_enabled(1), lambda: npu.set_autocast_dtype("wide")):
        with pytest.raises(TypeError):
            call()


def train(scaler, loss, steps, run):
    gradient = run(jax.grad(lambda params: scaler.scale(loss(params["w"]))))
    params, history = {"w": F(1)}, []
    state = SGD.init(params)
    for _ in range(steps):
        scale = scaler.get_scale()
        params, state = scaler.step(SGD, gradient(params), params, state)
        scaler.update()
        history.append((scale, float(params["w"])))
    return history


@BOTH_MODES
def test_the_scaler_skips_backs_off_and_grows(overflow, run, capsys):
    with ne.settings(overflow=overflow):
        history = train(
            GradScaler(2.0**15, growth_interval=2), lambda w: ne.mul(ne.cast(w, H), 2.0), 5, run
        )
    assert history == [(2**15, 1), (2**14, 0), (2**14, -1), (2**15, -1), (2**14, -2)]
    assert capsys.readouterr().out.splitlines()[:3] == [
        "Gradient overflow. Skipping step",
        "Loss scaler reducing loss scale to 16384.0",
        "Loss scaler increasing loss scale to 32768.0",
    ]


@pytest.mark.parametrize("chip", ["910A", "910B"])
def test_an_overflow_in_jaxs_own_sum_of_gradients_is_never_applied(chip, run):
    def used_twice(w):
        return ne.add(ne.mul(w, 2e38), ne.mul(w, 2e38))

    with ne.settings(chip=chip, overflow="saturation"):
        assert train(GradScaler(1.0), lambda w: used_twice(w - 1), 1, run) == [(1, 1)]
        scaler = GradScaler(1.0)
        assert scaler.step(SGD, F(np.inf), F(1), SGD.init(F(1)))[0] == 1


def test_a_forward_overflow_before_the_scale_goes_unnoticed(run):
    def loss(w):
        return ne.add(w, ne.mul(ne.exp(H(20)), 0.0))

    with ne.settings(overflow="saturation"):
        assert train(GradScaler(), loss, 3, run) == [(65536, 0.5), (65536, 0), (65536, -0.5)]


def test_every_overflow_after_the_first_scale_counts(run):
    @jax.custom_vjp
    def amplify(x):
        return x

    amplify.defvjp(lambda x: (x, None), lambda _, g: (ne.mul(g, 1000.0),))
    with ne.settings(overflow="saturation"):
        assert train(GradScaler(1024.0), lambda w: amplify(ne.cast(w, H)), 1, run) == [(1024, 1)]

        scaler, w = GradScaler(1.0), F(1)
        gradient = run(jax.grad(lambda w, x: scaler.scale(ne.mul(w, ne.cast(ne.exp(x), F)))))
        total = gradient(w, H(1)) + gradient(w, H(20))
        assert scaler.step(SGD, total, w, SGD.init(w))[0] == 1


def test_the_flag_of_the_gradients_own_device_is_read():
    scaler, w = GradScaler(), ne.tensor(1.0, device=1)
    with ne.settings(overflow="saturation"):
        gradient = jax.grad(lambda w: scaler.scale(w.half()).array)(w)
        assert scaler.step(SGD, gradient, w, SGD.init(w))[0] is w


def test_unscaling_first_and_one_overflow_skipping_every_optimizer():
    scaler, other, params = GradScaler(4.0), optax.sgd(1.0), {"w": ne.tensor([1.0])}
    grads = scaler.unscale_(SGD, {"w": ne.tensor([8.0])})
    assert scaler.step(SGD, grads, params, SGD.init(params))[0]["w"].tolist() == [0]
    scaler.update()
    scaler.step(SGD, {"w": ne.tensor([np.nan])}, params, SGD.init(params))
    assert scaler.step(other, grads, params, other.init(params))[0] is params


def test_a_step_outside_the_passs_scope_still_reads_the_flag():
    scaler, w = GradScaler(), F(1)
    with ne.settings(overflow="saturation"):
        gradient = jax.grad(lambda w: scaler.scale(ne.cast(w, H)))(w)
    assert scaler.step(SGD, gradient, w, SGD.init(w))[0] is w


def test_no_precision_mode_lowers_the_unscaling():
    with ne.settings(chip="910A", precision_mode="force_fp16"):
        assert GradScaler().unscale_(SGD, F(2**20)) == 16


def test_static_and_disabled_scalers():
    static, disabled = GradScaler(4.0, dynamic=False, growth_interval=1), GradScaler(enabled=False)
    assert static.step(SGD, F(4), F(1), SGD.init(F(1)))[0] == 0.5
    static.update()
    assert (static.get_scale(), disabled.scale(3.0), disabled.state_dict()) == (4, 3, {})
    static.update(8.0)
    assert static.get_scale() == 8


def test_state_survives_json_and_a_bad_state_changes_nothing():
    state = {
        "scale": 512.0,
        "growth_factor": 4.0,
        "backoff_factor": 0.25,
        "growth_interval": 2,
        "_growth_tracker": 1,
        "dynamic": True,
    }
    scaler = GradScaler()
    scaler.load_state_dict(state)
    for bad, error in (
        ({}, RuntimeError),
        (state | {"scale": 1.0, "growth_factor": 1.0}, ValueError),
    ):
        with pytest.raises(error):
            scaler.load_state_dict(bad)
    assert json.loads(json.dumps(scaler.state_dict())) == state
    scaler.unscale_(SGD, F(1))
    scaler.update()
    assert scaler.get_scale() == 2048


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda s: GradScaler(growth_factor=1.0), ValueError),
        (lambda s: GradScaler(backoff_factor=1.0), ValueError),
        (lambda s: s.scale("loss"), TypeError),
        (lambda s: s.unscale_(SGD, H(1)), TypeError),
        (lambda s: s.unscale_(SGD, {}), RuntimeError),
        (lambda s: [s.unscale_(SGD, F(1)) for _ in range(2)], RuntimeError),
        (lambda s: [s.step(SGD, F(1), F(1), SGD.init(F(1))) for _ in range(2)], RuntimeError),
        (lambda s: s.step(SGD, F(1), F(1), (), closure=print), RuntimeError),
        (lambda s: jax.jit(lambda g: s.unscale_(SGD, g))(F(1)), RuntimeError),
        (lambda s: [s.unscale_(SGD, g := F([1])), s.step(SGD, g, g, SGD.init(g))], RuntimeError),
        (lambda s: s.update(2), TypeError),
        (lambda s: s.update(F([1, 2])), ValueError),
    ],
)
def test_misuse(call, error):
    with pytest.raises(error):
        call(GradScaler())
