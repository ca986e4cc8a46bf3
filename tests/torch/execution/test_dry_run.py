"""Dry runs: the same allocations as a real run, with placeholders for values."""

import contextlib
import copy
import gc
import math
import mmap
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import npu_emu as ne
from npu_emu import cli
from npu_emu.npu.memory import watching
from npu_emu.torch import DryRunWarning
from tests.torch.distributed import models
from tests.torch.distributed.ranks import on_ranks

# The embedding, the MLP's weights and the logits are large enough to be hollow.
SIZES = {"vocab_size": 2100, "intermediate_size": 2100, "num_hidden_layers": 1}


class Log(list):
    """Every change in the allocator."""

    def allocated(self, device, address, size, capacity):
        self.append(("allocated", address, size))

    def freed(self, device, address):
        self.append(("freed", address))

    def reserved(self, device, total):
        self.append(("reserved", total))


def allocations(run, *args, is_dry):
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    watching.watchers.append(log := Log())
    gc.disable()
    try:
        with ne.dry_run() if is_dry else contextlib.nullcontext():
            run(*args)
    finally:
        gc.enable()
        watching.watchers.remove(log)
    sizes = [entry[-1] for entry in log if entry[0] == "allocated"]
    return torch.npu.max_memory_allocated(), torch.npu.max_memory_reserved(), sizes


def assert_same_allocations(run, *args):
    real, dry = (allocations(run, *args, is_dry=is_dry) for is_dry in (False, True))
    assert dry == real
    assert real[0] > 2**20


def train(how):
    model, ids = models.llama(**SIZES), models.batch().npu()
    if how == "fsdp1":
        policy = ModuleWrapPolicy([models.LlamaDecoderLayer])
        device = torch.npu.current_device()
        model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
    elif how == "fsdp2":
        for part in (*model.model.layers, model):
            fsdp.fully_shard(part, mesh=dist.device_mesh.init_device_mesh("npu", (2,)))
    elif how == "ddp":
        model = nn.parallel.DistributedDataParallel(model.npu())
    else:
        model.npu()
    if how == "checkpointing":
        model.activation_checkpointing_enable()
    switch = {how: True} if how in ("foreach", "fused") else {}
    optimizer = torch.optim.AdamW(model.parameters(), **switch)
    scaler = torch.amp.GradScaler("npu", init_scale=16.0, enabled=how == "scaler")
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("npu", torch.float16, enabled=how == "scaler"):
            loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
    assert math.isfinite(loss.item())
    assert optimizer.state


SLOW = ("fused", "checkpointing", "scaler")


@pytest.mark.parametrize(
    "how", ["foreach", *(pytest.param(how, marks=pytest.mark.slow) for how in SLOW)]
)
@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_a_llama_allocates_as_in_a_real_run(how):
    assert_same_allocations(train, how)


def _on_a_rank(rank, is_dry):
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "`_get_pg_default_device`")
    found = [allocations(train, how, is_dry=is_dry) for how in ("fsdp1", "fsdp2", "ddp")]
    with ne.dry_run():
        dist.all_gather_object(names := [None, None], {"rank": rank})
        assert names == [{"rank": 0}, {"rank": 1}]
        large = torch.empty(2**28, device="npu")
        dist.all_reduce(large)
        (dist.recv if rank else dist.send)(large, 1 - rank)
        assert large[5].item() == 1
        with pytest.raises(RuntimeError, match="must make the same call"):
            dist.all_reduce(large[rank:])
    return found


@pytest.mark.slow
def test_ranks_allocate_as_in_a_real_run():
    # Each run has processes of its own, since FSDP keeps some of a model's memory for good.
    assert on_ranks(2, _on_a_rank, True) == on_ranks(2, _on_a_rank, False)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(not hasattr(mmap, "MAP_POPULATE"), reason="It reads Linux's /proc.")
def test_weights_and_activations_take_no_host_memory():
    before = resident_bytes()
    with ne.dry_run():
        model = nn.Sequential(nn.Embedding(2**14, 2**14), nn.Linear(2**14, 2**14), nn.Dropout())
        half = model.to(torch.bfloat16).state_dict()
        y = model.npu()(torch.arange(2**14).npu())
        y.float().sum().backward()
        on_cpu = y.cpu()
        assert resident_bytes() - before < 2**28
        assert (on_cpu.shape, len(half)) == ((2**14, 2**14), 3)


