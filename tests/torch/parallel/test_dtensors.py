"""Meshes, and DTensors that hold device tensors."""

import copy
import io
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dt
import torch_npu
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import npu_emu as ne
from tests.torch.distributed.ranks import on_ranks

WHOLE = torch.arange(15.0).view(5, 3)


def line():
    return init_device_mesh("npu", (dist.get_world_size(),))


def assert_on(x, device):
    assert (type(x), x.device, x.to_local().device) == (DTensor, *[torch.device(device)] * 2)
    assert (x.is_npu, x.is_cpu, x.is_cuda) == (device != "cpu", device == "cpu", False)


def devices(rank):
    here, mesh = f"npu:{rank}", line()
    x = distribute_tensor(WHOLE, mesh, [Shard(0)])
    assert here in repr(x)
    assert (x.get_device(), x.type()) == (rank, "torch.npu.FloatTensor")
    blank = distribute_tensor(WHOLE.to("meta"), mesh, [Shard(0)])
    made = [torch.zeros_like(x), torch.rand_like(x), x.new_ones(4), x.new_empty(2, device="npu")]
    made += [torch.empty_like(blank, device="npu"), torch.ones_like(x.cpu(), device="npu")]
    made += [make(5, 3, device_mesh=mesh) for make in (dt.zeros, dt.ones, dt.empty, dt.randn)]
    for y in (x, x.half(), x.cpu().npu(), x.cpu().to(x), x.to(here), copy.deepcopy(x), *made):
        assert_on(y, here)
    for y in (x.cpu(), x.to("cpu", torch.half), torch.zeros_like(x, device="cpu"), x.cpu() + 1):
        assert_on(y, "cpu")
    assert x.npu() is x
    assert x.to("meta").is_meta
    assert torch.ones(1).to(x).device == x.device
    assert torch.equal((torch.tensor(2.0).npu() * x).full_tensor().cpu(), 2 * WHOLE)
    with pytest.raises(RuntimeError, match="two devices"):
        x + x.cpu()
    with pytest.raises(RuntimeError, match="mixed"):
        WHOLE.npu() + x
    with pytest.raises(NotImplementedError, match="to_local"):
        torch_npu.npu_rms_norm(x, torch.ones(3).npu())

    leaf = x.detach().requires_grad_()
    (leaf.cpu() * 3).npu().sum().backward()
    assert_on(leaf.grad, here)
    assert leaf.grad.full_tensor().tolist() == [[3] * 3] * 5

    terms = DTensor.from_local(torch.ones(2).half(), mesh, [Partial()]).requires_grad_()
    terms.float().backward(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    assert_on(terms.grad, here)

    torch.save({"x": torch.nn.Parameter(x)}, file := io.BytesIO())
    for location, device in ((None, here), ("cpu", "cpu"), ("npu", here)):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)["x"]
        assert_on(loaded, device)
        (loaded.npu() * x).sum().backward()
        assert_on(loaded.grad, device)
        assert torch.equal(loaded.npu().full_tensor().cpu(), WHOLE)


def test_a_dtensor_is_where_its_local_tensor_is():
    on_ranks(2, devices)


def placements(rank, shape):
    mesh, choices = init_device_mesh("npu", shape), [Shard(0), Shard(1), Replicate()]
    for source in itertools.product([*choices, Partial()], repeat=len(shape)):
        x = distribute_tensor(WHOLE * 3, mesh, source)
        for target in itertools.product(choices, repeat=len(shape)):
            y = x.redistribute(mesh, target)
            assert_on(y, f"npu:{rank}")
            assert torch.equal(y.full_tensor().cpu(), WHOLE * 3), (source, target)


@pytest.mark.parametrize("shape", [(3,), pytest.param((2, 2), marks=pytest.mark.slow)])
def test_uneven_shards_go_between_all_placements(shape):
    on_ranks(torch.Size(shape).numel(), placements, shape)


def partial_sum(rank):
    x = DTensor.from_local(torch.tensor([40000.0, 1 + 2047 * rank]).half(), line(), [Partial()])
    return x.full_tensor().tolist(), torch.npu.get_npu_overflow_flag()


def test_a_partial_sum_is_the_chips():
    assert on_ranks(2, partial_sum, chip="910A") == [([65504, 2048], True)] * 2


def draws(rank):
    mesh = line()
    sharded = dt.rand(4, 8, device_mesh=mesh, placements=[Shard(0)])
    drawn = [sharded, torch.empty_like(sharded).normal_(), torch.dropout(sharded, 0.5, True) > 0]
    drawn.append(dt.randn(8, device_mesh=mesh))
    return [x.to_local().cpu() for x in drawn]


