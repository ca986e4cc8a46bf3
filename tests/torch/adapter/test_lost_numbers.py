"""A Python number that overflows or vanishes as it is rounded: its range event, and its row."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import npu_emu as ne
from npu_emu.transform.graph import literals
from tests.torch.helpers import half

with_and_without_reference = pytest.mark.parametrize("reference", [True, False])


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_a_lost_number_is_one_range_event():
    with ne.range_events() as events:
        half(1.0, 2.0) / 70000
        ne.add(np.float16([1, 2]), 1e-8)
        ne.mul(np.float32([1, 2]), 1e39)
    assert events.by_operator == {"RealDiv": (1, 0, 0), "Add": (0, 0, 1), "Mul": (1, 0, 0)}


@with_and_without_reference
@pytest.mark.parametrize("chip", ["910B", "910A"])
def test_a_mask_made_by_multiplying_is_named(reference, chip):
    with ne.settings(chip=chip), ne.record(reference=reference) as report:
        line = next_line()
        bias = (1 - half(1.0, 0.0)) * -1e9
        (half(1.0, 2.0) + bias).softmax(0)
    row = report.first_overflow
    assert (row.operator, row.source) == ("Mul", line)
    assert "-1e+09 becomes -Inf in float16" in row.note
    assert "-65504" in repr(report)


@with_and_without_reference
@pytest.mark.parametrize(
    ("run", "verdict", "text"),
    [
        (lambda: half(35000.0) / 70000, "overflow", "70000 becomes Inf"),
        (lambda: ne.div(np.float16([35000]), 70000), "overflow", "70000 becomes Inf"),
        (lambda: half(1.0) + 1e-8, "underflow", "1e-08 becomes 0"),
        (lambda: half(1.0).float() / 1e39, "overflow", "1e+39 becomes Inf in float32"),
        (lambda: half(0.0) < 1e-8, "underflow", "1e-08 becomes 0"),
    ],
)
def test_a_loss_that_the_result_hides_fails(reference, run, verdict, text):
    with ne.record(reference=reference) as report:
        run()
    (row,) = report.failures
    assert row.verdict == verdict
    assert text in row.note


@with_and_without_reference
def test_a_comparison_or_fill_that_the_loss_leaves_unchanged_passes(reference):
    x = half(1.0, 2.0)
    with ne.record(reference=reference) as report:
        assert (x < 1e9).all()
        assert not (x < 1e-8).any()
        x.masked_fill(x > 5, -1e9).sum()
    assert report.passed
    assert not any(row.note for row in report.ops)


@with_and_without_reference
@pytest.mark.parametrize("fill", [torch.Tensor.masked_fill, torch.Tensor.masked_fill_])
def test_a_filled_mask_is_harmless_only_in_a_softmax(reference, fill):
    def report_on(use, mask):
        with ne.record(reference=reference) as report:
            x = half(1.0, 2.0).requires_grad_()
            use(fill(x * 2, torch.tensor(mask).npu(), -1e9)).backward()
        return report

    report = report_on(lambda x: x.softmax(0)[1], [True, False])
    assert report.passed
    assert "a softmax took it" in repr(report)
    assert "-1e+09" in report_on(torch.sum, [True, False]).first_overflow.note
    assert "-1e+09" in report_on(lambda x: x.softmax(0)[1], [True, True]).first_overflow.note


def test_a_filled_mask_raises_no_overflow_flag():
    with ne.settings(chip="910A"):
        half(1.0, 2.0).masked_fill(torch.tensor([True, False]).npu(), -1e9)
        assert not ne.npu.get_npu_overflow_flag()
        half(1.0) / 70000
        assert ne.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    ("chip", "foreach", "is_named"),
    [("910B", False, True), ("910B", True, True), ("950", False, True), ("950", True, False)],
)
def test_adams_epsilon_is_named_in_float16(chip, foreach, is_named):
    with ne.settings(chip=chip), ne.record(reference=False) as report:
        weight = torch.nn.Parameter(half(1.0, 2.0))
        weight.grad = half(1.0, 2.0)
        line = next_line()
        torch.optim.Adam([weight], foreach=foreach).step()
    named = [row.source for row in report.failures if "1e-08" in (row.note or "")]
    assert named == [line] * is_named


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B", "950"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast"])
def test_ordinary_training_raises_no_alarm(chip, foreach, mode):
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    layers = (torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(16, 2))
    with ne.settings(chip=chip), ne.record() as report:
        model = torch.nn.Sequential(*layers).to("npu", dtype)
        optimiser = torch.optim.AdamW(model.parameters(), foreach=foreach)
        scaler = torch.npu.amp.GradScaler(init_scale=1024.0, enabled=mode == "autocast")
        for _ in range(2):
            with torch.autocast("npu", enabled=mode == "autocast"):
                loss = (model(torch.randn(4, 8).to("npu", dtype)) * 0.3 - 0.7).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()
    assert report.passed, report


def test_a_note_survives_saving(tmp_path):
    with ne.record() as report:
        half(1.0) / 70000
    report.save(tmp_path / "report.json")
    assert ne.Report.load(tmp_path / "report.json").ops == report.ops


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x * 65536.0, "65536 becomes Inf"),
        (lambda x: x / 70000, "70000 becomes Inf"),
        (lambda x: x + 1e-8, "1e-08 becomes 0"),
        (jax.grad(lambda x: (x * 65536.0).sum()), "65536 becomes Inf"),
    ],
)
def test_emulate_names_a_number_that_jax_rounds(function, text):
    report = ne.check_accuracy(function, np.float16([0.25, 0.5]))
    assert text in report.failures[0].note


@pytest.mark.parametrize("fuse", [False, True])
def test_watching_changes_no_bits_of_emulate(fuse):
    with ne.range_events() as events:
        y = ne.emulate(lambda x: x * 65536.0 * 0.5, fuse=fuse)(np.float16([0.25]))
    assert (y.item(), events.overflow) == (np.inf, 1)


@pytest.mark.parametrize("bias", [-jnp.inf, -1e9])
def test_a_mask_still_passes_under_emulate(bias):
    def attend(x):
        return jax.nn.softmax(x + jnp.triu(jnp.ones_like(x) * bias, 1))

    assert ne.check_accuracy(attend, np.ones((2, 2), np.float16)).passed


def test_a_jax_that_hides_lost_numbers_gives_a_warning_only_for_a_report(monkeypatch):
    monkeypatch.setattr(literals, "_MODULE", "jax.moved_away")
    monkeypatch.setattr(literals, "_wrap_jax", literals._wrap_jax.__wrapped__)
    monkeypatch.setattr(literals, "is_lost", lambda *_: False)  # Disables any earlier wrapper.
    assert ne.emulate(lambda x: x * 2.0)(np.float16([1])).item() == 2
    with ne.record(), pytest.warns(RuntimeWarning, match="cannot see a Python number"):
        ne.emulate(lambda x: x * 2.0)(np.float16([1]))


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


FIRST_SET_TO = {
    "where": lambda x, n: torch.where(x > 1, x, n),
    "where, on the left": lambda x, n: torch.where(x < 2, n, x),
    "where, by keyword": lambda x, n: x.where(x > 1, other=n),
    "where, a CPU tensor": lambda x, n: torch.where(x > 1, x, torch.tensor(n)),
    "a mask": lambda x, n: assigned(x, x < 2, n),
    "a CPU mask": lambda x, n: assigned(x, torch.tensor([True, False, False]), n),
    "a slice": lambda x, n: assigned(x, slice(1), n),
    "an index": lambda x, n: assigned(x, 0, n),
}


@pytest.mark.parametrize("way", FIRST_SET_TO)
def test_a_mask_is_named_however_it_is_stored(way):
    store, x = FIRST_SET_TO[way], half(1.0, 2.0, 3.0)
    with ne.record() as report:
        y = store(x, -1e9)
        y.sum()
    assert y.tolist() == store(x, -1e9).tolist() == [-np.inf, 2, 3]
    assert "-1e+09 becomes -Inf in float16" in report.first_overflow.note
    with ne.record() as report:
        store(x, -1e9).softmax(0)
        store(x, -1e4).sum()
    assert report.passed, report


@pytest.mark.parametrize(
    "store",
    [
        *FIRST_SET_TO.values(),
        torch.Tensor.fill_,
        torch.full_like,
        lambda x, n: x.new_full((2,), n),
        lambda x, n: x.index_fill(0, torch.tensor([0]).npu(), n),
        lambda x, n: torch.nn.functional.pad(x, (1, 0), value=n),
        lambda x, n: torch.full((2,), n, dtype=x.dtype, device="npu"),
    ],
)
def test_a_stored_number_that_vanishes_is_named(store):
    with ne.record() as report:
        assert store(half(1.0, 2.0, 3.0), 1e-8)[0].item() == 0
    (row,) = report.failures
    assert (row.verdict, row.source.rpartition(":")[0]) == ("underflow", __file__)
    assert "1e-08 becomes 0" in row.note


def test_a_mask_that_where_never_takes_is_harmless():
    x = half(1.0, 2.0).requires_grad_()
    with ne.record() as report:
        torch.where(x > 0, x, -1e9).sum().backward()
    assert report.passed
    assert x.grad.tolist() == [1, 1]
