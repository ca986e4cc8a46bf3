"""Deep nesting in any file that we read gives one message."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.accuracy.regression.baselines import Baseline
from npu_emu.cli import main

# The first is parsed, and would overflow whatever walks it. The second overflows the parser.
DEPTHS = [700, 200_000]


def nested(depth):
    return "[" * depth + "]" * depth


def npy(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


def assert_one_message(command, words, capsys):
    assert main(command.split()) == 2
    error = capsys.readouterr().err
    assert words in error
    assert error.count("\n") == 1
    assert len(error) < 300


@pytest.mark.parametrize("depth", DEPTHS)
def test_json_in_the_command(depth, capsys):
    Path("x.json").write_text(f'{{"data": {{"entry": {nested(depth)}}}}}')
    assert_one_message("explain MatMul --modify-mixlist x.json", "x.json is nested", capsys)
    assert_one_message("diff x.json x.json", "x.json is nested", capsys)
    header = f'{{"w": {{"dtype": {nested(depth)}, "shape": [], "data_offsets": [0, 0]}}}}'.encode()
    Path("x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert_one_message("compare x.safetensors x.safetensors", "damaged", capsys)
    np.savez("dumped.npz", about=nested(depth))
    assert_one_message("diff . .", "damaged", capsys)


@pytest.mark.parametrize("depth", DEPTHS)
def test_json_in_the_library(depth):
    Path("x.json").write_text(nested(depth))
    with pytest.raises(ValueError, match=r"x\.json is n"):
        ne.Report.load("x.json")
    ne.npu.init_dump()
    with pytest.raises(RuntimeError, match=r"x\.json: it is nested"):
        ne.npu.set_dump("x.json")
    Baseline(Path(), "test", update=True)(1.0)
    np.savez(next(Path().glob("*.npz")), about=nested(depth))
    with pytest.raises(AssertionError, match="is damaged"):
        Baseline(Path(), "test", update=False)(1.0)


@pytest.mark.parametrize("shape", [nested(4000), "-" * 9000 + "1", "1" + "+1" * 4500], ids=len)
def test_a_header_of_numpys(shape, capsys):
    Path("dump_tensor_data").mkdir()
    Path("dump_tensor_data/x.npy").write_bytes(npy(shape))
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("about.npy", npy(shape))
    assert_one_message("compare dump_tensor_data/x.npy x.npz", "no whole .npy header", capsys)
    assert_one_message("compare x.npz x.npz", "no whole .npy header", capsys)
    assert_one_message("diff . .", "damaged", capsys)
    Path("dump.json").write_text(json.dumps({"data": {"x": {"data_name": "x.npy"}}}))
    assert_one_message("diff . .", "is not a tensor", capsys)
