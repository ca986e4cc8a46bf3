"""`assert_close`, and the plugin in a project of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import normal

ONES = np.ones(1000)


def off(error, count=1000, dtype=np.float32):
    return (ONES + error * (np.arange(1000) < count)).astype(dtype)


@pytest.mark.parametrize(
    ("options", "passing", "failing"),
    [
        ({}, off(1e-5), off(1.3e-5, 1)),
        ({}, off(1e-3, dtype=np.float16), off(2e-3, 1, np.float16)),
        ({}, off(1.5e-2, dtype="bfloat16"), off(2.4e-2, 1, "bfloat16")),
        ({}, off(0, dtype=np.int32), off(1, 1, np.int32)),
        ({}, off(0), np.where(np.arange(1000), 1, np.nan)),
        ({"rtol": 0.1, "atol": 0}, off(0.09), off(0.11)),
        ({"format": "hf32"}, off(1e-3), off(3e-3)),
        ({"standard": "ecosystem"}, off(1e-3, 100), off(1e-3, 200)),
        ({"standard": "ecosystem"}, off(1e-3, 1), off(2e-3, 1)),
        ({"standard": "mixed"}, off(5e-3, 10), off(5e-3, 11)),
        ({"standard": "mixed"}, off(9e-3, 1), off(2e-2, 1)),
        ({"standard": "ulp"}, off(1, 49), off(1, 50)),
        ({"standard": "ulp"}, off(1e-3, dtype=np.float16), off(2e-3, 1, np.float16)),
    ],
)
def test_each_limit(options, passing, failing):
    ne.testing.assert_close(passing, ONES, **options)
    with pytest.raises(AssertionError):
        ne.testing.assert_close(failing, ONES, **options)


def test_a_lowered_matmul_is_close_in_its_format_only():
    a, b = normal(20, 300), normal(300, 20)
    y, exact = ne.matmul(a, b, allow_hf32=True), a.astype(np.float64) @ b
    ne.testing.assert_close({"y": y}, {"y": exact}, format="hf32")
    with pytest.raises(AssertionError, match=r"\['y'\]: .* values are beyond"):
        ne.testing.assert_close({"y": y}, {"y": exact})
    with pytest.raises(AssertionError, match="2 of 3"):
        ne.testing.assert_close([-1e9, 500, 7], [-1e9, 1, 2], format="float16")
    with pytest.raises(AssertionError, match="the shape is"):
        ne.testing.assert_close(y[:1], y)


PROJECT = """
import numpy as np, pytest, npu_emu as ne

@pytest.mark.npu(chip=["910A", "A2"], overflow=["saturation", "inf_nan"])
def test_exp(npu_baseline):
    npu_baseline({"y": ne.exp(np.float16([1, %s]))})

@pytest.mark.npu(chip="910A")
def test_bfloat16():
    ne.cast(1.0, "bfloat16")

def test_leaves_a_mess():
    ne.configure(chip="910A")
    ne.exp(np.float16(12))

def test_finds_none():
    assert ne.current_settings().chip == "910B"
    with ne.settings(chip="910A"):
        assert not ne.npu.get_npu_overflow_flag()
"""


def run_pytest(*arguments):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-rs", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_life_of_a_baseline():
    Path("test_model.py").write_text(PROJECT % 12)
    missing = run_pytest()
    assert "3 failed, 2 passed, 2 skipped" in missing
    for words in ("There is no baseline", "--npu-update", "no inf_nan mode", "bfloat16 on 910A"):
        assert words in missing
    assert "5 passed, 2 skipped" in run_pytest("--npu-update", "-n", "2")

    files = sorted(Path("npu_baselines/test_model").iterdir())
    assert [path.name[:13] for path in files] == ["test_exp-910A", *["test_exp-910B"] * 2]
    files[0].write_bytes(files[0].read_bytes()[:-30])
    Path("test_model.py").write_text(PROJECT.replace("A2", "910B") % 13 + "\n")
    later = run_pytest()  # 910B's results are the same, for both saturate or overflow.
    assert "1 failed, 4 passed" in later
    assert "is damaged" in later


REFUSALS = """
import os, pytest, npu_emu as ne

LATER = "LATER" in os.environ

def values(refused=LATER):
    return ne.cast(1.0, "bfloat16" if refused else "float16")

