"""`SyncBatchNorm`, against PyTorch's `BatchNorm` of the whole batch on the CPU."""

import pytest
import torch
from torch import nn

from tests.torch.distributed.models import assert_follows
from tests.torch.distributed.ranks import on_ranks


def results(norm, x, dy):
    x = x.clone().requires_grad_()
    (y := norm(x)).backward(dy)
    gradients = {name: p.grad for name, p in norm.named_parameters()}
    return {"y": y.detach(), "dx": x.grad}, gradients, dict(norm.named_buffers())


def _compare(rank, sizes, shape, dtype, options):
    whole = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], **options)
    for parameter in whole.parameters():
        nn.init.normal_(parameter)
    norm = nn.SyncBatchNorm(shape[0], **options).npu()
    norm.load_state_dict(whole.state_dict())
    x, dy = (torch.randn(2, sum(sizes), *shape) + 1).to(dtype)
    own, gradients, buffers = results(norm, x.split(sizes)[rank].npu(), dy.split(sizes)[rank].npu())
    expected = results(whole, x.float(), dy.float())
    for gradient in gradients.values():
        torch.distributed.all_reduce(gradient)
    assert {x.dtype for x in own.values()} == {dtype}
    if sizes[rank]:
        shares = {name: x.split(sizes)[rank] for name, x in expected[0].items()}
        assert_follows(own, shares, max(1e-4, torch.finfo(dtype).eps))
    assert_follows(gradients, expected[1])
    assert_follows(buffers, expected[2])


@pytest.mark.parametrize(
    "case",
    [
        ([1, 4], (3, 2, 2), torch.float32, {}),
        pytest.param(
            ([3, 0, 2], (3, 4), torch.float16, {"momentum": None}), marks=pytest.mark.slow
        ),
        pytest.param(
            ([2, 3], (3,), torch.float32, {"affine": False, "track_running_stats": False}),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_uneven_batches_follow_the_whole_batch(case):
    on_ranks(len(case[0]), _compare, *case)


def _variance_far_from_zero(rank):
    norm = nn.SyncBatchNorm(1, momentum=1.0).npu()
    norm(torch.tensor([[8191.0], [8193.0]], device="npu"))
    return norm.running_var.item()


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "variance"), [("910B", 0), ("A100", 4 / 3)])
def test_sums_of_squares_cancel(chip, variance):
    assert on_ranks(2, _variance_far_from_zero, chip=chip) == [pytest.approx(variance)] * 2
