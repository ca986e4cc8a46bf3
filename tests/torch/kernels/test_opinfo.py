"""A seeded sample of both sweeps. `make opinfo` and `make overflows` run every operator."""

import random
import re
from pathlib import Path

import pytest
import torch

from npu_emu.torch.execution import cpu_fallback
from npu_emu.torch.kernels import data_movement
from npu_emu.torch.kernels.elementwise import pointwise

PAGE = (Path(__file__).parents[3] / "docs" / "pytorch_operators.md").read_text()
# Each kind of operator: words from its heading in the manual, and a pattern for its names.
KINDS = {
    "unary": ("through the dispatcher", r"a?(sin|cos|tan)h?|exp.?|log\w?\d+p?|r?sqrt"),
    "binary": ("through the dispatcher", r"add|sub|mul|div\..*|pow|m..imum|remainder"),
    "comparison": ("through the dispatcher", r"eq|ne|[lg][et]"),
    "reduction": ("through the dispatcher", r"(nan)?(sum|mean)|prod|am(ax|in)"),
    "scan": ("through the dispatcher", r"cum(sum|max|min)"),
    "product": ("through the dispatcher", r"(add|b)?m[mv]|v?dot"),
    "window": ("through the dispatcher", r".*\.(conv|avg_pool|max_pool)[12]d"),
    "normalisation": ("through the dispatcher", r"(log_)?softmax|.*\.(group|instance)_norm"),
    "loss": ("through the dispatcher", r".*\.(mse|l1|smooth_l1)_loss"),
    "indexed sum": ("through the dispatcher", r"(index|scatter)_add|index_put|put"),
    "joining": ("only move", r"cat|.?stack"),
    "copying into": ("only move", r".*_scatter"),
    "constant": ("only move", r"(zeros|ones|full)(_like)?|l..space"),
    "view": ("Views", r".*"),
    "random": ("random numbers", r"bernoulli|cauchy|exponential|log_normal|uniform"),
    "fallback": ("fall back", r"fft\.i?fft2?"),
    "refused": ("refused", r"to_sparse|linalg.*"),
}


def section(words):
    return re.search(rf"## .*{words}.*\n\n```\n([^`]*)```", PAGE)


def drawn(kind):
    words, pattern = KINDS[kind]
    names = [name for name in section(words)[1].split() if re.fullmatch(pattern, name)]
    return random.Random(kind).choice(names)


@pytest.fixture
def opinfo():
    from tests.torch.kernels import opinfo  # It takes seconds to import.

    return opinfo


@pytest.fixture
def overflows():
    from tests.torch.kernels import overflows

    return overflows


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_does_what_the_manual_says(opinfo, kind):
    name = drawn(kind)
    listed = next(outcome for outcome, names in opinfo.listed(PAGE).items() if name in names)
    outcome, reason = opinfo.check(name, samples=2)
    # With fewer samples than the manual had, less may be computed.
    assert outcome == listed or (listed, outcome) == ("computed", "moved"), f"{name}: {reason}"


@pytest.mark.parametrize("kind", KINDS)
def test_no_overflow_escapes(overflows, kind):
    name = drawn(kind)
    counts, faults = overflows.check(name, samples=1)
    assert counts.total() > counts["invalid"], name
    assert not faults, name


def test_the_sweeps_count_a_devices_detours_apart(opinfo, overflows):
    assert opinfo.check("hypot", samples=1)[0] == "host"
    assert overflows.check("hypot", 1) == ({"host": 1}, [])
    x = torch.ones(2, 2, dtype=torch.int16).npu()
    with opinfo.detours() as taken:
        (x + x) @ x
    assert set(taken) == {"ai_cpu", "warned"}


def test_the_sweep_finds_a_conversion_on_the_host(overflows, monkeypatch):
    monkeypatch.setattr(data_movement, "converted", lambda x, dtype: x.to(dtype))
    faults = overflows.check("slice_scatter", 1, ["float16", "float16 and float32"])[1]
    assert faults == ["float16 and float32: gives an Inf or NaN"]


def test_the_sweep_finds_an_overflow_without_the_flag(overflows, monkeypatch):
    def quietly_saturated(function, *operands):
        return torch.mul(*operands).nan_to_num()

    monkeypatch.setattr(pointwise, "launch_or_defer", quietly_saturated)
    faults = overflows.check("mul", 1, ["float16", "tiny float16"])[1]
    assert faults == ["float16: overflows without raising the flag"]


def test_a_wrong_fallback_differs(opinfo, monkeypatch):
    run = cpu_fallback.run
    monkeypatch.setattr(cpu_fallback, "run", lambda *call: run(*call) * 2)
    assert opinfo.check("special.airy_ai", samples=2)[0] == "differs"


def test_a_result_in_float64_differs(opinfo, monkeypatch):
    launch = pointwise.launch_or_defer
    monkeypatch.setattr(pointwise, "launch_or_defer", lambda *call: launch(*call).double())
    outcome, reason = opinfo.check("eq", samples=2)
    assert (outcome, "float64" in reason) == ("differs", True)
