"""torch_npu's activations, norms, rotations, loss, linear layer and AdamW step."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu as ne
from tests.oracles.vector import step, tree_sum
from tests.torch.api.fused_checks import assert_bits, assert_follows, assert_has_no_gradient
from tests.torch.helpers import half, to_numpy, to_torch

HALVES = (np.float16, ml_dtypes.bfloat16)
slow = pytest.mark.slow


def normal(dtype, *shape):
    return torch.randn(shape).numpy().astype(dtype)


@pytest.mark.parametrize(
    ("chip", "form"),
    [("910B", "none"), ("910A", "none"), pytest.param("950", "tanh", marks=slow)],
)
def test_gelu_heeds_approximate(chip, form):
    with ne.settings(chip=chip):
        assert_follows(
            lambda x: torch_npu.npu_gelu(x, approximate=form),
            lambda x: F.gelu(x, approximate=form),
            (200,),
        )


@pytest.mark.parametrize("name", ["fast_gelu", "npu_fast_gelu"])
def test_fast_gelu(name):
    assert_follows(getattr(torch_npu, name), lambda x: x / (1 + (-1.702 * x).exp()), (200,))


def test_activations_take_eight_axes():
    with pytest.raises(ne.UnsupportedOnChip, match="npu_gelu on 910B takes a rank of at most 8"):
        torch_npu.npu_gelu(torch.empty([1] * 9, device="npu"))


@pytest.mark.parametrize(
    ("dim", "approximate", "left"), [(-1, 1, False), pytest.param(0, 0, True, marks=slow)]
)
def test_geglu(dim, approximate, left):
    def formula(x):
        a, b = x.chunk(2, dim)[:: -1 if left else 1]
        gate = F.gelu(b, approximate=("none", "tanh")[approximate])
        return a * gate, gate

    assert_follows(lambda x: torch_npu.npu_geglu(x, dim, approximate, left), formula, (4, 6))


def test_add_rms_norm():
    def formula(a, b, gamma):
        rstd = ((a + b).square().mean((1, 2), keepdim=True) + 0.1).rsqrt()
        return (a + b) * rstd * gamma, rstd, a + b

    shapes = (2, 3, 4), (2, 3, 4), (3, 4)
    assert_follows(
        lambda *xs: torch_npu.npu_add_rms_norm(*xs, 0.1), formula, *shapes, gradients=False
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_add_rms_norm_rounds_before_gamma(dtype):
    a, b, gamma = normal(dtype, 8, 64), normal(dtype, 8, 64), normal(dtype, 64)
    total = np.float32(a) + np.float32(b)
    x = np.float32(total.astype(dtype)) if dtype is np.float16 else total
    rstd = 1 / step(np.sqrt, tree_sum(x * x)[:, None] / 64 + np.float32(1e-6))
    y = np.float32((x * rstd).astype(dtype)) * np.float32(gamma)
    with ne.record() as report:
        results = torch_npu.npu_add_rms_norm(*map(to_torch, (a, b, gamma)))
    for got, want in zip(results, (y.astype(dtype), rstd, total.astype(dtype)), strict=True):
        assert_bits(got, want)
    assert all(row.passed for row in report.ops)


def test_add_rms_norm_has_limits():
    x = half(1, 2)
    with ne.settings(chip="310P"):
        assert torch_npu.npu_add_rms_norm(x, x, x)[1].isnan().all()
    with pytest.raises(ne.UnsupportedOnChip, match="gamma in float16"):
        torch_npu.npu_add_rms_norm(x, x, x.float())
    with pytest.raises(ValueError, match="not empty"):
        torch_npu.npu_add_rms_norm(x[:0], x[:0], x[:0])
    assert_has_no_gradient(torch_npu.npu_add_rms_norm(x, x, x.requires_grad_())[2], "add_rms_norm")


def test_rms_norm_backward():
    def fused(dy, x, gamma):
        return torch_npu.npu_rms_norm_backward(dy, x, gamma, torch_npu.npu_rms_norm(x, gamma)[1])

    def formula(dy, x, gamma):
        leaves = x.requires_grad_(), gamma.requires_grad_()
        return torch.autograd.grad(F.rms_norm(x, [5], gamma, 1e-6), leaves, dy)

    assert_follows(fused, formula, (2, 3, 5), (2, 3, 5), (5,), gradients=False)


def test_rms_norm_backward_reads_rstd_and_gives_dgamma_in_float32():
    dy, x, gamma = half([2048], [1]), half([2], [2]), half(1)
    dx, dgamma = torch_npu.npu_rms_norm_backward(dy, x, gamma, torch.full((2, 1), 0.5).npu())
    assert_bits(dx, np.zeros((2, 1), np.float16))
    assert_bits(dgamma, np.float32([2049]))
    with pytest.raises(ne.UnsupportedOnChip, match="rstd in float32"):
        torch_npu.npu_rms_norm_backward(dy, x, gamma, x)


def test_the_first_operand_has_two_names():
    x = half(1, 2)
    for name in ("self", "input"):
        assert torch_npu.npu_rotary_mul(**{name: x}, r1=x, r2=x).tolist() == [-1, 6]
        assert torch_npu.npu_swiglu(**{name: x}).shape == (1,)


def test_rotary_mul_casts_its_factors_first():
    x, cos, sin = normal(np.float16, 64), normal(np.float32, 64), normal(np.float32, 64)
    wide, narrow_cos, narrow_sin = (np.float32(np.float16(y)) for y in (x, cos, sin))
    y = wide * narrow_cos + np.concatenate([-wide[32:], wide[:32]]) * narrow_sin
    assert_bits(torch_npu.npu_rotary_mul(*map(to_torch, (x, cos, sin))), np.float16(y))


def test_rotary_mul_by_a_matrix():
    def fused(x, cos, sin, matrix):
        return torch_npu.npu_rotary_mul(x, cos, sin, rotate=matrix)

    shapes = (2, 3, 4), (3, 4), (3, 4), (4, 4)
    assert_follows(fused, lambda x, c, s, m: x * c + (x @ m) * s, *shapes, gradients=False)
    x = half([1, 2], [3, 4]).requires_grad_()
    assert_has_no_gradient(fused(x, x, x, x), "npu_rotary_mul with rotate")
    with ne.settings(chip="310P"), pytest.raises(ne.UnsupportedOnChip, match="drops rotate"):
        fused(x, x, x, x)


@pytest.mark.parametrize(("shape", "other"), [((896,), (896,)), ((2,), (3, 2))])
def test_rotary_mul_warns_of_what_a_device_refuses(shape, other):
    x, factor = torch.ones(shape).npu(), torch.ones(other).npu()
    with pytest.warns(ne.RefusedOnDeviceWarning, match="npu_rotary_mul on 910B"):
        assert torch_npu.npu_rotary_mul(x, factor, factor).shape == other


@pytest.mark.parametrize(
    ("chip", "layout", "mode", "query", "key", "factor"),
    [
        ("910B", "other", "half", (2, 3, 4, 128), (2, 3, 2, 128), (2, 3, 1, 128)),
        ("950", "BNSD", "quarter", (2, 4, 3, 8), (2, 2, 3, 8), (1, 1, 3, 8)),
        ("950", "TND", "interleave", (3, 4, 8), (3, 2, 8), (3, 1, 8)),
    ],
)
def test_apply_rotary_pos_emb(chip, layout, mode, query, key, factor):
    def rotated(x):
        if mode == "interleave":
            return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        parts = x.chunk(2 if mode == "half" else 4, -1)
        return torch.cat(
            [y for a, b in zip(parts[::2], parts[1::2], strict=True) for y in (-b, a)], -1
        )

    def fused(q, k, cos, sin):
        results = torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin, layout, mode)
        assert list(map(id, results)) == [id(q), id(k)]
        return results

    def formula(q, k, cos, sin):
        return [x * cos + rotated(x) * sin for x in (q, k)]

    with ne.settings(chip=chip):
        assert_follows(fused, formula, query, key, factor, factor, gradients=False)


def test_apply_rotary_pos_emb_has_limits():
    x = torch.ones(1, 1, 2, 8, requires_grad=True).npu()
    with pytest.raises(ValueError, match="N=1"):
        torch_npu.npu_apply_rotary_pos_emb(x, x, x, x)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="D=128"):
        q, _ = torch_npu.npu_apply_rotary_pos_emb(x.clone(), x.clone(), x[:, :, :1], x[:, :, :1])
    assert_has_no_gradient(q, "npu_apply_rotary_pos_emb")


def test_linear():
    assert_follows(torch_npu.npu_linear, F.linear, (3, 4), (5, 4), (5,))
    assert torch_npu.npu_linear(half([2048, 1]), half([1, 1]), half(1)).item() == 2050
    with pytest.raises(ValueError, match="two matrices"):
        torch_npu.npu_linear(half([[1]]), half([1]))


TARGET = torch.tensor([1, -100, 0, 4])


@pytest.mark.parametrize("reduction", ["mean", pytest.param("sum", marks=slow), "none"])
def test_cross_entropy_loss(reduction):
    weight = None if reduction == "mean" else torch.rand(5)

    def fused(x):
        given = None if weight is None else weight.npu()
        return torch_npu.npu_cross_entropy_loss(x, TARGET.npu(), given, reduction)

    def formula(x):
        given = None if weight is None else weight.double()
        loss = F.cross_entropy(x, TARGET, given, reduction=reduction).reshape(-1)
        return loss, x.log_softmax(-1), torch.empty(0), torch.empty(0)

    assert_follows(fused, formula, (4, 5))


def test_cross_entropy_loss_warns_of_a_gradient_that_is_not_documented():
    x, weight = torch.randn(4, 5, requires_grad=True), torch.rand(5)
    expected = F.cross_entropy(x, TARGET, weight, label_smoothing=0.1)
    loss, *_ = torch_npu.npu_cross_entropy_loss(
        x.npu(), TARGET.npu(), weight.npu(), label_smoothing=0.1
    )
    with pytest.warns(ne.RefusedOnDeviceWarning, match="label_smoothing"):
        gradient = torch.autograd.grad(loss, x)
    torch.testing.assert_close(loss.cpu()[0], expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, x))
    with pytest.raises(ne.UnsupportedOnChip, match="z-loss"):
        torch_npu.npu_cross_entropy_loss(x.npu(), TARGET.npu(), return_zloss=True)


def test_the_gradient_of_cross_entropy_loss_starts_from_the_rounded_log_prob():
    x, target = to_torch(normal(ml_dtypes.bfloat16, 4, 50)).requires_grad_(), torch.arange(4)
    loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(x, target.npu())
    loss.backward()
    expected = (step(np.exp, to_numpy(log_prob)) - np.eye(4, 50, dtype=np.float32)) / 4
    assert_bits(x.grad, expected.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("chip", "amsgrad"), [("910B", False), ("910A", True)])
def test_apply_adam_w(chip, amsgrad):
    def fused(var, m, v, grad, largest):
        numbers, out = (0.9**2, 0.99**2, 0.1, 0.2, 0.9, 0.99, 1e-3), (var, m, v.abs())
        results = torch_npu.npu_apply_adam_w(*numbers, grad, largest, amsgrad, amsgrad, out=out)
        assert list(map(id, results)) == list(map(id, out))
        return results

    def formula(var, m, v, grad, largest):
        m, v = 0.9 * m + 0.1 * (-grad if amsgrad else grad), 0.99 * v.abs() + 0.01 * grad**2
        root = ((torch.maximum(v, largest) if amsgrad else v) / (1 - 0.99**3)).sqrt()
        return var * (1 - 0.1 * 0.2) - 0.1 * m / (1 - 0.9**3) / (root + 1e-3), m, v

    with ne.settings(chip=chip):
        assert_follows(fused, formula, *[(50,)] * 5, gradients=False)


@pytest.mark.parametrize("dtype", HALVES)
def test_apply_adam_w_rounds_its_numbers_to_the_dtype_of_the_gradient(dtype):
    numbers, arrays = (0.81, 0.9, 0.1, 0.2, 0.9, 0.95, 1e-3), abs(normal(dtype, 4, 200))
    *out, grad = map(to_torch, arrays)
    torch_npu.npu_apply_adam_w(*numbers, grad, None, False, False, out=out)
    power1, power2, lr, decay, beta1, beta2, eps = np.float32(np.array(numbers, dtype))
    var, m, v, grad = np.float32(arrays)
    m, v = m * beta1 + (1 - beta1) * grad, v * beta2 + (1 - beta2) * grad * grad
    root = np.sqrt(v / (1 - power2 * beta2))
    var = var * (1 - lr * decay) - lr * m / (1 - power1 * beta1) / (root + eps)
    for got, want in zip(out, (var, m, v), strict=True):
        assert_bits(got, want.astype(dtype))


def test_a_beta_that_becomes_1_in_bfloat16_is_a_porting_problem():
    *out, grad = torch.ones(4, 2).bfloat16().npu()
    numbers = (1, 1, 0.1, 0, 0.9, 0.999, 1e-8)
    with pytest.warns(ne.RefusedOnDeviceWarning, match=r"rounds beta2=0\.999 to 1 in bfloat16"):
        torch_npu.npu_apply_adam_w(*numbers, grad * 8, None, False, False, out=out)
    assert out[2].tolist() == [1, 1]


def test_an_epsilon_that_vanishes_in_float16_fails_the_report():
    var, m, v, grad = torch.zeros(4, 2).half().npu()
    numbers = (1, 1, 0.1, 0, 0.9, 0.99, 1e-8)
    with ne.record(reference=False) as report:
        torch_npu.npu_apply_adam_w(*numbers, grad, None, False, False, out=(var, m, v))
    assert var.isnan().all()
    (row,) = report.ops
    assert not row.passed
    assert "1e-08 becomes 0 in float16" in row.note


def test_apply_adam_w_keeps_float32_state_beside_a_float16_gradient():
    var, m, v = torch.ones(3, 1).npu()
    torch_npu.npu_apply_adam_w(*[0.9] * 7, half(3), None, False, False, out=(var, m, v))
    beta = np.float32(np.float16(0.9))
    assert_bits(m, np.float32([beta + (1 - beta) * np.float32(3)]))


def test_apply_adam_w_needs_its_tensors():
    x = half(1)
    with pytest.raises(RuntimeError, match="needs out="):
        torch_npu.npu_apply_adam_w(*[0.5] * 7, x, None, False, False)
    with pytest.raises(RuntimeError, match="needs max_grad_norm"):
        torch_npu.npu_apply_adam_w(*[0.5] * 7, x, None, True, False, out=(x, x, x))


def test_empty_with_format_counts_its_padding():
    torch.npu.config.allow_internal_format = True
    before = torch.npu.memory_allocated()
    nz = torch_npu.empty_with_format((1, 1024), dtype=torch.half, device="npu", acl_format=29)
    assert torch.npu.memory_allocated() - before >= 16 * 1024 * 2
    assert (nz.shape, nz.dtype, torch_npu.get_npu_format(nz)) == ((1, 1024), torch.half, 29)
    assert torch_npu.get_npu_format(torch_npu.empty_with_format((1, 2, 3, 4), device="npu")) == 2
    with pytest.raises((ValueError, RuntimeError), match="only npu tensors"):
        torch_npu.empty_with_format((1,), device="cpu")
