"""An all-reduce on two ranks, against gloo's own: `python -m benchmarks.collectives`."""

import contextlib
import io
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist

import npu_emu.torch  # noqa: F401
from benchmarks.speed import report

RANKS, BYTES = 2, 64 << 20


def measure(rank: int, store: str) -> None:
    """Time each dtype on the device and on the CPU, in turns. Rank 0 prints the rows."""
    torch.set_num_threads(1)  # As under `torchrun`.
    dist.init_process_group("cpu:gloo,npu:hccl", f"file://{store}", rank=rank, world_size=RANKS)
    with contextlib.redirect_stdout(io.StringIO() if rank else sys.stdout):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x = (torch.randn(BYTES // dtype.itemsize) / 1024).to(dtype)  # Each turn doubles it.
            pair = (partial(dist.all_reduce, y) for y in (x.npu(rank), x))
            report(f"All-reduce of 64 MiB of {dtype} on 2 ranks / gloo", *pair, "4x", turns=10)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store",), RANKS)
