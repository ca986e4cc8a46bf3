"""`npu-emu run --against`, as a command."""

import subprocess
import sys
from pathlib import Path

import pytest

import npu_emu as ne
from npu_emu.cli import main

SIDE_EFFECTS = """
import os, random, shutil, sys
import numpy as np, npu_emu as ne

draws = [random.random(), random.Random().random(), np.random.rand(), hash("a") % 1000]
draws += [np.random.default_rng().random(), len(sys.stdin.read()), len(os.listdir("old"))]
ne.add(np.float32([*draws, ne.npu.initial_seed() % 1000, os.path.exists("new/file")]), 1)
random.seed(5)
print(ne.current_settings().chip, draws[5], random.random())
open("log", "a").write(ne.current_settings().chip)
os.makedirs("new")
os.rename("old/file", "new/file")
shutil.rmtree("old")
open(f"of-{ne.current_settings().chip}", "x").close()
sys.exit(int(sys.argv[1]) if ne.current_settings().chip == "910A" else 0)
"""

RANKS = """
import os, torch, torch.distributed as dist
dist.init_process_group("hccl")
torch.npu.set_device(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 4).npu())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
assert not os.path.exists("saved.pt")
for step in range(2):
    model(torch.randn(8, 64).npu()).sum().backward()
    optimizer.step()
dist.barrier()
torch.save(model.state_dict(), "saved.pt")
"""


def run(script, *words):
    Path("script.py").write_text(script)
    command = [sys.executable, "-m", "npu_emu", "run", "--against", "A100", *words]
    return subprocess.run(command, input="four", capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--against", "A1000", "script.py"], "--against: "),
        (["--against", "A100", "--dry-run", "script.py"], "--dry-run"),
        (["--against", "A100", "missing.py"], "no such script"),
    ],
)
def test_bad_arguments_run_nothing(words, message, capsys):
    Path("script.py").write_text("open('ran', 'w')")
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.slow
def test_both_runs_start_alike_and_only_the_chips_shows():
    Path("old").mkdir()
    for name in ("old/file", "old/other", "log"):
        Path(name).write_text("before ")
    done = run(SIDE_EFFECTS, "--chip", "910A", "--report", "r.json", "script.py", "3")
    assert (done.returncode, done.stdout) == (3, "910A 4 0.6229016948897019\n"), done.stderr
    assert "The run on 910A failed: exit status 3." in done.stderr
    assert Path("log").read_text() == "before 910A"
    assert [x.name for x in Path().glob("of-*")] == ["of-910A"]
    found = ne.Report.load("r.json").parting
    assert (found.first, found.sudden.cause, found.steps[0].output_error) == (None, "failed run", 0)


@pytest.mark.slow
def test_ranks():
    pytest.importorskip("torch")
    done = run(RANKS, "--nproc", "2", "script.py")
    assert done.returncode == 0, done.stderr
    assert "part only gradually, as rounding does, in 2 steps" in done.stderr
    assert "At step 0 on rank 0, the output of module (Linear)" in done.stderr
