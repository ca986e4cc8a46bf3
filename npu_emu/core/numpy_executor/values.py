"""How the host holds the value of a traced array. It may save on it in two ways.

It may have a narrower dtype that holds every element: XLA needs float64 carriers only because it
flushes and fuses float32. And it may have any shape that broadcasts to the traced one, so that a
mask with no event in it is a single False.
"""

from typing import Any

import ml_dtypes
import numpy as np

from npu_emu.core.native import vector_unit
from npu_emu.core.native.library import kernel_in_use

Host = Any  # A NumPy array or scalar.

SHORT_FLOATS = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16)))
CARRIERS = frozenset(map(np.dtype, (np.float32, np.float64)))


def constant(value: Any, dtype: Any) -> Host:
    """A program's constant, in float32 if that holds it."""
    value = np.asarray(value, dtype)
    if dtype != np.float64:
        return value
    with np.errstate(all="ignore"):
        narrow = value.astype(np.float32)
    return narrow if np.array_equal(narrow, value, equal_nan=True) else value


def computable(x: Host) -> Host:
    """16-bit floats as float32, and anything else as it is."""
    if x.dtype not in SHORT_FLOATS:
        return x
    return x.astype(np.float32) if kernel_in_use() is None else vector_unit.widened(compact(x))


def typed(x: Host, dtype: Any) -> Host:
    """The value in its traced dtype."""
    return x if x.dtype == dtype else computable(x).astype(dtype, copy=False)


def spread(x: Host, shape: tuple[int, ...]) -> Host:
    """The value in its traced shape, as a view."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def whole(x: Host, aval: Any) -> np.ndarray[Any, Any]:
    """The value as an array of its traced dtype and shape."""
    return np.asarray(spread(typed(x, aval.dtype), aval.shape))


def compact(x: Host) -> Host:
    """The reverse of `spread`: each axis along which one element repeats is cut to that one."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]


def alike(*arrays: Host) -> list[Host]:
    """Values of one traced dtype, held in one dtype too."""
    if len({x.dtype for x in arrays}) == 1:
        return list(arrays)
    dtype = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    return [spread(typed(x, dtype), x.shape) for x in arrays]
