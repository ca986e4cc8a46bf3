"""A report's findings name what matters, and their remedies work."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.accuracy.against.record import Cause, Parting, RunComparison
from npu_emu.accuracy.memory.profile import Kind, MemoryProfile, Part, Place, Shortage
from npu_emu.accuracy.reports import ranks
from npu_emu.accuracy.reports.history.entries import History, Scale
from npu_emu.accuracy.reports.report import report_of, with_parting
from npu_emu.dispatch.observing.messages import ScaledStep
from npu_emu.state import dry
from npu_emu.state.rank import Rank
from tests.oracles import normal

STORED = Path(__file__).parent / "stored"
GIB = 1 << 30


def recorded(run, reference=False, **settings):
    with ne.settings(**settings), ne.record(reference=reference) as report:
        run()
    return report


def of_kind(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def summary(report):
    lines = repr(report).splitlines()
    return lines[: next(i for i, line in enumerate(lines) if line.startswith("node "))]


@pytest.fixture(scope="module")
def row():
    """Makes rows that are like that of a harmless Add in float16."""
    (add,) = recorded(lambda: ne.add(np.float16([1]), np.float16([1]))).ops
    return lambda **fields: dataclasses.replace(add, **fields)


def test_a_clean_run_prints_little(row):
    assert summary(ne.Report([row(error=0.0)])) == ["PASSED: 1 ok"]
    _, unmeasured = summary(ne.Report([row()]))
    assert "not measured" in unmeasured
    assert "--reference" in unmeasured


def test_alike_layers_are_one_finding_that_names_where_the_value_began(row):
    sums = [row(name=f"layers.{i}", headroom=9 if i < 11 else 1.43, runs=2) for i in range(30)]
    maker = row(name="layers.11.mlp.down", operator="MatMul", headroom=1.44, source="/a/net.py:7")
    report = ne.Report([*sums[:12], maker, *sums[12:]])
    (finding,) = of_kind(report, "headroom")
    assert (report.passed, report.findings[0], finding.severity) == (True, finding, "warning")
    assert (finding.place.module, len(finding.rows)) == ("layers.11.mlp.down", 20)
    assert "1.4 bits" in finding.message
    assert "net.py:7" in "".join(summary(report))
    assert max(map(len, summary(report))) <= 100 - len("npu-emu: ")


@pytest.mark.parametrize("mask", [-65504, -65504 / 2, -1e4])
def test_a_mask_is_no_false_alarm(mask):
    def masked():
        ne.add(ne.mul(np.float16([1]), np.float16([mask])), np.float16([40]))

    assert not of_kind(recorded(masked), "headroom")


def test_scaled_gradients_are_no_false_alarm(row):
    assert of_kind(ne.Report([row(backward=True, headroom=0.5)]), "headroom")
    assert not of_kind(ne.Report([row(backward=True, headroom=0.5, loss_scale=8.0)]), "headroom")


@pytest.mark.parametrize(("chip", "has_bfloat16"), [("910B", True), ("910A", False)])
def test_the_remedies_for_an_overflow_suit_the_chip(chip, has_bfloat16):
    def run(dtype):
        return recorded(lambda: ne.exp(np.array([12], dtype)), chip=chip)

    report = run("float16")
    first = report.findings[0]
    assert summary(report)[1] == first.message == f"First overflow: {report.first_overflow}"
    assert ("float32" in first.advice, "bfloat16" in first.advice) == (True, has_bfloat16)
    assert run("bfloat16" if has_bfloat16 else "float32").passed


@pytest.mark.parametrize(
    ("run", "reference", "wanted", "unwanted"),
    [
        (lambda: ne.pow(np.float16([100]), 3), True, "in float32", "epsilon"),
        (lambda: ne.pow(np.float16([100]), 3), False, "in float32", "clamp"),
        (lambda: ne.div(np.float16([1000]), np.float16([0.001])), True, "in float32", "epsilon"),
        (lambda: ne.div(np.float16([1]), np.float16([0])), True, "divisor is 0", "float32"),
        (lambda: ne.log(np.float16([0])), False, "operand is 0", "float32"),
        (lambda: ne.cast(np.float32([1000]), "int8"), True, "range of int8", "No format"),
    ],
)
def test_the_remedy_for_an_overflow_suits_its_cause(run, reference, wanted, unwanted):
    advice = recorded(run, reference).findings[0].advice
    assert wanted in advice
    assert unwanted not in advice


def test_a_run_with_a_reference_is_not_told_to_get_one():
    assert not recorded(lambda: ne.cast(np.float32([3]), "int8"), reference=True).findings


def test_a_shortage_that_ended_a_rank_is_worse_than_one_that_was_caught(row):
    def memory(rank, peak, was_caught):
        short = Shortage(Place(), 8 * GIB, peak, 64 * GIB, (), was_caught=was_caught)
        return MemoryProfile(0, rank, 64 * GIB, peak, peak, Place(), (), (), short)

    def finding(*profiles):
        report = report_of(ranks.Contents([row()], [], History(memory=profiles)))
        return of_kind(report, "memory")[0]

    caught, fatal = memory(0, 60 * GIB, True), memory(1, 58 * GIB, False)
    assert (finding(caught).severity, "caught" in finding(caught).message) == ("warning", True)
    assert (finding(caught, fatal).severity, finding(caught, fatal).place.rank) == ("error", 1)


A = normal(4, 16)


@pytest.mark.parametrize(
    ("run", "settings", "remedy"),
    [
        (lambda: ne.matmul(A, A.T), {"matmul_allow_hf32": True}, {"matmul_allow_hf32": False}),
        (
            lambda: ne.exp(A),
            {"precision_mode": "force_fp16"},
            {"precision_mode": "must_keep_origin_dtype"},
        ),
    ],
)
def test_the_remedy_for_a_lowering_works(run, settings, remedy):
    (finding,) = of_kind(recorded(run, **settings), "lowered")
    ((name, value),) = remedy.items()
    assert f"{name}={value!r}" in finding.advice
    assert not of_kind(recorded(run, **remedy), "lowered")


def test_no_setting_is_offered_where_the_cube_lacks_float32():
    (finding,) = of_kind(recorded(lambda: ne.matmul(A, A.T), chip="910A"), "lowered")
    assert "float32 as float16" in finding.message
    assert "only another chip" in finding.advice


def test_passing_cannot_hide_a_result_far_from_float64(row):
    errors = {"a": (3e-4, 3e-4), "b": (4e-4, 5e-4), "cancel": (1e-4, 0.2), "head": (2e-4, 0.21)}
    report = ne.Report([row(name=k, error=own, accumulated=x) for k, (own, x) in errors.items()])
    end, jump, own = report.findings
    assert report.passed
    assert [x.place.module for x in (end, jump, own)] == ["head", "cancel", "b"]
    assert [x.severity for x in (end, jump, own)] == ["warning", "warning", "note"]
    assert "2.1e-01" in end.message
    assert "magnifies" in jump.message


def test_a_report_keeps_each_set_of_settings_and_marks_the_changes():
    with ne.record(reference=False) as report:
        ne.exp(np.float16([12]))
        report.next_step()
        with ne.settings(chip="910A"), ne.node("named"):
            ne.exp(np.float16([12]))
    found = [(x.chip, x.changed, x.step) for x in report.settings]
    assert found == [("910B", (), 0), ("910A", ("chip",), 1)]
    report.save("report.json")
    again = ne.Report.load("report.json")
    assert (again.settings, again.headrooms) == (report.settings, report.headrooms)
    assert again.findings == report.findings


def test_the_history_of_a_long_run_is_bounded_and_keeps_its_extremes(row):
    report = ne.Report(every_run=False)
    for step in range(3000):
        report._ledger._chronicle.add_row(row(step=step, headroom=1.5 if step == 777 else 9))
        report._ledger.end_step(ScaledStep(1, 4.0 if step == 5 else 8.0, step % 1000 == 4))
    assert max(len(report.scales), len(report.headrooms)) <= 512
    assert [sum(x.steps for x in report.scales), sum(x.skipped for x in report.scales)] == [3000, 3]
    assert min(x.scale for x in report.scales) == 4
    (least,) = (x for x in report.headrooms if x.bits == 1.5)
    assert least.step <= 777 < least.step + least.steps
    assert "skipped 3 of 3,000 steps" in of_kind(report, "scaler")[0].message


def test_ranks_histories_survive_saving_and_merging(row):
    for rank in range(2):
        held = (Part(Kind.ACTIVATIONS, "mlp", 60 * GIB),)
        place = Place(3, "forward", "mlp", "train.py:9")
        short = Shortage(place, 8 * GIB, 60 * GIB, 64 * GIB, held) if rank else None
        memory = MemoryProfile(0, rank, 64 * GIB, 60 * GIB, 60 * GIB, place, held, (), short)
        history = History(scales=[Scale(0, 1, 8.0, 0, rank=rank)], memory=[memory])
        part = ranks.Part(Rank(rank, 2), "run", 1, (), [row(rank=rank)], history)
        report_of(ranks.Contents([], [part])).save(f"{rank}.json")
    report = ne.Report.merge("0.json", "1.json", "1.json")
    assert [x.rank for x in report.memory] == [x.rank for x in report.scales] == [0, 1]
    first = report.findings[0]
    assert (first.severity, first.place) == ("error", ("mlp", "train.py:9", 3, 1))
    assert "8.00 GiB" in first.message
    assert "checkpointing" in first.advice


def test_a_report_tells_where_two_runs_part(row):
    sudden = Parting(Cause.JUMP, 4, "fc", "It jumps.", "Look at fc.", "train.py:3")
    comparison = RunComparison("910B", "A100", "The runs part in fc.", sudden=sudden)
    with_parting(ne.Report([row()]), comparison).save("report.json")
    report = ne.Report.load("report.json")
    assert report.parting == comparison
    assert summary(report)[1:3] == ["The runs part in fc.", "  At train.py:3, step 4. Look at fc."]


def test_a_dry_run_claims_no_accuracy():
    with dry.dry_run():
        recorded(lambda: ne.add(np.float16([1]), np.float16([1]))).save("dry.json")
    assert json.loads(Path("dry.json").read_text())["version"] == 6
    assert ne.Report.load("dry.json").headline.startswith("DRY RUN")


def test_a_report_without_a_history_gets_its_findings():
    report = ne.Report.load(STORED / "report_v1.json")
    assert report.findings[0].rows[0] == report.first_overflow
    assert [x.chip for x in report.settings] == [report.ops[0].lowering.chip]


@pytest.mark.parametrize(
    ("history", "message"),
    [({"version": 2}, "Upgrade"), ({"version": 1}, "damaged"), (3, "damaged")],
)
def test_a_bad_history_is_refused(history, message):
    document = json.loads((STORED / "report_v1.json").read_text()) | {"history": history}
    Path("bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        ne.Report.load("bad.json")
