"""`npu-emu run`, and what can be done only once in a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import npu_emu as ne

SCRIPT = """
import multiprocessing, sys, torch

def overflow():
    print(torch.tensor([12.0]).half().npu().exp().item(), flush=True)

if __name__ == "__main__":
    import torch_npu
    print(sys.argv[1:], torch_npu.npu.get_device_name(), flush=True)
    child = multiprocessing.get_context("spawn").Process(target=overflow)
    child.start()
    child.join()
    overflow()
    sys.exit(3)
"""
CUDA = """
import torch
{}
layer = torch.nn.Linear(2, 2).cuda()
x = torch.ones(1, 2, device="cuda").to(torch.device("cuda:0"))
torch.set_default_tensor_type("torch.cuda.FloatTensor")
x += torch.ones(2)
with torch.autocast("cuda"):
    y = layer(x)
print(y.device, y.dtype, y.is_cuda, torch.cuda.is_available(), torch.cuda.memory_allocated() > 0)
"""


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def run(*arguments, **variables):
    return python("-m", "npu_emu", "run", *arguments, **variables)


@pytest.mark.slow
def test_a_script_and_its_child_run_unchanged():
    Path("train.py").write_text(SCRIPT)
    done = run("--chip", "910A", "--report", "out.json", "train.py", "--chip", "x")
    assert done.stdout.splitlines() == ["['--chip', 'x'] Ascend910A", "65504.0", "65504.0"]
    assert done.returncode == 3
    reports = sorted(Path().glob("out*.json"))
    assert [ne.Report.load(path).first_overflow.name for path in reports] == ["Exp", "Exp"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "variables"),
    [("from torch_npu.contrib import transfer_to_npu", {}), ("", {"TORCH_TRANSFER_TO_NPU": "1"})],
)
def test_cuda_code_is_redirected(line, variables):
    Path("cuda_code.py").write_text(CUDA.format(line))
    done = run("-m", "cuda_code", **variables)
    assert done.stdout == "npu:0 torch.float16 True True True\n", done.stderr


def test_a_real_torch_npu_is_refused():
    Path("torch_npu.py").write_text("")
    assert "A real torch_npu is installed" in python("-c", "import npu_emu.torch").stderr
