"""Cutting an array into pieces, so that work in NumPy needs little memory beside it."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType

import numpy as np
from numpy import ndarray

from npu_emu.core.numpy_executor.values import alike

Key = tuple[int | slice | EllipsisType, ...]

# Elements per array slice: few enough to stay in CPU cache, yet enough to hide Python's overhead.
_MOST_ELEMENTS = 1 << 16


def pieces(shape: tuple[int, ...], most: int = 1 << 14) -> Iterator[tuple[Key, tuple[int, ...]]]:
    """The index and shape of views, of up to `most` elements, that cover `shape` row by row."""
    if math.prod(shape) <= most:
        yield (...,), shape
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    length, inner = shape[axis], shape[axis + 1 :]
    step = most // math.prod(inner)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, length, step):
            yield (*outer, slice(start, start + step)), (min(step, length - start), *inner)


def is_large(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is quicker to process in pieces than all at once."""
    return math.prod(shape) > 2 * _MOST_ELEMENTS


def piecewise(
    function: Callable[..., Sequence[ndarray]], operands: Sequence[ndarray]
) -> Sequence[ndarray]:
    """Call an element-wise function on one piece of its operands after another."""
    shape = np.broadcast_shapes(*{x.shape for x in operands})
    if not is_large(shape):
        return function(*operands)
    operands = [x.reshape((1,) * (len(shape) - x.ndim) + x.shape) for x in operands]
    # Go through memory in order, even if the largest operand is transposed.
    order = np.argsort([-abs(step) for step in max(operands, key=np.size).strides], kind="stable")
    operands, shape = [x.transpose(order) for x in operands], tuple(shape[i] for i in order)

    results: dict[int, ndarray] = {}
    for place, _ in pieces(shape, _MOST_ELEMENTS):
        parts = function(*(x[_within(place, x.shape)] for x in operands))
        for position, part in enumerate(parts):
            if part.dtype.kind in "bi" and part.size == 1 and not part:
                continue  # Results start as zeros, so skip a lone 0 (the usual overflow mask).
            if position not in results:
                results[position] = np.zeros(shape, part.dtype)
            results[position], part = alike(results[position], part)
            results[position][place] = part
    back = np.argsort(order)
    return [results[i].transpose(back) if i in results else x.flat[0] for i, x in enumerate(parts)]


def _within(place: Key, shape: tuple[int, ...]) -> Key:
    """Adapt a piece's index to an operand of `shape`, whose axes of length 1 are broadcast."""
    spans = zip(place, shape, strict=False)
    return tuple(i if n > 1 else slice(None) if isinstance(i, slice) else 0 for i, n in spans)
