"""The Cube's loop in C++, for the CPU. `core/accumulation.py` defines what it must compute.

`handler.cc` takes XLA's call, `schedule.h` shares out tiles, `kernel.cc` packs their operands, and
`methods.h` has the arithmetic. Where the library was not built, nothing here is used.
"""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from npu_emu.core.native.build import LIBRARY
from precision.accumulators import Accumulator
from precision.modes import Rounding

VARIABLE = "NPU_EMU_CUBE_KERNEL"
# These two are numbered as in `product.h`.
DTYPES = ("float32", "float16", "bfloat16")
_ROUNDINGS = (
    Rounding.NEAREST_EVEN,
    Rounding.NEAREST_AWAY,
    Rounding.FLOOR,
    Rounding.CEIL,
    Rounding.TRUNC,
    Rounding.ODD,
)
_NOT_BUILT = "the native kernel was not built; `pip install -v --no-cache-dir` says why"
_TARGET = "npu_emu_cube"


class Choice(NamedTuple):
    """The instruction set in use, or None and the reason why the JAX loop is."""

    instruction_set: str | None
    reason: str = ""

    def __str__(self) -> str:
        return (
            f"native ({self.instruction_set})" if self.instruction_set else f"JAX ({self.reason})"
        )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).with_name(LIBRARY)))
    library.NpuEmuInstructionSet.restype = ctypes.c_char_p
    jax.devices("cpu")  # Once the backend is up, XLA's refusal of a handler is raised here.
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.NpuEmuCube), platform="cpu")
    return library


def instruction_sets() -> list[str]:
    """Those that this processor has, with the quickest first."""
    names = map(_library().NpuEmuInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


@functools.cache
def choice() -> Choice:
    """Which kernel this process uses. The variable is read once."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted == "jax":
        return Choice(None, f"{VARIABLE}=jax")
    try:
        usable = instruction_sets()
    except (OSError, RuntimeError) as error:
        is_built = Path(__file__).with_name(LIBRARY).exists()
        reason = str(error) if is_built else _NOT_BUILT
        if wanted:
            raise ValueError(f"{VARIABLE} is {wanted!r}, but {reason}.") from None
        return Choice(None, reason)
    if wanted not in ("", "native", *usable):
        known = ", ".join(["jax", "native", *usable])
        raise ValueError(f"On this processor {VARIABLE} takes {known}, but not {wanted!r}.")
    return Choice(wanted if wanted in usable else usable[0])


def multiply(
    a: Array,
    b: Array,
    start: Array,
    accumulator: Accumulator,
    least_exponents: tuple[int, int],
    instruction_set: str,
    threads: int = 0,
) -> Array:
    """`start + a @ b` for `[batch, rows, columns]` arrays that are not empty.

    The operands have one of `DTYPES`, and `start` is float32 and broadcasts. With no number of
    `threads`, it uses as many as XLA has.
    """
    fields = (
        accumulator.block,
        -1 if accumulator.alignment_bits is None else accumulator.alignment_bits,
        _ROUNDINGS.index(accumulator.rounding),
        accumulator.result_bits,
        accumulator.lanes,
    )
    result = jax.ShapeDtypeStruct((*a.shape[:2], b.shape[2]), np.float32)
    return jax.ffi.ffi_call(_TARGET, result)(
        a,
        b,
        start,
        accumulator=np.array(fields, np.int32),
        types=np.array([DTYPES.index(x.dtype.name) for x in (a, b)], np.int32),
        least_exponents=np.array(least_exponents, np.int32),
        kernel=np.int32(instruction_sets().index(instruction_set)),
        threads=np.int32(threads),
    )
