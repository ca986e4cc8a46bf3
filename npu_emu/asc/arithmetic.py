"""The bridge to the core's arithmetic. Nothing is rounded in this package."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_emu import vector
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.memory import Host
from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.cube.matmul import multiply_accumulate
from npu_emu.state.store import scoped
from precision.modes import Overflow, Rounding

_ON_INTEGERS: dict[str, Callable[..., Host]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "relu": lambda x: np.maximum(x, 0),
    "eq": np.equal,
}


def run(function: Callable[..., Any], *arrays: Any) -> Host:
    """Call one of `ne`'s functions in this core's overflow mode."""
    saturates = cores.current().registers.saturates
    mode = Overflow.SATURATION if saturates else Overflow.INF_NAN
    scope = contextlib.nullcontext() if saturates is None else scoped({"overflow": mode})
    with scope, executors.for_numpy():
        return np.array(function(*arrays))


def elementwise(function: Callable[..., Any], *operands: Any) -> Host:
    """The same, for one that takes each element by itself."""
    arrays = np.broadcast_arrays(*operands)
    return run(function, *(x.reshape(-1) for x in arrays)).reshape(arrays[0].shape)


def instruction(name: str, *operands: Any) -> Host:
    """One of `ne.vector`'s instructions. Integers wrap."""
    if operands[0].dtype.kind not in "iu":
        return elementwise(getattr(vector, name), *operands)
    cores.current().require(name in _ON_INTEGERS, f"{name} cannot take {operands[0].dtype}")
    return _ON_INTEGERS[name](*operands)


def product(a: Host, b: Host, initial: Host, hf32: bool, ties_away: bool) -> Host:
    """`initial + a @ b` on the Cube, in the accumulator's type."""
    cores.current().require(np.float64 not in (a.dtype, b.dtype), "the Cube cannot take float64")
    rounding = Rounding.NEAREST_AWAY if ties_away else Rounding.NEAREST_EVEN
    options = {"hf32_rounding": rounding if hf32 and a.dtype == np.float32 else None}
    return run(lambda *xs: dispatch(multiply_accumulate, *xs, **options), a, b, initial)
