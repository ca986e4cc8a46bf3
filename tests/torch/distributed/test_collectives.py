"""The collectives that move values, point-to-point calls, and their asynchronous forms."""

import datetime
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu

from npu_emu.torch.distributed.communicator import communicator_of
from tests.torch.distributed.ranks import on_ranks

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16]


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def empties(*lengths):
    return [torch.zeros(length, device="npu") for length in lengths]


def listed(tensors):
    return [x.tolist() for x in tensors]


def wait(work, async_op):
    assert (work is not None) == async_op
    if work:
        assert work.wait()
        assert work.is_completed()


def moves(rank):
    assert dist.get_backend() == "hccl"
    for async_op in (False, True):
        for dtype in DTYPES:
            x = npu([rank, 0, 1], dtype)
            wait(dist.broadcast(x, 1, async_op=async_op), async_op)
            assert x.tolist() == [1, 0, 1]

        parts, whole = empties(1, 2, 3), torch.zeros(3, 2, device="npu")
        wait(dist.all_gather(parts, npu([rank] * (rank + 1)), async_op=async_op), async_op)
        assert listed(parts) == [[0], [1, 1], [2, 2, 2]]
        whole[rank] = rank + 5  # The input is a part of the output, as in FSDP.
        wait(dist.all_gather_single(whole, whole[rank], async_op=async_op), async_op)
        assert whole.tolist() == [[5, 5], [6, 6], [7, 7]]

        (x,), given = empties(2), [npu([i, -i]) for i in range(3)] if rank == 2 else None
        wait(dist.scatter(x, given, 2, async_op=async_op), async_op)
        assert x.tolist() == [rank, -rank]

        parts = empties(*[rank + 1] * 3)
        given = [npu([10 * rank + i] * (i + 1)) for i in range(3)]
        wait(dist.all_to_all(parts, given, async_op=async_op), async_op)
        assert listed(parts) == [[10 * i + rank] * (rank + 1) for i in range(3)]
        (x,), counts = empties(3 * rank), ([rank] * 3, [0, 1, 2])
        wait(dist.all_to_all_single(x, npu([rank] * 3), *counts, async_op=async_op), async_op)
        assert x.tolist() == sorted([0, 1, 2] * rank)
        x = npu([rank, rank + 3, rank + 6])
        wait(dist.all_to_all_single(x, x, async_op=async_op), async_op)
        assert x.tolist() == [3 * rank, 3 * rank + 1, 3 * rank + 2]
        wait(dist.barrier(device_ids=[rank], async_op=async_op), async_op)

    parts = empties(1, 1, 1) if rank == 1 else None
    with pytest.warns(UserWarning, match="all_gather in its place"):
        dist.gather(npu([rank]), parts, 1)
    assert rank != 1 or listed(parts) == [[0], [1], [2]]

    (whole,) = empties(6)
    torch_npu.distributed.all_gather_into_tensor_uneven(whole, npu([rank] * (rank + 1)), [1, 2, 3])
    assert whole.tolist() == [0, 1, 1, 2, 2, 2]
    (own,) = empties(rank + 1)
    torch_npu.distributed.reduce_scatter_tensor_uneven(own, whole, [1, 2, 3])
    assert own.tolist() == [3 * rank] * (rank + 1)


def objects(rank):
    found = [None] * 3
    dist.all_gather_object(found, {"rank": rank, "x": npu([rank])})
    assert [(x["rank"], x["x"].item()) for x in found] == [(0, 0), (1, 1), (2, 2)]
    dist.gather_object("ab" * rank, found if rank == 0 else None)
    assert rank or found == ["", "ab", "abab"]
    box = [rank]
    dist.broadcast_object_list(box, 2)
    assert box == [2]
    dist.scatter_object_list(box, ["a", "bb", None], 0)
    assert box == [["a", "bb", None][rank]]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(box, 1 - rank)
        assert box == ["a"]


def subgroups(rank):
    ends = dist.new_group([0, 2])
    x = npu([rank + 1])
    if rank != 1:
        dist.all_reduce(x, group=ends)
        dist.broadcast(x.add_(rank), src=2, group=ends)
    assert x.item() == (2 if rank == 1 else 6)
    dist.destroy_process_group(ends)


