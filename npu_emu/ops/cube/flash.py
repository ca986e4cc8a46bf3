"""Flash attention's formulas and kernels.

Operands are `q, k, v, keep`, an optional additive mask, and with dropout a boolean mask of the
probabilities kept. `keep` marks the keys that each query may see; a query with none gives zeros.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.core.machine.machine import Machine
from npu_emu.core.vector.reductions import pad_axis
from npu_emu.dispatch.call import Arrays
from npu_emu.dispatch.operator_kinds.vector_operator import Formula, unbroadcast
from npu_emu.ops.cube.pieces import Layout, fits, full_axes, in_pieces
from precision.formats import FLOAT16
from precision.policy.lowering import Variant

KEY_BLOCK = 512

_Q, _V, _MASK = 0, 2, 4  # Positions in attention's operands, `(q, k, v, keep, mask)`.
# For each kind of attention array: (its query axis, its key axis), with None for one it lacks.
_BY_QUERY, _BY_KEY, _BY_SCORE = (-2, None), (None, -2), (-2, -1)


class Attention(NamedTuple):
    """The options of one attention call. `block` is how many keys are taken at a time."""

    scale: float
    block: int = KEY_BLOCK
    dropout: float = 0.0
    scales_mask: bool = False  # Whether the mask is added to `q @ k.mT` before `scale` applies.
    statistics: bool = False  # Whether to return softmax's row maxima and sums of exponentials too.


def _scores(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> Array:
    mask = extra[:-1] if how.dropout else extra
    scores = q @ k.mT
    if mask and how.scales_mask:
        return jnp.where(keep, (scores + mask[0]) * how.scale, -jnp.inf)
    scores = scores * how.scale
    return jnp.where(keep, scores + mask[0] if mask else scores, -jnp.inf)


def _dropped(how: Attention, p: Array, *extra: Array) -> Array:
    if not how.dropout:
        return p
    return jnp.where(extra[-1], p, 0.0) * (1 / (1 - how.dropout) if how.dropout != 1 else 0.0)


def _finite(top: Array) -> Array:
    """A row's maximum score, or 0 if all its keys so far are masked, to avoid -Inf minus -Inf."""
    return jnp.where(top == -jnp.inf, 0.0, top)


def _nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1.0, total)


def _powers(scores: Array, keep: Array, top: Array) -> Array:
    return jnp.where(keep, jnp.exp(scores - top), 0.0)


def _softmax(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> tuple[Array, ...]:
    scores = _scores(how, q, k, keep, *extra)
    top = _finite(lax.stop_gradient(jnp.max(scores, -1, keepdims=True)))
    powers = _powers(scores, keep, top)
    total = jnp.sum(powers, -1, keepdims=True)
    return powers / _nonzero(total), top, total


def formula(q: Array, k: Array, v: Array, keep: Array, *extra: Array, how: Attention) -> Any:
    """Attention: `dropout(softmax(scores)) @ v`; if `how.statistics`, also row maxima and sums."""
    p, *statistics = _softmax(how, q, k, keep, *extra)
    y = _dropped(how, p, *extra) @ v
    rows = (jnp.broadcast_to(x, (*y.shape[:-1], 1)) for x in statistics)
    return (y, *rows) if how.statistics else y


def gradient(
    dy: Array, y: Array, q: Array, k: Array, v: Array, keep: Array, *extra: Array, how: Attention
) -> Any:
    """Attention's gradients for `q`, `k`, `v` and `extra`, with None for the mask `keep`."""
    p = _softmax(how, q, k, keep, *extra)[0]
    d_scores = _score_gradient(how, p, _shift(dy, y), dy, v, *extra)
    return _operand_gradients(how, p, d_scores, dy, q, k, *extra)


def _shift(dy: Array, y: Array) -> Array:
    """The term of softmax's gradient that is subtracted along each row of scores."""
    return jnp.sum(dy * y, -1, keepdims=True)


def _score_gradient(
    how: Attention, p: Array, shift: Array, dy: Array, v: Array, *extra: Array
) -> Array:
    return p * (_dropped(how, dy @ v.mT, *extra) - shift)


def _operand_gradients(
    how: Attention, p: Array, d_scores: Array, dy: Array, q: Array, k: Array, *extra: Array
) -> Any:
    return (
        (d_scores @ k) * how.scale,
        (d_scores.mT @ q) * how.scale,
        _dropped(how, p, *extra).mT @ dy,
        None,
        *[d_scores * how.scale if how.scales_mask else d_scores for _ in extra],
    )


def _shape_of_scores(q: Array, k: Array, *others: Array) -> tuple[int, ...]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (q, k, *others)))
    return (*batch, q.shape[-2], k.shape[-2])


