import csv
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu

H = np.float16


def start(saved_as=str, **config):
    Path("out").mkdir(exist_ok=True)
    text = json.dumps({"dump": {"dump_path": "out", **config}}, indent=2)
    Path("dump.json").write_bytes(saved_as(text).encode())
    npu.init_dump()
    npu.set_dump("dump.json")


def finish():
    """Each archive's description and arrays, in the order of execution."""
    npu.finalize_dump()
    archives = [dict(np.load(path)) for path in Path("out").glob("*/*/*.npz")]
    return sorted(
        ((json.loads(x.pop("about").item()), x) for x in archives),
        key=lambda pair: pair[0]["task_id"],
    )


@pytest.mark.parametrize(
    "saved_as", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")]
)
def test_tensors_from_jit_and_the_backward_pass(saved_as):
    compiled = jax.jit(jax.grad(lambda x: ne.log(x)))
    compiled(H(4))
    start(saved_as, dump_op_switch="on", dump_mode="all")
    with npu.device(1):
        compiled(H(4))
    records = {
        about["op_type"]: (about["backward"], {k: v.item() for k, v in arrays.items()})
        for about, arrays in finish()
    }
    assert records == {
        "Log": (False, {"input_0": 4, "output_0": H(np.log(4))}),
        "RealDiv": (True, {"input_0": 1, "input_1": 4, "output_0": 0.25}),
    }
    compiled(H(4))
    names = [path.relative_to("out").as_posix() for path in Path("out").rglob("*.npz")]
    assert len(names) == 2
    assert all(re.fullmatch(r"\d{14}/1/(\w+)\.\1\.\d\.0\.\d+\.npz", name) for name in names)


def test_statistics_at_chosen_steps():
    start(
        dump_op_switch="on",
        dump_data="stats",
        dump_stats=["Min", "Positive Inf"],
        dump_step="1|3-4",
    )
    for step in range(6):
        ne.neg(np.array([step, -np.inf], "bfloat16"))
        npu.next_dump_step()
    assert finish() == []
    with next(Path("out").rglob("statistic.csv")).open(newline="") as file:
        rows = [
            (r["version"], r["step"], r["dtype"], r["Min"], r["Positive Inf"])
            for r in csv.DictReader(file)
        ]
    assert rows == [("1", str(step), "bfloat16", f"-{step}.0", "1") for step in (1, 3, 4)]


@pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])
def test_the_overflow_dump_holds_only_the_culprit(overflow):
    start(dump_debug="on")
    with ne.settings(overflow=overflow):
        ne.exp(ne.add(H(6), H(6)))
    ((about, arrays),) = finish()
    assert (about["version"], about["op_type"], arrays["input_0"]) == (1, "Exp", 12)
    assert len(list(Path("out").rglob("Opdebug.Node_OpDebug.*"))) == 1


def test_layers_are_chosen_by_name_and_names_stay_text(tmp_path):
    hostile = "../../up/\0" + "x" * 300
    start(
        dump_level="op",
        dump_list=[{"model_name": "m", "layer": ["fc", hostile], "optype_blacklist": ["Abs"]}],
    )
    for name in ("fc", "other", hostile):
        with ne.node(name):
            ne.abs(ne.neg(1.0))
    assert [(about["op_type"], about["op_name"]) for about, _ in finish()] == [
        ("Neg", "fc"),
        ("Neg", hostile),
    ]
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.npz")} == {"out"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dump_path": "missing"}, "existing, writable"),
        ({"dump_mode": "both"}, "output, input, all"),
        ({"dump_op_switch": "on", "dump_debug": "on"}, "exclude one another"),
        ({"dump_stats": ["Max"]}, "needs"),
        ({"dump_data": "stats", "dump_stats": []}, "must list"),
        ({"dump_step": "5-3"}, "ascending"),
        ({"dump_list": [{"layer": []}]}, "not be empty"),
        ({"dump_list": [{"optype_blacklist": ["Exp"]}]}, "dump_level"),
        ({"dump_swich": "on"}, "not one of the keys"),
    ],
)
def test_a_bad_configuration(config, message):
    with pytest.raises(RuntimeError, match=f"{message}.*100009"):
        start(**config)
    ne.neg(1.0)
    assert finish() == []


def test_the_order_of_calls():
    Path("empty.json").write_text("{}")
    with pytest.raises(RuntimeError, match="100045"):
        npu.set_dump("empty.json")
    npu.init_dump()
    with pytest.raises(RuntimeError, match="100002"):
        npu.init_dump()
    with pytest.raises(AssertionError, match="does not exist"):
        npu.set_dump("none.json")
    npu.set_dump("empty.json")
    npu.finalize_dump()


def test_a_number_is_no_tensor_of_a_dump():
    start(dump_op_switch="on", dump_mode="all")
    jax.grad(lambda x: ne.leaky_relu(x, 0.25))(H(-4))
    assert [{k: v.item() for k, v in arrays.items()} for _, arrays in finish()] == [
        {"input_0": -4, "output_0": -1},
        {"input_0": -4, "input_1": 1, "output_0": 0.25},
    ]
