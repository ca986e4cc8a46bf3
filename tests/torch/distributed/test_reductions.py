"""Reductions across real ranks: their bits, overflows, refusals and memory."""

import os
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import npu_emu as ne
from tests.oracles import collectives as twin
from tests.torch.distributed.ranks import on_ranks
from tests.torch.helpers import half, to_numpy, to_torch

HALVES = (np.float16, ml_dtypes.bfloat16)
SMALL, LARGE = 101, 70_001  # A small tensor is reduced whole, and a large one a slice on each rank.


def values(ranks, size, dtype):
    random = np.random.default_rng(size)
    return (random.normal(size=(ranks, size)) * 4.0 ** random.integers(-3, 4, size)).astype(dtype)


def assert_same_bits(x, expected):
    actual = to_numpy(x)
    assert actual.dtype == expected.dtype
    assert actual.tobytes() == expected.tobytes()


def reduced(x, op=ReduceOp.SUM):
    dist.all_reduce(x, op)
    return x


def follows_the_twin(rank, ranks):
    for order in twin.ORDERS:
        for dtype in HALVES:
            with ne.settings(collective_order=order):
                for size in (1, SMALL, LARGE):
                    arrays = values(ranks, size, dtype)
                    total, x = twin.all_reduce(arrays, order), to_torch(arrays[rank])
                    assert_same_bits(reduced(x.clone()), total)
                    dist.all_reduce(later := x.clone(), async_op=True).wait()
                    assert_same_bits(later, total)
                    if order != "rhd":  # The twin has no `reduce`, which shares the other trees.
                        dist.reduce(x, dst=1)
                        assert_same_bits(x, total if rank == 1 else arrays[rank])

                arrays = values(ranks, 120, dtype)
                x, share = to_torch(arrays[rank]), to_torch(arrays[0, : 120 // ranks])
                dist.reduce_scatter_single(share, x)
                assert_same_bits(share, twin.reduce_scatter(arrays, order)[rank])
                dist.reduce_scatter(share.zero_(), list(x.chunk(ranks)))
                assert_same_bits(share, twin.reduce_scatter(arrays, order)[rank])


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3, 4])
def test_each_order_gives_the_twins_bits(ranks):
    on_ranks(ranks, follows_the_twin, ranks)


def sums_by_place(rank):
    def at_three_places():
        return reduced(half(*[[2048, 1, 1][rank]] * 3)).tolist()

    os.environ["HCCL_DETERMINISTIC"] = "strict"  # As scripts do, after their imports.
    dist.init_process_group("hccl", os.environ["STORE"], rank=rank, world_size=3)
    with ne.settings(collective_order="ring"):
        by_ring = at_three_places()
    return by_ring, at_three_places()


def test_only_the_rings_result_depends_on_a_values_place():
    # In float16 2048 + 1 is 2048, so the ones count only where they meet first: in the first slice.
    expected = ([2050, 2048, 2048], [2048] * 3)
    assert on_ranks(3, sums_by_place, backend=False, chip="A3") == [expected] * 3


