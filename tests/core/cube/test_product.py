import hashlib
import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.rounding import rounded
from tests.oracles.vector import tree_sum

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("chip", "dtype", "group"),
    [
        ("910A", "float16", 16),
        ("910B", "float16", 16),
        ("910B", "bfloat16", 16),
        ("910B", "float32", 4),
        ("950", "float32", 1),
        ("950", "float8_e5m2", 32),
        ("cpu", "float16", 1),
    ],
)
def test_each_chips_order(chip, dtype, group):
    spread = 2.0 ** np.random.default_rng(0).integers(-7, 7, (9, 150))
    a, b = (normal(9, 150) * spread).astype(dtype), (normal(150, 9) * spread.T).astype(dtype)
    expected = cube.matmul(a, b, group)
    assert differs(expected, cube.matmul(a, b, 2 * group))
    with ne.settings(chip=chip):
        same_bits(ne.matmul(a, b, out_dtype="float32"), expected)


@pytest.mark.parametrize(("chip", "bits"), [("910B", 11), ("950", 10)])
def test_hf32_operands_round_ties_away(chip, bits):
    a, b = (rounded(normal(*shape), 8, bits + 1) for shape in ((6, 70), (70, 7)))
    expected = cube.matmul(*(rounded(x, 8, bits, "nearest_away") for x in (a, b)), 8)
    to_even = cube.matmul(*(rounded(x, 8, bits) for x in (a, b)), 8)
    assert differs(expected, to_even)
    with ne.settings(chip=chip):
        same_bits(ne.matmul(a, b, allow_hf32=True), expected)
        same_bits(ne.matmul(a, b, allow_hf32=True, rounding="RINT"), to_even)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1100, 19), (19, 700)),
        ((3, 5), (5, 5001)),
        ((70, 33), (33, 2)),
        ((2, 130), (130, 130)),
        ((45, 60, 3), (45, 3, 128)),
        ((2, 1, 3, 7), (4, 7, 5)),
        ((2, 3, 7), (7, 5)),
        ((1, 1), (1, 1)),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-20], ids=["normal", "subnormal"])
def test_tiling_changes_no_bit(left, right, scale):
    a, b = normal(*left, scale=scale), normal(*right, scale=scale)
    bias = normal(right[-1], scale=scale**2)
    same_bits(ne.matmul(a, b, bias=bias), cube.matmul(a, b, 4, bias))


@pytest.mark.parametrize(
    ("left", "right"),
    [((7,), (7,)), ((7,), (2, 7, 3)), ((2, 3, 7), (7,)), ((0, 7), (7, 2)), ((2, 0), (0, 3))],
)
def test_vectors_and_empty_operands(left, right):
    a, b = (np.rint(normal(*shape, scale=9)) for shape in (left, right))
    bias = np.rint(normal(*np.shape(a @ b), seed=1)) + 0.5
    same_bits(ne.matmul(a, b, bias=bias), a @ b + bias)


def test_bits_are_the_same_on_every_jax_version():
    """The digest is the NumPy twin's, of operands that no random generator's version affects."""
    values = (np.arange(1, 2 * 96 * 96 + 1) ** 2 * 2654435761 % 2**24 / 2**23 - 1).astype(
        np.float32
    )
    a, b = values.reshape(2, 96, 96)
    digests = {
        hashlib.sha256(np.asarray(x).tobytes()).hexdigest()[:16]
        for x in (ne.matmul(a, b), cube.matmul(a, b, 4))
    }
    assert digests == {"ecfe5ea829f9bda0"}


def test_the_bias_is_the_first_value_except_on_the_first_generation():
    a, b, bias = (
        np.float16([[4096] + [0] * 15 + [1]]),
        np.float16([[4096]] + [[1]] * 16),
        np.float32([-(2**24)]),
    )
    assert ne.matmul(a, b, bias=bias, out_dtype="float32") == 1
    with ne.settings(chip="910A"):
        assert ne.matmul(a, b, bias=bias, out_dtype="float32") == 0


