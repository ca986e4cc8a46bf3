"""Loading the C++ library, and choosing among the instruction sets that it was compiled for."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from npu_emu.core.native.build import LIBRARY

VARIABLE = "NPU_EMU_CUBE_KERNEL"
# The number of each dtype, as in the enum in `product.h`.
TYPES = {
    np.dtype(type): number
    for number, type in enumerate((np.float32, np.float16, ml_dtypes.bfloat16, np.float64))
}
_NOT_BUILT = "the native kernel was not built; `pip install -v --no-cache-dir` says why"
_INT, _LONG, _POINTER = ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p
# Each C function's result type, then its argument types after the first, an instruction set index.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "NpuEmuInstructionSet": (ctypes.c_char_p,),
    "NpuEmuMultiply": (ctypes.c_bool, _POINTER, _LONG),
    "NpuEmuReduce": (ctypes.c_bool, _POINTER, _POINTER, _POINTER),
    "NpuEmuRound": (_INT, _POINTER, _POINTER, _POINTER, _LONG),
    "NpuEmuWiden": (None, _INT, _POINTER, _POINTER, _LONG),
    "NpuEmuScan": (None, _INT, _POINTER, _LONG, _POINTER),
}


class Choice(NamedTuple):
    """The C++ kernel's instruction set, or None and the reason why JAX's loops run instead."""

    instruction_set: str | None
    reason: str = ""

    def __str__(self) -> str:
        name = self.instruction_set
        return f"native ({name})" if name else f"JAX ({self.reason})"


@functools.cache
def functions() -> ctypes.CDLL:
    """Load the C++ library, and register its handlers with XLA."""
    library = ctypes.CDLL(str(Path(__file__).with_name(LIBRARY)))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, (_INT, *arguments)
    jax.devices("cpu")  # Start the backend, so that registering a bad FFI handler raises at once.
    for target, handler in ("cube", library.NpuEmuCube), ("tree", library.NpuEmuTree):
        jax.ffi.register_ffi_target(f"npu_emu_{target}", jax.ffi.pycapsule(handler), platform="cpu")
    return library


def instruction_sets() -> list[str]:
    """The names of the library's instruction sets that this processor has, quickest first."""
    names = map(functions().NpuEmuInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


@functools.cache
def choice() -> Choice:
    """Which C++ build this process uses, if any. `NPU_EMU_CUBE_KERNEL` is read only once."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted == "jax":
        return Choice(None, f"{VARIABLE}=jax")
    try:
        usable = instruction_sets()
    except (OSError, RuntimeError, AttributeError) as error:  # An outdated build lacks a symbol.
        is_built = Path(__file__).with_name(LIBRARY).exists()
        reason = str(error) if is_built else _NOT_BUILT
        if wanted:
            raise ValueError(f"{VARIABLE} is {wanted!r}, but {reason}.") from None
        return Choice(None, reason)
    if wanted not in ("", "native", *usable):
        known = ", ".join(["jax", "native", *usable])
        raise ValueError(f"On this processor {VARIABLE} takes {known}, but not {wanted!r}.")
    return Choice(wanted if wanted in usable else usable[0])


@functools.cache
def kernel_in_use() -> int | None:
    """The index in `instruction_sets()` of the C++ build in use, or None if none is."""
    chosen = choice().instruction_set
    return instruction_sets().index(chosen) if chosen else None
