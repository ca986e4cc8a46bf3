"""Flash attention.

Operands are `q, k, v, keep`, an optional additive mask, and with dropout the probabilities that
survive it. `keep` marks the keys that each query may see. A query that sees none gives zeros.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.formula import Kernel
from npu_emu.core.machine import Machine
from npu_emu.core.reductions import pad_axis
from npu_emu.ops.arguments import ArrayLike, check_rank, ints, real, typed
from npu_emu.ops.autocast import autocast
from npu_emu.ops.call import Context, is_float, type_of
from npu_emu.ops.dispatch import dispatch
from npu_emu.ops.vector_operator import VectorOperator, check_broadcast
from precision.formats import FLOAT16, FLOAT32
from precision.lowering import Variant
from precision.modes import ImplMode

KEY_BLOCK = 512


class Attention(NamedTuple):
    """What is fixed when a kernel is compiled."""

    scale: float
    block: int = KEY_BLOCK
    dropout: float = 0.0
    scales_mask: bool = False  # Whether the mask is added before the scaling.
    statistics: bool = False  # Whether each row's maximum and sum are results too.


def _scores(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> Array:
    mask, scores = extra[: len(extra) - bool(how.dropout)], q @ k.mT
    if mask and how.scales_mask:
        return jnp.where(keep, (scores + mask[0]) * how.scale, -jnp.inf)
    scores = scores * how.scale
    return jnp.where(keep, scores + mask[0] if mask else scores, -jnp.inf)


def _dropped(how: Attention, p: Array, *extra: Array) -> Array:
    if not how.dropout:
        return p
    return jnp.where(extra[-1], p, 0.0) * (1 / (1 - how.dropout) if how.dropout < 1 else 0.0)


def _finite(top: Array) -> Array:
    """A row's maximum, or 0 while it has seen no key, so that -Inf is never taken from -Inf."""
    return jnp.where(top == -jnp.inf, 0.0, top)


def _nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1.0, total)


