"""Reductions across a named axis. Shards are gathered, then reduced as one device would."""

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.dispatch.call import is_float
from npu_emu.dispatch.operator_kinds.vector_operator import REDUCE_SUM
from npu_emu.ops.vector.reductions import REDUCE_MAX, REDUCE_MIN
from npu_emu.state.context import Context
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Node
from npu_emu.transform.rules.operation import Operation, from_the_end

REDUCERS = {
    "psum": REDUCE_SUM,
    "psum_invariant": REDUCE_SUM,
    "reduce_scatter": REDUCE_SUM,
    "pmax": REDUCE_MAX,
    "pmin": REDUCE_MIN,
}


def reduction(node: Node) -> Operation:
    """The operation for `psum`, `pmax`, `pmin` or `reduce_scatter`."""
    operator, params = REDUCERS[node.name], node.params
    axes = params["axes" if "axes" in params else "axis_name"]
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    local = [axis for axis in axes if isinstance(axis, int)]  # Positional axes, from `vmap`.
    groups = params.get("axis_index_groups")

    def reduce(context: Context, x: Array, varies: bool) -> Array:
        if not is_float(x):
            return jaxprs.rebind(node.equation, [x])[0]
        summed = from_the_end(local, x.ndim)
        if named:
            to = "varying" if varies else "invarying"
            x = lax.all_gather(x, named, axis_index_groups=groups, to=to)
            summed = (-x.ndim, *summed)
        total = operator(context, x, axes=summed)
        return _own_share(node, total, named, len(x)) if node.name == "reduce_scatter" else total

    def apply(context: Context, *arrays: Array) -> list[Array]:
        # Under `shard_map(check_vma=True)`, the sum's type must say that all shards agree on it.
        same = node.inputs[0].varies == node.output.varies
        return [reduce(context, x, same) for x in arrays]

    return Operation(operator.name, node.inputs, apply)


def _own_share(node: Node, total: Array, named: tuple[object, ...], count: int) -> Array:
    axis, position = node.params["scatter_dimension"], lax.axis_index(named)
    if groups := node.params["axis_index_groups"]:
        position = jnp.argsort(jnp.asarray(groups).ravel())[position] % count
    length = total.shape[axis] // count
    share = lax.dynamic_slice_in_dim(total, position * length, length, axis)
    return share.reshape(node.output.shape)
