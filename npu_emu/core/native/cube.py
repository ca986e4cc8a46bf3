"""The Cube's loop, for XLA and for NumPy. `core/cube/accumulation.py` defines what it computes.

Both forms give `start + a @ b` for `[batch, rows, columns]` arrays that are not empty. The operands
have one of `OPERAND_DTYPES`, and `start` is float32 and broadcasts.
"""

import ctypes
import os

import jax
import numpy as np
from jax import Array

from npu_emu.core.native.library import TYPES, functions, instruction_sets, kernel_in_use
from precision.chips.accumulators import Accumulator
from precision.modes import Rounding

OPERAND_DTYPES = frozenset(dtype for dtype in TYPES if dtype.itemsize <= 4)
# The rounding modes, in the order of the enum in `product.h`.
_ROUNDINGS = tuple(map(Rounding, ("nearest_even", "nearest_away", "floor", "ceil", "trunc", "odd")))
_WORK_PER_THREAD = 1 << 21  # So many multiplications take a few times a thread's start-up.
_READING_IN_ROWS = 8  # Reading the right operand costs about as much as computing this many rows.
THREADS_VARIABLE = "PJRT_NPROC"  # XLA reads the size of its pool of threads from it.


class _Matrices(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("strides", ctypes.c_int64 * 3),
        ("least_exponent", ctypes.c_int32),
    )


class _Product(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_int64 * 4),
        ("left_right_start_result", _Matrices * 4),
        ("accumulator", ctypes.c_int32 * 5),
    )


def _fields(accumulator: Accumulator) -> tuple[int, ...]:
    return (
        accumulator.block,
        -1 if accumulator.alignment_bits is None else accumulator.alignment_bits,
        _ROUNDINGS.index(accumulator.rounding),
        accumulator.result_bits,
        accumulator.lanes,
    )


def multiply(
    a: Array,
    b: Array,
    start: Array,
    accumulator: Accumulator,
    least_exponents: tuple[int, int],
    instruction_set: str,
    threads: int = 0,
) -> Array:
    """`start + a @ b` in compiled code. With `threads` 0, the kernel uses as many as XLA has."""
    result = jax.ShapeDtypeStruct((*a.shape[:2], b.shape[2]), np.float32)
    return jax.ffi.ffi_call("npu_emu_cube", result)(
        a,
        b,
        start,
        accumulator=np.array(_fields(accumulator), np.int32),
        types=np.array([TYPES[x.dtype] for x in (a, b)], np.int32),
        least_exponents=np.array(least_exponents, np.int32),
        kernel=np.int32(instruction_sets().index(instruction_set)),
        threads=np.int32(threads),
    )


def multiply_arrays(
    a: np.ndarray,
    b: np.ndarray,
    start: np.ndarray,
    accumulator: Accumulator,
    least_exponents: tuple[int, int],
) -> np.ndarray:
    """`start + a @ b` for NumPy arrays, which are read in place, with any strides."""
    (batch, m, k), n = a.shape, b.shape[2]
    result = np.empty((batch, m, n), np.float32)

    def described(x: np.ndarray, least_exponent: int) -> _Matrices:
        steps = (s // x.itemsize * (size > 1) for s, size in zip(x.strides, x.shape, strict=True))
        return _Matrices(x.ctypes.data, TYPES[x.dtype], tuple(steps), least_exponent)

    matrices = tuple(map(described, (a, b, start, result), (*least_exponents, 0, 0)))
    product = _Product((batch, m, k, n), matrices, _fields(accumulator))
    work = batch * k * max(m, n) * max(min(m, n), _READING_IN_ROWS)
    threads = min(work // _WORK_PER_THREAD, cores()) if work > _WORK_PER_THREAD else 1
    if not functions().NpuEmuMultiply(kernel_in_use(), ctypes.byref(product), threads):
        raise MemoryError("The Cube kernel is out of memory.")
    return result


def cores() -> int:
    """How many threads to compute with: as many as XLA's pool has."""
    if (limit := os.environ.get(THREADS_VARIABLE, "")).isdecimal():
        return max(int(limit), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
