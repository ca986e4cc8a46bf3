"""Variances and norms, as aclnn runs them."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.oracles import differs, normal, same_bits
from tests.oracles.vector import tree_sum
from tests.torch.helpers import half, to_numpy, to_torch

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


def variance(x, stored, correction=1):
    """Each row's float32 variance about its mean, which is first rounded to `stored`."""
    x, n = x.astype(F32), F32(x.shape[-1])
    mean = (tree_sum(x) / n).astype(stored)
    centred = x - mean.astype(F32)[..., None]
    return tree_sum(centred * centred) / (n - F32(correction)), mean


@pytest.mark.parametrize(
    ("chip", "dtype", "stored"),
    [("910B", F16, F16), ("910B", BF16, BF16), ("910A", F16, F16), ("950", BF16, F32)],
)
def test_a_variance_is_taken_about_the_stored_mean(chip, dtype, stored):
    x = (normal(9, 6) + 60).astype(dtype)
    expected, mean = variance(x, stored)
    assert differs(variance(x, dtype)[0].astype(dtype), variance(x, F32)[0].astype(dtype))
    with ne.settings(chip=chip):
        columns = to_torch(x).T
        same_bits(to_numpy(columns.var(0)), expected.astype(dtype))
        same_bits(to_numpy(columns.std(0, keepdim=True)), np.sqrt(expected[None]).astype(dtype))
        for function, spread in ((torch.var_mean, expected), (torch.std_mean, np.sqrt(expected))):
            results = function(columns, 0)
            same_bits(to_numpy(results[0]), spread.astype(dtype))
            same_bits(to_numpy(results[1]), mean.astype(dtype))


@pytest.mark.parametrize("settings", [{"chip": "gpu"}, {"execution": "graph"}])
def test_without_aclnn_the_mean_stays_in_float32(settings):
    assert half(2048, 2050).var().item() == 4
    with ne.settings(**settings):
        assert half(2048, 2050).var().item() == 2
        assert half(2048, 2050).std(correction=0).item() == 1


def test_a_standard_deviation_does_not_overflow_as_its_variance_would():
    assert half(-1000, 1000).std(correction=0).item() == 1000


@pytest.mark.slow
def test_a_compiled_variance_runs():
    x = to_torch(normal(3, 8))
    compiled = torch.compile(lambda x: torch.var_mean(x * 2, 1), backend="npu")(x)
    torch.testing.assert_close(compiled[0].cpu(), (x.cpu() * 2).var(1))


def test_a_fractional_correction_runs_on_the_host_without_a_warning():
    x = half(2048, 2050)
    with ne.record() as report:
        assert x.var(correction=1.5).item() == 4
    (row,) = report.ops
    assert row.verdict == "fallback"
    assert "host" in row.note


def ones(dtype, *shape):
    return torch.ones(*shape, dtype=getattr(torch, dtype), device="npu")


CALLS = {
    "layer_norm": lambda module, x, w, b: module.layer_norm(x, (2,), w, b),
    "group_norm": lambda module, x, w, b: module.group_norm(x, 1, w, b),
}
MIXTURES = [
    ("layer_norm", "float32", "float16", "float16"),
    ("layer_norm", "float16", "float32", "float16"),
    ("layer_norm", "float16", "bfloat16", "bfloat16"),
    ("group_norm", "float16", "float32", "float32"),
    ("group_norm", "float32", "float32", "float16"),
]


@pytest.mark.parametrize("module", [F, ne], ids=["torch", "ne"])
@pytest.mark.parametrize(("name", "x", "weight", "bias"), MIXTURES)
def test_mixed_parameters_are_refused_but_run(module, name, x, weight, bias):
    operands = [ones(x, 1, 2), ones(weight, 2), ones(bias, 2)]
    operands = operands if module is F else list(map(to_numpy, operands))
    with pytest.warns(ne.RefusedOnDeviceWarning, match=f"{name} on 910B: With {x} input"):
        assert CALLS[name](module, *operands).tolist() == [[1, 1]]
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match="autocast"):
        CALLS[name](module, *operands)


def test_a_refused_norm_has_one_row_for_both_passes():
    x = ones("float16", 1, 2).requires_grad_()
    with ne.record() as report, pytest.warns(ne.RefusedOnDeviceWarning):
        F.group_norm(x, 1, ones("float32", 2)).sum().backward()
    (row,) = (row for row in report.ops if row.verdict == "refused")
    assert "test_norms.py" in row.source


