import functools
import math
from fractions import Fraction

import jax
import ml_dtypes
import mpmath
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import awkward_float32, differs, every, normal, same_bits
from tests.oracles.rounding import round_exactly, saturated
from tests.oracles.vector import step, tree_sum

HALVES = every(np.float16)
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
UNARY = {
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
}


def shuffled(x):
    return np.random.default_rng(1).permutation(x)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("x", [HALVES, awkward_float32(50_000)], ids=["float16", "float32"])
def test_arithmetic_is_correctly_rounded_and_saturates_afterwards(name, x):
    instruction = getattr(ne.vector, name)
    with np.errstate(all="ignore"):
        expected = BINARY[name](x, shuffled(x))
    same_bits(instruction(x, shuffled(x)), expected)
    with ne.settings(chip="910A"):
        same_bits(instruction(x, shuffled(x)), saturated(expected))
    with ne.settings(chip="310P"):
        same_bits(instruction(x, shuffled(x)), saturated(expected) if x is HALVES else expected)


@pytest.mark.parametrize("name", UNARY)
def test_every_float16_input(name):
    expected = step(UNARY[name], HALVES, np.float16)
    same_bits(getattr(ne.vector, name)(HALVES), expected)
    with ne.settings(overflow="saturation"):
        same_bits(getattr(ne.vector, name)(HALVES), saturated(expected))


@pytest.mark.parametrize("name", ["exp", "log"])
def test_float32_functions_are_correctly_rounded(name):
    x = normal(2000, scale=30) if name == "exp" else np.exp(normal(2000, scale=9))
    with mpmath.workprec(200):
        exact = [
            Fraction(int(getattr(mpmath, name)(value) * 2**400), 2**400) for value in x.tolist()
        ]
    same_bits(
        getattr(ne.vector, name)(x), np.float32([round_exactly(value, 8, 23) for value in exact])
    )


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "reciprocal"])
def test_the_950_flushes_subnormal_inputs_and_results(name):
    def flushed(x):
        return np.where(np.abs(x) < 2**-14, np.copysign(np.float16(0), x), x)

    function = UNARY.get(name, np.reciprocal)
    with ne.settings(chip="950"), np.errstate(invalid="ignore"):
        same_bits(
            getattr(ne.vector, name)(HALVES), flushed(step(function, flushed(HALVES), np.float16))
        )
        assert ne.vector.mul(np.float16(2**-24), 2) == 2**-23


def test_the_estimates():
    def reciprocal(x):
        m, e = math.frexp(abs(x))
        return math.copysign(round(256 * 512 / (math.floor(512 * m) + 0.5)) / 256 * 2.0**-e, x)

    def rsqrt(x):
        m, e = math.frexp(x)
        q = (math.floor(256 * m) + 0.5) / 256 / (1 + e % 2)
        return round(256 / math.sqrt(q)) / 256 * 2.0 ** -((e + e % 2) // 2)

    x = HALVES[1:0x7C00]
    same_bits(ne.vector.reciprocal(-x), step(np.vectorize(reciprocal), -x, np.float16))
    same_bits(ne.vector.rsqrt(x), step(np.vectorize(rsqrt), x, np.float16))
    specials = np.float32([0, -0.0, np.inf, -np.inf, np.nan])
    same_bits(ne.vector.reciprocal(specials), step(np.reciprocal, specials))
    same_bits(ne.vector.rsqrt(specials), step(lambda x: 1 / np.sqrt(x), specials))


def test_multiply_add_is_fused_on_the_950_alone():
    a, b, c = (normal(500, seed=seed) for seed in range(3))
    # The exact result is just past a tie, which a float64 sum would land on.
    a[0], b[0], c[0] = 1 + 2**-12, 1 + 2**-12, 2**-80
    exact = [
        Fraction(x) * Fraction(y) + Fraction(z)
        for x, y, z in zip(*(v.tolist() for v in (a, b, c)), strict=True)
    ]
    same_bits(ne.vector.mul_add(a, b, c), a * b + c)
    with ne.settings(chip="950"):
        same_bits(
            ne.vector.mul_add(a, b, c), np.float32([round_exactly(value, 8, 23) for value in exact])
        )
    with ne.settings(overflow="saturation"):
        assert ne.vector.mul_add(np.float16(65504), 65504, -65504) == 0


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("eq", np.equal),
        ("ne", np.not_equal),
        ("lt", np.less),
        ("le", np.less_equal),
        ("gt", np.greater),
        ("ge", np.greater_equal),
    ],
)
def test_comparisons(name, twin):
    x = np.float32([-np.inf, -1, -0.0, 0, 1e-45, np.inf, np.nan])
    ieee, ordered = twin(x[:, None], x), ~np.isnan(x[:, None]) & ~np.isnan(x)
    same_bits(getattr(ne.vector, name)(x[:, None], x), ieee & ordered)
    with ne.settings(chip="950", overflow="saturation"):
        same_bits(getattr(ne.vector, name)(x[:, None], x), ieee)


