"""A tensor's indexing, which is NumPy's.

Indices on the host are bounds-checked. Those in device memory are not, unless the "oom" debug
option is on: here one that is out of range reads NaN (or 0), and writes nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npu_emu.dispatch.call import is_float
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.operands import DeviceOperand
from npu_emu.state.store import current_context


def is_basic(key: object) -> bool:
    """Whether a key has only ints, slices, None and `...`, and so gives a view."""
    parts = key if isinstance(key, tuple) else (key,)
    return all(
        type(part) is int or isinstance(part, np.integer | slice) or part is None or part is ...
        for part in parts
    )


def count_read(shape: tuple[int, ...], key: object) -> int:
    """How many elements an index of integer arrays selects, or 0 if shapes alone do not tell."""
    parts = key if isinstance(key, tuple) else (key,)
    try:
        arrays = {
            i: part if hasattr(part, "dtype") else np.asarray(part)
            for i, part in enumerate(parts)
            if not is_basic(part)
        }
        if any(x.dtype.kind not in "iu" or is_traced(x) for x in arrays.values()):
            return 0
        first = tuple(0 if i in arrays else part for i, part in enumerate(parts))
        picks = np.broadcast_shapes(*(x.shape for x in arrays.values()))
        return math.prod(picks) * np.broadcast_to(False, shape)[first].size
    except (IndexError, TypeError, ValueError):  # `read` will raise a better error.
        return 0


def read(values: Any, key: object) -> Any:
    """`values[key]`. An out-of-range index held in device memory reads NaN, or 0 for integers."""
    parts, checked = _parts(key)
    if not is_traced(values, *parts):
        try:
            return np.asarray(np.asarray(values)[parts])
        except IndexError as error:
            if checked or "out of bounds" not in str(error):
                raise
    _check_traced(values, parts)
    with jax.enable_x64(values.dtype.itemsize == 8):
        stray = np.nan if is_float(values) else 0
        return jnp.asarray(values).at[parts].get(mode="fill", fill_value=stray)


def write(values: Any, key: object, new: ArrayLike) -> Any:
    """A copy of `values` with `new` at `key`."""
    parts, checked = _parts(key)
    if not is_traced(values, new, *parts):
        try:
            copy = np.array(values)
            copy[parts] = new
            return copy
        except IndexError as error:
            if checked or "out of bounds" not in str(error):
                raise
    _check_traced(values, parts)
    with jax.enable_x64(values.dtype.itemsize == 8):
        return jnp.asarray(values).at[parts].set(new, mode="drop")


def _check_traced(values: Any, parts: tuple[Any, ...]) -> None:
    runtime = current_context().run
    if runtime.check_indices:
        inside = jnp.ones(values.shape, bool).at[parts].get(mode="fill", fill_value=False)
        callbacks.check_indices("Indexing", runtime, inside.all())


def _parts(key: object) -> tuple[tuple[Any, ...], bool]:
    parts = key if isinstance(key, tuple) else (key,)
    on_device = any(isinstance(part, DeviceOperand) for part in parts)

    def plain(part: Any) -> Any:
        part = part._unwrap() if isinstance(part, DeviceOperand) else part
        if isinstance(part, np.ndarray) and part.dtype == np.int64:  # JAX would wrap at 32 bits.
            return np.clip(part, -(2**31), 2**31 - 1)
        return np.asarray(part) if isinstance(part, jax.Array) and not is_traced(part) else part

    parts = tuple(
        np.asarray(part) if isinstance(part, list) and part else plain(part) for part in parts
    )
    return parts, not on_device or current_context().run.check_indices


def is_traced(*arrays: object) -> bool:
    """Whether JAX is tracing any of the arrays."""
    return any(isinstance(x, jax.core.Tracer) for x in arrays)