def test_the_mixtures_that_a_device_takes():
    x, wide = ones("float16", 2, 2), ones("float32", 2)
    with ne.settings(strict=True):
        F.layer_norm(x, (2,), wide, wide)
        F.batch_norm(x, wide.clone(), wide.clone(), wide, wide.half(), training=True)
        with torch.autocast("npu"):
            F.group_norm(x, 1, wide)
        with ne.npu.amp.autocast():
            ne.group_norm(to_numpy(x), 1, to_numpy(wide))
        ne.group_norm(to_numpy(x), 1, [1.0, 2.0])
        ne.emulate(lambda x, w: ne.group_norm(x, 1, w))(to_numpy(x), to_numpy(wide))
    for settings in ({"chip": "gpu"}, {"execution": "graph"}):
        with ne.settings(**settings):
            F.group_norm(x, 1, wide)


def test_layer_norm_saves_float32_statistics():
    x = half(2048, 2050)
    y, mean, scale = torch.native_layer_norm(x, (2,), None, None, 0.0)
    assert (y.tolist(), mean.tolist(), scale.tolist()) == ([-1, 1], [2049], [1])
    assert mean.dtype == scale.dtype == torch.float32


def group_norm_gradients(x, weight, dy, stored):
    """The gradients by input and weight for one group, from statistics rounded to `stored`."""
    x, weight, dy = (part.astype(np.float64) for part in (x, weight, dy))
    exact = (x.mean(1, keepdims=True), (x.var(1, keepdims=True) + 1e-5) ** -0.5)
    mean, scale = (part.astype(stored).astype(np.float64) for part in exact)
    unit, g = (x - mean) * scale, dy * weight
    dx = scale * (g - g.mean(1, keepdims=True) - unit * (g * unit).mean(1, keepdims=True))
    return dx, (dy * unit).sum(0)


@pytest.mark.parametrize(
    ("chip", "dtype"), [("910B", BF16), pytest.param("910A", F16, marks=pytest.mark.slow)]
)
def test_group_norms_backward_reads_statistics_in_the_inputs_dtype(chip, dtype):
    x, weight, dy = (normal(2, 8) + 50).astype(dtype), normal(8, dtype=dtype), normal(2, 8, seed=1)
    dy = dy.astype(dtype)
    expected = [part.astype(dtype) for part in group_norm_gradients(x, weight, dy, dtype)]
    assert differs(expected[0], group_norm_gradients(x, weight, dy, F32)[0].astype(dtype))
    with ne.settings(chip=chip):
        leaves = [to_torch(part).requires_grad_() for part in (x, weight)]
        theirs = torch.autograd.grad(F.group_norm(leaves[0], 1, leaves[1]), leaves, to_torch(dy))
        ours = jax.vjp(lambda x, w: ne.group_norm(x, 1, w), x, weight)[1](dy)
        _, mean, scale = torch.native_group_norm(leaves[0], None, None, 2, 8, 1, 1, 1e-5)
    for by_torch, by_ne, wanted in zip(theirs, ours, expected, strict=True):
        same_bits(to_numpy(by_torch), wanted)
        same_bits(by_ne, wanted)
    same_bits(to_numpy(mean), x.astype(np.float64).mean(1, keepdims=True).astype(dtype))
    assert scale.dtype == leaves[0].dtype


@pytest.mark.parametrize(
    "norm",
    [lambda x: F.group_norm(x, 2), lambda x: F.batch_norm(x, None, None, training=True)],
    ids=["group", "batch"],
)
def test_second_derivatives_pass_through_saved_statistics(norm):
    def curvature(x):
        dy = to_torch(normal(3, 4, 2, seed=1), x.device).to(x.dtype)
        (dx,) = torch.autograd.grad(norm(x.requires_grad_()), x, dy, create_graph=True)
        return torch.autograd.grad(dx, x, dy.flip(0))[0].cpu().double()

    x = to_torch(normal(3, 4, 2, dtype=F16))
    expected = curvature(x.cpu().double())
    assert (curvature(x) - expected).abs().max() < 0.01 * expected.abs().max()


def test_a_report_passes_the_kernels_that_read_stored_statistics():
    x = to_torch((normal(4, 6, 5) + 3).astype(BF16)).requires_grad_()
    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 6), torch.nn.BatchNorm1d(6))
    model = model.bfloat16().npu()
    with ne.record() as report:
        model(x).std(1).sum().backward()
    names = {row.operator for row in report.ops}
    assert {"GroupNormGrad", "BNTrainingReduce", "BNTrainingUpdate", "ReduceStdWithMean"} <= names
    assert report.passed


