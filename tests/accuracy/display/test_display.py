"""What `.plot()` draws, and what `.to_dataframe()` holds."""

import io
import math

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import npu_emu as ne
from npu_emu.accuracy.drift.results import ModuleDrift

HOSTILE = r"$\frac{$ _x"  # It is no valid formula, so drawing it as one would raise.


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="svg")


def points(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def texts(ax):
    """The labels on a plot, without the numbers that tie them to their points."""
    labels = (text.get_text() for text in ax.texts)
    return [label.split(": ", 1)[-1] for label in labels if not label.isdigit()]


def test_a_comparison_counts_errors_by_size(ax):
    comparison = ne.compare(np.float16([1, 1, 1 + 2**-10, 1 + 3 * 2**-10, np.nan]), [1.0] * 5)
    assert comparison.histogram == {"0": 2, "0.5": 0, "1": 1, "2": 0, "4": 1, "inf": 1}
    assert [bar.get_height() for bar in comparison.plot(ax).patches] == [2, 0, 1, 0, 1, 1]


def test_without_axes_it_makes_a_figure():
    axes = ne.compare([1.0], [1.0]).plot()
    assert axes.figure is pyplot.gcf()
    pyplot.close(axes.figure)


def recorded(**options):
    with ne.record(**options) as report:
        ne.add(np.float16([2047]), np.float16([2]))
        with ne.node(HOSTILE):
            ne.add(np.float16([65504]), np.float16([65504]))
    return report


def test_a_report_plots_errors(ax):
    drawn = points(recorded().plot(ax=ax))
    assert drawn == {"ok": [[0, pytest.approx(1 / 2049)]], "infinite": [[1, 1]]}
    assert ax.get_yscale() == "log"


def test_a_report_without_a_reference_plots_headroom(ax):
    with ne.settings(chip="910A"):
        report = recorded(reference=False)
    assert points(report.plot(ax=ax))["overflow"] == [[1, 0]]  # It saturated.
    assert texts(ax) == [HOSTILE, "Add"]
    with pytest.raises(ValueError, match="No row has its error measured"):
        report.plot("error")


def test_a_reports_frame():
    frame = recorded(reference=False).to_dataframe()
    shown = frame[["name", "verdict", "passed", "input", "overflow"]].values.tolist()
    assert shown == [["Add", "ok", True, "float16", 0], [HOSTILE, "overflow", False, "float16", 1]]
    assert frame.error.dtype == float
    assert list(ne.Report().to_dataframe().columns) == list(frame.columns)


def test_a_band_shows_every_stray_value(ax):
    samples = np.ones((8, 10_000), np.float32)
    output = samples[0].copy()
    output[[7, 9]] = 1.5, np.nan
    drawn = points(ne.RoundingBand(list(samples)).plot(output, ax))
    assert (drawn["outside"], drawn["infinite"]) == ([[7, 0.5]], [[9, 1]])
    assert ax.get_title("left").startswith("outside")


def test_a_drift(ax):
    modules = (
        ModuleDrift(name=HOSTILE, error=1e-3, own=1e-3),
        ModuleDrift(name="head", error=math.inf, own=math.inf),
    )
    drift = ne.Drift(chip="910B", against="A100", error=math.inf, noise=1e-6, modules=modules)
    drawn = points(drift.plot(ax))
    assert (drawn["own"][0], drawn["infinite"], texts(ax)) == (
        [0, 1e-3],
        [[1, 1]],
        ["head", HOSTILE],
    )
    assert drift.to_dataframe().own.tolist() == [1e-3, math.inf]
    with pytest.raises(ValueError, match="gradients=True"):
        drift.plot(gradients=True)


def test_a_sweep(ax):
    found = ne.sweep(jnp.square, np.float16([256]), chips=["910A", "910B"])
    assert [bar.get_width() for bar in found.plot(ax).patches] == [1 - 65504 / 65536, 0]
    assert texts(ax) == ["0.00049", "inf"]
    assert found.to_dataframe().overflows.tolist() == [1, 1]
