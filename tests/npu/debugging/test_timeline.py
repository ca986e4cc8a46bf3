import json
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.npu import SyncLaunchStream, mstx, profile


def test_a_trace_holds_marks_ranges_and_the_operators_inside_them():
    @mstx.mstx_range('a "step"', domain="train")
    def step():
        return jax.jit(lambda x: ne.relu(ne.matmul(x, x)))(np.ones((64, 64), np.float16))

    with profile("trace.json"):
        mstx().mark("begin")
        step()
        step()
        assert mstx.range_start("left open") > 0
    events = [
        e for e in json.loads(Path("trace.json").read_text())["traceEvents"] if e["ph"] != "M"
    ]
    one_step = [("b", 'a "step"'), ("X", "MatMul"), ("X", "Relu"), ("e", 'a "step"')]
    ordered = [(e["ph"], e["name"]) for e in sorted(events, key=lambda e: e["ts"])]
    assert ordered == [("i", "begin"), *one_step, *one_step, ("b", "left open"), ("e", "left open")]
    assert all({"pid", "tid", "cat"} <= e.keys() and e.get("dur", 1) > 0 for e in events)


def test_nothing_is_recorded_or_paid_for_outside_a_profile():
    with profile():
        pass
    assert mstx.range_start("idle") == 0
    assert not jax.make_jaxpr(ne.exp)(1.0).effects


@pytest.mark.parametrize(
    "arguments",
    [lambda: ("",), lambda: (3,), lambda: ("x", SyncLaunchStream()), lambda: ("x", None, 7)],
)
def test_bad_input_only_warns(arguments):
    with profile(), pytest.warns(UserWarning, match="Invalid input"):
        assert (
            mstx.mark(*arguments()),
            mstx.range_start(*arguments()),
            mstx.range_push(*arguments()),
        ) == (None, 0, -1)


def test_pushed_ranges_nest():
    assert [mstx.range_push("a"), mstx.range_push("b"), *(mstx.range_pop() for _ in range(3))] == [
        0,
        1,
        1,
        0,
        -1,
    ]
