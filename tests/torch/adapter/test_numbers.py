"""The bits of element-wise operators with Python numbers, against NumPy's float32 arithmetic."""

import math

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.torch.helpers import half, to_numpy, to_torch

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
CASES = [("910B", F16), ("910B", BF16), ("950", F16), ("950", BF16), ("910A", F16), ("gpu", F16)]
each_case = pytest.mark.parametrize(("chip", "dtype"), CASES)


def values(dtype, seed=0):
    return np.random.default_rng(seed).uniform(0.25, 4, 256).astype(dtype)


def taken(number, dtype, is_rounded):
    """The float32 value that a kernel gets for `number`."""
    return F32(F32(number).astype(dtype)) if is_rounded else F32(number)


def is_older(chip):
    return chip not in ("950", "gpu")


def check(got, want, dtype):
    got = to_numpy(got) if isinstance(got, torch.Tensor) else np.asarray(got)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(F32), want.astype(dtype).astype(F32))


@each_case
def test_add_sub_and_rsub_round_a_number_before_the_950(chip, dtype):
    x, n = values(dtype), taken(2.7183, dtype, is_older(chip))
    with ne.settings(chip=chip):
        for given in (to_torch(x), ne.tensor(x).npu()):
            check((given + 2.7183).cpu(), F32(x) + n, dtype)
            check((given - 2.7183).cpu(), F32(x) - n, dtype)
            check((2.7183 - given).cpu(), n - F32(x), dtype)
        check(ne.add(2.7183, x), F32(x) + n, dtype)
        check(to_torch(x).add_(2.7183), F32(x) + n, dtype)


def test_the_950_still_rounds_a_small_addend():
    with ne.settings(chip="950"):
        # 2**-13 + 1.4 * 2**-24 is nearer to the next float16, but the rounded addend makes a tie.
        assert (half(2.0**-13) + 1.4 * 2.0**-24).item() == 2.0**-13
        assert (half(-60000.0) + 70000).item() == 10000


@each_case
def test_mul_rounds_a_number_only_to_float16(chip, dtype):
    x, n = values(dtype), taken(0.7853, dtype, is_older(chip) and dtype is F16)
    with ne.settings(chip=chip):
        check(to_torch(x) * 0.7853, F32(x) * n, dtype)
        check((0.7853 * ne.tensor(x).npu()).cpu(), F32(x) * n, dtype)
        check(ne.mul(x, 0.7853), F32(x) * n, dtype)


@pytest.mark.parametrize(("chip", "dtype"), [*CASES, ("950", F32), ("910B", F32)])
def test_div_depends_on_the_type_of_the_number_and_on_the_layout(chip, dtype):
    x = values(dtype)
    by_float = F32(x) / taken(0.7853, dtype, is_older(chip) and dtype is F16)
    contiguous = F32(x) * (1 / F32(0.7853)) if chip == "950" else by_float
    by_int = F32(x) / taken(2051, dtype, is_older(chip))
    with ne.settings(chip=chip):
        check(to_torch(x) / 0.7853, contiguous, dtype)
        check(ne.div(x, 0.7853), contiguous, dtype)
        check(to_torch(x)[::2] / 0.7853, by_float[::2], dtype)
        check(to_torch(x) / 2051, by_int, dtype)
        check(ne.div(x, 2051), by_int, dtype)


def test_a_tensor_without_axes_is_a_number_only_on_the_host_and_on_the_right():
    x, scale = half(0.25), torch.tensor(65536.0)
    assert (x * scale).item() == (x * scale.double()).item() == math.inf
    assert (x * scale.npu()).item() == (scale * x).item() == 16384
    assert (ne.tensor(F16([0.25])).npu() * ne.tensor(65536.0).npu()).item() == 16384


@each_case
def test_alpha(chip, dtype):
    a, b, alpha = values(dtype), values(dtype, 1), 0.7853

    def product(is_stepwise):
        exact = taken(alpha, dtype, is_stepwise) * F32(b)
        return F32(exact.astype(dtype)) if is_stepwise else exact

    x, y, older = to_torch(a), to_torch(b), is_older(chip)
    with ne.settings(chip=chip):
        check(x.add(y, alpha=alpha), F32(a) + product(older and dtype is BF16), dtype)
        check(x.sub(y, alpha=alpha), F32(a) - product(False), dtype)
        check(torch.rsub(y, x, alpha=alpha), F32(a) - product(older), dtype)
        check(
            torch.rsub(y, 2.7183, alpha=alpha), taken(2.7183, dtype, older) - product(older), dtype
        )


