"""torch_npu's attention for inference: of a prompt, and of one new token."""

from collections.abc import Sequence

from torch import Tensor

from npu_emu.ops.cube.attention import INCREMENTAL, PROMPT
from npu_emu.torch.api.operators.attention import layouts
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.inference.caches import Lengths, Paging
from npu_emu.torch.api.operators.attention.inference.calls import Heads, Inference
from npu_emu.torch.api.operators.attention.layouts import TOKENS
from npu_emu.torch.api.operators.attention.masks import NO_LIMIT, Sparsity
from npu_emu.torch.api.operators.checks import current_chip
from npu_emu.torch.api.operators.registry import operator
from precision.adapter.attention import (
    COMMON_MODES,
    INCREMENTAL_BLOCKS,
    PRECISE_MODES_FROM,
    PROMPT_HAS_SPARSE_MODES,
)
from precision.errors import choose


@operator
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> Tensor:
    """PromptFlashAttention: `softmax(scale_value * q @ k.T + pse_shift) @ v`, with no gradient.

    Float16 scores stay in float16, unless there is a `pse_shift` or `sparse_mode` is 10 or more.

    Args:
        query, key, value: All float16, or all bfloat16.
        atten_mask: True hides a key. A full mask may have three axes, `[B, Sq, Skv]`.
        pse_shift: A bias of `[B or 1, N, Sq, Skv]`.
        actual_seq_lengths, actual_seq_lengths_kv: How many queries and keys each sequence has. One
            entry serves all. In TND they are running totals.
        num_heads, num_key_value_heads: The heads of `query`, and of the others. 0 means as many.
        scale_value: The factor on the scores.
        pre_tokens, next_tokens: How far back and ahead a query sees, in modes 0 and 4.
        input_layout: BSH, BSND, BNSD or TND, or BNSD_BSND for a result in BSND.
        sparse_mode: 0 to 4, as in `npu_fusion_attention`, or 10 more for high precision.
        padding_mask: Must be None, as on a device.
        deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2: Must be None, for
            quantised attention is not emulated.

    >>> q, v = torch.zeros(1, 2, 1).half().npu(), torch.tensor([[[2.0], [4.0]]]).half().npu()
    >>> torch_npu.npu_prompt_flash_attention(q, q, v).tolist()
    [[[3.0], [3.0]]]
    """
    checks = Checks.of("npu_prompt_flash_attention", query, key, value, atten_mask, pse_shift)
    checks.check_no_padding_mask(padding_mask)
    checks.check_unquantised(deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2)
    layout, result_layout = choose("input_layout", input_layout, layouts.OF_INFERENCE)
    is_precise = sparse_mode >= PRECISE_MODES_FROM
    mode = sparse_mode - PRECISE_MODES_FROM * is_precise
    if mode not in COMMON_MODES:
        raise checks.error(f"sparse_mode must be from 0 to 4, or 10 to 14, not {sparse_mode}.")
    if sparse_mode and not PROMPT_HAS_SPARSE_MODES.on(current_chip()):
        raise checks.error(f"The chip lacks sparse_mode {sparse_mode}. Use 0, with a full mask.")
    heads = Heads(checks, layout, num_heads, num_key_value_heads)
    (y,) = Inference(
        heads,
        *heads.operands(query, key, value),
        kernel=PROMPT,
        is_fast=not is_precise and pse_shift is None,
        scale=scale_value,
        pse=pse_shift,
        mask=atten_mask,
        sparsity=Sparsity(mode, pre_tokens, next_tokens),
    ).run(
        Lengths("actual_seq_lengths", actual_seq_lengths),
        Lengths("actual_seq_lengths_kv", actual_seq_lengths_kv),
    )
    return layouts.laid_out(y, result_layout)


@operator
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """IncreFlashAttention: `npu_prompt_flash_attention` for one query in each sequence.

    Args:
        query, key, value, padding_mask, pse_shift, num_heads, num_key_value_heads, scale_value: As
            in `npu_prompt_flash_attention`.
        atten_mask: `[B, Skv]`, perhaps with axes of 1 in between. True hides a key.
        actual_seq_lengths: How many keys each sequence has. One entry serves all.
        block_table, block_size: Make `key` and `value` caches of `[blocks, block_size, N * D]`, or
            in BNSD also `[blocks, N, block_size, D]`. The int32 table lists each sequence's blocks.
        kv_padding_size: With it, each sequence's keys end this many tokens before the last.
        input_layout: BSH, BSND or BNSD.
        inner_precise: 1 keeps float16 scores in float16, and 0 widens them.
        antiquant_scale, antiquant_offset, dequant_scale1, quant_scale1, dequant_scale2,
            quant_scale2, quant_offset2: Must be None, for quantised attention is not emulated.

    >>> k, v = torch.zeros(1, 3, 1).half().npu(), torch.tensor([[[2.0], [4], [9]]]).half().npu()
    >>> torch_npu.npu_incre_flash_attention(k[:, :1], k, v, actual_seq_lengths=[2]).tolist()
    [[[3.0]]]
    """
    tensors = (query, key, value, atten_mask, pse_shift, block_table, kv_padding_size)
    checks = Checks.of("npu_incre_flash_attention", *tensors)
    checks.check_no_padding_mask(padding_mask)
    checks.check_unquantised(antiquant_scale, antiquant_offset, dequant_scale1, dequant_scale2)
    checks.check_unquantised(quant_scale1, quant_scale2, quant_offset2)
    layout = choose("input_layout", input_layout, {x: x for x in ("BSH", "BSND", "BNSD")})
    if inner_precise not in (0, 1):
        raise checks.error(f"inner_precise must be 0 or 1, not {inner_precise}.")
    paging = None if block_table is None else Paging(block_table, block_size, INCREMENTAL_BLOCKS)
    heads = Heads(checks, layout, num_heads, num_key_value_heads, paging)
    q, k, v = heads.operands(query, key, value)
    if q.shape[TOKENS] != 1:
        raise checks.error(
            f"It takes one query for each sequence, not {q.shape[TOKENS]}. "
            "Use npu_prompt_flash_attention."
        )
    (y,) = Inference(
        heads,
        *(q, k, v),
        kernel=INCREMENTAL,
        is_fast=bool(inner_precise),
        scale=scale_value,
        pse=pse_shift,
        mask=atten_mask,
        sparsity=Sparsity(0),
    ).run(Lengths("query"), Lengths("actual_seq_lengths", actual_seq_lengths, kv_padding_size))
    return layouts.laid_out(y, layout)