@pytest.mark.parametrize("width", [4, 1024])
def test_placeholders_pass_ordinary_checks(width):
    with ne.dry_run():
        y = nn.Linear(width, width).npu()(torch.full((width, width), math.nan).npu())
        assert y.mean().item() == y[1, 2].item() == 1
        assert y.isfinite().all()
        assert not (y.isnan().any())
        assert not (y.isinf().any())
        assert not ((y < 0).any())
        assert not ((y != y).any())
        assert y[0].argmax().item() == width // 2
        counts = y.topk(2).indices.flatten().bincount
        with pytest.warns(DryRunWarning, match="bincount"):
            assert counts().tolist() == [2] * width
        with pytest.warns(DryRunWarning, match="size of the result of index"):
            assert len(y[y > 0]) == width**2


def test_small_tensors_and_the_cpu_are_real():
    with ne.dry_run():
        mask = torch.tensor([[1, 1, 0]]).npu()
        assert (mask.cumsum(-1).tolist(), bool((mask == 1).all())) == ([[1, 2, 2]], False)
        assert (mask.float() * 3).sum().item() == 6
        assert torch.zeros(2**20).fill_(2).half().float().sum().item() == 2**21
        assert ne.add(2.0, 3.0).item() == 5


def test_placeholders_are_refused_afterwards_and_real_weights_are_kept():
    real = nn.Linear(300, 300).npu()
    weights = [x.detach().cpu() for x in real.parameters()]
    with ne.dry_run():
        on_cpu, y = nn.Linear(300, 300), real(torch.ones(300).npu())
        y.sum().backward()
        torch.optim.SGD(real.parameters(), lr=1).step()
    real.zero_grad()
    assert all(map(torch.equal, copy.deepcopy(real).cpu().parameters(), weights))
    for use in (y.exp, y.cpu, on_cpu.npu):
        with pytest.raises(RuntimeError, match="from a dry run"):
            use()


def test_rows_have_formats_and_no_judgement(tmp_path):
    def rows():
        with ne.record(reference=False) as report:
            nn.Linear(300, 300).npu().half()(torch.ones(2, 300).half().npu()).sum().backward()
        return report, [(x.operator, x.backward, x.lowering, x.source, x.runs) for x in report.ops]

    _, expected = rows()
    with ne.dry_run():
        report, found = rows()
    assert found == expected
    report.save(tmp_path / "r.json")
    report = ne.Report.load(tmp_path / "r.json")
    assert {row.verdict for row in report.ops} == {"unjudged"}
    assert report.is_dry
    assert not report.passed
    assert "PASSED" not in repr(report)


def test_refusals_errors_and_running_out_are_as_ever():
    with ne.dry_run():
        x = torch.ones(1024, 1024, device="npu")
        with pytest.warns(ne.RefusedOnDeviceWarning, match="axes"):
            x.view([2] * 8 + [-1]).exp()
        with pytest.raises(torch.OutOfMemoryError):
            x.view(-1, 1) * x.view(1, -1)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x[1:]


def test_checkpoints_are_not_written(tmp_path):
    (old := tmp_path / "old.pt").write_text("real")
    with ne.dry_run():
        model = models.llama().npu()
        for save in (
            lambda: torch.save({"step": 1}, old),
            lambda: torch.save(model.state_dict(), f=tmp_path / "new.pt"),
            lambda: model.save_pretrained(tmp_path),
        ):
            with pytest.warns(DryRunWarning, match="has written nothing"):
                save()
        torch.save(torch.arange(3), tmp_path / "tokens.pt")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["old.pt", "tokens.pt"]
    assert old.read_text() == "real"


@pytest.mark.slow
@pytest.mark.parametrize("samples", [False, True])
def test_a_loaded_model_generates_to_its_limit(tmp_path, samples):
    (model := models.llama(**SIZES, eos_token_id=0)).save_pretrained(tmp_path)
    with ne.dry_run():
        model = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).npu()
        ids = models.batch().npu()
        options = {"max_new_tokens": 2, "do_sample": samples, "use_cache": True, "pad_token_id": 0}
        assert model.generate(ids, attention_mask=torch.ones_like(ids), **options).shape == (4, 10)


def test_the_command_refuses_to_compare_values(capsys):
    assert cli.main(["run", "--dry-run", "--reference", "train.py"]) == 2
    assert "--dry-run computes none" in capsys.readouterr().err