def _laid_out(*operands: Array) -> list[tuple[Array, Layout]]:
    """Pair q, k, v and each mask with its (query axis, key axis), with None for a missing axis."""
    layouts = itertools.chain([_BY_QUERY, _BY_KEY, _BY_KEY], itertools.repeat(_BY_SCORE))
    return list(zip(operands, layouts, strict=False))


def _flash(
    runner: FormulaRunner, q: Array, k: Array, v: Array, keep: Array, *mask: Array, how: Attention
) -> Arrays:
    """The online softmax, one block of keys at a time."""
    keys = k.shape[-2]
    block = min(how.block, keys)
    rows = (*_shape_of_scores(q, k, v, keep, *mask)[:-1], 1)

    def in_blocks(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        x = pad_axis(jnp.broadcast_to(x, (keys, *x.shape[1:])), 0, block)
        return jnp.moveaxis(x.reshape(math.ceil(keys / block), block, *x.shape[1:]), 1, axis)

    def softmax_step(
        top: Array, total: Array, q: Array, k: Array, keep: Array, *mask: Array
    ) -> Arrays:
        scores = _scores(how, q, k, keep, *mask)
        new_top = jnp.maximum(top, jnp.max(scores, -1, keepdims=True))
        powers = _powers(scores, keep, _finite(new_top))
        rescale = jnp.exp(top - _finite(new_top))
        total = total * rescale + jnp.sum(powers, -1, keepdims=True)
        return new_top, total, _dropped(how, powers, *mask), rescale

    def one_block(machine: Machine, state: Arrays, operands: Arrays) -> tuple[Arrays, None]:
        (top, total, weighted), (k, v, *masks) = state, operands
        inner = FormulaRunner(machine, runner.lowering)
        narrow = inner.lowering.variant is Variant.FLOAT16_SCORES
        softmax = inner.computing_in(FLOAT16) if narrow else inner
        top, total, powers, rescale = softmax.run(softmax_step, top, total, q, k, *masks)
        # The Cube rounds `powers` to the operands' dtype; the denominator `total` did not.
        weighted = inner.run(
            lambda old, rescale, p, v: old * rescale + p @ v, weighted, rescale, powers, v
        )
        return (top, total, weighted), None

    start = (jnp.full(rows, -jnp.inf), jnp.zeros(rows), jnp.zeros((*rows[:-1], v.shape[-1])))
    blocks = (in_blocks(k, -2), in_blocks(v, -2), *(in_blocks(x, -1) for x in (keep, *mask)))
    (top, total, weighted), _ = runner.machine.scan(one_block, start, blocks)
    y = runner.run(lambda weighted, total: weighted / _nonzero(total), weighted, total)
    return [y, _finite(top), total] if how.statistics else [y]


def forward(runner: FormulaRunner, *operands: Array, how: Attention) -> Arrays:
    """The forward kernel. Queries are independent, so a large call takes some of them at a time."""
    shape = _shape_of_scores(*operands)

    def piece(machine: Machine, *parts: Array) -> Arrays:
        return _flash(FormulaRunner(machine, runner.lowering), *parts, how=how)

    results, axes = [_BY_QUERY] * (3 if how.statistics else 1), full_axes(operands[0], shape, -1)
    return in_pieces(runner.machine, piece, _laid_out(*operands), results, shape, axes)


def backward(
    runner: FormulaRunner,
    wanted: Sequence[bool],
    dy: Array,
    y: Array,
    *operands: Array,
    how: Attention,
) -> Arrays | None:
    """Attention's `wanted` gradients, computed in slices. None if the scores need no slicing.

    No summed axis is sliced, so each sum keeps its order. A first pass takes some queries at a
    time. Gradients that sum over the queries need a later pass, which recomputes the scores from
    softmax's row maxima and sums, without recounting their overflows, new NaNs and underflows.
    """
    shape, laid_out = _shape_of_scores(*operands), _laid_out(*operands)
    if fits(shape):
        return None
    heads, places = full_axes(operands[0], shape, -2), [i for i, x in enumerate(wanted) if x]
    head = [size for axis, size in enumerate(shape, -len(shape)) if axis not in heads]
    first = [i for i in places if i == _Q or (i != _MASK and fits(head))]

    def gradients(machine: Machine, chosen: Sequence[int], *arrays: Array) -> Arrays:
        def formula(*arrays: Array) -> list[Array]:
            parts = _operand_gradients(how, *arrays)
            # Sum the mask's gradient to the mask's shape per slice: unsummed, it is too large.
            return [
                unbroadcast(parts[i], arrays[5].shape) if i == _MASK else parts[i] for i in chosen
            ]

        return FormulaRunner(machine, runner.lowering).run(formula, *arrays)

    def first_pass(machine: Machine, dy: Array, y: Array, *parts: Array) -> Arrays:
        q, k, v, keep, *extra = parts
        inner = FormulaRunner(machine, runner.lowering)
        p, top, total = inner.run(functools.partial(_softmax, how), q, k, keep, *extra)
        # If only dV is wanted, `shift` and `d_scores` go unused: don't count their overflows.
        inner = inner.silent if places == [_V] else inner
        shift = inner.run(_shift, dy, y)
        d_scores = inner.run(functools.partial(_score_gradient, how), p, shift, dy, v, *extra)
        return [top, total, shift, *gradients(machine, first, p, d_scores, dy, q, k, *extra)]

    def scores_again(top: Array, total: Array, shift: Array, dy: Array, *parts: Array) -> Arrays:
        q, k, v, keep, *extra = parts
        p = _powers(_scores(how, q, k, keep, *extra), keep, top) / _nonzero(total)
        return p, _score_gradient(how, p, shift, dy, v, *extra), dy, q, k, *extra

    def later_pass(chosen: Sequence[int], machine: Machine, *parts: Array) -> Arrays:
        return gradients(machine, chosen, *runner.silent.run(scores_again, *parts))

    def run(body: Formula, rows: Arrays, results: Sequence[Layout], axes: list[int]) -> Arrays:
        given = [*((x, _BY_QUERY) for x in rows), *laid_out]
        return in_pieces(runner.machine, body, given, results, shape, axes)

    results = [_BY_QUERY] * 3 + [laid_out[i][1] for i in first]
    top, total, shift, *early = run(first_pass, (dy, y), results, [*heads, -2])
    found, rows = dict(zip(first, early, strict=True)), (top, total, shift, dy)
    if chosen := [i for i in places if i not in (*first, _MASK)]:
        body = functools.partial(later_pass, chosen)
        found |= zip(chosen, run(body, rows, [_BY_KEY] * len(chosen), [*heads, -1]), strict=True)
    if _MASK in places:
        body, axes = functools.partial(later_pass, [_MASK]), full_axes(operands[_MASK], shape)
        (found[_MASK],) = run(body, rows, [_BY_SCORE], axes)
    shapes = [operands[i].shape for i in places]
    return runner.run(lambda *xs: list(map(unbroadcast, xs, shapes)), *(found[i] for i in places))
