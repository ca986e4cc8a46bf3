"""Pickles name classes by their modules, so files that users have must find them after a move."""

import pickle
from pathlib import Path

import npu_emu as ne
from npu_emu import asc


def test_old_results_load():
    found = pickle.loads(Path(__file__).with_name("old_results.pickle").read_bytes())
    assert ne.Report(found["rows"]).first_overflow.name == "Exp"
    assert found["comparison"].max_abs == 0.5
    assert 3.0 in found["band"]
    assert found["tuning"] == ne.Tuning(("head",), {}, 1)
    assert (found["lowering"].operator, found["lowering"].input.name) == ("MatMul", "float16")
    assert found["stream"] == ne.npu.default_stream(1)
    assert found["function"] is ne.softmax
    assert found["params"] == asc.DataCopyParams(2, 3)
    assert found["number"] / 2 == 3


def test_a_kernel_type_is_found_where_it_is_exported():
    kind = asc.runtime.config.KernelType.AIC_ONLY
    assert pickle.loads(pickle.dumps(kind)) is kind
