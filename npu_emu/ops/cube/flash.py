"""Flash attention's formulas and kernels.

Operands are `q, k, v, keep` and then those of `Extras` that a call has. `keep` marks the keys that
each query may see; a query with none gives zeros, unless it is among `Extras.averaged`.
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
from npu_emu.dispatch.call import Arrays, as_float64, is_float
from npu_emu.dispatch.operator_kinds.vector_operator import Formula, unbroadcast
from npu_emu.ops.cube.pieces import Layout, fits, full_axes, in_pieces
from precision.formats import FLOAT16
from precision.policy.lowering import Variant

KEY_BLOCK = 512

_Q, _V, _FIRST_EXTRA = 0, 2, 4  # Positions in attention's operands, `(q, k, v, keep, *extra)`.
# For each kind of attention array: (its query axis, its key axis), with None for one it lacks.
_BY_QUERY, _BY_KEY, _BY_SCORE = (-2, None), (None, -2), (-2, -1)


class Attention(NamedTuple):
    """The options of one attention call. `block` is how many keys are taken at a time."""

    scale: float
    block: int = KEY_BLOCK
    dropout: float = 0.0
    scales_mask: bool = False  # Whether the mask is added to `q @ k.mT` before `scale` applies.
    statistics: bool = False  # Whether to return softmax's row maxima and sums of exponentials too.
    joins_statistics: bool = False  # Whether to return those two as one: `maximum + log(sum)`.
    has_sink: bool = False
    has_averaged: bool = False

    @property
    def statistic_count(self) -> int:
        """How many results, of one value for each query, follow the first."""
        return 0 if not self.statistics else 1 if self.joins_statistics else 2


class Extras(NamedTuple):
    """Attention's optional operands, in their order. Each broadcasts to the scores' shape."""

    mask: Array | None  # Added to the scores.
    sink: Array | None  # One more score in each row, which is not scaled and has no value.
    averaged: Array | None  # Marks the queries that see no key, and weigh all keys equally.
    survivors: Array | None  # Marks the probabilities that dropout keeps.


def _named(how: Attention, extra: Sequence[Array]) -> Extras:
    rest = list(extra)
    survivors = rest.pop() if how.dropout else None
    averaged = rest.pop() if how.has_averaged else None
    sink = rest.pop() if how.has_sink else None
    return Extras(rest.pop() if rest else None, sink, averaged, survivors)


def _scores(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> Array:
    mask, scores = _named(how, extra).mask, q @ k.mT
    if mask is not None and how.scales_mask:
        return jnp.where(keep, (scores + mask) * how.scale, -jnp.inf)
    scores = scores * how.scale
    return jnp.where(keep, scores if mask is None else scores + mask, -jnp.inf)


def _dropped(how: Attention, p: Array, *extra: Array) -> Array:
    if not how.dropout:
        return p
    return jnp.where(extra[-1], p, 0.0) * (1 / (1 - how.dropout) if how.dropout != 1 else 0.0)


def _finite(top: Array) -> Array:
    """A row's maximum score, or 0 if all its keys so far are masked, to avoid -Inf minus -Inf."""
    return jnp.where(top == -jnp.inf, 0.0, top)


def _nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1.0, total)


def _powers(how: Attention, scores: Array, top: Array, keep: Array, *extra: Array) -> Array:
    averaged = _named(how, extra).averaged
    hidden = 0.0 if averaged is None else jnp.where(averaged, 1.0, 0.0)
    return jnp.where(keep, jnp.exp(scores - top), hidden)


def _softmax(how: Attention, q: Array, k: Array, keep: Array, *extra: Array) -> tuple[Array, ...]:
    scores, sink = _scores(how, q, k, keep, *extra), _named(how, extra).sink
    top = jnp.max(scores, -1, keepdims=True)
    top = _finite(lax.stop_gradient(top if sink is None else jnp.maximum(top, sink)))
    powers = _powers(how, scores, top, keep, *extra)
    total = jnp.sum(powers, -1, keepdims=True)
    total = total if sink is None else total + jnp.exp(sink - top)
    return powers / _nonzero(total), top, total


def _softmax_from(
    how: Attention, top: Array, total: Array, q: Array, k: Array, keep: Array, *extra: Array
) -> tuple[Array, ...]:
    """As `_softmax`, where each row's maximum `top` and sum of exponentials `total` are known."""
    powers = _powers(how, _scores(how, q, k, keep, *extra), top, keep, *extra)
    return powers / _nonzero(total), top, total


def _statistics(how: Attention, top: Array, total: Array) -> list[Array]:
    return [top + jnp.log(_nonzero(total))] if how.joins_statistics else [top, total]


