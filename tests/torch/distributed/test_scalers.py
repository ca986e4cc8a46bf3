"""Every rank's loss scaler skips the same steps."""

import contextlib
import warnings

import pytest
import torch
import torch_npu
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel as DDP

import npu_emu as ne
from tests.torch.distributed.ranks import on_ranks


class Gain(nn.Module):
    """Its weight's gradient is its input times the loss scale, rounded to float16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return (self.weight.half().float() * x).sum()


def _summed_in_float16(_, bucket):
    summed = torch.distributed.all_reduce(bucket.buffer().half(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0].float() / 2)


def replicated():
    wrapper = DDP(Gain().npu())
    wrapper.register_comm_hook(None, _summed_in_float16)
    return wrapper


def sharded(**options):
    wrapper = FSDP(
        Gain(),
        device_id=torch.npu.current_device(),
        mixed_precision=MixedPrecision(reduce_dtype=torch.float16),
        **options,
    )
    wrapper._gradient_predivide_factor, wrapper._gradient_postdivide_factor = 1, 2
    return wrapper


def offloaded():
    return sharded(cpu_offload=CPUOffload(True))


CASES = {
    "PyTorch's": (replicated, torch.amp.GradScaler, {"device": "npu"}),
    "torch_npu's": (replicated, torch_npu.npu.amp.GradScaler, {}),
    "PyTorch's sharded": (sharded, ShardedGradScaler, {}),
    "torch_npu's sharded": (sharded, torch_npu.npu.amp.ShardedGradScaler, {}),
    "PyTorch's offloaded": (offloaded, ShardedGradScaler, {}),
    "torch_npu's offloaded": (offloaded, torch_npu.npu.amp.ShardedGradScaler, {}),
}
# Each step's first input on each rank: fine, too big on rank 1, too big only as a sum, and fine.
STEPS = [(1, 1), (1, 20000), (20000, 20000), (1, 1)]


def _train(rank, wrap, kind, options):
    model, scaler, scales = wrap(), kind(init_scale=4.0, **options), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with ne.record(reference=False) as report:
        for inputs in STEPS:
            optimizer.zero_grad()
            x = torch.tensor([inputs[rank], 1.0, 1.0, 1.0], device="npu")
            scaler.scale(model(x)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    caught = {(row.step, row.operator) for row in report.ops if "caught" in (row.note or "")}
    return {
        "scales": scales,
        "weights": set(next(model.parameters()).tolist()),
        "passed": report.passed,
        "planted": (1, "Cast") in caught,
        "summed": bool({(2, "HcclAllReduce"), (2, "HcclReduceScatter")} & caught),
    }


def _train_with_each(rank):
    warnings.filterwarnings("ignore", "Device do not support double|Only some ranks")
    return {name: _train(rank, *case) for name, case in CASES.items()}


@pytest.mark.parametrize("chip", ["910A", pytest.param("910B", marks=pytest.mark.slow)])
def test_all_ranks_skip_the_same_steps(chip):
    shared = {"scales": [4, 2, 1, 1], "weights": {-2}, "passed": True}
    for rank, outcomes in enumerate(on_ranks(2, _train_with_each, chip=chip)):
        for name, outcome in outcomes.items():
            has_the_sum = rank == 0 or CASES[name][0] is replicated
            assert outcome == shared | {"planted": rank == 1, "summed": has_the_sum}, name


def _one_flag(rank):
    warnings.filterwarnings("ignore", "Device do not support double")
    for scaler, expectation in [
        (torch.amp.GradScaler("npu", 4.0), pytest.warns(RuntimeWarning, match="drift apart")),
        (torch_npu.npu.amp.GradScaler(4.0), contextlib.nullcontext()),
    ]:
        model = DDP(Gain().npu())
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        scaler.scale(model(torch.full((4,), 20000.0 if rank else 1.0, device="npu"))).backward()
        with expectation:
            scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), model.module.weight.tolist()) == (2, [0] * 4)


def test_a_saturated_gradient_that_only_one_flag_tells_of():
    on_ranks(2, _one_flag, chip="910A")
