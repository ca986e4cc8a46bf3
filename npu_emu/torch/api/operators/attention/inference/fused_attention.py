"""`npu_fused_infer_attention_score`, which serves both prompts and single new tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.ops.cube.attention import INCREMENTAL, PROMPT
from npu_emu.torch.api.operators.arguments import integers
from npu_emu.torch.api.operators.attention import layouts
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.inference.caches import Lengths, Paging
from npu_emu.torch.api.operators.attention.inference.calls import FACT, Heads, Inference, Pair
from npu_emu.torch.api.operators.attention.layouts import PACKED, TOKENS
from npu_emu.torch.api.operators.attention.lengths import per_batch
from npu_emu.torch.api.operators.attention.masks import NO_LIMIT, Sparsity
from npu_emu.torch.api.operators.checks import current_chip
from npu_emu.torch.api.operators.registry import operator
from precision.adapter.attention import (
    COMMON_MODES,
    FUSED_DECODING_BLOCKS,
    FUSED_PACKED_BLOCKS,
    FUSED_PREFILL_BLOCKS,
    HAS_FUSED_INFERENCE,
    PACKED_HEAD_SIZES,
    SPARSE_MODES,
    TRIANGLE,
)
from precision.errors import choose


def _rotary(
    heads: Heads, q: Tensor, k: Tensor, query_rope: Tensor | None, key_rope: Tensor | None
) -> Pair | None:
    """The rotary features of the queries `q` and the keys `k`, if there are any."""
    if query_rope is None and key_rope is None:
        if heads.layout == PACKED and q.shape[-1] not in PACKED_HEAD_SIZES:
            sizes = " or ".join(map(str, PACKED_HEAD_SIZES))
            problem = f"In TND a device takes heads of {sizes} features, not {q.shape[-1]}."
            heads.checks.warn(problem, "Pad them with zeros, or use BSND.", FACT)
        return None
    if query_rope is None or key_rope is None:
        raise heads.checks.error("Pass both query_rope and key_rope, or neither.")
    rotary = heads.query("query_rope", query_rope), heads.key("key_rope", key_rope)
    for part, x in zip(rotary, (q, k), strict=True):
        if (part.dtype, part.shape) != (x.dtype, (*x.shape[:-1], rotary[0].shape[-1])):
            raise heads.checks.error(
                f"query_rope of {list(query_rope.shape)} and key_rope of {list(key_rope.shape)} "
                "must be like query and key, but for one common head size."
            )
    return rotary


def _shared(
    heads: Heads, k: Tensor, v: Tensor, keys: Tensor | None, values: Tensor | None, used: Lengths
) -> Pair | None:
    """The `used` part of the `keys` and `values` that come before `k` and `v` in every sequence."""
    if keys is None and values is None:
        return None
    if keys is None or values is None:
        raise heads.checks.error("Pass both key_shared_prefix and value_shared_prefix, or neither.")
    shared = heads.key("key_shared_prefix", keys), heads.key("value_shared_prefix", values)
    tokens = shared[0].shape[TOKENS]
    for part, x in zip(shared, (k, v), strict=True):
        if (part.dtype, part.shape) != (x.dtype, (1, x.shape[1], tokens, x.shape[-1])):
            raise heads.checks.error(
                f"Shared prefixes of {list(keys.shape)} and {list(values.shape)} must be like key "
                "and value, but for a batch of 1 and one common length."
            )
    (length,) = per_batch(heads.checks, used.name, used.values, 1, tokens)
    return shared[0][:, :, :length], shared[1][:, :, :length]


@operator
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """`npu_incre_flash_attention` for single queries, or else `npu_prompt_flash_attention`.

    It returns the result, and the float32 logarithm of each row's sum of exponentials (lse).

    Args:
        query, key, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv,
            num_heads, num_key_value_heads, pre_tokens, next_tokens, input_layout: As in
            `npu_prompt_flash_attention`.
        scale: The factor on the scores.
        sparse_mode: 0 to 4. A single query ignores it and the windows, except in TND or with
            `query_rope`.
        inner_precise: Bit 0 keeps float16 scores in float16. With bit 1, a query that sees no key
            gives zeros, not the mean of the values.
        block_table, block_size: As in `npu_incre_flash_attention`. With them,
            `actual_seq_lengths_kv` holds plain lengths, even in TND.
        query_padding_size, kv_padding_size: With these, each sequence's queries or keys end this
            many tokens before the last.
        key_shared_prefix, value_shared_prefix: A batch of one, which comes before every sequence.
        actual_shared_prefix_len: One entry, which says how many of their tokens count.
        query_rope, key_rope: More features for each query and each key, as in latent attention.
        softmax_lse_flag: Whether to give lse, as `[B, N, Sq, 1]` or `[T, N, 1]`. Else it is empty.
        dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2, antiquant_scale,
            antiquant_offset, key_antiquant_scale, key_antiquant_offset, value_antiquant_scale,
            value_antiquant_offset, key_rope_antiquant_scale: Must be None, for quantised attention
            is not emulated.
        antiquant_mode, key_antiquant_mode, value_antiquant_mode: These only describe such scales.

    >>> q, v = torch.zeros(1, 2, 1).half().npu(), torch.tensor([[[2.0], [4.0]]]).half().npu()
    >>> y, lse = torch_npu.npu_fused_infer_attention_score(q, q, v, softmax_lse_flag=True)
    >>> y.tolist(), lse.flatten()
    ([[[3.0], [3.0]]], tensor([0.6931, 0.6931], device='npu:0'))
    """
    checks = Checks.of(
        "npu_fused_infer_attention_score",
        *(query, key, value, pse_shift, atten_mask, block_table, query_rope, key_rope),
        *(query_padding_size, kv_padding_size, key_shared_prefix, value_shared_prefix),
    )
    if not HAS_FUSED_INFERENCE.on(current_chip()):
        raise checks.error("The chip lacks it. Use scaled_dot_product_attention, or 910B.")
    checks.check_unquantised(
        *(dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2),
        *(antiquant_scale, antiquant_offset, key_antiquant_scale, key_antiquant_offset),
        *(value_antiquant_scale, value_antiquant_offset, key_rope_antiquant_scale),
    )
    layout, result_layout = choose("input_layout", input_layout, layouts.OF_INFERENCE)
    if sparse_mode not in COMMON_MODES:
        raise checks.error(f"sparse_mode must be from 0 to 4, not {sparse_mode}.")
    if inner_precise not in range(4):
        raise checks.error(f"inner_precise must be from 0 to 3, not {inner_precise}.")
    heads = Heads(checks, layout, num_heads, num_key_value_heads)
    is_decoding = layout != PACKED and heads.query("query", query).shape[TOKENS] == 1
    if block_table is not None:
        legal = FUSED_PACKED_BLOCKS if layout == PACKED else FUSED_PREFILL_BLOCKS
        legal = FUSED_DECODING_BLOCKS if is_decoding else legal
        heads = heads._replace(paging=Paging(block_table, block_size, legal))
    q, k, v = heads.operands(query, key, value)

    queries = Lengths("actual_seq_lengths", actual_seq_lengths, query_padding_size)
    keys = Lengths("actual_seq_lengths_kv", actual_seq_lengths_kv, kv_padding_size)
    is_padded = queries.is_padded or keys.is_padded
    if key_shared_prefix is not None and (heads.paging or is_padded or layout == PACKED):
        raise checks.error("A shared prefix goes with neither TND, block_table nor padding sizes.")
    if is_decoding:
        if keys.values is None and max(integers(queries.values, queries.name), default=0) > 1:
            problem = "A device ignores actual_seq_lengths where there is one query."
            checks.warn(problem, "Count keys in actual_seq_lengths_kv.", "attention.lengths")
        queries = Lengths(queries.name)
    sparsity = Sparsity(sparse_mode, pre_tokens, next_tokens, bool(inner_precise & 2))
    if (is_decoding and query_rope is None) or (is_padded and sparse_mode == 0):
        is_compressed = atten_mask is not None and atten_mask.shape[-2:] == TRIANGLE
        atten_mask = None if is_compressed and SPARSE_MODES[sparse_mode].compressed else atten_mask
        sparsity = Sparsity(0, zeroes_blind=sparsity.zeroes_blind)

    prefix_length = Lengths("actual_shared_prefix_len", actual_shared_prefix_len)
    y, *lse = Inference(
        heads,
        *(q, k, v),
        kernel=INCREMENTAL if is_decoding else PROMPT,
        is_fast=bool(inner_precise & 1) and (is_decoding or pse_shift is None),
        scale=scale,
        pse=pse_shift,
        mask=atten_mask,
        sparsity=sparsity,
        rotary=_rotary(heads, q, k, query_rope, key_rope),
        shared=_shared(heads, k, v, key_shared_prefix, value_shared_prefix, prefix_length),
        wants_lse=bool(softmax_lse_flag),
    ).run(queries, keys)
    y = layouts.laid_out(y, result_layout)
    if not lse:
        return y, query.new_empty(0, dtype=torch.float32)
    return y, layouts.laid_out(lse[0], PACKED if layout == PACKED else "BNSD")
