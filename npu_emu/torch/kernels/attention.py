"""Attention as one operator, for `scaled_dot_product_attention` and `npu_fusion_attention`."""

import torch

from npu_emu.ops.cube.attention import Attention, attend
from npu_emu.torch.execution import fusion, overflow_tracking, sites
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.tensors.tensor import on_host


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    additive: torch.Tensor | None,
    visible: torch.Tensor | None,
    how: Attention,
    grouped: bool,
) -> tuple[torch.Tensor, ...]:
    """Attend to the `visible` keys, which may be a CPU tensor."""
    lengths = (q.shape[-2], k.shape[-2])
    kept = None
    with sites.at(sites.site_of([q, k, v])), on_host():
        fusion.flush()
        visible = torch.ones(1, 1, dtype=torch.bool) if visible is None else visible
        visible = visible.expand(*visible.shape[:-2], *lengths)
        if how.dropout:
            kept = survivors((*q.shape[:-1], lengths[1]), how.dropout)
    function = dispatched(attend, how=how, causal=False, grouped=grouped)
    operands = (q, k, v, additive, visible, kept)
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"There are {k.shape[-2]} keys, but {v.shape[-2]} values.")
    return differentiable(function, *operands, rule=overflow_tracking.attention(additive, visible))
