"""`DistributedDataParallel` on the device."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import npu_emu as ne
from tests.torch.distributed import models
from tests.torch.distributed.ranks import on_ranks


class Net(nn.Module):
    def __init__(self, spare=False, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.spare, self.recomputes = nn.Linear(4, 4) if spare else None, recomputes

    def forward(self, x):
        hidden = (
            checkpoint(self.first, x, use_reentrant=False) if self.recomputes else self.first(x)
        )
        return self.last(hidden).square().mean()


def rows(rank):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(rank))


def gradients(model):
    return {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}


def expected(*ranks):
    model = Net()
    model(torch.cat([rows(rank) for rank in ranks])).backward()
    return gradients(model)


def check(rank, model, run, tolerance=1e-5):
    for _ in range(3):  # The buckets are made anew after the first pass.
        model.zero_grad()
        run(rows(rank).npu()).backward()
        models.assert_follows(gradients(model), expected(0, 1), tolerance)


def _options(rank):
    for net, options in [
        ({}, {"device_ids": [rank], "output_device": rank}),
        ({}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}),
        ({"spare": True}, {"find_unused_parameters": True}),
        ({"spare": True}, {"static_graph": True}),
        ({"recomputes": True}, {}),
    ]:
        model = Net(**net).npu()
        check(rank, model, DDP(model, **options))
    model = Net().npu()
    check(rank, model, torch.compile(DDP(model)))
    model = Net().npu()
    check(rank, (twin := copy.deepcopy(DDP(model))).module, twin)


def _own_hook(_, bucket):
    assert bucket.buffer().device.type == "npu"
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0] / 2)


def _hooks(rank):
    warnings.filterwarnings("ignore", ".*linalg_qr")
    low_rank = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0)
    for state, hook, tolerance in [
        (None, _own_hook, 1e-5),
        (None, default_hooks.fp16_compress_hook, 2e-3),
        (None, default_hooks.bf16_compress_hook, 2e-2),
        (None, default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), 2e-2),
        (None, dist.BuiltinCommHookType.ALLREDUCE, 1e-5),
        (None, dist.BuiltinCommHookType.FP16_COMPRESS, 2e-3),
        (low_rank, powerSGD_hook.powerSGD_hook, 1e-2),
    ]:
        wrapper = DDP(Net().npu())
        if callable(hook):
            wrapper.register_comm_hook(state, hook)
        else:
            wrapper._register_builtin_comm_hook(hook)
        check(rank, wrapper.module, wrapper, tolerance)


def _accumulating_and_joining(rank):
    wrapper = DDP(model := Net().npu())
    with wrapper.no_sync():
        (wrapper(rows(rank).npu()) / 2).backward()
    models.assert_follows({k: 2 * x for k, x in gradients(model).items()}, expected(rank))
    (wrapper(rows(rank + 2).npu()) / 2).backward()
    models.assert_follows(gradients(model), expected(0, 1, 2, 3))

    with wrapper.join(divide_by_initial_world_size=False):
        for _ in range(1 + 2 * rank):
            model.zero_grad()
            wrapper(rows(rank).npu()).backward()
    models.assert_follows(gradients(model), expected(1) if rank else expected(0, 1))


def _state(rank):
    with warnings.catch_warnings(action="ignore"):  # Its package uses TorchScript.
        from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net().npu()
    model.register_buffer("count", torch.tensor(rank + 5, device="npu"))
    model.first.weight.data += rank
    wrapper = DDP(model)
    assert torch.equal(model.first.weight.cpu(), Net().first.weight)
    model.count += rank
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0, momentum=0.5)
    wrapper(rows(rank).npu()).backward()
    assert model.count.item() == 5
    optimizer.step()
    stepped = {name: x - expected(0, 1)[name] for name, x in Net().named_parameters()}
    models.assert_follows(dict(model.named_parameters()), stepped)
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 4

    with pytest.raises(RuntimeError, match=r"same model|not match"):
        DDP(nn.Linear(4, 4, bias=bool(rank)).npu())


def _differentiable_collectives(rank):
    warnings.simplefilter("ignore", FutureWarning)
    x = torch.full((2,), rank + 1.0, device="npu", requires_grad=True)
    total = differentiable.all_reduce(x) + sum(differentiable.all_gather(x))
    (total + differentiable.broadcast(x, 0)).sum().backward()
    assert (total.tolist(), x.grad.tolist()) == ([6, 6], [4, 4] if rank else [6, 6])


def _each(rank, *parts):
    for part in parts:
        part(rank)


@pytest.mark.slow
def test_gradients_follow_one_process():
    on_ranks(
        2, _each, _options, _state, _hooks, _accumulating_and_joining, _differentiable_collectives
    )


class Scaled(nn.Module):
    """Its gradients are its input: in float16 for one parameter, and in float32 for another."""

    def __init__(self):
        super().__init__()
        self.narrow = nn.Parameter(torch.ones(4096, dtype=torch.float16))
        self.wide = nn.Parameter(torch.ones(4096))

    def forward(self, x):
        return self.narrow * x, self.wide * x.float()


def _buckets(rank, values):
    model, x = Scaled().npu(), torch.from_numpy(values[rank]).npu()
    before = torch.npu.memory_allocated()
    wrapper = DDP(model)
    taken = torch.npu.memory_allocated() - before
    with ne.record() as report:
        outputs = wrapper(x)
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    sums = {(row.name, row.backward) for row in report.ops if row.operator == "HcclAllReduce"}
    return taken, model.narrow.grad.cpu().numpy(), sums


def test_buckets_are_on_the_device_and_have_its_arithmetic():
    values = np.random.default_rng(0).normal(size=(3, 4096)).astype(np.float16)
    a, b, c = values * np.float16(1 / 3)  # The chip rounds the factor too, and a CPU does not.
    for taken, gradient, sums in on_ranks(3, _buckets, values, collective_order="strict"):
        assert taken == 4096 * 6 + 2 * 512
        np.testing.assert_array_equal(gradient, (a + c) + b)
        assert sums == {(f"DDP bucket ending at {name}", True) for name in ("narrow", "wide")}


def _through_gloo(rank):
    wrapper = DDP(model := Net())
    wrapper(rows(rank)).backward()
    models.assert_follows(gradients(model), expected(0, 1))
    model = Net().npu()
    with pytest.warns(Warning, match="gloo takes no device tensors"):
        check(rank, model, DDP(model))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo,npu:gloo"])
def test_gloo_runs_cpu_models_and_warns_of_device_ones(backend):
    on_ranks(2, _through_gloo, backend=backend)


def _written_for_cuda(rank):
    import os

    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=2)
    model = Net().cuda(rank)
    check(rank, model, DDP(model, device_ids=[rank]))


@pytest.mark.slow
def test_a_script_for_cuda():
    on_ranks(2, _written_for_cuda, backend=False)


def _llama(rank):
    wrapper, ids = DDP(models.llama().npu(), device_ids=[rank]), models.batch(rank, 2)
    models.backward(wrapper, ids)
    first = gradients(wrapper.module)
    models.train(wrapper, models.optimizer_for(wrapper), ids)
    return first, {name: x.cpu() for name, x in wrapper.module.state_dict().items()}


@pytest.mark.slow
def test_a_llama_follows_one_process():
    for found in on_ranks(2, _llama):
        for ours, theirs in zip(found, models.reference(), strict=True):
            models.assert_follows(ours, theirs)
