"""Choosing experts for tokens, sorting the tokens by expert, and merging what the experts give."""

import functools
import math
import operator

import jax.numpy as jnp
from jax import Array

from npu_emu.dispatch.call import Arrays
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.ops.fused.groups import take
from npu_emu.ops.vector.activations import SOFTMAX
from npu_emu.ops.vector.arithmetic import Lazy
from npu_emu.state.context import Context


def _gating(x: Array, finished: Array, *, k: int) -> Arrays:
    shares, rows = SOFTMAX.formula(x, axis=-1), math.prod(x.shape[:-1])
    best = jnp.argsort(-shares, axis=-1, stable=True)[..., :k]
    experts = jnp.where(finished[..., None], x.shape[-1], best).astype(jnp.int32)
    places = jnp.arange(k * rows, dtype=jnp.int32).reshape(k, rows).T.reshape(best.shape)
    return jnp.take_along_axis(shares, best, -1, mode="clip"), experts, places


def _by_expert(experts: Array) -> tuple[Array, Array]:
    """The stable order that sorts the flattened `experts`, and the inverse of that order."""
    order = jnp.argsort(experts.ravel(), stable=True)
    return order, jnp.argsort(order).astype(jnp.int32)


def _permute(tokens: Array, experts: Array, *, kept: int) -> Arrays:
    order, places = _by_expert(experts)
    return take(tokens, order[:kept] // experts.shape[1]), places


def _rows_at(rows: Array, places: Array, is_wanted: Array | bool = True) -> Array:
    """`rows[places]`, with zeros where a place is past the last row, or is not wanted."""
    if not len(rows):
        return jnp.zeros((*places.shape, rows.shape[1]))
    return jnp.where((is_wanted & (places < len(rows)))[..., None], take(rows, places), 0.0)


def _sum_over_choices(terms: Array) -> Array:
    """Sum `[T, k, H]` terms over k, in order."""
    return functools.reduce(operator.add, (terms[:, j] for j in range(terms.shape[1])))


def _permute_gradient(dy: Array, experts: Array) -> Array:
    return _sum_over_choices(_rows_at(dy, _by_expert(experts)[1].reshape(experts.shape)))


def _permute_backward(
    context: Context, dy: Array, y: Array, tokens: Array, experts: Array, *, kept: int
) -> Lazy:
    return lambda: _PERMUTE_GRADIENT(context, dy, experts), None


def _unpermute(rows: Array, probs: Array, places: Array) -> Array:
    shares = jnp.where(places < len(rows), probs, 0.0)
    return _sum_over_choices(_rows_at(rows, places, shares != 0) * shares[..., None])


def _unpermute_gradient(dy: Array, y: Array, rows: Array, probs: Array, places: Array) -> Arrays:
    shares = jnp.where(places < len(rows), probs, 0.0)
    d_rows = jnp.zeros_like(rows).at[places].add(dy[:, None] * shares[..., None], mode="drop")
    return d_rows, jnp.sum(dy[:, None] * _rows_at(rows, places), -1), places


# `experts`, `places` and `probs` are `[T, k]`: each of T tokens goes to k experts.
GATING = VectorOperator("MoeGatingTopKSoftmax", _gating, data=1)
PERMUTE = VectorOperator(
    "MoeTokenPermute", _permute, data=1, backward=_permute_backward, moves_data=True
)
_PERMUTE_GRADIENT = VectorOperator("MoeTokenPermuteGrad", _permute_gradient, data=1)
UNPERMUTE = VectorOperator("MoeTokenUnpermute", _unpermute, data=1, gradient=_unpermute_gradient)