@each_case
def test_pow_rounds_its_exponent_on_every_chip(chip, dtype):
    x = values(dtype)
    want = F32(np.float64(x) ** np.float64(taken(2.7183, dtype, chip != "gpu")))
    with ne.settings(chip=chip):
        check(to_torch(x) ** 2.7183, want, dtype)
        check(ne.pow(x, 2.7183), want, dtype)


@each_case
def test_addcmul_addcdiv_and_lerp_round_their_number_before_the_950(chip, dtype):
    arrays = [values(dtype, seed) for seed in range(3)]
    (a, b, c), (x, y, z) = map(F32, arrays), map(to_torch, arrays)
    n = taken(0.3927, dtype, is_older(chip))
    with ne.settings(chip=chip):
        check(x.addcmul(y, z, value=0.3927), a + n * b * c, dtype)
        check(x.addcdiv(y, z, value=0.3927), a + n * b / c, dtype)
        check(x.lerp(y, 0.3927), a + n * (b - a), dtype)


@pytest.mark.parametrize("chip", ["910B", "910A", "950"])
def test_masked_fill_checks_no_range(chip):
    with ne.settings(chip=chip):
        x, mask = half(1.0, 2.0), torch.tensor([True, False]).npu()
        assert x.masked_fill(mask, -1e9).tolist() == [-math.inf, 2]
        assert x.masked_fill(mask, torch.tensor(1e9)).tolist() == [math.inf, 2]
        assert x.masked_fill(mask, 65510).tolist() == [65504, 2]
        assert x.masked_fill_(mask, -1e9) is x
        assert x.tolist() == [-math.inf, 2]


def test_masked_fill_keeps_pytorchs_checks():
    x, mask = half(1.0, 2.0), torch.tensor([True, False]).npu()
    with pytest.raises(RuntimeError, match="boolean masks"):
        x.masked_fill(x, -1e9)
    with ne.settings(chip="gpu"), pytest.raises(RuntimeError, match="without overflow"):
        x.masked_fill(mask, -1e9)


@pytest.mark.parametrize("chip", ["910B", "950"])
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("number", [0.1, 1000.1, 1e-8, 1e5, 2049])
def test_only_gt_and_ge_compare_with_a_float_exactly(chip, dtype, number):
    with np.errstate(over="ignore", under="ignore"):
        x = F32([0, number, math.inf]).astype(dtype)
    wide = x.astype(np.float64)
    is_exact = chip == "910B" and isinstance(number, float) and abs(wide[1] - number) > 1.2e-7
    with ne.settings(chip=chip):
        for name in ("lt", "le", "eq", "ne", "gt", "ge"):
            bound = number if is_exact and name in ("gt", "ge") else wide[1]
            want = getattr(wide, f"__{name}__")(bound).tolist()
            assert getattr(to_torch(x), name)(number).tolist() == want, name
            assert getattr(ne.tensor(x).npu(), f"__{name}__")(number).tolist() == want, name


@pytest.mark.parametrize(("chip", "differs"), [("910B", True), ("950", False), ("gpu", False)])
def test_a_device_tensor_without_axes_joins_a_comparisons_promotion(chip, differs):
    with ne.settings(chip=chip):
        x, tenth = half(0.1), torch.tensor(0.1).npu()
        assert [(x < tenth).item(), (tenth > x).item(), (x != tenth).item()] == [differs] * 3
        if chip != "gpu":
            assert (ne.tensor(F16([0.1])).npu() < ne.tensor(0.1).npu()).item() == differs


@pytest.mark.parametrize(
    ("chip", "switch", "is_erf"),
    [
        ("910B", None, False),
        ("910B", "1", True),
        ("910A", "1", False),
        ("950", "0", True),
        ("gpu", None, True),
    ],
)
def test_gelu_heeds_approximate_on_the_950_and_in_compatible_mode(
    chip, switch, is_erf, monkeypatch
):
    if switch:
        monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", switch)
    exact = torch.tensor(-2.7, dtype=torch.float64, requires_grad=True)
    want = F.gelu(exact, approximate="none" if is_erf else "tanh")
    with ne.settings(chip=chip):
        x = torch.tensor(-2.7, device="npu", requires_grad=True)
        y = F.gelu(x)
        (slope,) = torch.autograd.grad(y, x)
    assert y.item() == pytest.approx(want.item(), rel=1e-5)
    assert slope.item() == pytest.approx(torch.autograd.grad(want, exact)[0].item(), rel=1e-5)


