"""What `emulate` compiles, what programs share, and what they must not."""

import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.dispatch import executors
from npu_emu.transform import program, stepwise
from tests.oracles import normal, same_bits


@pytest.fixture
def compilations(caplog):
    """A function that counts the executables that a piece of work compiles."""

    def count(work):
        caplog.clear()
        with executors.only("xla"), caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
            jax.block_until_ready(work())
        return sum("Finished XLA compilation of jit(kernel)" in x for x in caplog.messages)

    return count


def layers(weights, x):
    for number, w in enumerate(weights):
        with jax.named_scope(f"layer{number}"):
            x = (x * w).T + x
    return x


def network(depth, size):
    return list(normal(depth, size, size)), normal(size, size)


def in_numpy(weights, x):
    for w in weights:
        x = (x * w).T + x
    return x


def test_six_layers_compile_no_more_than_two(compilations):
    two = compilations(lambda: ne.emulate(layers)(*network(2, 3)))
    six = compilations(lambda: ne.emulate(layers)(*network(6, 4)))
    assert two == six == 3
    same_bits(ne.emulate(layers)(*network(6, 4)), in_numpy(*network(6, 4)))


def test_so_do_their_gradients(compilations):
    def gradient(depth, size):
        weights, x = network(depth, size)
        return jax.vjp(ne.emulate(layers), weights, x)[1](x)

    assert compilations(lambda: gradient(2, 5)) == compilations(lambda: gradient(6, 6)) > 3


def test_a_new_emulate_shares_kernels_and_sees_new_values(compilations):
    (w,), x = network(1, 7)
    assert compilations(lambda: ne.emulate(lambda x: layers([w], x))(x))
    earlier, before = ne.emulate(lambda x: layers([w], x)), w.copy()
    earlier(x)
    w += 1
    assert not compilations(lambda: ne.emulate(lambda x: layers([w], x))(x))
    same_bits(ne.emulate(lambda x: layers([w], x))(x), in_numpy([w], x))
    same_bits(earlier(x), in_numpy([before], x))


def test_numbers_and_loops_that_differ_are_not_shared():
    x = np.float32([1])
    for fill in (0.0, -0.0, 2.0):
        padded = ne.emulate(lambda x, fill=fill: jax.lax.pad(x, np.float32(fill), [(0, 1, 0)]))
        same_bits(padded(x), np.float32([1, fill]))
        taken = ne.emulate(lambda x, i, fill=fill: jnp.take(x, i, fill_value=fill))
        same_bits(taken(x, np.int32([0, 9])), np.float32([1, fill]))
    for step in (1, 2):
        loop = ne.emulate(lambda n, s=step: jax.lax.fori_loop(0, 3, lambda _, n: n + s, n))
        assert loop(np.int32(0)) == 3 * step


def test_a_second_check_compiles_nothing_and_names_its_own_rows(compilations):
    x, reports = np.float16([1, 12]), []

    def check(*names):
        def f(x):
            return [jax.named_scope(name)(jnp.exp)(x[i : i + 1]) for i, name in enumerate(names)]

        reports.append(ne.check_accuracy(f, x))

    assert compilations(lambda: check("a", "b"))
    assert not compilations(lambda: check("c", "d"))
    rows = [(row.name, row.passed) for report in reports for row in report.ops]
    assert rows == [("a/Exp", True), ("b/Exp", False), ("c/Exp", True), ("d/Exp", False)]


def test_results_are_new_arrays_of_the_types_that_jit_gives():
    def f(x, n):
        y = x * x
        return x, y, y, n * 2.0, jnp.asarray(1.0), jax.random.key(0)

    x = np.float32([2])
    results, expected = ne.emulate(f)(x, 1.5), jax.jit(f)(x, 1.5)
    x[:] = 0
    assert list(map(jax.typeof, results)) == list(map(jax.typeof, expected))
    results[1].delete()
    assert [x.item() for x in (results[0], *results[2:5])] == [2, 4, 3, 1]


@pytest.mark.parametrize(
    ("module", "limit", "size"),
    [(program, "_RUNS_WORTH_JOINING", 8), (stepwise, "MOST_COMPILED", 9)],
)
def test_a_hot_or_huge_program_is_one_executable(compilations, monkeypatch, module, limit, size):
    monkeypatch.setattr(module, limit, 0)
    f, arguments = ne.emulate(layers), network(2, size)
    assert not compilations(lambda: f(*arguments))
    same_bits(f(*arguments), in_numpy(*arguments))


def test_old_shapes_and_dropped_functions_release_what_they_hold(monkeypatch):
    monkeypatch.setattr("npu_emu.transform.api._MOST_PROGRAMS", 2)
    held = []

    def f(x):
        with jax.ensure_compile_time_eval():
            w = jax.device_put(np.ones(x.shape, np.float32))
        held.append(weakref.ref(w))
        return x * w

    def alive():
        gc.collect()
        return [w() is not None for w in held]

    emulated = ne.emulate(f)
    for size in (2, 3, 4):
        emulated(normal(size))
    assert alive() == [False, True, True]
    del emulated
    assert not any(alive())


def test_products_in_the_hosts_order_do_not_change_as_calls_go_on():
    a, b = normal(8, 700), normal(700, 8)
    emulated = ne.emulate(jnp.matmul, accumulate="host")
    first, *later = (emulated(a, b) for _ in range(20))
    same_bits(later[-1], first)


def test_shapes_share_one_copy_of_what_a_function_closes_over():
    weights = normal(13, 7)
    emulated = ne.emulate(lambda x: x @ weights)
    for rows in 1, 2, 3:
        emulated(normal(rows, 13))
    assert sum(x.shape == weights.shape for x in jax.live_arrays()) == 1


def test_a_dropped_function_lets_go_of_its_weights_under_debug_options():
    weights = jnp.asarray(normal(3))
    with jax.debug_nans(True):
        ne.emulate(lambda x, weights=weights: x * weights)(normal(3))
    weights = weakref.ref(weights)
    gc.collect()
    assert weights() is None
