"""What DDP and FSDP hold on each of two ranks. A block has 512 bytes of padding."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import gc, json, torch, torch_npu, torch.distributed as dist, npu_emu as ne
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

class Spike(nn.Module):
    def forward(self, x):
        torch.empty(2 << 20, dtype=torch.uint8, device="npu")
        return x

dist.init_process_group("hccl")
torch.npu.set_device(rank := dist.get_rank())
mesh = dist.device_mesh.init_device_mesh("npu", (2,))
wrappers = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("npu", rank)),
    "fsdp2": lambda model: fully_shard(model, mesh=mesh),
}

def train(wrap):
    layers = [nn.Linear(64, 64, bias=False) for _ in range(2)]
    model = wrap(nn.Sequential(*layers, Spike()).npu())
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(3):
        model(torch.ones(8, 64).npu()).sum().backward()
        optimiser.step()

found = {}
for name, wrap in wrappers.items():
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    with ne.record(reference=False) as report:
        train(wrap)
    (memory,) = report.memory
    assert (memory.rank, memory.allocated) == (rank, torch.npu.max_memory_allocated())
    found[name] = memory.kinds
json.dump(found, open(f"{rank}.json", "w"))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_shards_buckets_and_gathered_weights(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "npu_emu", "run", "--nproc", "2", "train.py"]
    subprocess.run(command, check=True, timeout=300)
    layer, padding = 64 * 64 * 4, 512
    owned = ("weights", "gradients", "optimiser state")
    expected = {
        "ddp": dict.fromkeys(owned, 2 * (layer + padding))
        | {"communication buffers": 2 * layer + padding},
        "fsdp1": dict.fromkeys(owned, layer + padding) | {"copies of weights": 2 * layer + padding},
        "fsdp2": dict.fromkeys(("weights", "optimiser state"), 2 * (layer // 2 + padding))
        | {"gradients": layer + padding, "copies of weights": 2 * (layer + padding)},
    }
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        for name, sizes in expected.items():
            assert {kind: found[name].get(kind) for kind in sizes} == sizes, found
