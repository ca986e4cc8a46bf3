"""`npu_fusion_attention`, its gradient, and the masks of its dropout."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.ops.cube.attention import Attention
from npu_emu.torch.api.operators.arguments import number
from npu_emu.torch.api.operators.attention import layouts
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.masks import NO_LIMIT, Sparsity
from npu_emu.torch.api.operators.attention.training import dropout
from npu_emu.torch.api.operators.attention.training.batches import Part, batch_of
from npu_emu.torch.api.operators.checks import check_operands
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.kernels.attention import attention, attention_gradients
from precision.adapter.attention import COMMON_MODES, HIDDEN_SCORE


def _options(name: str, scale: float, keep_prob: float) -> Attention:
    scale, keep_prob = number(name, "the scale", scale), number(name, "keep_prob", keep_prob)
    if not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob}.")
    return Attention(scale, dropout=1 - keep_prob, scales_mask=True, statistics=True)


def _forward(part: Part, how: Attention, sink: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """One part's result, and the maximum and the sum of exponentials of each row of its scores."""
    q, k, v, bias, sight, kept = part
    if part.is_empty:
        top = q.new_full((*q.shape[:-1], 1), HIDDEN_SCORE, dtype=torch.float32)
        return q.new_zeros(*q.shape[:-1], v.shape[-1]), top, torch.zeros_like(top)
    y, top, total = attention(
        q, k, v, bias, sight.visible, how, True, kept=kept, sink=sink, averaged=sight.averaged
    )
    return y, sight.with_blind_rows(top, HIDDEN_SCORE), sight.with_blind_rows(total, k.shape[-2])


def _backward(
    part: Part,
    how: Attention,
    sink: Tensor | None,
    dy: Tensor,
    y: Tensor,
    top: Tensor,
    total: Tensor,
) -> Sequence[Tensor]:
    """One part's gradients for its query, key and value, and for any bias and sink."""
    q, k, v, bias, sight, kept = part
    if part.is_empty:
        return [torch.zeros_like(x) for x in (q, k, v, bias, sink) if x is not None]
    rows = (dy, y, top, total)
    return attention_gradients(
        q, k, v, bias, sight.visible, how, *rows, kept=kept, sink=sink, averaged=sight.averaged
    )


@operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = NO_LIMIT,
    next_tockens: int = NO_LIMIT,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """FlashAttentionScore: `dropout(softmax(scale * (q @ k.T + pse))) @ v`, for training.

    It returns the result, each row's maximum and sum (eight times over), an empty tensor, dropout's
    seed and offset, and the number of scores.

    Args:
        query, key, value: Of one dtype. Several heads of `query` may share one of the others.
        head_num: The number of `query`'s heads.
        input_layout: BSH, SBH, BSND or BNSD, or TND for sequences that lie end to end.
        pse: A bias of `[B or 1, N, Sq or 1, Skv]`, or the last 1,024 rows of a causal one.
        padding_mask: Must be None, as on a device.
        atten_mask: True hides a key. Without it nothing is hidden, whatever `sparse_mode` says.
        scale: The factor on the scores.
        keep_prob: The share of the probabilities that dropout keeps.
        pre_tockens, next_tockens: How far back and ahead a query sees, in modes 0, 4, 7 and 8.
        inner_precise: With 2, a query that sees no key gives zeros, not the mean of the values.
        prefix: In modes 5 and 6, how many keys of each sequence all its queries see.
        actual_seq_qlen, actual_seq_kvlen: In TND, the running totals of the sequences' lengths.
        sparse_mode: 0, 1 and 5 take a full mask. The others take a fixed one of 2,048 columns: 2 is
            causal, 3 causal from the end, 4 a window, 6 causal with a prefix, and 7 and 8 are 3 and
            2 with a window for the last or the first sequence.
        gen_mask_parallel, sync: These schedule dropout on a device, and change no result.
        softmax_layout: "TND" orders the maxima and sums by token, not by sequence and then head.
        sink: For each head, one more float32 logit, which has no value.
        dropout_mask: Bits from `_npu_dropout_gen_mask`. By default the device's generator draws.
        seed, offset: Those of `dropout_mask`. They are only returned.

    >>> q, v = torch.zeros(1, 2, 1).npu(), torch.tensor([[[2.0], [4.0]]]).npu()
    >>> torch_npu.npu_fusion_attention(q, q, v, 1, "BSH")[0].flatten()
    tensor([3., 3.], device='npu:0')
    """
    tensors = (query, key, value, pse, atten_mask, sink, dropout_mask)
    checks = Checks.of("npu_fusion_attention", *tensors, is_lenient=sparse_mode in COMMON_MODES)
    how = _options(checks.name, scale, keep_prob)
    batch = batch_of(
        checks,
        (query, key, value),
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        mask=atten_mask,
        sparsity=Sparsity(sparse_mode, pre_tockens, next_tockens, bool(inner_precise & 2)),
        prefix=prefix,
        totals=(actual_seq_qlen, actual_seq_kvlen),
        softmax_layout=softmax_layout,
        sink=sink,
    )
    kept, count = None, batch.score_count
    if how.dropout and dropout_mask is not None:
        kept = dropout.unpacked(checks, dropout_mask, count)
    elif how.dropout:
        kept, seed, offset = dropout.drawn(query.get_device(), count, how.dropout)
    y, top, total = zip(*(_forward(x, how, batch.sink) for x in batch.parts(kept)), strict=True)
    statistics = (batch.stored(top), batch.stored(total))
    return batch.like(batch.q, y), *statistics, query.new_empty(0), seed, offset, count


