"""`ragged_dot_general`, which `lax.ragged_dot` and its gradients bind, as a GroupedMatmul."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube.product import as_matrices
from npu_emu.ops.fused.grouped_matmul import BY_DEPTH, BY_ROWS, GROUPED_MATMUL
from npu_emu.state.context import Context
from npu_emu.transform.graph.nodes import Node
from npu_emu.transform.rules import cube
from npu_emu.transform.rules.operation import Operation


def ragged_dot_general(node: Node) -> Operation | None:
    """A GroupedMatmul, with a set of groups for each batch. Groups of batches change nothing."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    (summed, b_summed), (batch, b_batch) = dimensions = numbers.dot_dimension_numbers
    (ragged,), shape = numbers.lhs_ragged_dimensions, node.output.shape
    if node.params["group_offset"] is not None:
        return None
    if ragged in batch:
        return cube.whole_product(node, dimensions)

    def by_rows(context: Context, a: Array, b: Array, sizes: Array) -> Array:
        context, options, (a, b) = cube.prepared(context, node, GROUPED_MATMUL, a, b)
        free = [axis for axis in range(a.ndim) if axis not in (*batch, *summed)]
        groups = _groups(sizes, a.shape, batch, free, ragged)
        leading = [*b_batch, *numbers.rhs_group_dimensions]
        columns = [axis for axis in range(b.ndim) if axis not in (*leading, *b_summed)]
        rows, weights = _merged(a, [*batch, *free], summed), _merged(b, leading, b_summed, columns)
        return BY_ROWS(context, options, rows, weights, groups).reshape(shape)

    def by_depth(context: Context, a: Array, b: Array, sizes: Array) -> Array:
        context, options, (a, b) = cube.prepared(context, node, GROUPED_MATMUL, a, b)
        groups, count = _groups(sizes, a.shape, batch, summed, ragged), sizes.shape[-1]
        batches = math.prod(a.shape[axis] for axis in batch)
        a, b, _ = as_matrices(a, b, (([*batch, *summed], [*b_batch, *b_summed]), ((), ())))
        y = BY_DEPTH(context, options, a, b, groups, batches * count)
        return y.reshape(batches, count, *y.shape[1:]).swapaxes(0, 1).reshape(shape)

    return Operation(GROUPED_MATMUL, node.inputs, by_depth if ragged in summed else by_rows)


def _merged(x: Array, *parts: Sequence[int]) -> Array:
    """`x` with one axis for each of `parts`, which lists the axes that are merged into it."""
    sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
    return x.transpose([axis for part in parts for axis in part]).reshape(sizes)


def _groups(
    sizes: Array, shape: Sequence[int], batch: Sequence[int], axes: Sequence[int], ragged: int
) -> Array:
    """The group of each index of the merged `batch` and `axes` of an array of `shape`.

    `sizes` splits the axis `ragged`. It is a vector, or has one for each index of the axes before
    that. Each batch has groups of its own, and an index beyond the last group is in none.
    """
    merged, count = [*batch, *axes], sizes.shape[-1]
    lengths, position = [shape[axis] for axis in merged], merged.index(ragged)
    ends = lax.cumsum(sizes.astype(jnp.int32), sizes.ndim - 1)[..., None, :]
    index = lax.broadcasted_iota(jnp.int32, (*sizes.shape[:-1], shape[ragged], 1), sizes.ndim - 1)
    own = jnp.sum(index >= ends, -1, jnp.int32)
    own = jnp.broadcast_to(own[(..., *[None] * (len(merged) - position - 1))], lengths)
    batches = math.prod(lengths[: len(batch)])
    own = own.reshape(batches, math.prod(lengths[len(batch) :]))
    first = jnp.arange(batches, dtype=jnp.int32)[:, None] * count
    return jnp.where(own < count, first + own, batches * count).ravel()
