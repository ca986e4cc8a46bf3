"""Bindings of `vector_unit.cc`: rounding, widening, extreme magnitudes and pairwise reduction."""

import ctypes
import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy import ndarray

from npu_emu.core.native.library import TYPES, functions, kernel_in_use
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from precision.formats.codes import is_prefix
from precision.modes import Rounding

FORMATS = (FLOAT32, FLOAT16, BFLOAT16)
# Status bits that the C++ rounding loop returns about its values. They match `vector_unit.h`.
NOT_FINITE, LOST_TO_ZERO, NEAR_TIE = 1, 2, 4


class Narrowing(ctypes.Structure):
    """Parameters for the C++ loop that rounds an array to nearest, giving an array of `dtype`."""

    dtype: np.dtype
    _fields_ = (
        ("source", ctypes.c_int32),
        ("target", ctypes.c_int32),
        ("fraction_bits", ctypes.c_int32),
        ("ties_away", ctypes.c_int32),
        ("margin", ctypes.c_double),
    )


class _Tree(ctypes.Structure):
    _fields_ = (
        ("carrier", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("multiplies", ctypes.c_int32),
        ("saturates", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * 3),
    )


class Magnitudes(NamedTuple):
    """The least and largest absolute values in an array. Each is 0 if there is no such value."""

    least_above_zero: float
    largest_finite: float
    largest: float  # The largest magnitude, including Inf. NaN if the array holds a NaN.


@functools.cache
def narrowing(
    source: np.dtype, format: Format, rounding: Rounding, margin: float = 0.0
) -> Narrowing | None:
    """Parameters for the C++ loop that rounds `source` values to `format`, or None if it cannot.

    The loop reports `NEAR_TIE` if a relative error of `margin` could change a rounded result.
    """
    ties_away = rounding is Rounding.NEAREST_AWAY
    if format in (FLOAT16, BFLOAT16):
        dtype = np.dtype(format.dtype)
    elif source == np.float32 and is_prefix(format, FLOAT32) and FLOAT32.holds(format):
        dtype = source
    elif format == FLOAT32 and not ties_away:
        dtype = np.dtype(np.float32)
    else:
        return None
    how = Narrowing(TYPES[source], TYPES[dtype], format.fraction_bits, ties_away, margin)
    how.dtype = dtype
    return how if ties_away or rounding is Rounding.NEAREST_EVEN else None


def _dense(x: ndarray) -> ndarray:
    """`x` as a contiguous array, in row-major or column-major order, which `empty_like` keeps."""
    return np.asarray(x) if x.flags.forc else np.ascontiguousarray(x)


def rounded(x: ndarray, how: Narrowing) -> tuple[ndarray, int]:
    """`x` rounded without saturation, and status bits like `NOT_FINITE`. NaNs become quiet +NaN."""
    x = _dense(x)
    result = np.empty_like(x, how.dtype)
    pointers = (ctypes.byref(how), x.ctypes.data, result.ctypes.data)
    return result, functions().NpuEmuRound(kernel_in_use(), *pointers, x.size)


def widened(x: ndarray) -> ndarray:
    """float16 or bfloat16 values as float32."""
    x = _dense(x)
    result = np.empty_like(x, np.float32)
    pointers = (x.ctypes.data, result.ctypes.data)
    functions().NpuEmuWiden(kernel_in_use(), TYPES[x.dtype], *pointers, x.size)
    return result


def magnitudes(x: ndarray) -> Magnitudes:
    """The extreme magnitudes of a float32, float16 or bfloat16 array, found in one pass."""
    x, codes = np.ravel(x, "K"), np.empty(3, np.uint32)
    functions().NpuEmuScan(
        kernel_in_use(), TYPES[x.dtype], x.ctypes.data, x.size, codes.ctypes.data
    )
    return Magnitudes(*codes.astype(f"u{x.itemsize}").view(x.dtype).tolist())


def reduce_array(x: ndarray, name: str, format: Format, saturate: bool) -> ndarray:
    """Add or multiply pairwise along the middle of three axes, of length 2 or more, in C++."""
    x = np.ascontiguousarray(x)
    result = np.empty((x.shape[0], x.shape[2]), x.dtype)
    tree = _Tree(TYPES[x.dtype], TYPES[np.dtype(format.dtype)], name == "mul", saturate, x.shape)
    pointers = (ctypes.byref(tree), x.ctypes.data, result.ctypes.data)
    if not functions().NpuEmuReduce(kernel_in_use(), *pointers):
        raise MemoryError("The summing tree is out of memory.")
    return result


def reduce(x: Array, *, name: str, format: Format, saturate: bool) -> Array:
    """Add or multiply a float64 array pairwise along its middle axis, from XLA's compiled code."""
    result = jax.ShapeDtypeStruct((x.shape[0], x.shape[2]), x.dtype)
    return jax.ffi.ffi_call("npu_emu_tree", result)(
        x,
        format=np.int32(TYPES[np.dtype(format.dtype)]),
        multiplies=np.int32(name == "mul"),
        saturates=np.int32(saturate),
        kernel=np.int32(kernel_in_use() or 0),
    )
