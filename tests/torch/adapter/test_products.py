"""Matrix products as torch_npu runs them, in PyTorch and in `ne`."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.torch.helpers import to_numpy, to_torch

H, S, B = np.float16, np.float32, ml_dtypes.bfloat16


def check(name, arrays, expected, ours=None, **options):
    """PyTorch's function `name`, and `ne`'s of the same name or else `ours`, give `expected`."""
    function = getattr(torch, name, None) or getattr(F, name)
    same_bits(to_numpy(function(*map(to_torch, arrays), **options)), expected)
    same_bits((ours or getattr(ne, name))(*arrays, **options), expected)


def operators(function, *arrays):
    with ne.record(reference=False) as report:
        function(*map(to_torch, arrays))
    return [row.operator for row in report.ops]


@pytest.mark.parametrize(("left", "right"), [(H, S), (S, H), (B, H)])
@pytest.mark.parametrize("batch", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_two_dtypes_multiply_in_float32_and_give_the_left_one(left, right, batch):
    a, b = normal(*batch, 3, 9, dtype=left), normal(*batch, 9, 4, dtype=right, seed=1)
    check("matmul", (a, b), cube.matmul(a, b, 4).astype(left))


def test_two_dtypes_follow_the_rules_of_float32():
    a, b = H([[1, -1]]), S([[1 + 2**-13], [1]])
    check("matmul", (a, b), H([[2**-13]]))
    for settings in ({"matmul_allow_hf32": True}, {"chip": "910A"}):
        with ne.settings(**settings):
            check("matmul", (a, b), H([[0]]))
            assert ne.check_accuracy(ne.matmul, normal(4, 8, dtype=H), normal(8, 4)).passed
    (step,) = ne.explain(ne.matmul, a, b)
    assert "products.two_dtypes" in {fact.key for fact in step.lowering.facts}


def test_the_gradients_of_two_dtypes_are_products_too():
    a, b, dy = normal(3, 9, dtype=H), normal(9, 4, seed=1), normal(3, 4, dtype=H, seed=2)
    expected = H(cube.matmul(dy, b.T, 4)), S(H(cube.matmul(a.T, dy, 16)))
    tensors = [to_torch(x).requires_grad_() for x in (a, b)]
    theirs = torch.autograd.grad(torch.mm(*tensors), tensors, to_torch(dy))
    for got, ours, want in zip(theirs, jax.vjp(ne.matmul, a, b)[1](dy), expected, strict=True):
        same_bits(to_numpy(got), want)
        same_bits(ours, want)


def test_only_matmul_takes_vectors_of_two_dtypes():
    a, v = H([[1, -1]]), S([1 + 2**-13, 1])
    check("matmul", (a, v), H([2**-13]))
    check("matmul", (a[0], v), H(2**-13))
    a, v = to_torch(a), to_torch(v)
    for call in (lambda: torch.mv(a, v), lambda: a.mv(vec=v), lambda: a[0].dot(v)):
        with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
            call()


@pytest.mark.parametrize("settings", [{"chip": "cpu"}, {"execution": "graph"}])
def test_two_dtypes_are_refused_without_the_adapter(settings):
    a, b = S([[1, 2]]), H([[1], [2]])
    with ne.settings(**settings):
        with pytest.raises(RuntimeError, match="dtype"):
            to_torch(a) @ to_torch(b)
        with pytest.raises(ne.UnsupportedOnChip, match="Cast both"):
            ne.matmul(a, b)


@pytest.mark.parametrize("chip", ["910B", "950"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_hf32_does_not_reach_a_product_with_k_of_one(chip, batch):
    a, b = normal(*batch, 3, 1), normal(*batch, 1, 4, seed=1)
    with ne.settings(chip=chip, matmul_allow_hf32=True):
        check("matmul", (a, b), a * b)
        lowering = ne.explain("BatchMatMul" if batch else "MatMul", sizes=(3, 1, 4))
    assert (lowering.unit, str(lowering.input)) == ("vector", "float32")


def test_the_weight_gradient_of_one_row_is_a_multiply():
    x, w, dy = normal(1, 3), normal(3, 4, seed=1), normal(1, 4, seed=2)
    weight = to_torch(w).requires_grad_()
    with ne.settings(matmul_allow_hf32=True):
        (to_torch(x) @ weight).backward(to_torch(dy))
        same_bits(jax.vjp(ne.matmul, x, w)[1](dy)[1], x.T * dy)
    same_bits(to_numpy(weight.grad), x.T * dy)


def test_products_with_k_of_one_that_stay_on_the_cube():
    a, b = normal(33, 3, 1), normal(33, 1, 4, seed=1)
    with ne.settings(matmul_allow_hf32=True):
        assert differs(ne.addmm(np.zeros(4, S), a[0], b[0]), a[0] * b[0])
        assert differs(ne.emulate(jnp.matmul)(a[0], b[0]), a[0] * b[0])
        for settings in ({"chip": "950"}, {"chip": "A100"}, {"execution": "graph"}):
            with ne.settings(**settings):
                assert differs(ne.matmul(a, b), a * b)
    with ne.settings(chip="910A"):
        same_bits(ne.matmul(a[0], b[0]), S(H(a[0])) * S(H(b[0])))


@pytest.mark.parametrize(
    ("chip", "operator", "m", "n", "unit"),
    [
        ("910B", "MatMul", 100, 100, "vector"),
        ("910B", "MatMul", 99, 100, "cube"),
        ("910B", "MatMul", 100, 4001, "cube"),
        ("910B", "BatchMatMul", 2, 2, "vector"),
        ("950", "MatMul", 100, 100, "cube"),
    ],
)
def test_bfloat16_is_multiplied_only_at_some_sizes(chip, operator, m, n, unit):
    assert ne.explain(operator, "bfloat16", sizes=(m, 1, n), chip=chip).unit == unit


@pytest.mark.parametrize("chip", ["910B", "950"])
def test_a_row_is_the_bias(chip):
    a, b, row = H([[2048, 1] + [0] * 6]), np.ones((8, 1), H), H([1])
    with ne.settings(chip=chip):
        check("addmm", (row, a, b), H([[2050]]))
        check("addmm", (row[None], a, b), H([[2050]]))
        check("linear", (a, b.T, row), H([[2050]]))


@pytest.mark.parametrize("chip", ["910A", "310P"])
@pytest.mark.parametrize(("k", "expected"), [(15, ["MatMul"]), (16, ["MatMul", "Add"])])
def test_the_first_chips_add_a_row_afterwards_if_k_is_long(chip, k, expected):
    a, b, row = np.ones((2, k), H), np.ones((k, 1), H), H([1])
    with ne.settings(chip=chip):
        assert operators(torch.addmm, row, a, b) == expected
        assert [step.operator for step in ne.explain(ne.linear, a, b.T, row)] == expected


def test_one_number_is_no_row():
    with ne.settings(chip="950"):
        check("addmm", (H([1]), H([[2048, 1]]), np.ones((2, 2), H)), H([[2048, 2048]]))


@pytest.mark.parametrize(
    ("settings", "dtype", "is_wide"),
    [
        ({"chip": "910B"}, H, True),
        ({"chip": "A3"}, B, True),
        ({"chip": "950"}, H, False),
        ({"chip": "910A"}, H, False),
        pytest.param({"cube_math_type": "USE_FP16"}, H, False, marks=pytest.mark.slow),
        pytest.param({"matmul_allow_hf32": True}, H, True, marks=pytest.mark.slow),
    ],
)
def test_the_roundings_of_an_addend_that_is_no_bias(settings, dtype, is_wide):
    c, a, b = (normal(2, 6, 6, dtype=dtype, seed=seed) for seed in range(3))
    exact = cube.matmul(a, b, 16)
    product = exact if is_wide else S(exact.astype(dtype))
    expected = (S((S(c) * S(0.3)).astype(dtype)) + S(1.7) * product).astype(dtype)
    with ne.settings(**settings):
        check("addmm", (c[0], a[0], b[0]), expected[0], beta=0.3, alpha=1.7)
        check("baddbmm", (c[0, 0], a, b), (S(c[0, 0]) + product).astype(dtype), ne.addmm)


def test_without_an_addend_the_product_is_narrowed_before_alpha():
    a, b = normal(6, 6, dtype=H), normal(6, 6, dtype=H, seed=1)
    expected = H(S(H(cube.matmul(a, b, 16))) * S(1.7))
    check("addmm", (np.full((6, 6), np.nan, H), a, b), expected, beta=0, alpha=1.7)


@pytest.mark.parametrize("settings", [{"chip": "cpu"}, {"execution": "graph"}])
def test_without_the_adapter_every_step_of_addmm_is_rounded(settings):
    c, a = normal(6, 6, dtype=H), normal(6, 6, dtype=H, seed=1)
    with ne.settings(**settings):
        check("addmm", (c, a, np.eye(6, dtype=H)), H(S(a) * S(1.7)) + c, alpha=1.7)


def test_linear_adds_its_bias_afterwards_for_a_strided_input():
    x, w, bias = (to_torch(H(x)) for x in ([[[2048, 1]] * 2] * 2, [[1, 1]], [1]))
    assert F.linear(x, w, bias).unique().item() == 2050
    assert F.linear(x[:, 0], w, bias).unique().item() == 2050
    assert F.linear(x.transpose(0, 1), w, bias).unique().item() == 2048
    with torch.autocast("npu"):
        assert F.linear(x.float().transpose(0, 1), w.float(), bias.float()).unique().item() == 2048
    with ne.settings(execution="graph"):
        assert F.linear(x.transpose(0, 1), w, bias).unique().item() == 2050


@pytest.mark.parametrize("settings", [{"chip": "910A"}, {"matmul_allow_hf32": True}])
@pytest.mark.parametrize("name", ["dot", "vdot", "matmul"])
def test_dot_keeps_float32(settings, name):
    a, b = S([1.0003, -1]), S([1000, 1000])
    with ne.settings(**settings):
        check(name, (a, b), a[0] * b[0] + a[1] * b[1], ne.matmul)
        assert operators(getattr(torch, name), a, b) == ["Dot"]


def test_dot_rounds_once_and_its_gradients_are_multiplies():
    a, b, dy = H([2048, 1, 1]), H([1, 1, 1.001]), H(0.3)
    check("dot", (a, b), H(2050), ne.matmul)
    tensors = [to_torch(x).requires_grad_() for x in (a, b)]
    theirs = torch.autograd.grad(torch.dot(*tensors), tensors, to_torch(dy))
    for got, ours, other in zip(theirs, jax.vjp(ne.matmul, a, b)[1](dy), (b, a), strict=True):
        same_bits(to_numpy(got), other * dy)
        same_bits(ours, other * dy)


def test_an_overflow_in_a_quantised_product_names_the_results_dtype():
    x, scale = torch.full((32, 32), 100, dtype=torch.int8).npu(), torch.ones(32).npu()
    with ne.record() as report:
        torch.ops.npu.npu_quant_matmul(x, x, scale, output_dtype=torch.float16)
    assert "overflow in float16" in repr(report.first_overflow)
