"""What cannot run on the device says so in our words, and still runs on the CPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.torch.helpers import half

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

REFUSED = {
    "DataParallel": lambda model, x: nn.DataParallel(model)(x.cpu()),
    "data_parallel": nn.parallel.data_parallel,
    "a sparse copy": lambda model, x: x.cpu().to_sparse().npu(),
    "a sparse factory": lambda model, x: torch.zeros(2, layout=torch.sparse_coo, device="npu"),
    "a quantised factory": lambda model, x: torch.empty(2, dtype=torch.qint8, device="npu"),
    "nested": lambda model, x: torch.nested.nested_tensor([x, x], layout=torch.jagged),
    "from_file": lambda model, x: torch.from_file(__file__, size=1, device="npu"),
    "DLPack": lambda model, x: torch.from_dlpack(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_in_our_words(name):
    model, x = nn.Linear(2, 2).npu(), torch.ones(1, 2).npu()
    with pytest.raises((NotImplementedError, BufferError), match=r"npu-emu (cannot|has no) "):
        REFUSED[name](model, x)
    assert (x + 1).tolist() == [[2, 2]]


GRAPHS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_of_a_module_runs_with_a_warning(name):
    model, x = nn.Linear(2, 2).npu(), torch.ones(1, 2).npu()
    with pytest.warns(UserWarning, match="may not be a device's"):
        result = GRAPHS[name](model, x)(x)
    assert result.is_npu
    torch.testing.assert_close(result.cpu(), model(x).cpu())  # The bias may be added otherwise.


def test_a_scripted_function_runs_as_its_source():
    @torch.jit.script
    def shifted(x):
        return x + torch.ones(1, dtype=x.dtype, device=x.device)

    assert shifted(half(1)).tolist() == shifted(torch.ones(1)).tolist() == [2]


def test_torchscript_still_knows_the_functions_that_we_replace():
    class Made(nn.Module):
        def forward(self, x):
            return x.new_ones(2) + torch.arange(2) + torch.zeros_like(x).to(torch.int32)

    x = torch.ones(2)
    assert torch.jit.script(Made())(x).tolist() == torch.jit.trace(Made(), x)(x).tolist() == [1, 2]


FORKS = """
import os, signal, sys, numpy as np, torch, npu_emu as ne, npu_emu.torch
from torch.utils.data import DataLoader

def attempt(action):
    try:
        print(action(), flush=True)
    except RuntimeError as error:
        print("refused" if "NPU in forked subprocess" in str(error) else error, flush=True)

def in_child(action, leave=os._exit):
    if not os.fork():
        signal.alarm(60)
        attempt(action)
        leave(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

def loaded(data, **options):
    options |= {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    return next(iter(DataLoader(data, 2, **options))).tolist()

in_child(lambda: (torch.ones(1).npu() + 1).item())  # Nothing has started yet.
ne.neg(np.float16(1))
in_child(lambda: ne.neg(np.float16(1)))
in_child(lambda: ne.emulate(lambda x: -x)(np.float16(1)))
in_child(lambda: torch.ones(1).npu())
x = torch.ones(2).npu().neg_()
in_child(x.neg_)
in_child(torch.npu.synchronize)
large = torch.ones(1 << 20).npu()
in_child(lambda: large.cpu()[:2].neg().tolist(), leave=sys.exit)
attempt(lambda: loaded(x))
attempt(lambda: loaded(x, collate_fn=lambda rows: torch.stack([row.cpu() for row in rows])))
attempt(lambda: loaded(torch.ones(2), pin_memory=True))
attempt(lambda: x.neg().tolist())
"""


def test_a_forked_child_works_or_refuses():
    done = subprocess.run(
        [sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=300
    )
    read, made = "[-1.0, -1.0]", "[1.0, 1.0]"
    expected = ["2.0", *["refused"] * 5, read, "refused", read, made, made]
    assert done.stdout.splitlines() == expected, done.stderr
