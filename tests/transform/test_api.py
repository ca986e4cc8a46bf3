"""Arguments, settings, the device's features inside a program, and `explain`."""

import json
import random
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import npu_emu as ne
from tests.oracles import cube, normal, same_bits

BIG = np.float16(12)
X, W = normal(3, 20), normal(20, 2)


def test_pytrees_keywords_and_python_values():
    traces = []

    @ne.emulate(chip="910A", static_argnames=["axes", "factor"])
    def f(tree, *, mode, factor=1.0, axes=()):
        traces.append(mode)
        y = jnp.exp(tree["x"]) if mode == "exp" else tree["x"] * factor
        return {"y": y.sum(axes), "mode": mode, "none": None}

    tree = {"x": BIG[None], "unused": [1, "text"]}
    assert f(tree, mode="exp", axes=(np.int64(0),)) == {"y": 65504, "mode": "exp", "none": None}
    assert f(tree, mode="exp", axes=(np.int64(0),))["y"].shape == ()
    signs = [np.signbit(f(tree, mode="mul", factor=zero)["y"]) for zero in (0.0, -0.0)]
    assert (signs, traces, f.__name__) == ([False, True], ["exp", "mul", "mul"], "f")


def test_floats_are_traced_and_a_function_is_traced_once():
    traces = []

    def f(a, b):
        traces.append(a)
        return a * b

    emulated = ne.emulate(f, chip="910A", precision_mode="force_fp16")
    products = [emulated(300.0, b) for b in (2.0, 3e2)]
    assert (products, len(traces)) == ([600, 65504], 1)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="Unknown setting 'chips'"):
        ne.emulate(jnp.exp, chips="910A")
    with pytest.raises(TypeError, match="takes a function"):
        ne.emulate("910A")
    with pytest.raises(TypeError, match="hashable"):
        ne.emulate(lambda x, names: x)(X, {"a"})
    with pytest.raises(TypeError, match="cannot tell when an argument of type Random changes"):
        ne.emulate(lambda x, state: x)(X, random.Random())
    with pytest.raises(ne.UnsupportedOnChip, match="bfloat16 on 910A"):
        ne.emulate(lambda x: x.astype(jnp.bfloat16), chip="910A")(X)


def test_settings_are_read_at_each_call_and_may_change_inside(run):
    f = run(ne.emulate(jnp.exp))
    assert f(BIG) == np.inf
    with ne.settings(chip="910A"):
        assert f(BIG) == 65504

    @jax.jit
    def both(x):
        with ne.settings(overflow="saturation"):
            inner = jnp.exp(x)
        return inner, jnp.exp(x)

    assert both(BIG) == (np.inf, np.inf)
    assert run(ne.emulate(both))(BIG) == (65504, np.inf)
    with pytest.raises(RuntimeError, match="lasting change to chip"):
        ne.emulate(lambda x: ne.configure(chip="910A"))(BIG)


def test_tensors_stay_tensors():
    y = ne.emulate(lambda x: x + x, chip="910A")(ne.tensor(np.float16([4e4])))
    assert (type(y), np.asarray(y).tolist()) == (ne.Tensor, [65504])


def test_autocast_inside_and_outside_has_the_direct_bits():
    def plain(w, x):
        return jnp.exp(jnp.tanh(x @ w) * 0.5).sum()

    def direct(w, x):
        return ne.sum(ne.exp(ne.mul(ne.tanh(ne.matmul(x, w)), 0.5)))

    autocast = ne.npu.amp.autocast()
    expected = jax.value_and_grad(ne.npu.amp.autocast()(direct))(W, X)
    inside = ne.npu.amp.autocast()(plain)
    jax.tree.map(same_bits, jax.value_and_grad(ne.emulate(inside))(W, X), expected)
    jax.tree.map(same_bits, ne.emulate(jax.value_and_grad(inside))(W, X), expected)
    with autocast:
        jax.tree.map(same_bits, jax.value_and_grad(ne.emulate(plain))(W, X), expected)
        product = ne.emulate(jnp.matmul)(X, W)
    half = cube.matmul(X.astype(np.float16), W.astype(np.float16), 16).astype(np.float16)
    same_bits(product, half.astype(np.float32))


