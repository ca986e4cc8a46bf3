"""JAX's primitives that only move values, in NumPy. They take any dtype, and mostly give views."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from npu_emu.core.numpy_executor.values import Host, alike, spread


def _broadcast(
    x: Host, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> Host:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    return x.reshape(sizes)


def _reshape(x: Host, new_sizes: Sequence[int], dimensions: Any, **_: Any) -> Host:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Host, start_indices: Any, limit_indices: Any, strides: Any) -> Host:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def pad(x: Host, fill: Host, padding_config: Sequence[tuple[int, int, int]]) -> Host:
    """Each axis has a length to add before, after, and between its elements."""
    x, fill = alike(x, fill)
    sizes, inside, kept = [], [], []
    for n, (low, high, gap) in zip(x.shape, padding_config, strict=True):
        start, length = max(low, 0), n + gap * max(n - 1, 0)
        sizes.append(start + length + max(high, 0))
        inside.append(slice(start, start + length, gap + 1))
        kept.append(slice(start - low, start + length + high))  # Negative padding cuts.
    padded = np.full(sizes, fill)
    padded[tuple(inside)] = x
    return padded[tuple(kept)]


def _iota(dtype: Any, shape: Sequence[int], dimension: int, **_: Any) -> Host:
    return _broadcast(np.arange(shape[dimension]).astype(dtype), shape, [dimension])


def _block(shape: Sequence[int], starts: Sequence[Host], sizes: Sequence[int]) -> tuple[slice, ...]:
    """A block that would stick out is moved inside."""
    axes = zip(shape, starts, sizes, strict=True)
    return tuple(slice(at := min(max(int(i), 0), n - size), at + size) for n, i, size in axes)


def _update_slice(x: Host, update: Host, *starts: Host) -> Host:
    x, update = alike(x, update)
    result = np.array(x)
    result[_block(x.shape, starts, update.shape)] = update
    return result


def _corners(
    indices: Host, indexed: Sequence[int], batched: Any, limits: Sequence[int]
) -> tuple[list[Host], Host]:
    """Where each block starts along each axis, moved within `limits`, and which needed no moving.

    `batched` pairs each batch axis of the operand with that of the indices.
    """
    shape = indices.shape[:-1]
    starts = [np.zeros((), np.intp)] * len(limits)
    is_inside = np.True_
    for position, axis in enumerate(indexed):
        wanted = indices[..., position].astype(np.intp)
        starts[axis] = np.clip(wanted, 0, limits[axis])
        is_inside = is_inside & (starts[axis] == wanted)
    for axis, own in batched:
        starts[axis] = _iota(np.intp, shape, own)
    return [spread(start, shape) for start in starts], is_inside


def _gather(
    x: Host,
    indices: Host,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Host:
    if not (x.size and all(slice_sizes)):
        return NotImplemented
    axes, rank = dimension_numbers, indices.ndim - 1
    batched = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
    limits = [n - size for n, size in zip(x.shape, slice_sizes, strict=True)]
    starts, is_inside = _corners(indices, axes.start_index_map, batched, limits)
    blocks = sliding_window_view(x, tuple(slice_sizes))[tuple(starts)]
    if mode == lax.GatherScatterMode.FILL_OR_DROP and not is_inside.all():
        blocks[~spread(is_inside, indices.shape[:-1])] = fill_value
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    blocks = blocks.squeeze(tuple(rank + axis for axis in dropped))
    return np.moveaxis(blocks, range(rank, blocks.ndim), axes.offset_dims)


def _places(
    x: Host, indices: Host, updates: Host, axes: lax.ScatterDimensionNumbers, mode: Any
) -> tuple[Host, Host]:
    """Each update's place in the row-major order of `x`, and the updates in that of the indices."""
    rank = indices.ndim - 1
    updates = np.moveaxis(updates, axes.update_window_dims, range(rank, updates.ndim))
    dropped, lengths = (
        (*axes.inserted_window_dims, *axes.operand_batching_dims),
        updates.shape[rank:],
    )
    remaining = iter(lengths)
    sizes = [1 if axis in dropped else next(remaining) for axis in range(x.ndim)]
    batched = zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
    limits = [n - size for n, size in zip(x.shape, sizes, strict=True)]
    starts, is_inside = _corners(indices, axes.scatter_dims_to_operand_dims, batched, limits)

    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    corners = sum(start * step for start, step in zip(starts, steps, strict=True))
    offsets = sum(i * step for i, step in zip(np.indices(sizes, sparse=True), steps, strict=True))
    places = np.add.outer(corners, offsets).reshape(updates.shape)
    if mode != lax.GatherScatterMode.CLIP and not is_inside.all():
        kept = spread(is_inside, indices.shape[:-1])
        places, updates = places[kept], updates[kept]
    return places.ravel(), updates.ravel()


def scatter(
    combine: Any, x: Host, indices: Host, updates: Host, dimension_numbers: Any, mode: Any, **_: Any
) -> Host:
    """`combine(values, places, updates)` works in place, in the indices' order as XLA does."""
    if not (x.size and updates.size):
        return x
    result = np.array(x, order="C")
    combine(result.reshape(-1), *_places(x, indices, updates, dimension_numbers, mode))
    return result


def reinterpret(x: Host, new_dtype: Any) -> Host:
    """A bit cast that splits each element along a new last axis, or joins those of the last."""
    if np.dtype(new_dtype).itemsize < x.itemsize:
        return np.ascontiguousarray(x).reshape(*x.shape, 1).view(new_dtype)
    return np.ascontiguousarray(x).view(new_dtype)[..., 0]


# These take their operands in the traced shapes.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "pad": pad,
    "iota": _iota,
    "concatenate": lambda *xs, dimension: np.concatenate(alike(*xs), dimension),
    "stack": lambda *xs, axis: np.stack(alike(*xs), axis),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "tile": lambda x, reps: np.tile(x, reps),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_block(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
}
