"""Which overflows pass with a note: masks, what `where` discards, the scaler's, and the waived."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import npu_emu as ne

MINIMUM = np.finfo(np.float16).min
VISIBLE = np.tri(4, dtype=bool)
MASK = np.where(VISIBLE, 0, MINIMUM).astype(np.float16)
SCORES = np.full((4, 4), -20, np.float16)  # With the mask they round to -Inf.


def verdicts(report):
    return [(row.operator, row.verdict) for row in report.ops if row.verdict != "ok"]


def judge(fn, *args, reference=False, **options):
    with ne.record(reference=reference) as report:
        ne.emulate(fn, **options)(*args)
    return verdicts(report)


def with_element(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def attend(scores, mask):
    return jax.nn.softmax(scores + mask)


@pytest.mark.parametrize(("chip", "reference"), [("910A", False), ("910B", False), ("910B", True)])
def test_a_mask_excuses_its_own_elements_if_a_softmax_takes_them(chip, reference):
    f = ne.emulate(attend, chip=chip)

    def first_verdict(scores, mask):
        with ne.record(reference=reference) as report:
            f(scores, mask)
        assert report.passed == (report.ops[0].verdict == "noted")
        return report.ops[0].verdict

    assert first_verdict(SCORES, MASK) == "noted"
    for sign in (1, -1):  # One visible element overflows too.
        beside = (with_element(x, (3, 0), sign * 4e4) for x in (SCORES, MASK))
        assert first_verdict(*beside) == "overflow"
    assert first_verdict(SCORES, with_element(MASK, (0, 0), MINIMUM)) == "overflow"  # All mask.


def in_a_loop(scores, mask):
    narrow = mask.astype(np.float16)
    return lax.scan(lambda _, x: (None, jax.nn.softmax(x + narrow.T.T)), None, scores[None])[1]


WIDE_MASK = np.where(VISIBLE, 0, -1e9).astype(np.float32)
PROGRAMS = {
    "moved on the way": (lambda s, m: jax.nn.softmax(m.astype(s.dtype).T[None, ::-1] * 2, 1), True),
    "shared by a loop's steps": (in_a_loop, True),
    "in logsumexp": (lambda s, m: jax.nn.logsumexp(m.astype(s.dtype), -1), True),
    "in attention": (
        lambda s, m: ne.scaled_dot_product_attention(s, s, s, m.astype(s.dtype)),
        True,
    ),
    "returned": (lambda s, m: m.astype(s.dtype), False),
    "exponentiated": (lambda s, m: jnp.exp(m.astype(s.dtype)), False),
    "kept by where": (lambda s, m: jnp.where(s < 0, m.astype(s.dtype), 0), False),
    "summed too": (lambda s, m: (jax.nn.softmax(y := m.astype(s.dtype)), y.sum()), False),
    "negated": (lambda s, m: jax.nn.softmax(-m.astype(s.dtype)), False),
    "its class is picked": (lambda s, m: jax.nn.log_softmax(m.astype(s.dtype))[0, 3] * 2, False),
    "another is picked": (lambda s, m: jax.nn.log_softmax(m.astype(s.dtype))[3, 0] * 2, True),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_a_mask_is_followed(name):
    program, passes = PROGRAMS[name]
    assert judge(program, SCORES, WIDE_MASK)[0] == ("Cast", "noted" if passes else "overflow")


@pytest.mark.parametrize("recognise", [True, False])
@pytest.mark.slow
def test_a_mask_passes_in_training(recognise):
    def loss(scores, mask):
        return attend(scores, mask)[:, 0].sum()

    assert judge(jax.grad(loss), SCORES, MASK, recognise=recognise) == [("Add", "noted")]
    with ne.record(reference=False) as report:
        jax.grad(ne.emulate(loss, recognise=recognise))(SCORES, MASK)
    assert verdicts(report) == [("Add", "noted")]


@pytest.mark.slow
def test_a_gradient_that_a_mask_makes_nan_fails():
    def loss(temperature):
        return jax.nn.softmax((SCORES + jnp.asarray(MASK)) * temperature)[:, 0].sum()

    with ne.record(reference=False) as report:
        assert np.isnan(jax.grad(ne.emulate(loss))(np.float16(1)))
    assert [(row.operator, row.backward) for row in report.failures] == [("Mul", True)]


@pytest.mark.slow
def test_direct_calls_follow_a_mask():
    def passes(then):
        with ne.record(reference=False) as report:
            then(ne.add(SCORES, MASK))
        return report.passed

    assert passes(ne.softmax)
    assert passes(lambda y: ne.exp(ne.sub(y, ne.amax(y, -1, keepdims=True))))
    assert passes(lambda y: ne.cross_entropy(ne.cast(y, "float32"), np.int32([0, 0, 0, 0])))
    assert not passes(lambda y: ne.cross_entropy(ne.cast(y, "float32"), np.int32([1, 0, 0, 0])))
    assert not passes(lambda y: (ne.softmax(y), ne.sum(y)))
    assert not passes(lambda y: ne.softmax(SCORES))


@pytest.mark.slow
def test_the_masks_of_many_layers_pass():
    def layers(masks):
        return jax.nn.softmax(jnp.stack([mask.astype(np.float16) for mask in masks]))

    assert set(judge(layers, [WIDE_MASK] * 34)) == {("Cast", "noted")}


@pytest.mark.parametrize("wrap", [ne.emulate, lambda f: f])
def test_our_own_where_discards(wrap):
    f = wrap(lambda p, keep: ne.where(keep, ne.log(p), 0.0))
    for keep, verdict in (([1, 0, 0], "noted"), ([1, 0, 1], "overflow")):
        with ne.record(reference=False) as report:
            f(np.float16([1, 0, -1]), np.array(keep, bool))
        assert verdicts(report) == [("Log", verdict)]


def entropy(p, unused):
    return jnp.where(unused, 0, p * jnp.log(p)).sum()


@pytest.mark.parametrize(("chip", "reference"), [("910A", False), ("910B", False), ("910B", True)])
def test_where_excuses_only_what_it_discards(chip, reference):
    f, p = ne.emulate(entropy, chip=chip), np.float16([1, 0, -1])
    for unused, verdict in (([0, 1, 1], "noted"), ([0, 1, 0], "overflow"), ([0, 0, 1], "overflow")):
        with ne.record(reference=reference) as report:
            f(p, np.array(unused, bool))
        assert (verdicts(report)[0], report.passed) == (("Log", verdict), verdict == "noted")
        assert len(report.failures) <= 1  # The NaN of 0 * -Inf only follows.


def test_a_discarded_value_that_has_another_use_fails():
    def f(p):
        logs = jnp.log(p)
        return jnp.where(p == 0, 0, logs), logs

    assert judge(f, np.float16([1, 0, 2])) == [("Log", "overflow")]


@pytest.mark.slow
def test_a_discarded_value_that_spoils_the_gradient_fails():
    def f(x):
        return jnp.where(x < 10, jnp.exp(x), 0).sum()

    x = np.float16([1, 12])
    assert ne.check_accuracy(f, x).passed
    assert not ne.check_accuracy(jax.grad(f), x).passed


def test_a_test_for_inf_excuses_a_pole_but_no_overflow():
    def guarded(a, b):
        return jnp.where(jnp.isfinite(y := a / b), y, 0)

    f = ne.emulate(guarded)
    for divisor, passes in ((0, True), (1e-3, False)):  # In float64 the second is kept.
        with ne.record(reference=False) as report:
            f(np.float16([100]), np.float16([divisor]))
        assert report.passed == passes


@pytest.mark.parametrize("chip", ["910A", "910B"])
def test_where_may_discard_rows_of_a_product(chip):
    f = ne.emulate(lambda x, keep: jnp.where(keep, x @ x, 0), chip=chip)
    for keep, verdict in ((np.eye(2) == 0, "noted"), (np.eye(2) == 1, "overflow")):
        with ne.record(reference=False) as report:
            f(np.float16([[300, 0], [0, 1]]), keep)
        assert verdicts(report) == [("MatMul", verdict)]


def test_a_mismatch_beside_a_discarded_overflow_fails():
    ne.npu.inject_core_fault(bit=9)
    report = ne.check_accuracy(lambda x: jnp.where(x < 10, jnp.exp(x), 0), np.float16([1, 12]))
    assert [row.operator for row in report.failures] == ["Exp"]


def test_excused_runs_share_a_row():
    with ne.record(reference=False) as report:
        for _ in range(300):
            ne.softmax(ne.add(SCORES, MASK))
    assert [(row.verdict, row.runs) for row in report.ops] == [("noted", 300), ("ok", 300)]
    assert len(report._ledger._entries) < 300


def scaled_loss(w, factor, scaler):
    return scaler.scale(ne.mul(ne.cast(ne.cast(w, "float16"), "float32"), factor))[0]


def train(overflows, **scaler_options):
    """A step for each flag. Where it is set, the gradient overflows whatever the scale."""
    scaler, optimizer = ne.npu.amp.GradScaler(**scaler_options), optax.sgd(0.0)
    w = np.float32([1])
    with ne.record(reference=False) as report:
        for overflow in overflows:
            gradient = jax.grad(scaled_loss)(w, np.float32(1e30 if overflow else 1), scaler)
            scaler.step(optimizer, gradient, w, optimizer.init(w))
            scaler.update()
    return report


def test_an_overflow_that_the_scaler_catches_is_noted():
    report = train([False] * 2)  # 65536 is too large a gradient for float16.
    (row,) = (row for row in report.ops if row.verdict == "noted")
    assert (row.operator, row.backward, row.skipped, row.loss_scale) == ("Cast", True, True, 65536)
    assert (report.passed, report.first_overflow) == (True, None)
    assert (report.ops[-1].step, report.ops[-1].skipped, report.ops[-1].loss_scale) == (1, 0, 32768)
    assert "Noted: Cast: an overflow that the loss scaler caught" in str(report)
    assert train([False] * 11, growth_interval=1).passed  # It keeps probing, and ends on a skip.


@pytest.mark.parametrize(
    ("overflows", "reason"),
    [
        ([1, 1], "skipped every step"),
        ([0, 0, 1, 1, 1], "still skipping"),
        ([0, 0, *[1, 0] * 4], "keeps falling"),
        ([0, *([0] * 11 + [1]) * 9, 0], "keeps falling"),
        ([0, 0, *[1] * 25, 0], "has collapsed"),
    ],
)
def test_a_scaler_that_never_settles_fails(overflows, reason):
    report = train(overflows)
    assert verdicts(report) == [("Cast", "overflow"), ("GradScaler", "unsettled")]
    assert reason in str(report)
    report.save("report.json")
    assert ne.Report.load("report.json").ops == report.ops


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1e30, False)])
def test_each_of_two_scalers_has_to_settle(factor, passes):
    scalers, optimizer = [ne.npu.amp.GradScaler(1.0), ne.npu.amp.GradScaler()], optax.sgd(0.0)
    w = np.float32([1])
    with ne.record(reference=False) as report:
        for _ in range(4):
            for scaler, own in zip(scalers, (1, factor), strict=True):
                gradient = jax.grad(scaled_loss)(w, np.float32(own), scaler)
                scaler.step(optimizer, gradient, w, optimizer.init(w))
            for scaler in scalers:
                scaler.update()
    assert (verdicts(report)[0], report.passed) == (
        ("Cast", "noted" if passes else "overflow"),
        passes,
    )


def test_the_scaler_excuses_no_forward_overflow():
    scaler, optimizer, w = ne.npu.amp.GradScaler(), optax.sgd(0.0), np.float32([1])
    with ne.record(reference=False) as report:
        for x in (12, 1):
            scaler.step(
                optimizer, ne.cast(ne.exp(np.float16([x])), "float32"), w, optimizer.init(w)
            )
            scaler.update()
    assert [(row.operator, row.skipped) for row in report.failures] == [("Exp", True)]


def test_a_node_is_waived_by_name():
    def run(waive):
        with ne.record(reference=False, waive=waive) as report:
            for name in ("head[0]", "body/exp"):
                with ne.node(name):
                    ne.exp(np.float16([12]))
        return report

    assert [row.name for row in run("head[0]").failures] == ["body/exp"]
    with pytest.warns(UserWarning, match="waiver 'tail' matches"):
        report = run(["head[0]", "body/*", "tail"])
    assert (report.passed, report.ops[0].note) == (True, "waived overflow")
    report.save("report.json")
    assert json.loads(Path("report.json").read_text())["version"] == 3
    assert ne.Report.load("report.json").ops == report.ops
    with pytest.raises(TypeError, match="waive takes"):
        run(3)


class Model:
    """It holds its weights as a Keras model does, unknown to JAX."""

    weight = np.float16(1)

    def __call__(self, x):
        return x * self.weight

    call = __call__


def test_each_check_sees_the_weights_of_now():
    model, x = Model(), np.float16([4])
    for weight, product in ((1, 4), (3e4, np.inf)):
        model.weight = np.float16(weight)
        assert ne.emulate(model)(x) == ne.emulate(model.call)(x) == product
        assert ne.check_accuracy(model, x).passed == (weight == 1)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_inner_functions_see_the_weights_of_now_too(wrap):
    model, x = Model(), np.float16([4])
    inner = wrap(model.call)
    for weight in (1, 3):
        model.weight = np.float16(weight)
        assert ne.emulate(lambda x: inner(x))(x) == 4 * weight
