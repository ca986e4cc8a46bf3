"""Attention as one operator, for PyTorch's function and for torch_npu's."""

import torch
from torch import Tensor

from npu_emu.ops.cube.attention import Attention, attend
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.tensors.host import on_host


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    additive: Tensor | None,
    visible: Tensor | None,
    how: Attention,
    grouped: bool,
) -> tuple[Tensor, ...]:
    """Run attention as one kernel. `additive` is added to the scores; `visible` masks keys."""
    lengths = (q.shape[-2], k.shape[-2])
    kept = None
    with origins.running(origins.of_operands([q, k, v])), on_host():
        # The mask of visible keys may be a CPU tensor.
        visible = torch.ones(1, 1, dtype=torch.bool) if visible is None else visible
        visible = visible.expand(*visible.shape[:-2], *lengths)
        if how.dropout:
            kept = survivors((*q.shape[:-1], lengths[1]), how.dropout)
    function = dispatched(attend, how=how, causal=False, grouped=grouped)
    operands = (q, k, v, additive, visible, kept)
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"There are {k.shape[-2]} keys, but {v.shape[-2]} values.")
    return differentiable(function, *operands, rule=overflow_tracking.attention(additive, visible))
