"""`SyncBatchNorm` as torch_npu runs it. It computes in float32, whatever the input's dtype."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.tensor import index_of
from precision.adapter.norms import SYNC_BY_SQUARES


def _by_channel(x: Tensor) -> Tensor:
    """The sum of each channel of `x`, shaped to broadcast over it."""
    return x.sum([0, *range(2, x.dim())], keepdim=True)


def _like(sums: Tensor, vector: Tensor) -> Tensor:
    return vector.float().view_as(sums)


def _statistics(x: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and variance over the `x` of all ranks, and its number of values."""
    by_squares = SYNC_BY_SQUARES.on(origins.settings_here().hardware)
    own_count, own_sum = x.numel() // x.shape[1], _by_channel(x)
    spread = x if by_squares else x - own_sum / max(own_count, 1)
    own = torch.stack([own_sum, _by_channel(spread * spread), torch.full_like(own_sum, own_count)])
    gathered = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(gathered, own, group)
    sums, squares, counts = torch.stack(gathered, 1)
    count = int(counts.flatten(1)[:, 0].cpu().double().sum())
    if count < 2:
        raise ValueError(f"Expected more than 1 value per channel when training, got {count}")
    mean = sums.sum(0) / count
    if by_squares:
        return mean, squares.sum(0) / count - mean * mean, count
    between = (sums / counts.clamp(min=1) - mean).square() * counts
    return mean, (squares + between).sum(0) / count, count


class _SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        eps: float,
        momentum: float,
        group: dist.ProcessGroup,
        _: int,
    ) -> Tensor:
        wide = x.float()
        mean, variance, count = _statistics(wide, group)
        unbiased = variance * (count / (count - 1))
        for running, new in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                running.copy_(running.float() * (1 - momentum) + new.flatten() * momentum)
        inverse_deviation = 1 / (variance + eps).sqrt()
        ctx.save_for_backward(x, weight, mean, inverse_deviation)
        ctx.group, ctx.count = group, count
        y = (wide - mean) * inverse_deviation
        y = y if weight is None else y * _like(mean, weight)
        return (y if bias is None else y + _like(mean, bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        dy, centred = dy.float(), x.float() - mean
        total, moment = _by_channel(dy), _by_channel(dy * centred)
        # The parameters' gradients are this rank's alone, for DDP or FSDP to average.
        dw = (moment * inverse_deviation).flatten() if for_weight else None
        db, dx = total.flatten() if for_bias else None, None
        if for_x:
            dist.all_reduce(sums := torch.stack([total, moment]), group=ctx.group)
            offset, slope = sums / ctx.count
            gain = inverse_deviation if weight is None else inverse_deviation * _like(mean, weight)
            dx = ((dy - offset - centred * (slope * inverse_deviation.square())) * gain).to(x.dtype)
        return dx, dw, db, *[None] * 6


def for_the_device(pytorchs: Any) -> type:
    """A stand-in for the autograd function behind `SyncBatchNorm`, with ours for device tensors."""

    class SyncBatchNorm:
        @staticmethod
        def apply(x: Tensor, *rest: object) -> Tensor:
            function = pytorchs if index_of(x) is None else _SyncBatchNorm
            with torch.autocast("npu", enabled=False):
                return function.apply(x, *rest)

    return SyncBatchNorm