def formula(q: Array, k: Array, v: Array, keep: Array, *extra: Array, how: Attention) -> Any:
    """Attention: `dropout(softmax(scores)) @ v`; if `how.statistics`, also row maxima and sums."""
    p, top, total = _softmax(how, q, k, keep, *extra)
    y = _dropped(how, p, *extra) @ v
    rows = (jnp.broadcast_to(x, (*y.shape[:-1], 1)) for x in _statistics(how, top, total))
    return (y, *rows) if how.statistics else y


def gradient(
    dy: Array, y: Array, *operands: Array, how: Attention, statistics: Sequence[Array] = ()
) -> list[Array | None]:
    """Attention's gradient for each operand, with None for the boolean ones.

    `statistics` are softmax's row maxima and sums. By default they are computed again.
    """
    q, k, v, keep, *extra = operands
    softmax = _softmax_from if statistics else _softmax
    p, top, total = softmax(how, *statistics, q, k, keep, *extra)
    shift, sink = _shift(dy, y), _named(how, extra).sink
    d_scores = _score_gradient(how, p, shift, dy, v, *extra)
    found = _operand_gradients(how, p, d_scores, dy, q, k, *extra)
    if sink is not None:
        found.append(_sink_gradient(sink, top, total, shift))
    return found + [None] * (len(operands) - len(found))


def _shift(dy: Array, y: Array) -> Array:
    """The term of softmax's gradient that is subtracted along each row of scores."""
    return jnp.sum(dy * y, -1, keepdims=True)


def _score_gradient(
    how: Attention, p: Array, shift: Array, dy: Array, v: Array, *extra: Array
) -> Array:
    return p * (_dropped(how, dy @ v.mT, *extra) - shift)


def _sink_gradient(sink: Array, top: Array, total: Array, shift: Array) -> Array:
    return -(jnp.exp(sink - top) / _nonzero(total) * shift)


def _operand_gradients(
    how: Attention, p: Array, d_scores: Array, dy: Array, q: Array, k: Array, *extra: Array
) -> list[Any]:
    """The gradients of `q`, `k`, `v`, `keep` (None) and, if there is one, the additive mask."""
    found = [
        (d_scores @ k) * how.scale,
        (d_scores.mT @ q) * how.scale,
        _dropped(how, p, *extra).mT @ dy,
        None,
    ]
    if _named(how, extra).mask is not None:
        found.append(d_scores * how.scale if how.scales_mask else d_scores)
    return found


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
        powers = _powers(how, scores, _finite(new_top), keep, *mask)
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

    top, total, extras = jnp.full(rows, -jnp.inf), jnp.zeros(rows), _named(how, mask)
    if extras.sink is not None:
        top, total = jnp.broadcast_to(extras.sink, rows), jnp.ones(rows)
    if extras.averaged is not None:  # With a finite maximum, later blocks keep the earlier sums.
        top = jnp.where(extras.averaged, 0.0, top)
    start = (top, total, jnp.zeros((*rows[:-1], v.shape[-1])))
    blocks = (in_blocks(k, -2), in_blocks(v, -2), *(in_blocks(x, -1) for x in (keep, *mask)))
    (top, total, weighted), _ = runner.machine.scan(one_block, start, blocks)
    y = runner.run(lambda weighted, total: weighted / _nonzero(total), weighted, total)
    if not how.statistics:
        return [y]
    return [y, *runner.run(functools.partial(_statistics, how), _finite(top), total)]


def forward(runner: FormulaRunner, *operands: Array, how: Attention) -> Arrays:
    """The forward kernel. Queries are independent, so a large call takes some of them at a time."""
    shape = _shape_of_scores(*operands)

    def piece(machine: Machine, *parts: Array) -> Arrays:
        return _flash(FormulaRunner(machine, runner.lowering), *parts, how=how)

    results, axes = [_BY_QUERY] * (1 + how.statistic_count), full_axes(operands[0], shape, -1)
    return in_pieces(runner.machine, piece, _laid_out(*operands), results, shape, axes)


