"""A tiny Llama under FSDP2 and tensor parallelism, and its checkpoints."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import npu_emu as ne
from tests.torch.distributed import models
from tests.torch.distributed.ranks import on_ranks

FULL = states.StateDictOptions(full_state_dict=True)


def sharded(model, **options):
    for layer in model.model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def split(model, mesh):
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, ends)


def gathered(x):
    return (x.npu().full_tensor() if isinstance(x, DTensor) else x).detach().cpu().clone()


def gradients(model):
    return {name: gathered(p.grad) for name, p in model.named_parameters()}


def from_meta(rank):
    with torch.device("meta"):
        model = models.llama()
    sharded(model).to_empty(device="npu")
    source = models.llama()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, {} if rank else source.state_dict(), options=options)
    model.model.rotary_emb = source.model.rotary_emb.npu()
    return model


def from_pretrained(rank):
    if not rank:
        models.llama().save_pretrained("llama")
    dist.barrier(device_ids=[rank])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return models.LlamaForCausalLM.from_pretrained("llama", tp_plan="auto").train()


def recomputing(rank):
    model = models.llama()
    model.activation_checkpointing_enable()
    return sharded(model, reshard_after_forward=False)


def square():
    return init_device_mesh("npu", (2, 2), mesh_dim_names=("dp", "tp"))


def both(rank):
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # As `to_local` always does.
    mesh = square()
    return sharded(split(models.llama().npu(), mesh["tp"]), mesh=mesh["dp"])


# A function from the rank to its model, the number of ranks, and of those that share their rows.
LAYOUTS = {
    "fsdp": (lambda rank: sharded(models.llama()), 2, 1),
    "tp": (lambda rank: split(models.llama().npu(), init_device_mesh("npu", (2,))), 2, 2),
    "meta": (from_meta, 2, 1),
    "offload": (lambda rank: sharded(models.llama(), offload_policy=CPUOffloadPolicy()), 2, 1),
    "recomputing": (recomputing, 2, 1),
    "tp_plan": (from_pretrained, 2, 2),
    "hsdp": (lambda rank: sharded(models.llama(), mesh=square()), 4, 1),
    "fsdp and tp": (both, 4, 2),
}


def train(rank, layouts):
    results = []
    for build, ranks, sharing in map(LAYOUTS.get, layouts):
        model, ids = build(rank), models.batch(rank // sharing, ranks // sharing).npu()
        models.backward(model, ids)
        first = gradients(model)
        # As on a device, a foreach operator takes no mixture of DTensors and plain tensors.
        optimizer = models.optimizer_for(model)
        optimizer.param_groups[0]["foreach"] = None if sharing == 1 else False
        models.train(model, optimizer, ids)
        results.append((first, {name: gathered(x) for name, x in model.state_dict().items()}))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_training_follows_one_process(ranks):
    layouts = [name for name, (_, count, _) in LAYOUTS.items() if count == ranks]
    for results in on_ranks(ranks, train, layouts, chip="910B"):  # They share compiled kernels.
        for result in results:
            for found, expected in zip(result, models.reference(), strict=True):
                models.assert_follows(found, expected)


def perceptron(width=16):
    torch.manual_seed(3)
    layers = [torch.nn.LayerNorm(width), torch.nn.Linear(width, width), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, width)).npu()


def rows(seed):
    return torch.randn(4, 16, generator=torch.Generator().manual_seed(seed)).npu()


def mixed_precision(rank):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(perceptron(), mp_policy=policy)
    model.set_gradient_divide_factor(4)
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        model(rows(2 * rank + step)).sum().backward()

    terms = []
    for seed in range(4):
        plain = perceptron().bfloat16()
        plain(rows(seed).bfloat16()).sum().backward()
        terms.append(gradients(plain))
    for name, found in gradients(model).items():
        a, b, c, d = (term[name].float() for term in terms)
        assert torch.equal(found, ((a + b) + (c + d)) / 4), name


@pytest.mark.slow
def test_accumulated_gradients_are_the_plain_models_in_mixed_precision():
    on_ranks(2, mixed_precision)


def offloaded(rank):
    plain, model = perceptron(), fully_shard(perceptron(), offload_policy=CPUOffloadPolicy())
    assert all(p.is_cpu and p.is_pinned() for p in model.parameters())
    for each in (plain, model):
        each(rows(0)).sum().backward()
        torch.nn.init.zeros_(each[3].weight)
    assert torch.equal(model(rows(0)), plain(rows(0)))


def test_the_forward_pass_reads_what_is_written_to_offloaded_parameters():
    on_ranks(2, offloaded)


def peak_memory(rank):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(24)))
    for module in (*model, model):
        fully_shard(module)
    model(torch.ones(1, 128).npu()).sum().backward()
    return torch.npu.max_memory_allocated()


@pytest.mark.slow
def test_peak_memory_falls_with_the_number_of_ranks():
    one, two, four = (max(on_ranks(count, peak_memory)) for count in (1, 2, 4))
    assert two < 0.7 * one
    assert four < 0.7 * two


def by_sequence_and_class(rank):
    plan = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "3": RowwiseParallel(),
        "4": ColwiseParallel(use_local_output=False),
    }
    plain, model = (perceptron().append(torch.nn.Linear(16, 7).npu()) for _ in range(2))
    parallelize_module(model, init_device_mesh("npu", (2,)), plan)
    labels = torch.tensor([0, 6, -100, 3]).npu()
    F.cross_entropy(plain(rows(0)), labels).backward()
    with loss_parallel():
        F.cross_entropy(model(rows(0).chunk(2)[rank]), labels).backward()
    models.assert_follows(gradients(model), gradients(plain))


@pytest.mark.slow
def test_sequence_and_loss_parallelism_follow_the_plain_model():
    on_ranks(2, by_sequence_and_class)


def reported(rank):
    def products(model):
        with ne.record(reference=False) as report:
            with torch.autocast("npu"):
                y = model(rows(0))
            y.float().sum().backward()
        assert all(__file__ in row.source for row in report.ops if "MatMul" in row.operator)
        assert "fallback" not in {row.verdict for row in report.ops}
        return y.dtype, {
            (row.name, row.operator, row.backward, str(row.lowering)) for row in report.ops
        }

    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return (
        products(perceptron()),
        products(fully_shard(perceptron())),
        products(parallelize_module(perceptron(), init_device_mesh("npu", (2,)), plan)),
    )


def test_a_report_has_the_plain_models_rows_under_autocast():
    (dtype, plain), *others = on_ranks(2, reported)[0]
    for found_dtype, found in others:
        assert found_dtype == dtype == torch.float16
        assert plain <= found


def pipelined(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    plain, part = perceptron(), perceptron()[2 * rank : 2 * rank + 2]
    F.mse_loss(plain(rows(0)), rows(1)).backward()
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("npu", rank)), 2, F.mse_loss)
    schedule.step(target=rows(1)) if rank else schedule.step(rows(0))
    found = gradients(part)
    models.assert_follows(found, {name: gradients(plain)[name] for name in found})


@pytest.mark.slow
def test_a_pipeline_follows_the_plain_model():
    on_ranks(2, pipelined)


def resumed(rank, saves):
    def start():
        model = sharded(models.llama())
        return model, torch.optim.AdamW(model.parameters())

    def state(model, optimizer, options=None):
        parts = states.get_state_dict(model, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))

    def whole(model, optimizer):
        weights, moments = state(model, optimizer, FULL).values()
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, gathered, [weights, moments["state"]]
        )

    def loaded(folder):
        run = start()
        dcp.load(found := state(*run), checkpoint_id=folder)
        states.set_state_dict(*run, **found)
        return run

    if not saves:
        return whole(*loaded("saved"))
    run, ids = start(), models.batch(rank, 2).npu()
    models.train(*run, ids, steps=1)
    saved = whole(*run)
    dcp.save(state(*run), checkpoint_id="saved")
    torch.save(state(*run), f"{rank}.pt")
    saving = dcp.async_save(state(*run), checkpoint_id="saved later")
    models.train(*run, ids, steps=1)
    saving.result()
    unpickled = start()
    states.set_state_dict(*unpickled, **torch.load(f"{rank}.pt"))
    for again in (loaded("saved"), loaded("saved later"), unpickled):
        models.train(*again, ids, steps=1)
        torch.testing.assert_close(whole(*again), whole(*run), rtol=0, atol=0)
    return saved


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit_and_loads_on_three_ranks():
    saved, _ = on_ranks(2, resumed, True, backend="cpu:gloo,npu:hccl")
    torch.testing.assert_close(on_ranks(3, resumed, False), [saved] * 3, rtol=0, atol=0)


def sharded_tensors(rank):
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch deprecates FSDP1's state dicts.
    warnings.filterwarnings("ignore", "`_get_pg_default_device`")
    plain = perceptron()
    for mesh in (None, init_device_mesh("npu", (2,))):
        first, second = (FullyShardedDataParallel(perceptron(), device_mesh=mesh) for _ in range(2))
        torch.nn.init.zeros_(next(second.parameters()))
        for model in (first, second):
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        x = first.state_dict()["1.weight"]
        assert (x.device, x.is_npu, x.is_cpu) == (torch.device("npu", rank), True, False)
        assert x.cpu().is_cpu
        assert x.cpu().npu().device == x.device
        dcp.save(first.state_dict(), checkpoint_id=f"{bool(mesh)}")
        dcp.load(found := second.state_dict(), checkpoint_id=f"{bool(mesh)}")
        second.load_state_dict(found)
        assert torch.equal(second(rows(0)), plain(rows(0)))


@pytest.mark.slow
def test_fsdp1s_sharded_state_dicts_are_on_the_device_and_load():
    on_ranks(2, sharded_tensors)
