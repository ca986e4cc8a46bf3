"""Operators that a device sends to its host, and who converts the dtype in a transfer."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from npu_emu.torch import HostFallbackWarning
from tests.torch.helpers import half

X = torch.tensor([[3.0, 0.1], [0.7, 4.0]])
WARNED = {
    "hypot": lambda x: torch.hypot(x.half() * 10000, x.T.half() * 10000),
    "hypot_": lambda x: x.clone().hypot_(x),
    "fmax out=": lambda x: torch.fmax(x, x.T, out=x.new_empty(0)),
    "copysign": lambda x: x.copysign(-1),
    "frexp": lambda x: x.frexp()[0],
    "lcm": lambda x: x.int().lcm(x.T.int()),
    "huber_loss": lambda x: F.huber_loss(x, x.T),
    "_int_mm": lambda x: torch._int_mm(x.char(), x.char()),
    "entr": torch.special.entr,
    "mode": lambda x: x.mode()[0],
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "nonzero_static": lambda x: x.nonzero_static(size=2),
    "inv": torch.linalg.inv,
    "det": torch.linalg.det,
    "solve": lambda x: torch.linalg.solve(x, x.T),
    "eigh": torch.linalg.eigvalsh,
    "matrix_exp": torch.matrix_exp,
}


def scattered(x, reduce="sum", **options):
    index = torch.tensor([[0, 0], [0, 1]]).to(x.device)
    return torch.scatter_reduce(x, 0, index, x, reduce, **options)


def is_on_devices_host(function, x):
    """Whether a device runs `function` on its host. If so, the result must be the CPU's."""
    with ne.record() as report:
        y = function(x.npu())
    if any(row.note for row in report.fallbacks):
        assert y.is_npu
        torch.testing.assert_close(y.cpu(), function(x), rtol=0, atol=0)
        assert "Run on the host, as on a device" in repr(report)
        assert "Not emulated" not in repr(report)
        return True
    return False


@pytest.mark.parametrize("name", WARNED)
@pytest.mark.parametrize("chip", ["910A", "910B", "950"])
def test_an_operator_without_a_kernel_warns_and_has_the_cpus_bits(name, chip):
    with ne.settings(chip=chip), pytest.warns(HostFallbackWarning, match="A device does the same"):
        assert is_on_devices_host(WARNED[name], X)


def test_the_host_takes_float64_and_runs_the_backward_operator():
    x = X.double().npu().requires_grad_()
    with ne.record() as report, pytest.warns(HostFallbackWarning):
        F.huber_loss(x, x.detach().T).backward()
    assert [row.operator for row in report.ops] == ["aten::huber_loss", "aten::huber_loss_backward"]


def test_a_draw_on_the_host_follows_the_devices_seed():
    def draw():
        torch.npu.manual_seed(3)
        with pytest.warns(HostFallbackWarning, match="cauchy"):
            return torch.empty(4, device="npu").cauchy_().tolist()

    assert draw() == draw()


@pytest.mark.parametrize("chip", ["910A", "910B"])
def test_fused_adam_is_the_cpus(chip):
    def step(x):
        w = x.clone().requires_grad_()
        w.grad = x.T.contiguous()
        torch.optim.Adam([w], lr=0.1, fused=True).step()
        return w.detach()

    with ne.settings(chip=chip), pytest.warns(HostFallbackWarning, match="_fused_adam_"):
        assert is_on_devices_host(step, X.half())


@pytest.mark.parametrize(
    ("function", "older", "on_950"),
    [
        (scattered, False, True),
        (lambda x: scattered(x, include_self=False), True, True),
        (lambda x: scattered(x.half()), True, True),
        (lambda x: scattered(x, "amax"), True, True),
        (lambda x: scattered(x, "mean", out=x.new_empty(0)), False, False),
        (lambda x: x.half().var(correction=0.5), True, True),
        (lambda x: x.var(correction=2.0), False, False),
    ],
)
def test_some_calls_go_to_the_host_silently(function, older, on_950, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    for chip, expected in (("910B", older), ("950", on_950), ("A100", False)):
        with ne.settings(chip=chip):
            assert is_on_devices_host(function, X) == expected


def test_the_switch_forbids_a_devices_fallbacks_but_not_the_emulators(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(ne.UnsupportedOnChip, match=r"lgamma.*TORCH_NPU_FALLBACK_CPU_DISABLE"):
        half(3).lgamma()
    with pytest.warns(HostFallbackWarning, match="not emulated"):
        assert not is_on_devices_host(lambda x: torch.linalg.qr(x).Q, X)


def test_a_reference_profile_sends_nothing_to_a_host():
    with ne.settings(chip="A100"), warnings.catch_warnings(action="error"):
        assert not is_on_devices_host(WARNED["huber_loss"], X)


LARGE = torch.tensor([1e6])
TRANSFERS = {
    "to the device": lambda flag: LARGE.to("npu", torch.float16, non_blocking=flag),
    "positionally": lambda flag: LARGE.to("npu", torch.float16, flag),
    "to the host": lambda flag: LARGE.npu().to("cpu", torch.float16, non_blocking=flag),
    "copy_ to the device": lambda flag: half(0).copy_(LARGE, non_blocking=flag),
    "copy_ to the host": lambda flag: torch.zeros(1).half().copy_(LARGE.npu(), flag),
}


@pytest.mark.parametrize("name", TRANSFERS)
def test_the_device_casts_in_a_non_blocking_copy(name):
    with ne.settings(chip="910A"):
        blocking = TRANSFERS[name](False)
        assert (blocking.item(), torch.npu.get_npu_overflow_flag()) == (math.inf, False)
        result = TRANSFERS[name](True)
        assert (result.item(), torch.npu.get_npu_overflow_flag()) == (np.finfo("f2").max, True)
    assert (result.device, result.dtype) == (blocking.device, blocking.dtype)


def test_a_non_blocking_copy_keeps_float64_and_needs_both_dtypes_on_the_chip():
    assert LARGE.to("npu", torch.float64, non_blocking=True).dtype == torch.float64
    with ne.settings(chip="910A"), pytest.warns(ne.RefusedOnDeviceWarning, match="bfloat16"):
        assert torch.ones(1).bfloat16().to("npu", torch.float16, non_blocking=True).item() == 1


@pytest.mark.filterwarnings("ignore::npu_emu.torch.HostFallbackWarning")
@pytest.mark.parametrize(
    "function", [lambda x: F.huber_loss(x, -x), lambda x: x.hypot(x), torch.Tensor.lgamma_]
)
def test_a_new_inf_on_the_host_fails_the_report(function):
    for value, verdict in ((6e4, "overflow"), (torch.inf, "fallback"), (2.0, "fallback")):
        x = torch.full((2,), value).half().npu()
        expected = function(x.cpu())
        with ne.settings(chip="910A"), ne.record() as report:  # Even this chip's host gives Inf.
            torch.testing.assert_close(function(x).cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert [row.verdict for row in report.ops if row.note] == [verdict]
