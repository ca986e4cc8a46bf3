"""The host executor and XLA give the same, and each takes the calls that it should."""

import gc
import math
import random
import weakref

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.core.tracing import compiling
from npu_emu.dispatch import executors
from tests.dispatch.executors import EVERY_CASE, TRIALS, compare, inputs
from tests.oracles import normal, same_bits

QUICK = ("mul", "softmax", "index_add")
RECORDED = ("div", "softmax", "linear", "layer_norm", "cross_entropy", "conv1d")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in EVERY_CASE]
)
def test_both_passes_give_the_same_bits_and_events(name):
    """On one chip, dtype and mode that has the operator. `make executors` tries them all."""
    trials = [trial for trial in TRIALS if trial.name == name]
    random.Random(name).shuffle(trials)
    assert any(compare(trial) == "equal" for trial in trials)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "div" else pytest.mark.slow) for x in RECORDED]
)
def test_reports_are_the_same(name):
    def rows(executor):
        with executors.only(executor), ne.record() as report:
            for operands in inputs(EVERY_CASE[name].operands, "float16"):
                EVERY_CASE[name].call(*operands)
        return report.ops

    for ours, theirs in zip(rows("host"), rows("xla"), strict=True):
        for field, value in vars(theirs).items():
            # The sums behind a measure may be taken in any order.
            is_measure = isinstance(value, float) or (field == "statistics" and value)
            close = pytest.approx(value, 1e-5, nan_ok=True) if is_measure else value
            assert getattr(ours, field) == close, field


def test_small_calls_compile_only_once_they_are_many(compilations):
    x = normal(3, 41)
    with executors.only("auto"):
        first = ne.softmax(x)
        assert not compilations
        for _ in range(20):
            same_bits(ne.softmax(x), first)
    assert len(compilations) == 1


def test_a_product_in_the_hosts_order_keeps_to_one_executor(compilations):
    with ne.settings(accumulate="host"), executors.only("auto"):
        ne.matmul(normal(3, 43), normal(43, 2))
    assert len(compilations) == 1


def test_a_result_is_no_view_of_the_users_array():
    x = np.ones(256, np.float32)
    y = ne.cast(x, "float32")
    x[:] = 2
    assert y.tolist() == [1] * 256


def test_one_trace_serves_every_shape_of_an_elementwise_operator(monkeypatch):
    traced, make_jaxpr = [], jax.make_jaxpr
    with ne.settings(chip="910A"), executors.only("host"):
        ne.mul(np.ones((2, 1), np.float16), np.ones(5, np.float16))
        monkeypatch.setattr(
            jax, "make_jaxpr", lambda *a, **k: traced.append(a) or make_jaxpr(*a, **k)
        )
        for shape in (1,), (3, 1, 1), (300_000, 1):
            x = np.ones(shape, np.float16)
            x.flat[-1] = 300
            ne.npu.clear_npu_overflow_flag()
            y = ne.mul(x, np.float16([1, 200]))
            assert not ne.npu.get_npu_overflow_flag()
            same_bits(y, x * np.float16([1, 200]))
            assert ne.mul(x, np.float16([1, 300])).max() == 65504
            assert ne.npu.get_npu_overflow_flag()
    assert not traced


def test_old_executables_are_let_go():
    def function(x):
        return -x

    first = compiling.compiled(function, 0)
    first(1.0)
    first = weakref.ref(first)
    for signature in range(1, compiling.MOST_COMPILED + 1):
        compiling.compiled(function, signature)
    gc.collect()
    assert first() is None


def test_a_wrong_executor_is_named(monkeypatch):
    monkeypatch.setenv(executors.VARIABLE, "numpy")
    monkeypatch.setattr(executors, "_from_environment", executors._from_environment.__wrapped__)
    with pytest.raises(ValueError, match=r"NPU_EMU_EXECUTOR.*auto, host, xla"):
        ne.exp(math.pi)


def test_a_field_of_a_packed_record_is_read_rightly():
    records = np.zeros(4, [("id", "u1"), ("w", "f4", 8)])
    records["w"] = np.arange(32).reshape(4, 8)
    assert ne.matmul(records["w"], np.ones(8, np.float32)).tolist() == [28, 92, 156, 220]


def test_a_square_on_a_tie_broadcasts():
    same_bits(ne.pow(np.float32([4097, 3]), np.float32([[2]])), np.float32([[4097**2, 9]]))