def test_zeros_and_special_values():
    a = np.float32(
        [[-0.0, -0.0], [np.inf, 1], [np.inf, -np.inf], [3e38, 3e38], [np.nan, 0], [-1e-30, 0]]
    )
    b = np.float32([[1, 0, 1e-30], [1, 0, -0.0]])
    for rows in (a[:5], a):
        same_bits(ne.matmul(rows, b), cube.matmul(rows, b, 4))
    same_bits(ne.matmul(a[:1], b[:, :1], bias=[-0.0]), np.float32([[-0.0]]))
    same_bits(ne.matmul(np.float16([[-0.0, -0.0]]), np.float16([1, 1])), np.float16([0]))


def test_an_accumulator_that_overflows_stays_infinite():
    a = np.float32([[3e38, 3e38, 0, 0, -3e38, -3e38, 0, 0, 1e-44]])
    assert (
        ne.matmul(a[:, :8], np.ones(8, np.float32))
        == ne.matmul(a, np.ones(9, np.float32))
        == np.inf
    )


@pytest.mark.parametrize(
    ("settings", "narrow", "wide"),
    [
        ({}, np.inf, np.inf),
        ({"overflow": "saturation"}, 65504, np.inf),
        ({"chip": "310P"}, 65504, np.inf),
        ({"chip": "910A"}, 65504, np.finfo(np.float32).max),
    ],
)
def test_saturation_applies_on_the_way_out(settings, narrow, wide):
    with ne.settings(**settings):
        assert ne.matmul(np.float16([300]), np.float16([300])) == narrow
        assert ne.matmul(np.float16([np.inf]), np.float16([1]), out_dtype="float32") == wide
        assert ne.matmul(np.float16([300, 300]), np.float16([300, -299])) == 300


def test_precision_modes_reach_the_numbers():
    a, b, bias = normal(5, 40), normal(40, 6), normal(6)
    with ne.settings(precision_mode="force_fp32"):
        same_bits(ne.matmul(a, b, bias=bias), cube.matmul(np.float16(a), np.float16(b), 16, bias))
    with ne.settings(precision_mode="allow_fp32_to_fp16"):
        expected = cube.matmul(np.float16(a), np.float16(b), 16, np.float16(bias))
        same_bits(ne.matmul(a, b, bias=bias), np.float32(np.float16(expected)))
    with ne.settings(precision_mode="allow_mix_precision_bf16"):
        same_bits(
            ne.matmul(a, b),
            np.float32(cube.matmul(a.astype(BF16), b.astype(BF16), 16).astype(BF16)),
        )
    with ne.settings(chip="950", precision_mode="cube_hif8"):
        assert ne.matmul([18.0], [1.0625]) == 20 * 1.125


def test_a_study_format_on_a_chip_that_lacks_it():
    a, b = normal(4, 40), normal(40, 4)
    expected = cube.matmul(*(rounded(x, 3, 4, "trunc") for x in (a, b)), 32)
    same_bits(ne.matmul(a, b, operand_format=ne.Format("e3m4", 3, 4), rounding="trunc"), expected)


def test_host_order_multiplies_the_same_rounded_operands():
    a, b = normal(30, 200), normal(200, 20)
    exact = np.matmul(*(np.float64(rounded(x, 8, 11, "nearest_away")) for x in (a, b)))
    with ne.settings(accumulate="host"):
        assert np.abs(np.asarray(ne.matmul(a, b, allow_hf32=True)) - exact).max() < 1e-4
    assert np.abs(a @ b - exact).max() > 1e-3


@pytest.mark.parametrize(
    ("chip", "left", "right", "result"),
    [
        ("910B", "int8", "int8", "int32"),
        ("910B", "int4", "int4", "int32"),
        ("310P", "uint8", "int8", "int32"),
        ("910A", "uint8", "uint8", "uint32"),
    ],
)
def test_integers_are_exact(chip, left, right, result):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(0, 256, shape).astype(dtype)
        for shape, dtype in (((5, 2000), left), ((2000, 4), right))
    )
    bias = np.array([2**30 + 1] * 4, result)
    with ne.settings(chip=chip, accumulate="host"):
        same_bits(
            ne.matmul(a, b, bias=bias),
            (a.astype(np.int64) @ b.astype(np.int64) + bias).astype(result),
        )


