"""JAX's primitives that only move values, in NumPy. They take any dtype, and mostly give views."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from npu_emu.core.numpy_executor.values import alike, spread

Ints = Sequence[int]


def _broadcast(x: ndarray, shape: Ints, broadcast_dimensions: Ints, **_: object) -> ndarray:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    return x.reshape(sizes)


def _reshape(x: ndarray, new_sizes: Ints, dimensions: Ints | None, **_: object) -> ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: ndarray, start_indices: Ints, limit_indices: Ints, strides: Ints | None) -> ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def pad(x: ndarray, fill: ndarray, padding_config: Sequence[tuple[int, int, int]]) -> ndarray:
    """`lax.pad`: `padding_config` has each axis's fill before, after and between its elements."""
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


def _iota(dtype: np.dtype, shape: Ints, dimension: int, **_: object) -> ndarray:
    return _broadcast(np.arange(shape[dimension]).astype(dtype), shape, [dimension])


def _block(shape: Ints, starts: Sequence[ndarray], sizes: Ints) -> tuple[slice, ...]:
    """The index of a block of `sizes` at `starts`, moved inside `shape` if it would stick out."""
    axes = zip(shape, starts, sizes, strict=True)
    return tuple(slice(at := min(max(int(i), 0), n - size), at + size) for n, i, size in axes)


def _update_slice(x: ndarray, update: ndarray, *starts: ndarray) -> ndarray:
    x, update = alike(x, update)
    result = np.array(x)
    result[_block(x.shape, starts, update.shape)] = update
    return result


def _corners(
    indices: ndarray, indexed: Ints, batched: Iterable[tuple[int, int]], limits: Ints
) -> tuple[list[ndarray], ndarray]:
    """Each gather or scatter window's start, clamped to `limits`, and which were in bounds.

    `batched` pairs each batch axis of the operand with that of the indices.
    """
    shape = indices.shape[:-1]
    starts = [np.zeros((), np.intp)] * len(limits)
    is_inside = np.array(True)
    for position, axis in enumerate(indexed):
        wanted = indices[..., position].astype(np.intp)
        starts[axis] = np.clip(wanted, 0, limits[axis])
        is_inside = is_inside & (starts[axis] == wanted)
    for axis, own in batched:
        starts[axis] = _iota(np.dtype(np.intp), shape, own)
    return [spread(start, shape) for start in starts], is_inside


def _gather(
    x: ndarray,
    indices: ndarray,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Ints,
    mode: lax.GatherScatterMode,
    fill_value: float,
    **_: object,
) -> ndarray:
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
    x: ndarray, indices: ndarray, updates: ndarray, axes: lax.ScatterDimensionNumbers, clips: bool
) -> tuple[ndarray, ndarray]:
    """The flat index in `x` of each update of a scatter, and the updates, in the indices' order."""
    rank = indices.ndim - 1
    updates = np.moveaxis(updates, axes.update_window_dims, range(rank, updates.ndim))
    dropped = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    remaining = iter(updates.shape[rank:])
    sizes = [1 if axis in dropped else next(remaining) for axis in range(x.ndim)]
    batched = zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
    limits = [n - size for n, size in zip(x.shape, sizes, strict=True)]
    starts, is_inside = _corners(indices, axes.scatter_dims_to_operand_dims, batched, limits)

    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    corners = sum(start * step for start, step in zip(starts, steps, strict=True))
    offsets = sum(i * step for i, step in zip(np.indices(sizes, sparse=True), steps, strict=True))
    places = np.add.outer(corners, offsets).reshape(updates.shape)
    if not clips and not is_inside.all():
        kept = spread(is_inside, indices.shape[:-1])
        places, updates = places[kept], updates[kept]
    return places.ravel(), updates.ravel()


def scatter(
    combine: Callable[..., None], x: ndarray, indices: ndarray, updates: ndarray, **params: Any
) -> ndarray:
    """Scatter into a copy of `x` by `combine(flat_x, places, updates)`, in XLA's index order."""
    if not (x.size and updates.size):
        return x
    result, clips = np.array(x, order="C"), params["mode"] == lax.GatherScatterMode.CLIP
    combine(result.reshape(-1), *_places(x, indices, updates, params["dimension_numbers"], clips))
    return result


def reinterpret(x: ndarray, new_dtype: np.dtype) -> ndarray:
    """A bit cast that splits each element along a new last axis, or joins those of the last."""
    if np.dtype(new_dtype).itemsize < x.itemsize:
        return np.ascontiguousarray(x).reshape(*x.shape, 1).view(new_dtype)
    return np.ascontiguousarray(x).view(new_dtype)[..., 0]


def stack_rows(rows: Sequence[ndarray], stacked: ShapedArray) -> ndarray:
    """Stack what each step of a scan gave, into a value of the traced type `stacked`."""
    if len(rows) < 2:
        return rows[0] if rows else np.zeros((), stacked.dtype)
    return np.stack([spread(x, stacked.shape[1:]) for x in alike(*rows)])


# Data-moving JAX primitives in NumPy. Operands need their traced shapes, but may have any dtype.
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
