"""`scaled_dot_product_attention`: one fused operator, or PyTorch's separate steps."""

import math

import torch
from torch import Tensor

from npu_emu.ops.cube.attention import TRAINING, Attention, default_scale
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.kernels.attention import attention
from npu_emu.torch.kernels.registry import instead_of


@instead_of(private.nn.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    if not origins.chip_has(TRAINING.name):
        if attn_mask is not None and is_boolean:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        return private.attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    has_one_group_size = not enable_gqa or key.shape[-3:-2] == value.shape[-3:-2]
    if not (0 <= dropout_p <= 1 and has_one_group_size):
        return NotImplemented
    visible, additive = (attn_mask, None) if is_boolean else (None, attn_mask)
    if is_causal:
        earlier = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device="cpu")
        earlier.tril_()
        visible = earlier if visible is None else visible & earlier.to(visible.device)
    how = Attention(default_scale(query) if scale is None else scale, dropout=dropout_p)
    return attention(query, key, value, additive, visible, how, enable_gqa)[0]
