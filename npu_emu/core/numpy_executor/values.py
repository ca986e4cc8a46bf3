"""How the NumPy executor holds a traced array: as an array or scalar, perhaps in less memory.

The value may have a narrower dtype that holds every element: XLA needs float64 only because it
flushes and fuses float32. And it may have any shape that broadcasts to the traced one, so that a
mask that marks no element is a single False.
"""

import ml_dtypes
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike
from numpy import ndarray

from npu_emu.core.native import vector_unit
from npu_emu.core.native.library import kernel_in_use

SHORT_FLOATS = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16)))
CARRIERS = frozenset(map(np.dtype, (np.float32, np.float64)))


def constant(value: object, dtype: DTypeLike) -> ndarray:
    """A program's constant as an array. A float64 one becomes float32 if that changes no value."""
    value = np.asarray(value, dtype)
    if dtype != np.float64:
        return value
    with np.errstate(all="ignore"):
        narrow = value.astype(np.float32)
    return narrow if np.array_equal(narrow, value, equal_nan=True) else value


def computable(x: ndarray) -> ndarray:
    """16-bit floats as float32, and anything else as it is."""
    if x.dtype not in SHORT_FLOATS:
        return x
    return x.astype(np.float32) if kernel_in_use() is None else vector_unit.widened(compact(x))


def typed(x: ndarray, dtype: DTypeLike) -> ndarray:
    """`x` converted to `dtype`, the dtype that it has in the traced program."""
    return x if x.dtype == dtype else computable(x).astype(dtype, copy=False)


def spread(x: ndarray, shape: tuple[int, ...]) -> ndarray:
    """`x` broadcast to `shape`, the shape that it has in the traced program, as a view."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def in_full(x: ndarray, aval: ShapedArray) -> ndarray:
    """`x` as an array with both the dtype and the shape of its abstract value `aval`."""
    return np.asarray(spread(typed(x, aval.dtype), aval.shape))


def compact(x: ndarray) -> ndarray:
    """Undo a broadcast: cut each axis along which one element repeats down to that element."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]


def alike(*arrays: ndarray) -> list[ndarray]:
    """Give `arrays` one float dtype: they share one in the jaxpr, but NumPy may hold them wider."""
    if len({x.dtype for x in arrays}) == 1:
        return list(arrays)
    dtype = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    return [spread(typed(x, dtype), x.shape) for x in arrays]