def other_operators(rank):
    x = half(rank + 2, -rank)
    assert reduced(x.clone(), ReduceOp.PRODUCT).tolist() == [24, 0]
    assert reduced(x.clone(), ReduceOp.MIN).tolist() == [2, -2]
    assert reduced(x.clone(), ReduceOp.MAX).tolist() == [4, 0]
    assert reduced(x.clone(), ReduceOp.PREMUL_SUM(0.5)).tolist() == [4.5, -1.5]
    share, whole = half(0), half(2, 4, 6)
    dist.reduce_scatter_single(share, whole, ReduceOp.PREMUL_SUM(half(0.5)))
    assert (share.item(), whole.tolist()) == (3 * rank + 3, [1, 2, 3])

    # AVG rounds the sum, 2050 + 1, and then the quotient. It can overflow where no mean does.
    means = reduced(half([2048, 2, 1][rank], 30000), ReduceOp.AVG)
    assert means.tolist() == [684, float("inf")]

    for dtype, given, op, expected in [
        (torch.int64, 2**60 + rank, ReduceOp.SUM, 3 * 2**60 + 3),
        (torch.int8, 100, ReduceOp.SUM, 44),
        (torch.uint8, 100 + rank, ReduceOp.MAX, 102),
        (torch.bool, rank == 1, ReduceOp.SUM, True),
        (torch.bool, rank == 1, ReduceOp.MIN, False),
    ]:
        assert reduced(torch.tensor(given, dtype=dtype, device="npu"), op).item() == expected
    assert reduced(torch.ones(0, 2, device="npu"), ReduceOp.AVG).shape == (0, 2)
    with ne.settings(chip="950"), ne.record() as report:
        assert reduced(torch.tensor(-rank - rank // 2).npu(), ReduceOp.AVG).item() == -1
        wide = torch.empty(2, dtype=torch.float64, device="npu")
        wide.copy_(torch.tensor([1 + rank * 2.0**-40, 1e308], dtype=torch.float64))
        assert reduced(wide).tolist() == [3 + 3 * 2.0**-40, float("inf")]
    assert report.first_overflow.operator == "HcclAllReduce"


def refusals(rank):
    def refused(match, call):
        with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match=match):
            call()
        with ne.record() as report, pytest.warns(ne.RefusedOnDeviceWarning, match=match):
            result = call()
        assert "refused" in [row.verdict for row in report.failures]
        return result.tolist()

    def ones(dtype, *shape):
        return torch.ones(shape or 3, dtype=dtype, device="npu")

    def scattered(x):
        dist.reduce_scatter_single(share := x[:1].clone(), x)
        return share

    def gathered():
        dist.group.WORLD.gather([[half(0)] * 3] if rank == 0 else [], [x := half(1)]).wait()
        return x

    assert refused("no BOR", lambda: reduced(ones(torch.int32) << rank, ReduceOp.BOR)) == [7] * 3
    assert refused("reduce float64", lambda: reduced(ones(torch.float64))) == [3] * 3
    assert refused("PRODUCT of bfloat16", lambda: reduced(ones(torch.bfloat16), ReduceOp.PRODUCT))
    assert refused("AVG of int32", lambda: reduced(ones(torch.int32), ReduceOp.AVG)) == [1] * 3
    assert refused("reduce uint8", lambda: scattered(ones(torch.uint8))) == [3]
    assert refused("contiguous", lambda: reduced(ones(torch.half, 2, 2).triu().T)) == [
        [3, 0],
        [3, 3],
    ]
    assert refused("no gather", gathered) == [1]
    with ne.settings(chip="910A"):
        assert refused("reduce int16", lambda: reduced(ones(torch.int16))) == [3] * 3
    with pytest.raises(ne.UnsupportedOnChip, match="any source"):
        dist.recv(half(0))
    with pytest.raises(ne.UnsupportedOnChip, match="PREMUL_SUM cannot take int32"):
        reduced(ones(torch.int32), ReduceOp.PREMUL_SUM(2.0))


def operators_and_refusals(rank):
    other_operators(rank)
    refusals(rank)


def test_the_other_operators_and_what_a_device_refuses():
    on_ranks(3, operators_and_refusals)


def saturates(rank):
    warnings.filterwarnings("ignore", ".*gloo takes no device tensors", ne.RefusedOnDeviceWarning)
    for size in (SMALL, LARGE):
        for async_op in (False, True):
            arrays = np.ones((3, size), np.float16)
            arrays[:, 0] = -40000, 40000, 40000  # In the ring, it saturates and then comes back.
            x = to_torch(arrays[rank])
            torch.npu.clear_npu_overflow_flag()
            reduced(torch.ones_like(x))
            assert not torch.npu.get_npu_overflow_flag()
            with ne.record() as report:
                work = dist.all_reduce(x, async_op=async_op)
                assert not work or work.wait()
            assert torch.npu.get_npu_overflow_flag()
            assert_same_bits(x, twin.all_reduce(arrays, "ring", saturate=True))
            assert x[0].item() == 25504
            first = report.first_overflow
            assert (first.operator, first.events.overflow) == ("HcclAllReduce", 1)
            assert "test_reductions.py" in first.source
    return [row.note for row in report.ops if row.verdict == "refused"]


@pytest.mark.parametrize(
    "backend", ["hccl", "gloo", pytest.param("cpu:gloo,npu:gloo", marks=pytest.mark.slow)]
)
def test_a_saturated_sum_raises_every_ranks_flag_on_any_backend(backend):
    for notes in on_ranks(3, saturates, backend=backend, chip="910A"):
        assert len(notes) == (backend != "hccl")


def overflow_that_travels(rank):
    with ne.record() as report:
        x = half(60000 if rank else 1) * 2
        dist.broadcast(x, 1)
        torch.where(torch.tensor(False, device="npu"), x, 0)  # Here it is dropped, but not there.
    return report.passed


def test_an_overflow_that_leaves_its_rank_is_not_excused():
    assert on_ranks(2, overflow_that_travels) == [True, False]


def host_memory(rank):
    def high_water():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) << 10

    reduced(torch.ones(1 << 17, device="npu"))
    x = torch.empty(1 << 24, device="npu").fill_(1)
    with open("/proc/self/clear_refs", "w") as peaks:
        peaks.write("5")
    before, device = high_water(), torch.npu.max_memory_allocated()
    reduced(x)
    assert torch.npu.max_memory_allocated() == device
    return (high_water() - before) / x.nbytes


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="It reads Linux's peaks.")
def test_memory_does_not_grow_with_the_ranks():
    assert max(on_ranks(5, host_memory)) < 2
