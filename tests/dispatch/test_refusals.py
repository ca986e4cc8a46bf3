"""What a refusal does, whichever call it is about."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.dispatch.refusals import refuse
from npu_emu.state.store import current_context


def refuse_axes(problem="A device takes at most 8 axes."):
    refuse(current_context(), "Add", problem, "Merge some.", "refusals.rank")


def test_it_warns_at_the_users_line_and_fails_the_report():
    with ne.record() as report, pytest.warns(ne.RefusedOnDeviceWarning, match="Merge") as caught:
        ne.neg(np.float32(1)), refuse_axes()
    (row,) = report.failures
    assert (row.verdict, row.source) == ("refused", f"{caught[0].filename}:{caught[0].lineno}")
    assert caught[0].filename == __file__
    assert not report.passed


def test_each_line_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        refuse_axes(), refuse_axes()
    assert len(caught) == 1


def test_strict_raises_and_reference_profiles_refuse_nothing():
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match="Add on 910B"):
        refuse_axes()
    with ne.settings(strict=True, chip="A100"), ne.record() as report:
        refuse_axes()
    assert report.ops == []


@pytest.mark.filterwarnings("ignore::npu_emu.RefusedOnDeviceWarning")
def test_the_summary_lists_each_problem_once_and_the_file_keeps_them():
    with ne.record() as report:
        refuse_axes("One."), refuse_axes("Two."), refuse_axes("Two.")
    report.save("report.json")
    assert json.loads(Path("report.json").read_text())["version"] == 4
    summary = repr(ne.Report.load("report.json"))
    assert (summary.count("One. Merge some."), summary.count("Two. Merge some.")) == (1, 1)


def test_eager_operators_refuse_nine_axes_but_graphs_do_not():
    x = np.ones([1] * 9, np.float32)
    for call in (lambda: ne.add(x, 1), lambda: ne.cast(x, "float16"), lambda: ne.sum(x)):
        with pytest.warns(ne.RefusedOnDeviceWarning, match="has 9"):
            call()
    with ne.settings(strict=True):
        ne.add(x[0], 1), ne.emulate(lambda x: x + 1)(x)
    with ne.settings(strict=True, execution="graph"):
        ne.add(x, 1)
