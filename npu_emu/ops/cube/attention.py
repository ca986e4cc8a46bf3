"""Attention's operators and functions. Their arithmetic is in `flash.py`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.arguments import ArrayLike, check_rank, ints, real, typed
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, check_broadcast
from npu_emu.ops.cube import flash
from npu_emu.ops.cube.flash import KEY_BLOCK, Extras
from npu_emu.ops.cube.flash import Attention as Attention
from npu_emu.state.context import Context
from precision.adapter.attention import HIDDEN_SCORE, PROMPT_GROUPS_HEADS
from precision.adapter.products import AVERAGES_HIDDEN_ROWS
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32
from precision.modes import ImplMode
from precision.policy.kernel_choice import eager_choice
from precision.policy.lowering import Variant

_operator = functools.partial(
    VectorOperator,
    formula=flash.formula,
    data=3,
    kernels={None: flash.forward, Variant.FLOAT16_SCORES: flash.forward},
    gradient=flash.gradient,
    gradient_kernel=flash.backward,
    gradient_type="FlashAttentionScoreGrad",
    widens_late=True,
    broadcasts=True,
)
TRAINING, PROMPT, INCREMENTAL = map(
    _operator, ("FlashAttentionScore", "PromptFlashAttention", "IncreFlashAttention")
)
_GRADIENT_FROM_STATISTICS = VectorOperator(
    "FlashAttentionScoreGrad",
    flash.gradient_from_statistics,
    data=3,
    kernels={None: flash.backward_from_statistics},
    widens_late=True,
    broadcasts=True,
)


def attend(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    visible: Array | None = None,
    survivors: Array | None = None,
    sink: Array | None = None,
    averaged: Array | None = None,
    *,
    how: Attention,
    causal: bool,
    grouped: bool,
    operator: VectorOperator = TRAINING,
    mode: ImplMode | None = None,
    may_average: bool = False,
) -> Any:
    """The code that all attention functions share: check the shapes, and run `operator`.

    `mask` is boolean or additive, `visible` is a boolean mask beside an additive one, and
    `survivors`, `sink` and `averaged` are as in `flash.Extras`. With `grouped`, several heads of
    `q` share one of `k` and `v`. With `may_average`, the adapter's rule decides whether the queries
    that a boolean mask leaves no key are `averaged`.
    """
    name, shapes = operator.name, f"query {q.shape}, key {k.shape} and value {v.shape}"
    for x in (q, k, v):
        check_rank(x, range(3 if grouped else 2, 33), name, "[..., heads, length, features]")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or 0 in k.shape[-2:]:
        raise ValueError(f"{name}: the shapes of {shapes} do not agree, or there are no keys.")
    context, (q, k, v, mask) = autocast(context, name, q, k, v, mask)
    if len({q.dtype, k.dtype, v.dtype}) > 1:
        raise TypeError(f"{name} takes one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if operator is INCREMENTAL and q.shape[-2] != 1:
        raise ValueError(f"{name} takes one query at a time, not {q.shape[-2]}.")

    lengths = (q.shape[-2], k.shape[-2])
    keep = _earlier_keys(*lengths) if causal else jnp.ones((1, 1), bool)
    additive = None
    if mask is not None:
        if mask.dtype != bool and not is_float(mask):
            raise TypeError(f"{name} takes a boolean or floating-point mask, not {mask.dtype}.")
        if check_broadcast(f"{name}'s mask", mask.shape, lengths)[-2:] != lengths:
            raise ValueError(f"{name}'s mask of {mask.shape} does not fit scores of {lengths}.")
        mask = jnp.atleast_2d(mask)
        if is_float(mask):
            additive = mask
        else:
            visible = mask if visible is None else _both(mask, visible)

    if visible is not None:
        keep = _both(keep, visible) if causal else jnp.atleast_2d(visible)
        if may_average and eager_choice(AVERAGES_HIDDEN_ROWS, context.settings):
            averaged = ~keep.any(-1, keepdims=True)
    how, operands = _with_extras(how, [q, k, v, keep], Extras(additive, sink, averaged, survivors))
    if grouped:
        heads, shared = q.shape[-3], k.shape[-3]
        if heads % shared or v.shape[-3] != shared:
            raise ValueError(f"{name}: the heads of {shapes} do not form groups.")
        chip = context.settings.hardware
        if operator is PROMPT and heads != shared and not PROMPT_GROUPS_HEADS.on(chip):
            raise UnsupportedOnChip(
                f"{name} on {chip.name} needs equal numbers of heads, unlike {shapes}. "
                "Repeat the heads of key and value."
            )
        if mask is not None and mask.ndim > 2 and mask.shape[-3] not in (1, heads):
            raise ValueError(f"{name}'s mask of {mask.shape} must have 1 or {heads} heads.")
        operands = [_split_heads(x, heads, shared) for x in operands]
    check_broadcast(f"{name} of {shapes}", *(x.shape[:-2] for x in operands))

    types = [type_of(q), *[FLOAT32] * how.statistic_count] if how.statistics else None
    results = operator.apply(context, operands, {"how": how}, types, impl_mode=mode)

    def with_heads_joined(x: Array) -> Array:
        return x.reshape(*x.shape[:-4], q.shape[-3], *x.shape[-2:])

    return jax.tree.map(with_heads_joined, results) if grouped else results


def attend_backward(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    visible: Array,
    survivors: Array | None,
    sink: Array | None,
    averaged: Array | None,
    *rows: Array,
    how: Attention,
) -> list[Array]:
    """The gradients of `q`, `k`, `v`, and of the additive `mask` and `sink` where there are any.

    The operands are those of `attend`, with grouped heads. `rows` are the result's cotangent, the
    result, and softmax's row maxima and sums. The last three may come from more keys than `k`.
    """
    if averaged is not None:  # A higher maximum shows that the query sees some of those other keys.
        _, _, top, _ = rows
        averaged = _both(averaged, top <= HIDDEN_SCORE)
    how, operands = _with_extras(how, [q, k, v, visible], Extras(mask, sink, averaged, survivors))
    floats = list(filter(is_float, operands))
    arrays = [_split_heads(x, q.shape[-3], k.shape[-3]) for x in (*operands, *rows)]
    types = list(map(type_of, floats))
    found = _GRADIENT_FROM_STATISTICS.apply(context, arrays, {"how": how}, types, derivative=True)
    return [part.reshape(x.shape) for part, x in zip(found, floats, strict=True)]


def _with_extras(
    how: Attention, operands: list[Array], extras: Extras
) -> tuple[Attention, list[Array]]:
    """Append the `extras` that are given to `operands`, and note in `how` which those are."""
    how = how._replace(has_sink=extras.sink is not None, has_averaged=extras.averaged is not None)
    return how, [*operands, *(x for x in extras if x is not None)]


def _earlier_keys(queries: int, keys: int) -> Array:
    """The causal mask. `jnp.tri` would first make two integer arrays of this size."""
    return jnp.arange(queries)[:, None] >= jnp.arange(keys)[None]


def _both(a: Array, b: Array) -> Array:
    return jnp.logical_and(*jnp.broadcast_arrays(a, b))


def default_scale(query: Any) -> float:
    """The usual factor on attention's scores: `1 / sqrt(features)`, from the query's last axis."""
    return 1 / math.sqrt(max((1, *np.shape(query)[-1:])))


def _split_heads(x: Array, heads: int, shared: int) -> Array:
    if x.ndim > 2 and x.shape[-3] == heads:
        return x.reshape(*x.shape[:-3], shared, heads // shared, *x.shape[-2:])
    return jnp.expand_dims(x, -3)


def _call(
    operator: VectorOperator,
    operands: tuple[object, ...],
    causal: bool,
    scale: float | None,
    grouped: bool,
    block: int,
    inner_precise: int | None,
) -> Array:
    if inner_precise not in (None, 0, 1, 2, 3):
        raise ValueError(f"inner_precise must be from 0 to 3, not {inner_precise!r}.")
    arrays = list(map(typed, operands))
    scale = default_scale(operands[0]) if scale is None else real(scale, "scale")
    how = Attention(scale, ints(block, "key_block", 1, least=1)[0])
    modes = (ImplMode.HIGH_PRECISION, ImplMode.HIGH_PERFORMANCE)
    mode = None if inner_precise is None else modes[inner_precise & 1]
    may_average = inner_precise not in (2, 3)
    flags = {"causal": bool(causal), "grouped": bool(grouped), "may_average": may_average}
    return dispatch(attend, *arrays, operator=operator, how=how, mode=mode, **flags)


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
    """PromptFlashAttention: attention for float16 and bfloat16 inference.

    Args:
        query, key, value, attn_mask, is_causal, scale, enable_gqa, key_block: As in
            `scaled_dot_product_attention`.
        inner_precise: From 0 to 3. Bit 0 selects the high-performance mode, which keeps float16
            scores and their softmax in float16. By default `impl_mode` selects it. With bit 1, a
            query that sees no key gives zeros, and not the mean of `value`.

    >>> q, v = np.full((1, 1), 300, np.float16), np.float16([[1.0]])
    >>> [ne.prompt_flash_attention(q, q, v, inner_precise=bit).item() for bit in (0, 1)]
    [1.0, nan]
    """
    operands = (query, key, value, attn_mask)
    return _call(PROMPT, operands, is_causal, scale, enable_gqa, key_block, inner_precise)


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
    """IncreFlashAttention: attention for decoding, where `query` has a length of 1.

    `key`, `value`, `attn_mask`, `scale`, `enable_gqa`, `key_block` and `inner_precise` are as in
    `prompt_flash_attention`.

    >>> k, v = np.zeros((2, 4), np.float16), np.float16([[2.0], [4.0]])
    >>> ne.incre_flash_attention(k[:1], k, v).tolist()
    [[3.0]]
    """
    operands = (query, key, value, attn_mask)
    return _call(INCREMENTAL, operands, False, scale, enable_gqa, key_block, inner_precise)