@pytest.fixture
def prepared():
    return values()

@pytest.fixture
def wide():
    return values(refused=True)

@pytest.mark.npu(chip="910A")
class TestOnce:
    def test_named(self, npu_baseline):
        with ne.settings(accumulate="host"):
            npu_baseline(values(), name="logits")

    def test_fixture(self, prepared, npu_baseline):
        npu_baseline(prepared)

    def test_after_the_baseline(self, npu_baseline):
        npu_baseline(1.0)
        values()

    @pytest.mark.npu(overflow="inf_nan" if LATER else "saturation")
    def test_marker(self, npu_baseline):
        npu_baseline(1.0)

    @pytest.mark.parametrize("never", [False, True])
    def test_parameter(self, npu_baseline, never):
        npu_baseline(1.0)
        values(never or LATER)

@pytest.mark.npu(chip=["910A", "A2"], overflow=["saturation", "inf_nan"])
def test_never(npu_baseline):
    npu_baseline(1.0)

@pytest.mark.npu(chip=["310P", "910B"])
def test_never_in_a_fixture(wide, npu_baseline):
    npu_baseline(wide)
"""


@pytest.mark.slow
def test_a_test_that_has_a_baseline_does_not_skip(monkeypatch):
    Path("test_model.py").write_text(REFUSALS)
    assert "9 passed, 3 skipped" in run_pytest("--npu-update")
    files = set(Path().rglob("*.npz"))
    monkeypatch.setenv("LATER", "1")
    for flags in ([], ["--npu-update"]):
        later = run_pytest("--tb=line", "-rfE", *flags)
        assert "3 failed, 4 passed, 3 skipped, 2 errors" in later
        assert "has a baseline, but can no longer run" in later
        assert set(Path().rglob("*.npz")) == files


def test_the_collective_order_names_a_baseline_only_when_set(tmp_path):
    from npu_emu.accuracy.regression.baselines import Baseline

    baseline = Baseline(tmp_path, "test_x", True)
    for order in (None, "mesh", "ring"):
        with ne.settings(collective_order=order):
            baseline(1.0)
    stored = [str(np.load(path)["about"]) for path in tmp_path.glob("*.npz")]
    assert sorted("collective_order" in about for about in stored) == [False, True, True]


def test_which_baselines_a_combination_has(tmp_path):
    from npu_emu.accuracy.regression.baselines import Baseline

    def chips_of_files(combination, *others, test="test_x"):
        found = Baseline(tmp_path, test, False).stored_for(combination, [combination, *others])
        return [path.name.split("-")[-2] for path in found]

    stored = {"chip": "a2", "precision_mode": "force_fp16"}
    with ne.settings(**stored, matmul_allow_hf32=True):
        Baseline(tmp_path, "test_x", True)(1.0, name="logits")
    refused = stored | {"precision_mode": "cube_hif8"}
    assert chips_of_files(stored | {"precision_mode": "fp16"}, refused) == ["910B"]
    assert chips_of_files(refused, stored) == []
    assert chips_of_files(refused) == ["910B"]
    assert chips_of_files(stored | {"chip": "910A"}) == []
    assert chips_of_files(stored, test="test_x-logits") == []
    next(tmp_path.iterdir()).write_text("damaged")
    assert chips_of_files(stored) == ["910B"]


def test_a_changed_result_fails_unless_within_a_given_tolerance(tmp_path):
    from npu_emu.accuracy.regression.baselines import Baseline

    def baseline(update=False):
        return Baseline(tmp_path, "../test[<b>]", update)

    baseline(update=True)(np.float32([0.0, 1]))
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(
        AssertionError, match=f"(?s)bits of 1 of 2 .*npu-emu {ne.__version__} wrote"
    ):
        baseline()(np.float32([-0.0, 1]))
    baseline()(np.float32([0, 1.01]), rtol=0.1)
    with ne.settings(matmul_allow_hf32=True), pytest.raises(AssertionError, match="no baseline"):
        baseline()(np.float32([0.0, 1]))


def test_the_plugin_imports_no_jax_where_it_is_not_used():
    Path("test_other.py").write_text(
        "from sys import modules\n"
        "def test(): assert 'npu_emu_pytest' in modules and 'jax' not in modules"
    )
    assert "1 passed" in run_pytest("-p", "no:jaxtyping")