def test_integer_sums_saturate_as_they_go():
    a, b = np.int8([100] * 32 + [-100] * 32), np.int8([100] * 64)
    assert ne.matmul(a, b, bias=np.int32(2**31 - 1)) == 2**31 - 1 - 320_000


@pytest.mark.parametrize(
    ("chip", "k", "runs"),
    [("910B", 2047, None), ("910B", 2048, [1] * 11), ("910B4", 4200, [2] * 2 + [1] * 18)],
)
def test_use_fp32_add_gives_each_core_a_run_of_pieces(chip, k, runs):
    a, b = normal(3, k), normal(k, 3)
    expected = cube.matmul(a, b, 4)
    if runs:
        pieces = (cube.matmul(a[:, i : i + 192], b[i : i + 192], 4) for i in range(0, k, 192))
        split = sum(sum(itertools.islice(pieces, length)) for length in runs)
        assert differs(split, expected)
        expected = split
    with ne.settings(chip=chip, cube_math_type="USE_FP32_ADD"):
        same_bits(ne.matmul(a, b), expected)


def test_use_fp32_add_takes_a_vector_product_off_the_950s_cube():
    a, b = normal(1, 100), normal(100, 8)
    with ne.settings(chip="950", cube_math_type=4):
        same_bits(ne.matmul(a, b)[0], tree_sum(a * b.T))


def test_use_fp32_add_makes_addmm_add_in_float32():
    addend, a, b = np.float16([[1], [1]]), np.float16([[2048, 1]] * 2), np.float16([[1], [1]])
    with ne.settings(chip="950"):
        assert ne.addmm(addend, a, b).tolist() == [[2048]] * 2
        assert ne.addmm(addend[:1], a, b).tolist() == [[2050]] * 2  # A row is the bias.
    with ne.settings(chip="950", cube_math_type=4):
        assert ne.addmm(addend, a, b).tolist() == [[2050]] * 2


def test_the_program_and_its_memory_do_not_grow_with_k():
    def lowered(m, k):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((m, k), (k, m)))
        return jax.jit(lambda a, b: ne.matmul(a, b, allow_hf32=True)).lower(*shapes)

    assert len(lowered(64, 65536).as_text().splitlines()) == len(
        lowered(64, 256).as_text().splitlines()
    )
    assert lowered(4096, 4096).compile().memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (normal(2, 3), normal(4, 5), {}, ValueError, r"\(2, 3\) by \(4, 5\)"),
        (normal(2, 2, 3), normal(3, 3, 5), {}, ValueError, "broadcast"),
        (1.0, [1.0], {}, ValueError, "needs an axis"),
        (normal(2, 2), normal(2, 2), {"bias": normal(3)}, ValueError, "bias"),
        (np.float16([1]), np.int8([1]), {}, ValueError, "float16 with int8"),
        (np.int32([1]), np.int32([1]), {}, ne.UnsupportedOnChip, "int8 with int8"),
        (np.uint8([1]), np.int8([1]), {}, ne.UnsupportedOnChip, "910A, 310P"),
        (np.int8([1]), np.int8([1]), {"out_dtype": "float16"}, ne.UnsupportedOnChip, "fixpipe"),
        (np.ones(1, "float8_e5m2"), np.ones(1, "float8_e5m2"), {}, ne.UnsupportedOnChip, "950"),
        ([1.0], [1.0], {"allow_hf32": "yes"}, TypeError, "True or False"),
        (["a"], [1.0], {}, TypeError, "real values"),
    ],
)
def test_bad_input(a, b, options, error, message):
    with pytest.raises(error, match=message):
        ne.matmul(a, b, **options)
