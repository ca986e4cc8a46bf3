import json
import subprocess
import sys

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.cli import main
from tests.oracles import cube, normal

A, B = normal(6, 40), normal(40, 5)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.savez(
        "b.npz", b=B, transposed=B.T, large=B * 1e6, nan=B * np.nan, column=np.ones((10**4, 1))
    )

    def run(line, status=0):
        assert main(line.split()) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.mark.slow
def test_compare_gives_every_chip_and_mode(command):
    report = json.loads(command("compare a.npy b.npz:transposed --transpose-b --json"))
    errors = {(row["chip"], row["mode"]): row["max_abs"] for row in report["results"]}
    refused = {(row["chip"], row["mode"]) for row in report["unsupported"]}
    exact = np.float64(A) @ np.float64(B)
    assert report["version"] == 1
    assert len(errors.keys() | refused) == 12 * 14
    assert errors["910B", "default"] == np.abs(cube.matmul(A, B, 4) - exact).max()
    assert (
        errors["910A", "default"]
        == np.abs(cube.matmul(np.float16(A), np.float16(B), 16) - exact).max()
    )
    assert ("910A", "allow_mix_precision_bf16") in refused


def test_compare_prints_a_table_and_draws_a_plot(command, tmp_path):
    table = command("compare a.npy b.npz:b --chip a2 --mode allow_hf32 --mode fp16 --plot bits.png")
    rows = [line.split()[:4] for line in table.splitlines() if line.startswith("910B")]
    assert rows == [
        ["910B", "allow_hf32", "hf32_11", "float32"],
        ["910B", "force_fp16", "float16", "float16"],
    ]
    assert (tmp_path / "bits.png").read_bytes().startswith(b"\x89PNG")


def test_json_stays_strict_when_errors_are_infinite(command):
    text = command("compare a.npy b.npz:large --chip 910B --mode default --dtype float16 --json")
    (row,) = json.loads(text, parse_constant=pytest.fail)["results"]
    assert row["max_abs"] == "inf"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare a.npy b.npz:nan", "Inf or NaN"),
        ("compare a.npy none.npy", "no such file"),
        ("compare a.npy b.npz:transposed", "--transpose-b"),
        ("compare b.npz:column b.npz:column --transpose-b", "too large"),
        ("compare a.npy b.npz:b --mode alow_hf32", "Did you mean 'allow_hf32'"),
        ("compare a.npy b.npz:b --chip 910A --dtype bfloat16", "no such type"),
        ("compare a.npy b.npz:b --plot bits.doc", "png"),
        ("explain Matmull", "Did you mean 'MatMul'"),
        ("explain Exp --keep-dtype none.cfg", "does not exist"),
    ],
)
def test_bad_input_gives_one_message(command, line, message):
    error = command(line, status=2)
    assert message in error
    assert error.count("\n") == 1


def test_explain(command):
    assert "may split K" in command("explain MatMul float16 --sizes 64 16384 64")
    assert (
        command("explain MatMul --chip 950 --allow-hf32")
        == f"{ne.explain('MatMul', chip='950', allow_hf32=True)}\n"
    )


def test_the_collective_order_has_a_flag(command):
    assert "in the rhd order" in command("explain HcclAllReduce --collective-order rhd")


def test_facts(command):
    facts = json.loads(command("facts --json"))
    assert {fact["grade"] for fact in facts} == {"observed", "documented", "source", "assumed"}
    assert all(fact["statement"] and fact["source"] for fact in facts)
    text = command("facts hf32 --grade assumed")
    assert "hf32.conv_ties (assumed)" in text
    assert "hf32.width" not in text


def test_it_runs_as_a_module():
    result = subprocess.run(
        [sys.executable, "-m", "npu_emu", "--version"], capture_output=True, text=True, check=True
    )
    assert result.stdout.startswith(f"npu-emu {ne.__version__}\nCube kernel: ")