@pytest.mark.parametrize(("chip", "dtype"), [*CASES, ("910B", F32)])
def test_dropout_rounds_its_keep_probability(chip, dtype):
    a, dy = values(dtype), values(dtype, 1)

    def scaled(x, divides):
        return F32(x) / taken(0.9, dtype, True) if divides else F32(x) * F32(1 / 0.9)

    with ne.settings(chip=chip):
        x = to_torch(a).requires_grad_()
        y = F.dropout(x, 0.1)
        y.backward(to_torch(dy))
    kept = to_numpy(y) != 0
    check(y, scaled(a, is_older(chip)) * kept, dtype)
    check(x.grad, scaled(dy, chip != "gpu") * kept, dtype)


@each_case
def test_foreach(chip, dtype):
    arrays = [values(dtype, seed) for seed in range(3)]
    (a, b, c), (x, y, z) = map(F32, arrays), ([to_torch(array)] for array in arrays)
    one = taken(0.3927, dtype, dtype is F16 and is_older(chip))
    other = taken(0.3927, dtype, dtype is F16 and chip != "gpu")
    plain, loops = taken(0.3927, dtype, is_older(chip)), chip == "910A"
    with ne.settings(chip=chip):
        check(torch._foreach_add(x, 0.3927)[0], a + one, dtype)
        check(torch._foreach_mul(x, 0.3927)[0], a * one, dtype)
        check(torch.ops.aten._foreach_add.Scalar(x, 0.3927)[0], a + one, dtype)
        check(torch._foreach_addcmul(x, y, z, value=0.3927)[0], a + one * b * c, dtype)
        check(torch._foreach_div(x, [0.3927])[0], a / other, dtype)
        alpha = F32(0.3927) if loops else other
        check(torch._foreach_add(x, y, alpha=0.3927)[0], a + alpha * b, dtype)
        check(
            torch._foreach_lerp(x, y, 0.3927)[0], a + taken(0.3927, dtype, loops) * (b - a), dtype
        )
        torch._foreach_addcdiv_(x, y, z, [0.3927])
        check(x[0], a + plain * b / c, dtype)


def test_backward_passes_round_the_same_numbers():
    dy = values(F16)
    want = F32(dy) * taken(0.7853, F16, True)
    x = to_torch(dy).requires_grad_()
    (x * 0.7853).backward(to_torch(dy))
    check(x.grad, want, F16)
    check(jax.vjp(lambda x: ne.mul(x, 0.7853), dy)[1](dy)[0], want, F16)
    check(jax.jvp(lambda x: ne.mul(x, 0.7853), (dy,), (dy,))[1], want, F16)
    check(jax.vjp(lambda x: ne.div(x, 0.7853), dy)[1](dy)[0], F32(dy) / F32(F16(0.7853)), F16)


def test_a_traced_number_is_rounded_too():
    x = values(F16)
    want = F32(x) * taken(0.7853, F16, True)
    check(jax.jit(ne.mul)(x, 0.7853), want, F16)
    check(jax.vmap(ne.mul, (0, None))(x, 0.7853), want, F16)


def test_graphs_and_generated_kernels_keep_numbers_in_float32():
    assert torch.compile(lambda x: x * 65536.0)(half(0.25)).item() == 16384
    assert torch.compile(lambda x: x * 65536.0, backend="eager")(half(0.25)).item() == math.inf
    with ne.settings(execution="graph"):
        assert ne.mul(F16(0.25), 65536.0).item() == (half(0.25) * 65536.0).item() == 16384


def test_fused_optimisers_and_unscaling_keep_numbers_in_float32():
    a, g = values(BF16), values(BF16, 1)
    weight = torch.nn.Parameter(to_torch(a))
    weight.grad = to_torch(g)
    torch.optim.SGD([weight], lr=0.7853, fused=True).step()
    check(weight, F32(a) - F32(0.7853) * F32(g), BF16)
    gradients, found = [half(1024.0)], torch.zeros(1).npu()
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor(2.0**-26).npu())
    assert gradients[0].item() == 2.0**-16


def test_a_new_number_is_not_traced_again():
    x, traces = half(1.0), []

    def listen(event, *_, **__):
        traces.append(event)

    x * 0.3 + 0.7
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        x * 1e9 + 1e-9
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not traces


def test_explain_shows_the_rule():
    assert "first rounded" in repr(ne.explain("mul", "float16"))
    assert "numbers.mul" in [fact.key for fact in ne.explain("mul", "float16").facts]
    assert "kept in float32" in ne.explain("mul", "bfloat16").number
    assert "1.2e-7" in ne.explain("add", "float16", chip="950").number
    assert ne.explain("mul", "float16", execution="graph").number is None
