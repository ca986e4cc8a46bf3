"""Each device's overflow flag, by which saturation mode reports that a result overflowed."""

import math
import warnings

import jax
import numpy as np

from npu_emu.dispatch.observing import messages
from npu_emu.dispatch.operands import DeviceOperand
from npu_emu.npu.errors import coded
from npu_emu.npu.runtime import RUNTIME, device_index
from npu_emu.ops.vector.conversions import cast
from npu_emu.ops.vector.reductions import sum as emulated_sum
from npu_emu.state import observers
from npu_emu.state.store import current_settings, process_overrides
from precision.modes import Overflow

_NO_FLAG = (
    "Unsupported api when soc_version >= Ascend910B1: INF_NAN mode has no overflow flag. "
    "Use npu_check_overflow, or set overflow='saturation'."
)


def is_compiling() -> bool:
    """Whether the caller is being traced by `jit`, so that its Python runs only this once."""
    return isinstance(jax.device_put(np.False_), jax.core.Tracer)  # A probe that compiles no code.


def _wait_for_flags() -> None:
    if is_compiling():
        raise RuntimeError(
            "The overflow flag is read and cleared by the host, so do that outside jit."
        )
    jax.effects_barrier()


def flag_is_raised(device: int | None = None) -> bool:
    """Wait for this thread's work, and return whether a device's overflow flag is raised."""
    _wait_for_flags()
    if raised := RUNTIME.flags.get(device_index(device)):
        observers.publish(messages.FlagFound(raised))
    return raised is not None


def lower_flag(device: int | None = None) -> None:
    """Wait for this thread's work, and clear a device's overflow flag."""
    _wait_for_flags()
    RUNTIME.flags.pop(device_index(device), None)


def is_support_inf_nan() -> bool:
    """Whether an overflow gives Inf (INF_NAN mode), and not the largest value (saturation mode).

    >>> with ne.settings(chip="910A"):
    ...     ne.npu.is_support_inf_nan()
    False
    """
    return current_settings().overflow is Overflow.INF_NAN


def get_npu_overflow_flag() -> bool:
    """Whether the current device has met an overflow, Inf or NaN since its flag was cleared.

    The flag is raised from inside `jit`, loops and the backward pass too. Reading leaves it
    raised. It exists only in saturation mode.

    >>> with ne.settings(chip="910A"):
    ...     ne.add(np.float16(40000), 40000).item(), ne.npu.get_npu_overflow_flag()
    (65504.0, True)
    """
    # A script written for saturation must run on `--against`'s reference too, which has no flag.
    if is_support_inf_nan() and "stand_in" not in process_overrides():
        raise RuntimeError(coded(_NO_FLAG, "feature not supported", device_index(None)))
    return flag_is_raised()


def clear_npu_overflow_flag() -> None:
    """Clear the current device's overflow flag. INF_NAN mode has no flag, so there it only warns.

    >>> with ne.settings(chip="910A"):
    ...     _ = ne.exp(np.float16(12)); ne.npu.clear_npu_overflow_flag()
    ...     ne.npu.get_npu_overflow_flag()
    False
    """
    if is_support_inf_nan():
        warnings.warn(_NO_FLAG, stacklevel=2)
    else:
        lower_flag()


def npu_check_overflow(grad: object) -> bool:
    """Whether there was an overflow, in either overflow mode.

    In INF_NAN mode, this tests the float32 sum of `grad`, an array or a float, for Inf and NaN. In
    saturation mode, it reads and clears the overflow flag.

    >>> ne.npu.npu_check_overflow(ne.tensor([1.0, np.inf]))
    True
    """
    if not is_support_inf_nan():
        raised = flag_is_raised()
        lower_flag()
        return raised
    if isinstance(grad, float):
        return not math.isfinite(grad)
    if not isinstance(grad, DeviceOperand | jax.Array | np.ndarray | np.floating):
        message = f"Unsupported type {type(grad).__name__}: give a float or an array."
        raise RuntimeError(coded(message, "invalid type"))
    return not math.isfinite(float(emulated_sum(cast(grad, np.float32))))
