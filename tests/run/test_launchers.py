"""`npu-emu run` with several ranks. A launch takes many seconds, so each test shows much."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import npu_emu as ne
from npu_emu.cli import main
from npu_emu.run import launchers

pytest.importorskip("torch")

PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist
import npu_emu as ne

def start(**how):
    dist.init_process_group("hccl", **how)
    torch.npu.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    with open(f"pid{dist.get_rank()}", "w") as file:
        file.write(str(os.getpid()))
    return dist.get_rank()

def step(name, x):
    with ne.node(name):
        y = torch.tensor([x], dtype=torch.float16).npu().exp()
    dist.all_reduce(y)
    return y
"""


def launch(script, words, **variables):
    Path("script.py").write_text(PRELUDE + textwrap.dedent(script))
    inherited = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "PJRT_NPROC")}
    Path("tmp").mkdir(exist_ok=True)
    own = {"PATH": "/usr/bin:/bin", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": os.path.abspath("tmp")}
    command = [sys.executable, "-m", "npu_emu", *words.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=inherited | own | variables, **pipes)


def ended(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(script, words, **variables):
    done = ended(launch(script, f"run {words}", **variables))
    assert_nothing_is_left()
    return done


def assert_nothing_is_left():
    assert not list(Path("tmp").glob("npu-emu-*"))
    for file in Path().glob("pid*"):
        status = Path("/proc", file.read_text(), "stat")
        assert not status.exists() or ") Z " in status.read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def failures(path):
    return [(x.rank, x.name.partition("/")[0], x.verdict) for x in ne.Report.load(path).failures]


@pytest.mark.slow
def test_ranks_give_one_report_that_blames_the_cause():
    script = """
        rank = start()
        for _ in range(5 * rank):  # By its count of operators, rank 1 overflows last.
            torch.ones(1).npu().sin()
        y = step("planted", 20.0 if rank else 1.0)
        with ne.node("spread"):
            y * 0
        if not os.fork():  # A rank's child is no rank.
            os._exit(0)
        os.wait()
        print(sys.argv[1:], torch.get_num_threads(), os.environ["PJRT_NPROC"] + "\\n", end="")
    """
    done = run(script, "--report r.json --fail-on-verdict --nproc 2 script.py --r -m 1")
    assert done.returncode == 1, done.stderr
    share = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert done.stdout.count("['--r', '-m', '1']") == done.stdout.count(f"{share}\n") == 2
    assert done.stderr.count("FAILED") == 1
    assert "First overflow: planted (Exp) on rank 1" in done.stderr.replace("/Exp", " (Exp)")
    assert failures("r.json") == [(1, "planted", "overflow"), (0, "spread", "overflow")]
    assert list(map(str, Path().glob("r*.json"))) == ["r.json"]


@pytest.mark.slow
def test_two_nodes_give_the_bits_of_one_and_share_a_path():
    script = """
        def work(rank, **how):
            start(rank=rank, **how)
            x = torch.randn(999, generator=torch.Generator().manual_seed(rank)).half().npu()
            dist.all_reduce(x)
            x.cpu().numpy().tofile(f"{sys.argv[1]}{rank}")
            step("sound", 10.2)  # Only the sum of three passes 65504.

        if "RANK" in os.environ:
            work(int(os.environ["RANK"]))
        else:  # Forks save each rank the time of its imports.
            store = f"file://{os.getcwd()}/store"
            forked = lambda rank: work(rank, init_method=store, world_size=3)
            torch.multiprocessing.start_processes(forked, nprocs=3, start_method="fork")
    """
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    nodes = [
        launch(script, f"run --report r.json torchrun {flags} {own} script.py two")
        for own in ("--node-rank 0 --nproc-per-node 2", "--node-rank 1 --nproc-per-node 1")
    ]
    first, second = map(ended, nodes)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "other ranks, 0-1, report" in second.stderr
    blamed = [(rank, "HcclAllReduce", "overflow") for rank in range(3)]
    assert failures("r.json") == blamed
    assert (failures("r.ranks0-1.json"), failures("r.ranks2.json")) == (blamed[:2], blamed[2:])

    one = run(script, "--report one.json script.py one")
    assert one.returncode == 0, one.stderr
    sums = [Path(f"{name}{rank}").read_bytes() for name in ("one", "two") for rank in range(3)]
    assert len(set(sums)) == 1
    merged = ne.Report.merge("r.ranks2.json", "r.ranks0-1.json")
    assert merged.ops == ne.Report.load("one.json").ops


@pytest.mark.slow
def test_a_killed_rank_never_passes_and_a_restart_overwrites_nothing():
    script = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = f"file://{os.getcwd()}/store{attempt}"
        rank = start(init_method=store, rank=int(os.environ["RANK"]), world_size=2)
        step(f"attempt{attempt}", 1.0)
        if rank and attempt == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank:
            dist.destroy_process_group()
            raise ValueError("Its own message.")
        step("never", 1.0)
    """
    flags = "--nproc-per-node=auto --max-restarts 1"
    words = f"--report r.json -m torch.distributed.run {flags} script.py"
    done = run(script, words, NPU_EMU_DEVICE_COUNT="2")
    assert done.returncode == 1
    assert done.stderr.endswith("ValueError: Its own message.\n"), done.stderr
    assert "npu-emu: error: rank 1 raised an exception" in done.stderr
    assert not any(x in done.stderr for x in ("PASSED", "by peer", "ChildFailedError"))
    assert failures("r.json") == [(1, "Rank", "incomplete")]
    ran = {(x.rank, x.name.partition("/")[0]) for x in ne.Report.load("r.json").ops}
    assert ran >= {(0, "attempt0"), (0, "attempt1"), (1, "attempt1")}


@pytest.mark.slow
def test_spawned_ranks_give_one_report_and_name_an_exit():
    script = """
        def work(rank):
            torch.ones(1).npu(rank).cos()
            start(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            step("planted", 20.0 if rank else 1.0)
            if rank:
                sys.exit(3)
            step("never", 1.0)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    done = run(script, "--report r.json python -u script.py")
    assert done.returncode == 1
    assert done.stderr.endswith("npu-emu: error: rank 1 exited with status 3.\n"), done.stderr
    assert failures("r.json") == [(1, "planted", "overflow")]
    assert [x.rank for x in ne.Report.load("r.json").ops if x.operator == "Cos"] == [0, 1]
    assert list(map(str, Path().glob("r*.json"))) == ["r.json"]


@pytest.mark.slow
def test_accelerate_is_stopped_with_its_ranks():
    pytest.importorskip("accelerate")
    script = """
        step("early", float(start()))
        open(f"ready{dist.get_rank()}", "w").close()
        time.sleep(250)
    """
    flags = f"--multi_gpu --num_processes 2 --main_process_port {free_port()}"
    words = f"run --report r.json accelerate launch {flags} script.py"
    process = launch(script, words, HF_HOME=os.getcwd())
    while process.poll() is None and len(list(Path().glob("ready*"))) < 2:
        time.sleep(0.1)
    process.terminate()
    done = ended(process)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert_nothing_is_left()
    assert {row["rank"] for row in json.loads(Path("r.json").read_text())["ops"]} == {0, 1}
    assert done.stderr.count("PASSED") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nproc 0 script.py", "at least 1"),
        ("--nproc 2 other.py", "no such script"),
        ("--nproc 2 torchrun script.py", "no launcher"),
        ("--nproc 3 script.py", "a device for each rank"),
        ("python -u", "Give python a script"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(words, message, capsys, monkeypatch):
    Path("script.py").touch()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1")
    assert main(["run", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_file_with_a_commands_name_is_still_a_script():
    Path("accelerate").mkdir()  # Such as a checkout, which Python cannot run.
    assert launchers.named_by(["accelerate", "launch"]).arguments == ["launch"]
    assert launchers.without_python(["python", "-u", "-m", "x"]) == (["-u"], ["-m", "x"])
    Path("torchrun").touch()
    Path("python").touch()
    assert launchers.named_by(["torchrun", "x"]) is None
    assert launchers.without_python(["python", "x"]) == ((), ["python", "x"])


def test_a_rank_gets_a_device_and_its_share_of_the_cores(monkeypatch):
    variables = {"LOCAL_RANK": "11", "LOCAL_WORLD_SIZE": "12", "OMP_NUM_THREADS": "5"}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(40), raising=False)
    launchers.share_machine(launchers.Rank(23, 24))
    assert (ne.npu.device_count(), launchers.cores(), variables["OMP_NUM_THREADS"]) == (12, 3, "5")