def backward(
    runner: FormulaRunner,
    wanted: Sequence[bool],
    dy: Array,
    y: Array,
    *operands: Array,
    how: Attention,
    statistics: Sequence[Array] = (),
) -> Arrays | None:
    """Attention's `wanted` gradients, computed in slices. None if the scores need no slicing.

    No summed axis is sliced, so each sum keeps its order. A first pass takes some queries at a
    time. Gradients that sum over the queries need a later pass, which recomputes the scores from
    softmax's row maxima and sums, without recounting their overflows, new NaNs and underflows.
    The first pass finds those maxima and sums, unless `statistics` gives them.
    """
    shape, laid_out = _shape_of_scores(*operands), _laid_out(*operands)
    if fits(shape):
        return None
    heads, places = full_axes(operands[0], shape, -2), [i for i, x in enumerate(wanted) if x]
    head = [size for axis, size in enumerate(shape, -len(shape)) if axis not in heads]
    first = [i for i in places if i == _Q or (i < _FIRST_EXTRA and fits(head))]
    extras = _named(how, operands[_FIRST_EXTRA:])

    def gradients(machine: Machine, chosen: Sequence[int], *arrays: Array) -> Arrays:
        def formula(*arrays: Array) -> list[Array]:
            parts = _operand_gradients(how, *arrays)
            # Sum the mask's gradient to the mask's shape per slice: unsummed, it is too large.
            return [
                parts[i] if i < _FIRST_EXTRA else unbroadcast(parts[i], arrays[5].shape)
                for i in chosen
            ]

        return FormulaRunner(machine, runner.lowering).run(formula, *arrays)

    def first_pass(machine: Machine, dy: Array, y: Array, *parts: Array) -> Arrays:
        known, (q, k, v, keep, *extra) = parts[: len(statistics)], parts[len(statistics) :]
        inner = FormulaRunner(machine, runner.lowering)
        softmax = functools.partial(_softmax_from if known else _softmax, how)
        p, top, total = inner.run(softmax, *known, q, k, keep, *extra)
        # If only dV is wanted, `shift` and `d_scores` go unused: don't count their overflows.
        inner = inner.silent if places == [_V] else inner
        shift = inner.run(_shift, dy, y)
        d_scores = inner.run(functools.partial(_score_gradient, how), p, shift, dy, v, *extra)
        return [top, total, shift, *gradients(machine, first, p, d_scores, dy, q, k, *extra)]

    def scores_again(top: Array, total: Array, shift: Array, dy: Array, *parts: Array) -> Arrays:
        q, k, v, keep, *extra = parts
        p = _softmax_from(how, top, total, q, k, keep, *extra)[0]
        return p, _score_gradient(how, p, shift, dy, v, *extra), dy, q, k, *extra

    def later_pass(chosen: Sequence[int], machine: Machine, *parts: Array) -> Arrays:
        return gradients(machine, chosen, *runner.silent.run(scores_again, *parts))

    def run(body: Formula, rows: Arrays, results: Sequence[Layout], axes: list[int]) -> Arrays:
        given = [*((x, _BY_QUERY) for x in rows), *laid_out]
        return in_pieces(runner.machine, body, given, results, shape, axes)

    results = [_BY_QUERY] * 3 + [laid_out[i][1] for i in first]
    top, total, shift, *early = run(first_pass, (dy, y, *statistics), results, [*heads, -2])
    found, rows = dict(zip(first, early, strict=True)), (top, total, shift, dy)
    if chosen := [i for i in places if i < _FIRST_EXTRA and i not in first]:
        body = functools.partial(later_pass, chosen)
        found |= zip(chosen, run(body, rows, [_BY_KEY] * len(chosen), [*heads, -1]), strict=True)
    if extras.mask is not None and wanted[_FIRST_EXTRA]:
        body, axes = functools.partial(later_pass, [_FIRST_EXTRA]), full_axes(extras.mask, shape)
        (found[_FIRST_EXTRA],) = run(body, rows, [_BY_SCORE], axes)
    if extras.sink is not None and wanted[place := _FIRST_EXTRA + (extras.mask is not None)]:
        found[place] = runner.run(_sink_gradient, as_float64(extras.sink), top, total, shift)
    shapes = [operands[i].shape for i in places]
    return runner.run(lambda *xs: list(map(unbroadcast, xs, shapes)), *(found[i] for i in places))


def gradient_from_statistics(*arrays: Array, how: Attention) -> Arrays:
    """The gradients of attention's float operands, from `(*operands, dy, y, maxima, sums)`."""
    *operands, dy, y, top, total = arrays
    found = gradient(dy, y, *operands, how=how, statistics=(top, total))
    pairs = zip(found, operands, strict=True)
    return [unbroadcast(part, x.shape) for part, x in pairs if part is not None]


def backward_from_statistics(runner: FormulaRunner, *arrays: Array, how: Attention) -> Arrays:
    """The kernel of `gradient_from_statistics`, which slices a large call."""
    *operands, dy, y, top, total = arrays
    wanted = list(map(is_float, operands))
    found = backward(runner, wanted, dy, y, *operands, how=how, statistics=(top, total))
    whole = functools.partial(gradient_from_statistics, how=how)
    return found or runner.run(whole, *map(as_float64, arrays))