def test_the_flag_is_raised_by_overflow_but_not_by_a_mask_or_unused_code():
    def f(x):
        jnp.exp(x + 20)
        return jax.nn.softmax(jnp.where(x > 0, x, -6e4)) + jnp.exp(x)

    with ne.settings(chip="910A"):
        ne.emulate(f)(np.float16([1, -1]))
        assert not ne.npu.get_npu_overflow_flag()
        ne.emulate(f)(np.float16([12, -1]))
        assert ne.npu.get_npu_overflow_flag()


@pytest.mark.parametrize("inside", [False, True])
def test_the_scaler_backs_off_until_a_step_fits(inside):
    ne.configure(chip="910A")
    scaler, optimizer, w = ne.npu.amp.GradScaler(2.0**17), optax.sgd(1.0), np.float32([1])

    def loss(w):
        return scaler.scale((w.astype(np.float16) * np.float16(1.5)).sum().astype(np.float32))

    gradient = ne.emulate(jax.grad(loss)) if inside else jax.grad(ne.emulate(loss))
    weights = []
    for _ in range(3):
        w, _ = scaler.step(optimizer, gradient(w), w, optimizer.init(w))
        scaler.update()
        weights.append(w.item())
    assert (weights, scaler.get_scale()) == ([1, 1, -0.5], 2.0**15)


def layers(w, x):
    with jax.named_scope("fc"), ne.npu.mstx.annotate("forward"):
        y = x @ w
    return jnp.tanh(y).sum()


def test_a_dump_has_each_node_of_both_passes():
    Path("dump.json").write_text(json.dumps({"dump": {"dump_path": ".", "dump_op_switch": "on"}}))
    ne.npu.init_dump()
    ne.npu.set_dump("dump.json")
    jax.grad(ne.emulate(layers))(W, X)
    ne.npu.finalize_dump()
    files = [np.load(path) for path in Path().rglob("*.npz")]
    about = [json.loads(file["about"].item()) for file in files]
    found = {
        (a["op_name"], a["op_type"], a["backward"]): f for a, f in zip(about, files, strict=True)
    }
    same_bits(found["fc/MatMul", "MatMul", False]["output_0"], cube.matmul(X, W, 4))
    assert {("fc/MatMul", "MatMul", True), ("Tanh", "TanhGrad", True)} < set(found)
    for file in files:
        file.close()


def test_mstx_ranges_hold_their_operators_on_every_run():
    f = ne.emulate(layers)
    with ne.npu.profile() as trace:
        f(W, X), jax.grad(f)(W, X)
    events = sorted((e for e in trace.events if e["ph"] != "M"), key=lambda event: event["ts"])
    names = [event["name"] for event in events]
    assert names[:9] == ["forward", "MatMul", "forward", "Tanh", "ReduceSum", *names[:4]]


def test_explain_lists_nodes_without_running_them():
    def f(w, x):
        jax.debug.callback(pytest.fail, "It ran.")
        with jax.named_scope('<b class="x">'):
            return jnp.log(x @ w) + x[:, :2]

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (W, X)]
    steps = ne.explain(f, *shapes, chip="910A", precision_mode="allow_mix_precision")
    assert [(step.operator, step.reads, len(step.casts)) for step in steps] == [
        ("MatMul", (), 2),
        ("Log", (0,), 0),
        ("Add", (1,), 0),
    ]
    assert {step.source for step in steps} == {f"{__file__}:{f.__code__.co_firstlineno + 3}"}
    assert '<b class="x">/MatMul  MatMul' in str(steps)
    assert "<b " not in steps._repr_html_()

    picture = ElementTree.fromstring(steps.svg("graph.svg"))
    assert Path("graph.svg").read_text() == steps.svg()
    colours = [box.get("fill") for box in picture.findall("{*}g/{*}rect")]
    assert colours[0] != colours[1] == colours[2]
    assert len(picture.findall("{*}path")) == 2
