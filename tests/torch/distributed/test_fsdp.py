"""`FullyShardedDataParallel` on the device."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

import npu_emu as ne
from tests.torch.distributed import models
from tests.torch.distributed.ranks import on_ranks


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))


def sharded(model, unit=nn.Linear, **options):
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch deprecates much of FSDP's interface.
    warnings.filterwarnings("ignore", "When using ``NO_SHARD``|`_get_pg_default_device`")
    device = torch.npu.current_device()
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy([unit]), device_id=device, **options)


def step(model, x, clip):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model(x).float().square().mean().backward()
    norm = clip(0.1)
    optimizer.step()
    return {"norm": norm, **model.state_dict()}


def check(rank, wrapper, tolerance=1e-5):
    x, whole = torch.randn(4, 5, generator=torch.Generator().manual_seed(1)), net()
    expected = step(whole, x, lambda limit: nn.utils.clip_grad_norm_(whole.parameters(), limit))
    found = step(wrapper, x.chunk(dist.get_world_size())[rank].npu(), wrapper.clip_grad_norm_)
    models.assert_follows(found, expected, tolerance)
    with FSDP.summon_full_params(wrapper):
        models.assert_follows(dict(wrapper.named_parameters()), whole.state_dict(), tolerance)


def _options(rank):
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
        for original in (False, True):
            options = {"sharding_strategy": ShardingStrategy[strategy], "use_orig_params": original}
            check(rank, sharded(net(), **options))
            check(rank, sharded(net(), cpu_offload=fsdp.CPUOffload(True), **options))
    check(rank, sharded(net(), forward_prefetch=True, limit_all_gathers=False))
    for offloads in (False, True):
        options = {"mixed_precision": fsdp.MixedPrecision(*[torch.bfloat16] * 3)}
        check(rank, sharded(net(), cpu_offload=fsdp.CPUOffload(offloads), **options), 3e-2)

    def materialise(module):
        module.to_empty(device="npu", recurse=False)

    model = net().to("meta") if rank else net()
    options = {"param_init_fn": materialise if rank else None, "sync_module_states": True}
    check(rank, sharded(model, **options))


@pytest.mark.slow
def test_each_way_of_sharding_follows_one_process():
    on_ranks(2, _options)


def _hybrid(rank):
    layouts = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    groups = tuple(dist.new_subgroups_by_enumeration(ranks)[0] for ranks in layouts)
    for strategy in (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2):
        check(rank, sharded(net(), sharding_strategy=strategy, process_group=groups))


@pytest.mark.slow
def test_hybrid_sharding():
    on_ranks(4, _hybrid)


def _peak(rank):
    model = sharded(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(12))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for _ in range(2):
        model(torch.ones(1, 256, device="npu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.npu.max_memory_allocated()


@pytest.mark.slow
def test_peak_memory_falls_with_the_ranks():
    layer = 256 * 256 * 4
    for ranks in (2, 4):
        state = 3 * 12 * layer / ranks  # Weights, gradients and momenta.
        assert all(state <= peak <= state + 4 * layer for peak in on_ranks(ranks, _peak))


def _names(rank):
    def recomputing():
        model = net()
        model[2] = checkpoint_wrapper(model[2])
        return model

    for model in (DDP(net().npu()), sharded(recomputing())):
        with ne.record(reference=False) as report:
            model(torch.ones(2, 5, device="npu")).sum().backward()
        leaves = {name for name, module in model.named_modules() if not list(module.children())}
        rows = [row for row in report.ops if row.operator.startswith(("MatMul", "Tanh"))]
        assert {row.name for row in rows} == leaves
    sums = [row for row in report.ops if row.operator == "HcclReduceScatter"]
    assert {row.name.split(".")[1] for row in sums} == {"0", "2"}
    assert all(row.backward for row in sums)


@pytest.mark.slow
def test_reports_name_modules_as_their_wrapper_does():
    on_ranks(2, _names)


def _llama(rank, kind):
    def start():
        model = sharded(models.llama(), models.LlamaDecoderLayer, use_orig_params=True)
        FSDP.set_state_dict_type(model, fsdp.StateDictType[kind])
        return model, models.optimizer_for(model)

    (model, optimizer), ids = start(), models.batch(rank, 2).npu()
    models.backward(model, ids)
    with FSDP.summon_full_params(model, with_grads=True):
        gradients = {name: x.grad.cpu() for name, x in model.named_parameters()}
    optimizer.step()
    torch.save((model.state_dict(), FSDP.optim_state_dict(model, optimizer)), f"{rank}.pt")

    model, optimizer = start()
    weights, moments = torch.load(f"{rank}.pt", weights_only=False)
    model.load_state_dict(weights)
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, moments))
    models.train(model, optimizer, ids, models.STEPS - 1)
    FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT)
    return gradients, {name: x.cpu() for name, x in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_a_llama_resumes_and_follows_one_process(kind):
    for found in on_ranks(2, _llama, kind):
        for ours, theirs in zip(found, models.reference(), strict=True):
            models.assert_follows(ours, theirs)
