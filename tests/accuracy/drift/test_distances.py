"""The measures of `ne.drift`, and how it shows them."""

import math

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.accuracy.drift.distances import distance, token_changes

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("ours", "theirs", "error", "note"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2, ""),
        ([3e200, 5e200], [3e200, 4e200], 0.2, ""),
        ([1.0, NAN], [1.0, 2.0], INF, "Inf or NaN on the chip only"),
        ([1.0, 2.0], [1.0, INF], INF, "Inf or NaN on the other side only"),
        ([1.0, NAN], [2.0, NAN], 0.5, "Inf or NaN on both sides"),
        ([1.0, -INF], [2.0, -INF], 0.5, ""),
        (np.float16([1, -65504]), [2.0, np.finfo(float).min], 0.5, ""),
        ([0.0], [0.0], 0, ""),
        ([1e-9], [0.0], 1, "the other side has only zeros"),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.25, "integers differ"),
        ([], [], 0, ""),
    ],
)
def test_distance(ours, theirs, error, note):
    assert distance(np.asarray(ours), np.asarray(theirs)) == (pytest.approx(error), note)


def test_token_changes():
    ours, theirs = np.log([[0.4, 0.6], [0.5, 0.5]]), np.log([[0.9, 0.1], [0.5, 0.5]])
    divergence = 0.9 * math.log(0.9 / 0.4) + 0.1 * math.log(0.1 / 0.6)
    assert token_changes(ours + 7, theirs) == pytest.approx((0.5, divergence / 2))
    assert token_changes(np.array([[NAN, 0]]), np.array([[1.0, 0]])) == (1, INF)


def test_the_answer_leads_and_names_stay_text():
    names = {"a": 1e-7, "<b>": 1e-3, "c": 1e-7}
    modules = tuple(ne.ModuleDrift(name=name, error=1e-3, own=own) for name, own in names.items())
    drift = ne.Drift(chip="910B", against="A100", error=1e-3, noise=1e-7, modules=modules)
    assert repr(drift).splitlines()[:3] == [
        "910B against A100: the output differs by 1.0e-03.",
        "That is more than rounding explains: another order of summation, or one rounding of the "
        "result, gives only 1.0e-07.",
        "Look first at <b>.",
    ]
    assert "Look first at &lt;b&gt;." in drift._repr_html_()
