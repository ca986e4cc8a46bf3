"""`emulate` runs `ragged_dot` and `ragged_dot_general` as the grouped matmul."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npu_emu as ne
from tests.oracles import cube, same_bits

RANDOM = np.random.default_rng(0)
X, WEIGHT, DY = (np.float16(RANDOM.standard_normal(s)) for s in ((90, 20), (3, 20, 5), (90, 5)))
slow = pytest.mark.slow


def by_the_oracle(sizes):
    """The product, and the gradients of both operands. Rows after the last group give zeros."""
    y, dx, dw = (np.zeros_like(x) for x in (DY, X, WEIGHT))
    for group, (start, end) in enumerate(itertools.pairwise([0, *np.cumsum(sizes)])):
        if end > start:
            y[start:end] = cube.matmul(X[start:end], WEIGHT[group], 16)
            dx[start:end] = cube.matmul(DY[start:end], WEIGHT[group].T, 16)
            dw[group] = cube.matmul(X[start:end].T, DY[start:end], 16)
    return y, dx, dw


def both_passes(product):
    def run(x, weight, sizes):
        y, pullback = jax.vjp(lambda x, weight: product(x, weight, sizes), x, weight)
        return y, *pullback(DY)

    return run


ORDERS = {
    "grad inside": lambda: ne.emulate(both_passes(lax.ragged_dot)),
    "grad outside": lambda: both_passes(ne.emulate(lax.ragged_dot)),
}


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=slow)], ids=["", "jit"])
@pytest.mark.parametrize("order", ORDERS)
def test_both_passes_have_the_cubes_bits(order, wrap):
    function = wrap(ORDERS[order]())
    for sizes in np.int32([[19, 0, 71], [30, 40, 3]]):
        for got, want in zip(function(X, WEIGHT, sizes), by_the_oracle(sizes), strict=True):
            same_bits(got, want)


def test_reports_measure_it():
    with ne.record() as report:
        ORDERS["grad outside"]()(X, WEIGHT, np.int32([19, 0, 71]))
    assert [(row.operator, row.verdict) for row in report.ops] == [("GroupedMatmul", "ok")] * 3
    assert all(1e-5 < row.error < 1e-3 for row in report.ops)


@slow
@pytest.mark.parametrize(
    "settings", [{"chip": "910A"}, {"precision_mode": "force_fp16"}, {"chip": "950"}], ids=str
)
def test_it_is_lowered_as_a_matmul_is(settings):
    x, weight = np.float32(X) / 3, np.float32(WEIGHT) / 3
    with ne.settings(**settings):
        y = ne.emulate(lax.ragged_dot)(x, weight, np.int32([0, 90, 0]))
        same_bits(y, ne.emulate(jnp.matmul)(x, weight[1]))


def integers(*shape):
    """Values whose products and sums are exact, in any order."""
    return np.float32(RANDOM.integers(-4, 5, shape))


# The operands' shapes, the sizes, the summed and batch axes, the ragged axis and the group axis.
GENERAL = {
    "batches": ((2, 5, 3), (2, 2, 3, 4), [[1, 4], [2, 2]], (([2], [2]), ([0], [1])), 1, [0]),
    "axes round it": ((2, 5, 3, 2), (3, 2, 4), [1, 3], (([2], [0]), ([], [])), 1, [1]),
    "a set for each": ((2, 5, 3), (2, 3, 4), [[1, 4], [3, 1]], (([2], [1]), ([], [])), 1, [0]),
    "summed": ((2, 3, 5), (2, 5, 4), [[1, 2, 2], [0, 3, 1]], (([2], [1]), ([0], [0])), 2, []),
    "batch": ((3, 2, 5), (3, 5, 4), [1, 2], (([2], [1]), ([0], [0])), 0, []),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in GENERAL])
def test_every_form_agrees_with_jax(name):
    left, right, sizes, dimensions, ragged, group = GENERAL[name]
    numbers = lax.RaggedDotDimensionNumbers(dimensions, [ragged], group)

    def product(a, b):
        return lax.ragged_dot_general(a, b, jnp.asarray(sizes), numbers)

    a, b = integers(*left), integers(*right)
    np.testing.assert_array_equal(ne.emulate(product)(a, b), product(a, b))


@slow
def test_other_transforms_agree_with_jax():
    sizes, a, b = np.int32([2, 3]), integers(5, 3), integers(2, 3, 4)

    def tangent(product):
        return jax.jvp(lambda a, b: product(a, b, sizes), (a, b), (a + 1, b - 1))[1]

    def mapped(product):
        return jax.vmap(product)(np.stack([a, -a]), np.stack([b, b]), np.int32([[2, 3], [4, 0]]))

    def in_int8(product):
        return product(np.int8(a), np.int8(b), sizes)

    def exact(a, b, sizes):
        result = np.int32 if a.dtype == np.int8 else a.dtype
        return lax.ragged_dot(a, b, sizes, preferred_element_type=result)

    for transform in (tangent, mapped, in_int8):
        np.testing.assert_array_equal(transform(ne.emulate(exact)), transform(exact))
