"""`scaled_dot_product_attention`: one fused operator, or PyTorch's separate steps."""

import math

import torch
from torch import Tensor

from npu_emu.ops.cube.attention import Attention, default_scale
from npu_emu.ops.cube.attention_routing import check_mask, fusion_limits, is_fused
from npu_emu.state.context import Context
from npu_emu.state.store import current_context
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.kernels.attention import attention
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.tensors.tensor import dtype_name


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
    operands, dtype, mask_dtype = (query, key, value), dtype_name(query.dtype), None
    if not all(x.dtype == query.dtype and x.is_floating_point() and x.dim() > 1 for x in operands):
        raise TypeError("Attention takes operands of one float dtype, with two or more axes.")
    if not 0 <= dropout_p <= 1:
        return NotImplemented
    if attn_mask is not None:
        if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
            raise TypeError("Attention takes a boolean or floating-point mask.")
        mask_dtype = dtype_name(attn_mask.dtype)
        check_mask(origins.here(query.get_device()).context(), dtype, mask_dtype, is_causal)

    context = _context_here()
    has_one_group_size = not enable_gqa or key.shape[-3:-2] == value.shape[-3:-2]
    if not (
        has_one_group_size and is_fused(context, [x.shape for x in operands], dtype, mask_dtype)
    ):
        return _by_separate_steps(operands, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    visible, additive = (attn_mask, None) if mask_dtype == "bool" else (None, attn_mask)
    if is_causal:
        earlier = _earlier_keys(query, key)
        visible = earlier if visible is None else visible & earlier.to(visible.device)
    how = Attention(default_scale(query) if scale is None else scale, dropout=dropout_p)
    grouped = enable_gqa or (fusion_limits(context) is not None and query.size(1) != key.size(1))
    may_average = mask_dtype == "bool"
    return attention(*operands, additive, visible, how, grouped, may_average=may_average)[0]


def _context_here() -> Context:
    """A call's context, in which the attention backends that PyTorch has off are off too."""
    context = origins.here().context() if origins.in_backward() else current_context()
    if not context.run.is_compatible:
        return context
    cuda = torch.backends.cuda
    backends = {
        "flash": cuda.flash_sdp_enabled(),
        "mem_efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    off = {name for name, is_on in backends.items() if not is_on}
    return context.with_run(disabled_sdp=context.run.disabled_sdp | off)


def _earlier_keys(query: Tensor, key: Tensor) -> Tensor:
    """The causal mask, on the CPU."""
    return torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device="cpu").tril_()


def _by_separate_steps(
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """PyTorch's math path for the query, key and value in `operands`, on the chip's operators."""
    query, key, _ = operands
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    if mask is not None and is_causal:
        mask = torch.where(_earlier_keys(query, key).to(mask.device), mask, -math.inf)
        is_causal = False
    # PyTorch would widen the operands itself, but then also narrow the probabilities, which nothing
    # reads. That Cast would cost time, and its underflows would count in a report.
    stays_narrow = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    q, k, v = (x if stays_narrow else x.float() for x in operands)
    y, _ = private.attention_math(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return y.to(query.dtype)