@operator
@torch.no_grad()
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = NO_LIMIT,
    next_tockens: int = NO_LIMIT,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """FlashAttentionScoreGrad: the gradients of `query`, `key`, `value`, `pse` and `sink`.

    Without `pse` the fourth is None, and without `sink` the fifth is empty.

    Args:
        dy: The gradient of the result.
        attention_in, softmax_max, softmax_sum: The first three results of `npu_fusion_attention`.
            They may be merged from several calls with other keys, as in ring attention.
        softmax_in: Its fourth result, which is empty, or None.
        seed, offset, numels: Its last three results, from which dropout is drawn again.
        scale_value: Its `scale`.
        query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, keep_prob,
            pre_tockens, next_tockens, inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen,
            sparse_mode, gen_mask_parallel, sync, softmax_layout, sink: As it was given them.

    >>> q, v = torch.zeros(1, 2, 1).npu(), torch.tensor([[[2.0], [4.0]]]).npu()
    >>> y, top, total, *_ = torch_npu.npu_fusion_attention(q, q, v, 1, "BSH")
    >>> saved = dict(attention_in=y, softmax_max=top, softmax_sum=total)
    >>> torch_npu.npu_fusion_attention_grad(q, q, v, y, 1, "BSH", **saved)[2].flatten()
    tensor([3., 3.], device='npu:0')
    """
    saved = (attention_in, softmax_max, softmax_sum)
    tensors = (query, key, value, dy, pse, atten_mask, sink, *saved)
    checks = Checks.of("npu_fusion_attention_grad", *tensors)
    how = _options(checks.name, scale_value, keep_prob)
    if attention_in is None or softmax_max is None or softmax_sum is None:
        raise checks.error("Pass attention_in, softmax_max and softmax_sum from the forward pass.")
    if softmax_in is not None and softmax_in.numel():
        raise checks.error("softmax_in is reserved. Pass None, or an empty tensor.")
    batch = batch_of(
        checks,
        (query, key, value),
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        mask=atten_mask,
        sparsity=Sparsity(sparse_mode, pre_tockens, next_tockens, bool(inner_precise & 2)),
        prefix=prefix,
        totals=(actual_seq_qlen, actual_seq_kvlen),
        softmax_layout=softmax_layout,
        sink=sink,
    )
    kept, count = None, batch.score_count
    if how.dropout:
        if numels < count:
            raise checks.error(f"numels is {numels}, but dropout needs the forward pass's {count}.")
        kept = dropout.redrawn(seed, offset, count, how.dropout)

    def like_result(name: str, x: Tensor) -> Sequence[Tensor]:
        rows = layouts.by_head(checks, name, x, batch.layout, head_num)
        if (rows.dtype, rows.shape) != (query.dtype, (*batch.q.shape[:-1], batch.v.shape[-1])):
            raise checks.error(
                f"{name} must be like attention's result, not {x.dtype} of {list(x.shape)}."
            )
        return layouts.split(rows, batch.queries)

    given = zip(
        batch.parts(kept),
        like_result("dy", dy),
        like_result("attention_in", attention_in),
        batch.loaded(checks, "softmax_max", softmax_max),
        batch.loaded(checks, "softmax_sum", softmax_sum),
        strict=True,
    )
    found = [_backward(part, how, batch.sink, *rows) for part, *rows in given]
    dq, dk, dv, *rest = zip(*found, strict=True)
    d_pse = None if pse is None else batch.bias.gradient(rest[0])
    d_sink = query.new_empty(0, dtype=torch.float32)
    if sink is not None:
        d_sink = functools.reduce(torch.add, rest[-1]).flatten()
    return batch.like(batch.q, dq), batch.like(batch.k, dk), batch.like(batch.v, dv), d_pse, d_sink


@operator
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> Tensor:
    """A `dropout_mask`: uint8 whose bits, lowest first, mark the elements that dropout keeps.

    Args:
        self: Any tensor on the device that the mask is for.
        size: The shape of the scores.
        p: The probability that an element is dropped.
        seed, offset: The state of the generator to draw from. A device draws other bits from it.
        parallel, sync: These schedule the work on a device, and change no result.

    >>> torch_npu._npu_dropout_gen_mask(torch.ones(1).npu(), [3, 4], 0.0, 7, 0)[:3].tolist()
    [255, 15, 0]
    """
    check_operands("_npu_dropout_gen_mask", self)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}.")
    return dropout.packed(dropout.redrawn(seed, offset, math.prod(size), p)).to(self.device)