def point_to_point(rank):
    ahead, behind = (rank + 1) % 3, (rank - 1) % 3
    halo = npu([rank, -1])
    calls = [dist.P2POp(dist.irecv, halo[1:], behind), dist.P2POp(dist.isend, halo[:1], ahead)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert halo.tolist() == [rank, behind]

    x = npu([rank])
    dist.isend(x, ahead)  # Nobody waits for it, and its tensor changes.
    x.fill_(9)
    assert dist.recv(x, behind) == behind
    assert x.item() == behind


def functional_forms(rank):
    group, x = dist.group.WORLD, npu([rank, 1, 2])
    results = [
        functional.all_reduce(x, "sum", group),
        functional.all_gather_single(x, 0, group),
        functional.reduce_scatter_single(x, "avg", 0, group).wait(),
        functional.all_to_all_single(x, None, None, group),
        functional.wait_tensor(functional.broadcast(x, 2, group)),
        *functional.all_reduce_coalesced([x, x[:1]], "max", group),
    ]
    assert {y.device for y in results} == {torch.device("npu", rank)}
    assert listed(results) == [
        [3, 3, 6],
        [0, 1, 2, 1, 1, 2, 2, 1, 2],
        [[1], [1], [2]][rank],
        [[0, 1, 2], [1, 1, 1], [2, 2, 2]][rank],
        [2, 1, 2],
        [2, 1, 2],
        [2],
    ]
    assert x.tolist() == [rank, 1, 2]
    gathered = functional.all_gather_single(x.requires_grad_(), 0, group)
    (gathered * torch.arange(9, device="npu")).sum().backward()
    assert x.grad.tolist() == [9 * rank, 9 * rank + 3, 9 * rank + 6]


def everything(rank):
    for check in (moves, objects, subgroups, point_to_point, functional_forms):
        check(rank)
    assert torch.npu.memory_allocated() == 0


def test_every_call_moves_the_right_values():
    on_ranks(3, everything)


def asynchrony(rank):
    x, signal = npu([1.0, 2.0]), npu([0])
    if rank == 0:  # Rank 1 joins the sum only after our message, so the sum must not block us.
        work = dist.all_reduce(x, async_op=True)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="did not end"):
            work.wait(datetime.timedelta(milliseconds=10))
        dist.send(signal + 1, 1)
        assert x.tolist() == [2, 4]  # Reading it waits.
        assert work.get_future().wait()[0] is x
    else:
        dist.recv(signal, 0)
        dist.all_reduce(x)


def disagreements(rank):
    with pytest.raises(RuntimeError, match=r"0 calls all_reduce of float32\[2\].*float32\[3\]"):
        dist.all_reduce(torch.ones(2 + rank, device="npu"))
    with pytest.raises(RuntimeError, match=r"float16\[2\] from 0; rank 1 calls .* bfloat16"):
        dist.broadcast(npu([1, 2], DTYPES[4 + rank]), 0)
    with pytest.raises(RuntimeError, match="rank 0 sends 1 values to its rank 1, which expects 2"):
        dist.all_to_all(empties(1 + rank, 1), empties(1, 1))
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="two devices"):
        dist.all_gather_single(torch.ones(2), npu([1]))
    with pytest.raises(RuntimeError, match="must make the same call"):  # As with many uneven parts.
        communicator_of(dist.group.WORLD).meet(f"all_gather of {[1000] * 63 + [rank]}")
    for sent in (npu([1], torch.float16), npu([1, 2], torch.bfloat16)):
        if rank == 0:
            dist.send(sent, 1)
        else:
            with pytest.raises(RuntimeError, match=r"expects float16\[2\], but .* rank 0 sent"):
                dist.recv(npu([0, 0], torch.float16), 0)
    x = torch.ones(2 + rank, device="npu")
    work = dist.all_reduce(x, async_op=True)
    for use in (work.wait, work.get_future().wait, x.tolist):
        with pytest.raises(RuntimeError, match="must make the same call"):
            use()


def waiting_and_disagreeing(rank):
    asynchrony(rank)
    disagreements(rank)


def test_an_asynchronous_call_returns_at_once_and_a_mismatch_is_named():
    on_ranks(2, waiting_and_disagreeing)


def sums(rank, devices):
    found = [torch.ones(1, device=device) for device in devices]
    for x in found:
        dist.all_reduce(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"barrier\(\): using the device")
        dist.barrier()
    config = dist.get_backend_config()
    dist.destroy_process_group()
    return config, listed(found)


@pytest.mark.parametrize(
    ("backend", "config", "devices"),
    [(None, "npu:hccl", ["npu"]), ("cpu:gloo,npu:hccl", "cpu:gloo,npu:hccl", ["cpu", "npu"])],
)
def test_ways_to_name_the_backend(backend, config, devices):
    assert on_ranks(2, sums, devices, backend=backend) == [(config, [[2]] * len(devices))] * 2


def as_for_cuda(rank):

    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert dist.is_nccl_available()
    where = {"rank": rank, "world_size": 2, "device_id": torch.device("cuda", rank)}
    dist.init_process_group("nccl", os.environ["STORE"], **where)
    return sums(rank, ["cuda"])


def test_transfer_to_npu_turns_nccl_into_hccl():
    assert on_ranks(2, as_for_cuda, backend=False) == [("npu:hccl", [[2]])] * 2
