"""`torch_npu.profiler`."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch_npu import profiler

pytestmark = pytest.mark.filterwarnings("ignore:.*not a device's")


def events(path, phase):
    return [x for x in json.loads(Path(path).read_text())["traceEvents"] if x["ph"] == phase]


def names(path, phase):
    return [x["name"] for x in events(path, phase)]


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
def test_schedules_are_pytorchs():
    keys = ("wait", "active", "warmup", "repeat", "skip_first", "skip_first_wait")
    for counts in itertools.product((0, 2), (1, 3), (0, 1), (0, 2), (0, 3), (0, 1)):
        theirs = torch.profiler.schedule(**dict(zip(keys, counts, strict=True)))
        assert list(map(profiler.schedule(*counts), range(20))) == list(map(theirs, range(20)))
    with pytest.warns(UserWarning, match="active"):
        assert profiler.schedule(1, 0).active == 1


def test_each_cycle_gets_a_folder_with_its_own_steps():
    x = torch.ones(2).npu()
    with profiler.profile(
        schedule=profiler.schedule(wait=1, warmup=1, active=2),
        on_trace_ready=profiler.tensorboard_trace_handler("out", "w"),
    ) as recorder:
        recorder.add_metadata_json("sizes", "[1, 2]")
        for function in ["abs", "abs", "exp", "log", "abs", "abs", "sqrt"]:
            getattr(x, function)()
            recorder.step()
    first, second = sorted(Path("out").glob("w_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"))
    assert (names(first, "X"), names(second, "X")) == (["Exp", "Log"], ["Sqrt"])
    assert names(first, "b") == names(first, "e") == ["ProfilerStep#2", "ProfilerStep#3"]
    about = json.loads(first.read_text())["otherData"]
    assert about["sizes"] == [1, 2]
    assert "not a device's" in about["times"]


def test_options_add_lines_flops_and_memory():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4)).npu()
    with profiler.profile(with_stack=True, with_flops=True, profile_memory=True) as recorder:
        model(torch.ones(2, 8).npu())
    recorder.export_chrome_trace("new/trace.json")
    (product,) = events("new/trace.json", "X")
    assert product["args"]["flops"] == 2 * 2 * 8 * 4
    assert events("new/trace.json", "C")[0]["args"]["allocated"] >= 3 * 512
    recorder.export_stacks("stacks.txt")
    module, line, rest = Path("stacks.txt").read_text().split(";")
    assert (module, "test_profiler.py:" in line, rest.split()[0]) == ("0", True, "MatMul")


@pytest.mark.parametrize("choice", [{"mstx_domain_include": ["a"]}, {"mstx_domain_exclude": ["b"]}])
def test_activities_and_domains_choose_events(choice):
    config = profiler._ExperimentalConfig(mstx=True, **choice)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU], experimental_config=config
    ) as p:
        for domain in "ab":
            torch.npu.mstx.mark(domain, domain=domain)
        torch.ones(2).npu().exp()
    p.export_chrome_trace("trace.json")
    assert (names("trace.json", "i"), names("trace.json", "X")) == (["a"], [])


def test_analysis_can_wait(monkeypatch):
    monkeypatch.setenv("ASCEND_WORK_PATH", "work")
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(analyse_flag=False)):
        torch.ones(2).npu().exp()
    assert not list(Path().rglob("trace_view.json"))
    profiler.profiler.analyse("work/profiling_data")
    assert names(*Path().rglob("trace_view.json"), "X") == ["Exp"]


def test_an_error_still_ends_the_recording():
    ready = []
    with pytest.raises(KeyError), profiler.profile(on_trace_ready=ready.append) as recorder:
        raise KeyError
    assert ready == [recorder]
    with profiler.profile(), pytest.raises(RuntimeError, match="already"):
        profiler.profile().start()


def test_what_it_cannot_do_is_said():
    config = profiler._ExperimentalConfig(
        aic_metrics=profiler.AiCMetrics.PipeUtilization, export_type=[profiler.ExportType.Db]
    )
    with pytest.warns(UserWarning, match="aic_metrics, export_type=Db"):
        recorder = profiler.profile(experimental_config=config)
    with pytest.raises(RuntimeError, match="No step"):
        recorder.export_chrome_trace("trace.json")
    for call, message in (
        (recorder.step, "stopped"),
        (recorder.start, "not a device's"),
        (lambda: recorder.export_stacks("stacks.txt"), "with_stack"),
        (lambda: recorder.export_memory_timeline("memory.html"), "no memory timeline"),
        (profiler.dynamic_profile.step, "records nothing"),
    ):
        with pytest.warns(UserWarning, match=message):
            call()
    recorder.stop()
    assert not hasattr(recorder, "key_averages")
