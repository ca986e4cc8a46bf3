"""Binding the calling thread to some of the host's CPU cores."""

import os

from npu_emu.npu.errors import invalid_value, warn_once
from npu_emu.state.threads import PerThread

__all__ = ["reset_thread_affinity", "set_thread_affinity"]

_cores_before_binding: PerThread[set[int] | None] = PerThread(None)


def _cores_in(bounds: object) -> range:
    match bounds:
        case [int(first), int(last)] if 0 <= first <= last:
            return range(first, last + 1)
    raise invalid_value(f"Invalid core range: {bounds}. Give [first, last], counting from 0.")


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Bind this thread to the cores of `core_range`: `[first, last]`, or a list of such pairs.

    None asks for the cores nearest to the device. An emulated one is equally near to all.

    >>> torch_npu.utils.set_thread_affinity([3, 1])
    Traceback (most recent call last):
    ValueError: Invalid core range: [3, 1]...
    """
    match core_range:
        case None:
            return reset_thread_affinity()
        case [list(), *_]:
            cores = {core for bounds in core_range for core in _cores_in(bounds)}
        case _:
            cores = set(_cores_in(core_range))
    if not hasattr(os, "sched_setaffinity"):
        return warn_once("set_thread_affinity does nothing: this system cannot bind threads.")
    _cores_before_binding.value = _cores_before_binding.value or os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)


def reset_thread_affinity() -> None:
    """Give this thread the cores that it had before `set_thread_affinity`.

    >>> torch_npu.utils.reset_thread_affinity()
    """
    if cores := _cores_before_binding.value:
        os.sched_setaffinity(0, cores)
        _cores_before_binding.value = None
