import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.cli import main
from tests.oracles import normal

X = normal(6, 6, dtype=np.float16)
FAST = {"op_precision_mode": {"Gelu": "high_performance"}}


@jax.named_scope("../<script>")
def model(x):
    return jnp.tanh(jax.nn.gelu(x @ x * 0.2 - 2))


def as_msprobe(name, task="statistics", **settings):
    with ne.msprobe_dump(name, task) as file:
        y = jax.value_and_grad(ne.emulate(lambda x: model(x).sum(), **settings))(X)
    return str(file), y


def as_report(name, **settings):
    ne.check_accuracy(model, X, **settings).save(name)


def as_archives(name, **settings):
    Path(name).mkdir()
    Path("dump.cfg").write_text(json.dumps({"dump": {"dump_path": name, "dump_op_switch": "on"}}))
    ne.npu.init_dump()
    ne.npu.set_dump("dump.cfg")
    ne.emulate(model, **settings)(X)
    ne.npu.finalize_dump()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (as_msprobe, as_msprobe),
        (as_report, as_report),
        (as_archives, as_archives),
        (as_report, as_archives),
    ],
)
def test_the_first_operator_that_diverges_is_named(ours, theirs, capsys):
    ours("fast", **FAST), ours("same"), theirs("golden")
    assert main(["diff", "same", "golden"]) == 0
    assert main(["diff", "fast", "golden"]) == 1
    assert re.search(
        r"The first is NPU.____script__Gelu_\w+.0.forward.output.0", capsys.readouterr().out
    )
    assert {path.name for path in Path().iterdir()} <= {"fast", "same", "golden", "dump.cfg"}


def mindspore_dump(name, values):
    folder = Path(name, "dump_tensor_data")
    folder.mkdir(parents=True)
    np.save(folder / "y.npy", np.float32(values))
    tensor = {"shape": [3], "Max": 0, "Min": 0, "Mean": 0, "Norm": 0, "data_name": "y.npy"}
    entry = {"output": [None, {"type": "int", "value": 1}, [tensor]]}
    Path(name, "dump.json").write_text(json.dumps({"data": {"Mint.add.0.forward": entry}}))


def test_the_metrics_are_msprobes(capsys):
    mindspore_dump("a", [3, 4.016, np.inf])
    mindspore_dump("b", [3, 4, np.inf])
    assert main(["diff", "a", "b", "--json", "--threshold", "0.001"]) == 1
    (row,) = json.loads(capsys.readouterr().out)["results"]
    cosine = (9 + 4 * 4.016) / 5 / np.hypot(3, 4.016)
    assert list(row["metrics"].values()) == pytest.approx(
        [cosine, 0.016, 0.016, 0.004, 2 / 3, 1], 1e-4
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ('{"data": {"x": 1}}', "damaged dump"),
        ('{"data": {}}', "no entry of the same"),
    ],
)
def test_bad_input_gives_one_message(content, message, capsys):
    Path("dump.json").write_text(content)
    assert main(["diff", "dump.json", "dump.json"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_msprobe_reads_our_dumps(task, capsys):
    command = Path(sys.executable).with_name("msprobe")
    if not command.exists():
        pytest.skip("It needs the msprobe extra.")
    (target, _), (golden, _) = as_msprobe("fast", task, **FAST), as_msprobe("golden", task)
    subprocess.run([command, "compare", "-tp", target, "-gp", golden, "-o", "out"], check=True)
    (result,) = Path("out").glob("compare_result*.csv")
    rows = {
        row["NPU Name"]: row for row in csv.DictReader(result.read_text("utf-8-sig").splitlines())
    }

    capsys.readouterr()
    assert main(["diff", target, golden, "--json"]) == 1
    ours = json.loads(capsys.readouterr().out)["results"]
    columns = ["Cosine", "EucDist", "MaxAbsErr"] if task == "tensor" else ["Max diff", "Mean diff"]
    assert any("backward" in row["name"] for row in ours)
    for row in ours:
        theirs = rows[row["name"]]
        is_scalar = task == "tensor" and theirs["NPU Tensor Shape"] == "[]"  # It has no cosine.
        for column in columns[2:] if is_scalar else columns:
            assert float(theirs[column]) == pytest.approx(
                row["metrics"][column], rel=5e-3, abs=1e-6
            )
