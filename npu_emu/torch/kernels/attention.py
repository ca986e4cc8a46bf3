"""Attention as one operator, for `scaled_dot_product_attention` and `npu_fusion_attention`."""

from typing import Any

import numpy as np
import torch

from npu_emu.ops.attention import Attention, attend
from npu_emu.ops.padding import bucket, padded
from npu_emu.torch import following, fusion, sites
from npu_emu.torch.arrays import as_array, as_tensor
from npu_emu.torch.gradients import differentiable
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.launch import dispatched, launch, may_pad, run
from npu_emu.torch.tensor import on_host

_LEAST_KEYS = 128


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
        visible = torch.ones(lengths, dtype=torch.bool) if visible is None else visible
        visible = visible.expand(*visible.shape[:-2], *lengths)
        if how.dropout:
            kept = survivors((*q.shape[:-1], lengths[1]), how.dropout)
    function = dispatched(attend, how=how, causal=False, grouped=grouped)
    operands = (q, k, v, additive, visible, kept)

    def forward() -> Any:
        if not may_pad():
            return launch(function, *operands)
        sizes = [bucket(lengths[0]), bucket(lengths[1], _LEAST_KEYS)]
        rows = (
            padded(as_array(x), [sizes[i], x.shape[-1]], 0) for x, i in ((q, 0), (k, 1), (v, 1))
        )
        masks = (x if x is None else _padded_mask(x, lengths, sizes) for x in operands[3:])
        results = run(function, *rows, *masks)
        return [
            as_tensor(x[..., : lengths[0], :]) for x in (results if how.statistics else [results])
        ]

    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"There are {k.shape[-2]} keys, but {v.shape[-2]} values.")
    return differentiable(
        function, *operands, forward=forward, rule=following.attention(additive, visible)
    )


def _padded_mask(mask: torch.Tensor, lengths: tuple[int, int], sizes: list[int]) -> Any:
    return padded(np.broadcast_to(as_array(mask), (*mask.shape[:-2], *lengths)), sizes, 0)
