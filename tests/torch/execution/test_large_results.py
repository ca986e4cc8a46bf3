"""Results that will not fit the device, and random draws that are made in pieces."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.oracles import draws

MIB = 1 << 20
# A square of this side takes terabytes, so a host that tried to hold one would refuse at once.
SIDE = 1 << 21


def limit_to(nbytes):
    torch.npu.set_per_process_memory_fraction(nbytes / torch.npu.mem_get_info()[1])


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype, device="npu").expand(shape)


def column(dtype=torch.float32):
    return ones(SIDE, 1, dtype=dtype)


def square(dtype=torch.float32):
    return ones(SIDE, SIDE, dtype=dtype)


def picks():
    return torch.zeros((), dtype=torch.long, device="npu").expand(SIDE)


SQUARES = {  # Each result has SIDE**2 elements of four bytes.
    "zeros": lambda: torch.zeros(SIDE, SIDE, device="npu"),
    "randn": lambda: torch.randn(SIDE, SIDE, device="npu"),
    "arange": lambda: torch.arange(SIDE**2, dtype=torch.float32, device="npu"),
    "linspace": lambda: torch.linspace(0, 1, SIDE**2, device="npu"),
    "eye": lambda: torch.eye(SIDE, device="npu"),
    "new_full": lambda: column().new_full((SIDE, SIDE), 2),
    "rand_like": lambda: torch.rand_like(square()),
    "transfer": lambda: torch.ones(()).expand(SIDE, SIDE).npu(),
    "contiguous": lambda: square().contiguous(),
    "cast": lambda: square(torch.half).float(),
    "repeat": lambda: column().repeat(1, SIDE),
    "cat": lambda: torch.cat([ones(SIDE // 2, SIDE)] * 2),
    "pad": lambda: F.pad(column(), (0, SIDE - 1)),
    "index": lambda: column().T[picks()],
    "index_select": lambda: column().index_select(1, picks()),
    "embedding": lambda: F.embedding(picks(), column().T),
    "upsample": lambda: F.interpolate(ones(1, 1, 1, 1), (SIDE, SIDE)),
    "where": lambda: torch.where(column(torch.bool), column().T, 0),
    "add": lambda: column() + column().T,
    "add into out": lambda: torch.add(column(), column().T, out=ones(0).clone()),
    "integer add": lambda: column(torch.int32) + column(torch.int32).T,
    "integer division": lambda: column(torch.int32) // column(torch.int32).T,
    "outer": lambda: torch.outer(ones(SIDE), ones(SIDE)),
    "mm": lambda: torch.mm(column(), column().T),
    "matmul": lambda: column() @ column().T,
    "linear": lambda: F.linear(column(), column()),
    "convolution": lambda: F.conv1d(ones(1, 1, SIDE), ones(SIDE, 1, 1)),
    "dropout": lambda: torch.native_dropout(square(), 0.5, True),
    "fallback": lambda: square().lgamma(),
}


@pytest.mark.parametrize("make", SQUARES.values(), ids=SQUARES)
def test_a_result_that_will_not_fit_raises_before_it_is_made(make):
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 16384\.00 GiB"):
        make()
    stats = torch.npu.memory_stats()
    assert (stats["num_ooms"], stats["num_alloc_retries"]) == (1, 1)
    assert stats["allocated_bytes.all.peak"] < MIB


def test_a_refused_call_draws_nothing_and_raises_no_flag():
    with ne.settings(chip="910A"):
        x = torch.full((), 6e4, dtype=torch.half, device="npu").expand(2 * MIB)
        limit_to(4 * MIB)
        state = torch.npu.get_rng_state()
        for call in (lambda: x + x, lambda: torch.native_dropout(x, 0.5, True)):
            with pytest.raises(torch.OutOfMemoryError):
                call()
        assert torch.equal(torch.npu.get_rng_state(), state)
        assert not torch.npu.get_npu_overflow_flag()


def test_work_that_needs_no_new_memory_runs_on_a_full_device():
    x = torch.ones(MIB // 2, device="npu")
    y = torch.ones(MIB // 2, dtype=torch.half, device="npu")
    rest = torch.empty(17 * MIB - 2048, dtype=torch.uint8, device="npu")
    limit_to(21 * MIB)
    x.copy_(y).add_(y)
    torch.neg(x, out=x)
    assert x.unsafe_split(MIB // 2)[0].data_ptr() == x.data_ptr()
    with pytest.raises(torch.OutOfMemoryError):
        x.clone()
    assert x.cpu().unique().tolist() == [-2]
    del rest


def test_a_wrong_call_is_not_taken_for_a_large_one():
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        torch.cat([square(), ones(SIDE, SIDE - 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_draws_fill_any_strides_in_the_order_of_the_elements(dtype):
    whole = torch.zeros(131, 2, 260, dtype=dtype, device="npu")
    x = whole[:, :, 1::2].permute(1, 2, 0)
    count = x.numel()
    torch.npu.manual_seed(5)
    expected = torch.tensor(1 + 2 * draws.normal(5, 0, count)).to(dtype)
    assert torch.equal(x.normal_(1, 2).cpu().flatten(), expected)
    expected = torch.tensor(3 + 2 * draws.uniform(5, 2 * count, count)).to(dtype)
    assert torch.equal(x.uniform_(3, 5).cpu().flatten(), expected.masked_fill(expected == 5, 3))
    assert not whole[:, :, ::2].any()
    assert torch.npu.get_rng_state().view(torch.long).tolist() == [5, 3 * count]


def test_dropout_keeps_the_elements_whose_draws_reach_its_probability():
    torch.npu.manual_seed(5)
    _, mask = torch.native_dropout(ones(3, 7001), 0.3, True)
    np.testing.assert_array_equal(mask.cpu().flatten(), draws.uniform(5, 0, 21003) >= 0.3)


def test_draws_refuse_a_tensor_whose_elements_share_memory():
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.zeros(1 << 14, device="npu").expand(2, -1).normal_()
