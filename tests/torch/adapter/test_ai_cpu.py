"""float64, int16 and complex operands: where a device computes with them, and where it will not."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.torch.helpers import half, to_numpy, to_torch

X = np.array([[1 + 2.0**-40, 0.3], [2.5, 1 / 3]])
# A function of a tensor, and the same in NumPy.
RUNS = {
    "add": (lambda x: x + 2.0**-45, lambda x: x + 2.0**-45),
    "rsub": (lambda x: 1 - x, lambda x: 1 - x),
    "mul": (lambda x: x * x.T, lambda x: x * x.T),
    "div": (lambda x: 1 / x, lambda x: 1 / x),
    "pow": (lambda x: 10000**x, lambda x: 10000**x),
    "exp": (torch.exp, np.exp),
    "log": (torch.log, np.log),
    "sqrt": (torch.sqrt, np.sqrt),
    "cos": (torch.cos, np.cos),
    "tanh": (torch.tanh, np.tanh),
    "clamp": (lambda x: x.clamp(0.5, 2), lambda x: x.clip(0.5, 2)),
    "sum": (lambda x: x.sum(0), lambda x: x.sum(0)),
    "mean": (torch.mean, np.mean),
    "cumsum": (lambda x: x.cumsum(1), lambda x: x.cumsum(1)),
    "softmax": (lambda x: x.softmax(0), lambda x: np.exp(x) / np.exp(x).sum(0)),
    "outer": (lambda x: torch.outer(*x), lambda x: np.outer(*x)),
    "topk": (lambda x: x.topk(1)[0], lambda x: x.max(1, keepdims=True)),
    "indexing": (lambda x: x[[0, 0]] * 3, lambda x: x[[0, 0]] * 3),
}
RAISES = {
    "matmul": lambda x: x @ x,
    "linear": lambda x: F.linear(x, x, x[0]),
    "dot": lambda x: torch.dot(*x),
    "var": torch.var,
    "std_mean": torch.std_mean,
    "lerp_": lambda x: x.lerp_(x.T.clone(), 0.5),
    "layer_norm": lambda x: F.layer_norm(x, [2]),
    "sort": lambda x: x.sort()[0],
    "bilinear": lambda x: F.interpolate(x[None, None], 3, mode="bilinear"),
    "conv1d": lambda x: F.conv1d(x, x[None]),
}


def units(report):
    return {row.lowering.unit for row in report.ops}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("chip", ["910A", "910B", "950"])
def test_float64_runs_on_the_ai_cpu_in_both_passes(name, chip):
    function, oracle = RUNS[name]
    x = to_torch(X).requires_grad_()
    with ne.settings(chip=chip), ne.record() as report:
        y = function(x)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    np.testing.assert_allclose(to_numpy(y), oracle(X), rtol=1e-14, strict=True)
    steps = np.eye(4).reshape(4, 2, 2) * 1e-6
    slopes = [np.sum(oracle(X + h) - oracle(X - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(to_numpy(gradient).ravel(), slopes, 1e-4, 1e-8, strict=True)
    assert (report.passed, units(report)) == (True, {"ai_cpu"})
    assert all("AI CPU" in row.note for row in report.ops)


def test_a_comparison_sees_every_bit():
    assert (to_torch(X) > 1).tolist() == [[True, False], [True, False]]


@pytest.mark.parametrize("name", RAISES)
def test_what_a_device_refuses_in_float64_raises_but_a_reference_profile_runs(name):
    with pytest.raises(ne.UnsupportedOnChip, match=r"cannot take float64 on 910B.*\.float\(\)"):
        RAISES[name](to_torch(X))
    with ne.settings(chip="A100"), ne.record() as report:
        result = RAISES[name](to_torch(X))
    expected = RAISES[name](torch.tensor(X))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_device=False)
    assert (report.passed, units(report)) == (True, {"host"})


@pytest.mark.parametrize(
    ("function", "operand", "verdict"),
    [
        (torch.exp, [1000.0], "overflow"),
        (torch.exp_, [1000.0], "overflow"),
        (torch.sqrt, [-1.0], "overflow"),
        (torch.sum, [1e308, 1e308], "overflow"),
        (lambda x: x * 2, [-math.inf, 1e308], "overflow"),
        (lambda x: x - x, [math.inf], "overflow"),
        (lambda x: x * 2, [-math.inf, math.nan, 1.0], "ok"),
        (lambda x: x - math.inf, [1.0], "ok"),
        (lambda x: x.softmax(0), [-math.inf, 0.0], "ok"),
    ],
)
def test_a_new_inf_or_nan_fails_the_report(function, operand, verdict):
    with ne.record() as report:
        function(to_torch(operand))
    report.save("report.json")
    assert [row.verdict for row in ne.Report.load("report.json").ops] == [verdict]
    assert "AI CPU: aten::" in repr(report)


def test_a_narrower_target_gets_the_chips_cast():
    with ne.settings(chip="910A"):
        assert half(1).add_(to_torch([1e6])).item() == 65504
        assert to_torch([1e6]).sum(dtype=torch.float16).item() == 65504
    terms = to_torch(np.float32([1, 2.0**-40]))
    assert terms.sum(dtype=torch.float64).item() == 1 + 2.0**-40
    assert torch.sum(terms, 0, out=to_torch(0.0)).item() == 1 + 2.0**-40


def test_a_float64_leaf_gets_a_float64_gradient_through_float32():
    x, scale = (to_torch(v).requires_grad_() for v in (X, 3.0))
    (x.float() * scale).sum().backward()
    assert (x.grad.dtype, scale.grad.dtype) == (torch.float64, torch.float64)
    assert x.grad.tolist() == [[3, 3], [3, 3]]


def test_float64_parameters_train_with_foreach():
    w = to_torch([1.0]).requires_grad_()
    w.grad = to_torch([2.0**-40])
    torch.optim.SGD([w], lr=0.5, foreach=True).step()
    assert w.item() == 1 - 2.0**-41


def test_a_norm_of_float64_is_float32s_and_the_950_refuses_it():
    x = to_torch([3 + 2.0**-40, 4.0])
    for norm in (torch.norm, torch.linalg.vector_norm):
        assert (norm(x).dtype, norm(x).item()) == (torch.float64, 5)
        with ne.settings(chip="950"), pytest.raises(ne.UnsupportedOnChip, match="float64"):
            norm(x)


@pytest.mark.parametrize(
    ("dtype", "chip", "unit"),
    [
        (np.int16, "910B", "ai_cpu"),
        (np.complex128, "910B", "ai_cpu"),
        (np.complex64, "910A", "ai_cpu"),
        (np.complex64, "310P", "ai_cpu"),
        (np.complex64, "910B", "vector"),
        (np.complex64, "950", "vector"),
        (np.int64, "910B", None),
        (np.bool_, "910B", None),
    ],
)
def test_where_add_runs(dtype, chip, unit):
    x = (np.array([0.1, 300]) * (1 + 1j if np.issubdtype(dtype, np.inexact) else 1)).astype(dtype)
    with ne.settings(chip=chip), ne.record() as report:
        y = to_torch(x) + to_torch(x)
    np.testing.assert_array_equal(to_numpy(y), x + x, strict=True)
    assert units(report) == {unit} - {None}


def test_complex64_on_the_vector_unit_raises_the_flag():
    x = to_torch(np.complex64([3e38j]))
    with ne.settings(overflow="saturation"):
        x + x
        assert torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    ("chip", "expected"), [("910B", {"ai_cpu"}), ("950", set()), ("cpu", set())]
)
def test_older_chips_sort_integers_on_the_ai_cpu(chip, expected):
    with ne.settings(chip=chip), ne.record() as report:
        assert to_torch([3, 1, 2]).argsort().tolist() == [1, 2, 0]
    assert units(report) == expected