def test_extremes_order_zeros_and_saturate_at_the_end():
    x = np.float16([[-0.0, 0], [0, -0.0], [np.nan, 1], [1, np.nan], [np.inf, -np.inf]])
    for overflow, finish in (("inf_nan", np.asarray), ("saturation", saturated)):
        with ne.settings(overflow=overflow):
            most = finish(np.float16([0, 0, np.nan, np.nan, np.inf]))
            least = finish(np.float16([-0.0, -0.0, np.nan, np.nan, -np.inf]))
            same_bits(ne.vector.max(*x.T), most)
            same_bits(ne.vector.reduce_max(x), most)
            same_bits(ne.vector.min(*x.T), least)
            same_bits(ne.vector.reduce_min(x.T, axis=0), least)


@pytest.mark.parametrize("length", [1, 7, 128, 300])
def test_each_node_of_a_sum_rounds_and_saturates(length):
    x = normal(40, length, dtype=np.float16, scale=12000)
    same_bits(ne.vector.reduce_sum(x), tree_sum(x))
    with ne.settings(overflow="saturation"):
        same_bits(ne.vector.reduce_sum(x), tree_sum(x, saturated))


def test_a_nan_zeroes_only_its_own_pair():
    with ne.settings(overflow="saturation"):
        assert ne.vector.reduce_sum(np.float16([1] * 127 + [np.nan])) == 126


def test_the_count_form_of_a_sum():
    x = normal(20, 4, 128, dtype=np.float16)
    in_sequence = functools.reduce(np.add, tree_sum(x).T)
    elementwise = tree_sum(functools.reduce(np.add, x.swapaxes(0, 1)))
    x = x.reshape(20, 512)
    assert differs(in_sequence, tree_sum(x))
    for chip, expected in (("910B", in_sequence), ("950", elementwise), ("310P", tree_sum(x))):
        with ne.settings(chip=chip):
            same_bits(ne.vector.reduce_sum(x, counted=True), expected)


def test_bfloat16_on_the_950_saturates_in_casts_from_float32_alone():
    large = np.array([3e38], ml_dtypes.bfloat16)
    with ne.settings(chip="950", overflow="saturation"):
        assert ne.vector.add(large, large).item() == np.inf
        assert ne.vector.cast(np.float16([np.inf]), "bfloat16").item() == np.inf
        assert (
            ne.vector.cast(np.float32([np.inf]), "bfloat16").item()
            == ml_dtypes.finfo(large.dtype).max
        )
        assert ne.vector.cast(np.float16([np.inf]), "float32").item() == np.inf


def test_rounding_to_a_whole_number_drops_the_sign_of_zero_on_910b():
    same_bits(ne.vector.round_to_integral([-0.0, -1.5], rounding="ROUND"), np.float32([0, -2]))
    with ne.settings(chip="950"):
        same_bits(
            ne.vector.round_to_integral([-0.0, -1.5], rounding="CEIL"), np.float32([-0.0, -1])
        )


@pytest.mark.parametrize(
    ("chip", "call", "message"),
    [
        ("910B", lambda: ne.vector.add(np.ones(1, "bfloat16"), 1), "bfloat16 on 910B"),
        ("950", lambda: ne.vector.exp(np.ones(1, "bfloat16")), "bfloat16 on 950"),
        ("910A", lambda: ne.vector.reduce_sum([1.0]), "only float16"),
        (
            "910A",
            lambda: ne.vector.cast(np.float32(1), "float16", rounding="FLOOR"),
            "only nearest_even, odd",
        ),
        ("910B", lambda: ne.vector.cast(np.float16(1), "bfloat16"), "any other mode"),
    ],
)
def test_what_a_chip_lacks(chip, call, message):
    with ne.settings(chip=chip), pytest.raises(ne.UnsupportedOnChip, match=message):
        call()


def test_instructions_map_but_have_no_derivative():
    x = normal(3, 8, dtype=np.float16)
    same_bits(jax.vmap(ne.vector.reduce_sum, 1)(x), tree_sum(x.T))
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(ne.vector.exp)(1.0)