@pytest.mark.slow
def test_shards_draw_apart_and_replicas_alike():
    first, second = on_ranks(2, draws)
    assert list(map(torch.equal, first, second)) == [False, False, False, True]


def refusals(rank):
    x = distribute_tensor(torch.ones(2, 2).long(), line(), [Replicate()])
    with pytest.raises(ne.UnsupportedOnChip, match="int64"):
        x @ x


def test_the_devices_refusals_hold():
    on_ranks(1, refusals, strict=True)


def steps(rank):
    mesh = line()

    def trained(place, make, options):
        weight = torch.nn.Parameter(place(WHOLE.npu()))
        optimizer = make([weight], lr=0.1, **options)
        weight.grad = place((WHOLE - 7).npu())
        torch.nn.utils.clip_grad_norm_([weight], 2.0, norm_type=torch.inf)
        optimizer.step()
        return weight.detach(), torch.nn.utils.clip_grad_norm_([weight], 1.0)

    forms = [{}, {"foreach": False}, {"foreach": True}, {"fused": True}]
    for make, options in [*((torch.optim.AdamW, x) for x in forms), (torch.optim.SGD, {})]:
        weight, norm = trained(lambda x: distribute_tensor(x, mesh, [Shard(0)]), make, options)
        plain, plain_norm = trained(torch.clone, make, options)
        assert torch.equal(weight.full_tensor(), plain), options
        assert norm.full_tensor().item() == pytest.approx(plain_norm.item(), rel=1e-6)


@pytest.mark.slow
def test_optimisers_give_the_bits_of_plain_tensors():
    on_ranks(2, steps)


def scaled_steps(rank):
    warnings.filterwarnings("ignore", "Device do not support double")  # PyTorch's scaler uses it.
    mesh, found = line(), []
    for make in (
        torch.npu.amp.GradScaler,
        lambda **options: torch.amp.GradScaler("npu", **options),
    ):
        weight = torch.nn.Parameter(dt.ones(2, device_mesh=mesh, placements=[Shard(0)]))
        scaler, optimizer = make(init_scale=1024.0), torch.optim.SGD([weight], 0.25)
        for factor in (1 + 999 * rank, 1):  # Only rank 1 overflows, and only in the first step.
            optimizer.zero_grad()
            factors = DTensor.from_local(torch.tensor([float(factor)]), mesh, [Shard(0)])
            scaler.scale((weight.half().float() * factors).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        found.append((weight.full_tensor().tolist(), scaler.get_scale()))
    return found


@pytest.mark.parametrize("chip", ["910B", pytest.param("910A", marks=pytest.mark.slow)])
def test_every_ranks_scaler_skips_an_overflow_in_one_shard(chip):
    assert on_ranks(2, scaled_steps, chip=chip) == [[([0.75, 0.75], 512)] * 2] * 2


def first_mesh(rank, device):
    if device == "cuda":
        from torch_npu.contrib import transfer_to_npu  # noqa: F401
    mesh = init_device_mesh(device, (1, 1), mesh_dim_names=("dp", "tp"))
    x = distribute_tensor(WHOLE, mesh["tp"], [Shard(0)])
    return mesh.device_type, dist.get_backend_config(), str(x.device), x.is_cuda, x.sum().item()


@pytest.mark.parametrize("device", ["npu", "cuda"])
def test_a_mesh_starts_its_own_process_group(device):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    (found,) = on_ranks(1, first_mesh, device, backend=False, environment=address)
    assert "npu:hccl" in found[1]
    assert (found[0], *found[2:]) == ("npu", "npu:0", device == "cuda", 105)


def on_the_cpu(rank):
    x = distribute_tensor(WHOLE.clone().requires_grad_(), init_device_mesh("cpu", (2,)), [Shard(0)])
    with torch.autocast("cpu"):
        y = x @ x.T
    y.sum().backward()
    assert_on(x.grad, "cpu")
    assert (y.dtype, x.type(), x.to(torch.half).dtype) == (torch.bfloat16, WHOLE.type(), torch.half)
    assert torch.equal(torch.compile(lambda x: x * 2, backend="eager")(x).full_tensor(), WHOLE * 2)


@pytest.mark.slow
def test_a_mesh_of_cpus_is_pytorchs_own():
    on_ranks(2, on_the_cpu, backend="gloo")