def by_sums(x):
    """Training's result and biased variance for `[N, C]`, from float32 sums and sums of squares."""
    share = F32(1 / len(x))
    mean = tree_sum(x.T) * share
    spread = tree_sum((x * x).T) * share - mean * mean
    return (x - mean) * (1 / np.sqrt(spread + F32(1e-5))), spread


@pytest.mark.parametrize(
    ("settings", "channels", "has_sums"),
    [
        ({"chip": "910B"}, 63, True),
        ({"chip": "910B"}, 64, False),
        ({"chip": "910A"}, 64, True),
        ({"chip": "950"}, 63, False),
        ({"chip": "gpu"}, 63, False),
        ({"execution": "graph"}, 63, False),
    ],
)
def test_batch_norm_takes_two_kernels_for_few_channels(settings, channels, has_sums):
    x = normal(8, channels) + 300
    with ne.settings(**settings):
        running = [torch.zeros(channels, device="npu") for _ in "mv"]
        y = to_numpy(F.batch_norm(to_torch(x), *running, training=True, momentum=1.0))
        same_bits(ne.batch_norm(x, None, None, training=True), y)
    exact = np.float64(x).var(0, ddof=1)
    assert (np.abs(to_numpy(running[1]) / exact - 1).max() > 1e-3) == has_sums
    if has_sums:
        same_bits(y, by_sums(x)[0])
        same_bits(to_numpy(running[1]), by_sums(x)[1] * F32(8 / 7))


def test_batch_norms_gradient_uses_the_variance_of_its_sums():
    x, dy = normal(8, 3) + 300, normal(8, 3, seed=1)
    unit, spread = map(np.float64, by_sums(x))
    expected = (dy - dy.mean(0) - unit * (dy * unit).mean(0)) / np.sqrt(spread + 1e-5)
    leaf = to_torch(x).requires_grad_()
    F.batch_norm(leaf, None, None, training=True).backward(to_torch(dy))
    np.testing.assert_allclose(to_numpy(leaf.grad), expected, atol=2e-6)


def test_only_batch_norm_v3_rounds_ties_away():
    def result(channels):
        x = torch.tensor([[-1.0], [1.0]]).repeat(1, channels).bfloat16().npu()
        bias = torch.full((channels,), 256.0, device="npu")
        return torch.batch_norm(x, None, bias, None, None, True, 0.1, 0.0, False)[1, 0].item()

    assert (result(63), result(64)) == (256, 258)


def test_pytorchs_rms_norm_is_separate_float32_steps():
    x, weight = normal(5, 37), normal(37)
    scale = (1 / np.sqrt(np.float64(tree_sum(x * x) / F32(37) + F32(1e-6)))).astype(F32)
    with ne.record() as report:
        y = F.rms_norm(to_torch(x), (37,), to_torch(weight), 1e-6)
    same_bits(to_numpy(y), x * scale[:, None] * weight)
    assert "RmsNorm" not in {row.operator for row in report.ops}
    assert differs(ne.rms_norm(x, 37, weight), to_numpy(y))


@pytest.mark.parametrize(
    ("operator", "chip", "fact"),
    [
        ("ReduceStdWithMean", "910B", "variance"),
        ("layer_norm", "950", "layer_norm"),
        ("group_norm", "910B", "group_norm"),
        ("batch_norm", "910B", "batch_norm"),
        ("rms_norm", "910B", "rms_norm"),
        ("cross_entropy", "910B", "cross_entropy"),
        ("topk", "910A", "topk"),
        ("index_add", "910B", "index_add"),
        ("interpolate", "310P", "bilinear"),
    ],
)
def test_explain_cites_each_rule_where_it_holds(operator, chip, fact):
    def cites(**settings):
        return f"norms.{fact}" in [x.key for x in ne.explain(operator, "float16", **settings).facts]

    assert cites(chip=chip)
    assert not cites(chip=chip, execution="graph")
    assert not cites(chip="gpu")


@pytest.mark.parametrize("seed", range(4))
def test_a_report_fails_a_batch_variance_that_cancels(seed):
    x = normal(64, 2, seed=seed)
    for offset, passes in ((0, True), (4, True), (1e4, False)):
        with ne.record() as report:
            ne.batch_norm(x + F32(offset), [0, 0], [1, 1], training=True, return_stats=True)
        assert report.passed == passes, report


def test_a_report_fails_a_variance_that_its_stored_mean_spoils():
    for values, passes in (((2048.0, 2050.0), False), ((1.1, 2.3, 0.7), True)):
        with ne.record() as report:
            half(*values).var()
        assert report.passed == passes, report
