"""Reductions across a named axis. Shards are gathered, then reduced as one device would.

If the user has set `collective_order`, sums are HCCL's instead: rounded after every rank.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from npu_emu.dispatch.call import is_float, retyped, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.dispatch.operator_kinds.vector_operator import REDUCE_SUM
from npu_emu.ops.collectives import sum_of_ranks
from npu_emu.ops.vector.reductions import REDUCE_MAX, REDUCE_MIN
from npu_emu.state.context import Context
from npu_emu.state.store import INTERNAL, current_context, is_emulating
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Node, Place
from npu_emu.transform.rules.operation import Operation, from_the_end, on_chip
from precision.modes import Collective

_SUMS: dict[str, Collective] = {
    "psum": "HcclAllReduce",
    "psum_invariant": "HcclAllReduce",
    "reduce_scatter": "HcclReduceScatter",
}
REDUCERS = {**dict.fromkeys(_SUMS, REDUCE_SUM), "pmax": REDUCE_MAX, "pmin": REDUCE_MIN}

Params = Mapping[str, Any]
BatchingRule = Callable[..., tuple[Array, int | None]]


def reduction(node: Node) -> Operation:
    """The operation for `psum`, `pmax`, `pmin` or `reduce_scatter`."""
    operator, params = REDUCERS[node.name], node.params
    named, local = _axes(params)
    is_ordered = node.name in _SUMS and named and _has_order(node.place.context)

    def reduce(context: Context, x: Array, varies: bool) -> Array:
        if not is_float(x):
            return jaxprs.rebind(node.equation, [x])[0]
        if is_ordered:
            return _ordered_sum(context, x, node.name, params, varies)
        summed = from_the_end(local, x.ndim)
        if named:
            x = _gathered(x, named, params, varies)
            summed = (-x.ndim, *summed)
        total = operator(context, x, axes=summed)
        return _own_share(total, params, len(x)) if node.name == "reduce_scatter" else total

    def apply(context: Context, *arrays: Array) -> list[Array]:
        # Under `shard_map(check_vma=True)`, the sum's type must say that all shards agree on it.
        same = node.inputs[0].varies == node.output.varies
        return [reduce(context, x, same) for x in arrays]

    return Operation(_SUMS[node.name] if is_ordered else operator.name, node.inputs, apply)


def _has_order(context: Context) -> bool:
    return context.settings.collective_order_is_set


def _axes(params: Params) -> tuple[tuple[Hashable, ...], list[int]]:
    """A collective's named axes, and the positional ones that `vmap` has left in it."""
    axes = params["axes" if "axes" in params else "axis_name"]
    local = [axis for axis in axes if isinstance(axis, int)]
    return tuple(axis for axis in axes if not isinstance(axis, int)), local


def _gathered(x: Array, named: Sequence[Hashable], params: Params, varies: bool) -> Array:
    """Every rank's `x`, along a new first axis."""
    groups, to = params.get("axis_index_groups"), "varying" if varies else "invarying"
    if groups:
        return lax.all_gather(x, named, axis_index_groups=groups, to=to)
    x = x[None]
    for axis in reversed(named):  # `vmap` gathers along only one axis at a time.
        x = lax.all_gather(x, axis, tiled=True, to=to)
    return x


def _ordered_sum(context: Context, x: Array, name: str, params: Params, varies: bool) -> Array:
    """This rank's result of the primitive `name`, summed in the order that `context` sets."""
    named, local = _axes(params)
    if local:
        x = REDUCE_SUM(context, x, axes=from_the_end(local, x.ndim))
    ranks, collective = _gathered(x, named, params, varies), _SUMS[name]
    if name != "reduce_scatter":
        flat = ranks.reshape(len(ranks), x.size)
        return sum_of_ranks(context, flat, collective, axis=0).reshape(x.shape)
    total = sum_of_ranks(context, ranks, collective, params["scatter_dimension"])
    return _own_share(total, params, len(ranks))


def _own_share(total: Array, params: Params, count: int) -> Array:
    """This rank's part of a `reduce_scatter`'s `total`, which `count` ranks share."""
    axis, position = params["scatter_dimension"], lax.axis_index(_axes(params)[0])
    if groups := params["axis_index_groups"]:
        position = jnp.argsort(jnp.asarray(groups).ravel())[position] % count
    length = total.shape[axis] // count
    share = lax.dynamic_slice_in_dim(total, position * length, length, axis)
    return share if params["tiled"] else share.squeeze(axis)


@functools.cache
def keep_order_under_vmap() -> None:
    """Make `vmap` follow `collective_order` under `emulate`. Elsewhere its rules are unchanged.

    JAX's own rules turn a sum across the mapped axis into a plain sum, with no trace of ranks.
    """
    rules: Any = batching.fancy_primitive_batchers
    for primitive in [x for x in rules if x.name in _SUMS]:
        rules[primitive] = functools.partial(_batched, primitive.name, rules[primitive])


def _batched(
    name: str,
    jax_rule: BatchingRule,
    axis: Any,
    operands: Sequence[Array],
    positions: Sequence[int | None],
    **params: Any,
) -> tuple[Array, int | None]:
    """The batching rule of the primitive `name`, which is `jax_rule` unless an order is set."""
    if not (is_emulating() and axis.name in _axes(params)[0] and is_float(operands[0])):
        return jax_rule(axis, operands, positions, **params)
    context = Place(current_context()).within(jaxprs.current_stack()).context
    if not _has_order(context):
        return jax_rule(axis, operands, positions, **params)

    @jax.named_scope(INTERNAL)
    def on_one_rank(x: Array) -> Array:
        total = _ordered_sum(context, on_chip(context, x), name, params, name != "psum_invariant")
        return retyped(convert(context, total, type_of(x)), x.dtype, jax.typeof(x).weak_type)

    position = 0 if name == "reduce_scatter" else None
    mapped = jax.vmap(on_one_rank, tuple(positions), position, axis.name, axis.size)
    return mapped(*operands), position