def _softmax(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> tuple[Array, ...]:
    scores = _scores(how, q, k, keep, *extra)
    top = _finite(lax.stop_gradient(jnp.max(scores, -1, keepdims=True)))
    powers = jnp.where(keep, jnp.exp(scores - top), 0.0)
    total = jnp.sum(powers, -1, keepdims=True)
    return powers / _nonzero(total), top, total


def _attention(q: Array, k: Array, v: Array, keep: Array, *extra: Array, how: Attention) -> Any:
    p, *statistics = _softmax(how, q, k, keep, *extra)
    y = _dropped(how, p, *extra) @ v
    rows = (jnp.broadcast_to(x, (*y.shape[:-1], 1)) for x in statistics)
    return (y, *rows) if how.statistics else y


def _gradient(
    dy: Array, y: Array, q: Array, k: Array, v: Array, keep: Array, *extra: Array, how: Attention
) -> Any:
    p = _softmax(how, q, k, keep, *extra)[0]
    d_scores = p * (_dropped(how, dy @ v.mT, *extra) - jnp.sum(dy * y, -1, keepdims=True))
    return (
        (d_scores @ k) * how.scale,
        (d_scores.mT @ q) * how.scale,
        _dropped(how, p, *extra).mT @ dy,
        None,
        *[d_scores * how.scale if how.scales_mask else d_scores for _ in extra],
    )


def _flash(
    kernel: Kernel, q: Array, k: Array, v: Array, keep: Array, *mask: Array, how: Attention
) -> Any:
    """The online softmax, one block of keys at a time."""
    keys = k.shape[-2]
    block = min(how.block, keys)
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, keep, *mask)))
    rows = (*batch, q.shape[-2], 1)

    def in_blocks(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        x = pad_axis(jnp.broadcast_to(x, (keys, *x.shape[1:])), 0, block)
        return jnp.moveaxis(x.reshape(math.ceil(keys / block), block, *x.shape[1:]), 1, axis)

    def softmax_step(
        top: Array, total: Array, q: Array, k: Array, keep: Array, *mask: Array
    ) -> Any:
        scores = _scores(how, q, k, keep, *mask)
        new_top = jnp.maximum(top, jnp.max(scores, -1, keepdims=True))
        powers = jnp.where(keep, jnp.exp(scores - _finite(new_top)), 0.0)
        rescale = jnp.exp(top - _finite(new_top))
        total = total * rescale + jnp.sum(powers, -1, keepdims=True)
        return new_top, total, _dropped(how, powers, *mask), rescale

    def one_block(machine: Machine, state: Any, operands: Any) -> Any:
        (top, total, weighted), (k, v, *masks) = state, operands
        inner = Kernel(machine, kernel.lowering)
        narrow = inner.lowering.variant is Variant.FLOAT16_SCORES
        softmax = inner.computing_in(FLOAT16) if narrow else inner
        top, total, powers, rescale = softmax.run(softmax_step, top, total, q, k, *masks)
        # The Cube narrows P, after the running sum has used it unrounded.
        weighted = inner.run(
            lambda old, rescale, p, v: old * rescale + p @ v, weighted, rescale, powers, v
        )
        return (top, total, weighted), None

    start = (jnp.full(rows, -jnp.inf), jnp.zeros(rows), jnp.zeros((*rows[:-1], v.shape[-1])))
    blocks = (in_blocks(k, -2), in_blocks(v, -2), *(in_blocks(x, -1) for x in (keep, *mask)))
    (top, total, weighted), _ = kernel.machine.scan(one_block, start, blocks)
    y = kernel.run(lambda weighted, total: weighted / _nonzero(total), weighted, total)
    return (y, _finite(top), total) if how.statistics else y


_operator = functools.partial(
    VectorOperator,
    formula=_attention,
    data=3,
    kernels={None: _flash, Variant.FLOAT16_SCORES: _flash},
    gradient=_gradient,
    gradient_type="FlashAttentionScoreGrad",
    broadcasts=True,
)
TRAINING, PROMPT, INCREMENTAL = map(
    _operator, ("FlashAttentionScore", "PromptFlashAttention", "IncreFlashAttention")
)


def attend(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    visible: Array | None = None,
    survivors: Array | None = None,
    *,
    how: Attention,
    causal: bool,
    grouped: bool,
    operator: VectorOperator = TRAINING,
    mode: ImplMode | None = None,
) -> Any:
    """Check the shapes, and run. `visible` is a boolean mask beside an additive one."""
    name, shapes = operator.name, f"query {q.shape}, key {k.shape} and value {v.shape}"
    for x in (q, k, v):
        check_rank(x, range(2 + grouped, 33), name, "[..., heads, length, features]")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or 0 in k.shape[-2:]:
        raise ValueError(f"{name}: the shapes of {shapes} do not agree, or there are no keys.")
    context, (q, k, v, mask) = autocast(context, name, q, k, v, mask)
    if len({q.dtype, k.dtype, v.dtype}) > 1:
        raise TypeError(f"{name} takes one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if operator is INCREMENTAL and q.shape[-2] != 1:
        raise ValueError(f"{name} takes one query at a time, not {q.shape[-2]}.")

    lengths = (q.shape[-2], k.shape[-2])
    keep = jnp.tri(*lengths, dtype=bool) if causal else jnp.ones((1, 1), bool)
    additive = []
    if mask is not None:
        if mask.dtype != bool and not is_float(mask):
            raise TypeError(f"{name} takes a boolean or floating-point mask, not {mask.dtype}.")
        if check_broadcast(f"{name}'s mask", mask.shape, lengths)[-2:] != lengths:
            raise ValueError(f"{name}'s mask of {mask.shape} does not fit scores of {lengths}.")
        mask = jnp.atleast_2d(mask)
        if is_float(mask):
            additive = [mask]
        else:
            keep = mask & jnp.expand_dims(keep, range(mask.ndim - 2))

    if visible is not None:
        keep = jnp.logical_and(*jnp.broadcast_arrays(keep, visible))
    operands = [q, k, v, keep, *additive, *([] if survivors is None else [survivors])]
    if grouped:
        heads, shared = q.shape[-3], k.shape[-3]
        if heads % shared or v.shape[-3] != shared:
            raise ValueError(f"{name}: the heads of {shapes} do not form groups.")
        if mask is not None and mask.ndim > 2 and mask.shape[-3] not in (1, heads):
            raise ValueError(f"{name}'s mask of {mask.shape} must have 1 or {heads} heads.")
        operands = [_split_heads(x, heads, shared) for x in operands]
    check_broadcast(f"{name} of {shapes}", *(x.shape[:-2] for x in operands))

    types = [type_of(q), FLOAT32, FLOAT32] if how.statistics else None
    results = operator.apply(context, operands, {"how": how}, types, impl_mode=mode)

    def with_heads_joined(x: Array) -> Array:
        return x.reshape(*x.shape[:-4], q.shape[-3], *x.shape[-2:])

    return jax.tree.map(with_heads_joined, results) if grouped else results


def default_scale(query: Any) -> float:
    """One over the root of the number of features."""
    return 1 / math.sqrt(max((1, *np.shape(query)[-1:])))


def _split_heads(x: Array, heads: int, shared: int) -> Array:
    if x.ndim > 2 and x.shape[-3] == heads:
        return x.reshape(*x.shape[:-3], shared, heads // shared, *x.shape[-2:])
    return jnp.expand_dims(x, -3)


def _call(
    operator: VectorOperator,
    operands: Any,
    causal: bool,
    scale: Any,
    grouped: bool,
    block: int,
    inner_precise: int | None,
) -> Array:
    if inner_precise not in (None, 0, 1, 2, 3):
        raise ValueError(f"inner_precise must be from 0 to 3, not {inner_precise!r}.")
    modes = (ImplMode.HIGH_PRECISION, ImplMode.HIGH_PERFORMANCE)
    return dispatch(
        attend,
        *map(typed, operands),
        operator=operator,
        causal=bool(causal),
        how=Attention(
            default_scale(operands[0]) if scale is None else real(scale, "scale"),
            ints(block, "key_block", 1, least=1)[0],
        ),
        grouped=bool(grouped),
        mode=None if inner_precise is None else modes[inner_precise & 1],
    )


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    key_block: int = KEY_BLOCK,
) -> Array:
    """FlashAttentionScore, with PyTorch's arguments. 910A and 310P lack it.

    Scores and the online softmax are float32. The unnormalised P is cast to the operands' dtype,
    with ties away, before P V. `key_block` is how many keys are taken at a time; a device chooses
    it by shape. In a boolean mask, True keeps a key. Dropout is not modelled.

    >>> q, v = np.zeros((2, 4), np.float16), np.float16([[2.0], [4.0]])
    >>> ne.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    if dropout_p != 0:
        raise ValueError("Dropout inside attention is not modelled: dropout_p must be 0.")
    return _call(
        TRAINING, (query, key, value, attn_mask), is_causal, scale, enable_gqa, key_block, None
    )


def prompt_flash_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_block: int = KEY_BLOCK,
    inner_precise: int | None = None,
) -> Array:
    """PromptFlashAttention: as `scaled_dot_product_attention`, for float16 and bfloat16 inference.

    Its high-performance mode keeps float16 scores and their softmax in float16. Bit 0 of
    `inner_precise` selects that mode; by default `impl_mode` does.

    >>> q, v = np.full((1, 1), 300, np.float16), np.float16([[1.0]])
    >>> [ne.prompt_flash_attention(q, q, v, inner_precise=bit).item() for bit in (0, 1)]
    [1.0, nan]
    """
    return _call(
        PROMPT,
        (query, key, value, attn_mask),
        is_causal,
        scale,
        enable_gqa,
        key_block,
        inner_precise,
    )


def incre_flash_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_block: int = KEY_BLOCK,
    inner_precise: int | None = None,
) -> Array:
    """IncreFlashAttention: as `prompt_flash_attention`, for one new query.

    >>> k, v = np.zeros((2, 4), np.float16), np.float16([[2.0], [4.0]])
    >>> ne.incre_flash_attention(k[:1], k, v).tolist()
    [[3.0]]
    """
    return _call(
        INCREMENTAL,
        (query, key, value, attn_mask),
        False,
        scale,
        enable_gqa,
        key_block,
        inner_precise,
    )
