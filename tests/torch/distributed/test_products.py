"""The three matmuls with communication."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_npu

import npu_emu as ne
from tests.oracles import collectives as twin
from tests.torch.distributed.ranks import on_ranks
from tests.torch.helpers import to_numpy, to_torch

RANKS, M, K, N = 4, 8, 256, 6
RANDOM = np.random.default_rng(0)
# Whole numbers, whose products are exact in the Cube, but too long for float16.
X, W = RANDOM.integers(-40, 40, (RANKS, M, K)), RANDOM.integers(-15, 15, (RANKS, K, N))
BIAS, X3 = RANDOM.integers(-9, 9, (RANKS, N)), RANDOM.integers(-9, 9, (RANKS, M, N))


def f16(x):
    return np.asarray(x).astype(np.float16)


def summed(products):
    return twin.all_reduce(f16(products), "mesh")


def name_of(group, rank):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)


def results(rank):
    hcom, same = name_of(dist.group.WORLD, rank), np.testing.assert_array_equal
    x, w, bias, x3 = (to_torch(f16(a[rank])) for a in (X, W, BIAS, X3))
    assert (summed(X @ W) != f16((X @ W).sum(0))).any()

    y = torch_npu.npu_mm_all_reduce_base(x[None], w, hcom, bias=bias, x3=x3[None])
    same(to_numpy(y), summed(f16(X @ W + BIAS[:, None]) + f16(X3))[None])
    y = torch.ops.npu.npu_mm_reduce_scatter_base(x, w, hcom, RANKS, bias=bias * 0)
    same(to_numpy(y), twin.reduce_scatter(f16(X @ W), "mesh")[rank])
    y, rows = torch_npu.npu_all_gather_base_mm(x, w, hcom, RANKS)
    same(to_numpy(rows), X.reshape(-1, K))
    same(to_numpy(y), f16(X.reshape(-1, K) @ W[rank]))

    scale, by_row = torch.full((N,), 0.25).npu(), torch.full((M, 1), rank + 1.0).npu()
    scaled = X @ W * np.arange(1, RANKS + 1)[:, None, None] / 4
    y = torch_npu.npu_mm_all_reduce_base(x, w.char(), hcom, antiquant_scale=scale.half())
    same(to_numpy(y), summed(X @ W / 4))
    x, w, scales = x.char(), w.char(), {"x1_scale": by_row, "x2_scale": scale, "comm_mode": "aiv"}
    y = torch_npu.npu_mm_all_reduce_base(
        x, w, hcom, dequant_scale=scale, pertoken_scale=by_row[:, 0]
    )
    same(to_numpy(y), summed(scaled))
    y = torch_npu.npu_mm_reduce_scatter_base(x, w, hcom, RANKS, **scales)
    same(to_numpy(y), twin.reduce_scatter(f16(scaled), "mesh")[rank])
    y, rows = torch_npu.npu_all_gather_base_mm(x, w, hcom, RANKS, gather_output=False, **scales)
    same(to_numpy(y), f16(X @ W[rank] * np.arange(1, RANKS + 1)[:, None, None] / 4).reshape(-1, N))
    assert not rows.numel()


def refusals(rank):
    hcom, three = name_of(dist.group.WORLD, rank), dist.new_group([0, 1, 2])
    x, w = to_torch(f16(X[rank])), to_torch(f16(W[rank]))
    all_reduce, scatter = torch_npu.npu_mm_all_reduce_base, torch_npu.npu_mm_reduce_scatter_base
    for match, call in {
        "x1 in float16 or bfloat16": lambda: all_reduce(x.float(), w.float(), hcom),
        "only reduce_op='sum'": lambda: all_reduce(x, w, hcom, reduce_op="max"),
        "comm_turn=0": lambda: all_reduce(x, w, hcom, comm_turn=1),
        "transposed": lambda: all_reduce(x.T.contiguous().T, w, hcom),
        "comm_quant": lambda: all_reduce(x, w, hcom, comm_quant_scale_1=w[0]),
        "not K = 255": lambda: scatter(x[:, 1:], w[1:], hcom, RANKS),
        "no bias but zeros": lambda: scatter(x, w, hcom, RANKS, bias=w[0]),
        "comm_mode='aiv'": lambda: scatter(x.char(), w.char(), hcom, RANKS, x2_scale=w[0].float()),
        "gather_index": lambda: torch_npu.npu_all_gather_base_mm(x, w, hcom, RANKS, gather_index=1),
    }.items():
        with pytest.raises(ne.UnsupportedOnChip, match=match):
            call()
    for match, call in {
        "7 rows among 4": lambda: scatter(x[1:], w, hcom, RANKS),
        "world_size=2": lambda: scatter(x, w, hcom, 2),
        "get_hccl_comm_name": lambda: all_reduce(x, w, "mine"),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
    with ne.settings(chip="910A"), pytest.raises(ne.UnsupportedOnChip, match="does not exist"):
        all_reduce(x, w, hcom)
    if rank < 3:
        with pytest.raises(ne.UnsupportedOnChip, match="this group has 3"):
            all_reduce(x, w, name_of(three, rank))
    with pytest.raises(NotImplementedError, match="no gradient"):
        all_reduce(x.requires_grad_(), w, hcom).sum().backward()


def both(rank):
    results(rank)
    refusals(rank)


def test_each_rank_rounds_its_product_and_the_limits_hold():
    on_ranks(RANKS, both)
