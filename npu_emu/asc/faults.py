"""The errors and warnings of the sanitiser, which checks kernels as they run, and its switch."""

import contextlib
import contextvars
from collections.abc import Iterator

from precision.errors import choose


class KernelFault(RuntimeError):
    """Not in pyasc: a kernel's mistake that hardware would silently accept, or hang on.

    Attributes:
        kind: Such as `"out of range"` or `"race"`. docs/asc.md lists them.
        source: The kernel's line, as "file:line".
        core: The core's number.
        buffer: The memory's or the allocation's name, if the fault has one.

    >>> with asc.interactive():
    ...     asc.local([1.0]).get_value(16)
    Traceback (most recent call last):
    npu_emu.asc.KernelFault: ..., core 0, VECCALC tensor at UB 0: out of range: get_value reads ...
    """

    __module__ = "npu_emu.asc"

    def __init__(
        self, message: str, kind: str = "", source: str = "", core: int = 0, buffer: str = ""
    ) -> None:
        super().__init__(message)
        self.kind, self.source, self.core, self.buffer = kind, source, core, buffer


class KernelWarning(KernelFault, UserWarning):
    """Not in pyasc: a fault after which the kernel can go on. `sanitiser("raise")` raises it.

    >>> with asc.interactive(), pytest.warns(asc.KernelWarning, match="unwritten"):
    ...     _ = asc.LocalTensor(asc.half, tile_size=16).get_value(0)
    """

    __module__ = "npu_emu.asc"


class PortabilityWarning(UserWarning):
    """Not in pyasc: warns of code that real pyasc refuses, or that a device runs differently.

    >>> with asc.interactive(), pytest.warns(asc.PortabilityWarning, match="TPipe"):
    ...     pipe = asc.Tpipe()
    """

    __module__ = "npu_emu.asc"


class NotEmulated(AttributeError, NotImplementedError):
    """The emulator's error for a name or a case that real pyasc has, and the emulator lacks.

    >>> asc.mrg_sort
    Traceback (most recent call last):
    npu_emu.asc.NotEmulated: npu-emu does not emulate pyasc's mrg_sort...
    """

    __module__ = "npu_emu.asc"


def not_emulated(what: str) -> NotEmulated:
    """Make the error for `what`, a feature of pyasc that the emulator lacks."""
    return NotEmulated(f"npu-emu does not emulate pyasc's {what}. docs/asc.md lists what it lacks.")


_MODES = {mode: mode for mode in ("warn", "raise", "off")}
mode = contextvars.ContextVar("sanitiser", default="warn")


@contextlib.contextmanager
def sanitiser(on_warning: str) -> Iterator[None]:
    """Not in pyasc: choose what a `with` block does on races, leaks and other `KernelWarning`s.

    `on_warning` is "warn", "raise" or "off". A fault that stops a kernel always raises.

    >>> with asc.sanitiser("raise"), asc.interactive():
    ...     asc.set_flag(asc.HardEvent.MTE2_V, 0)
    Traceback (most recent call last):
    npu_emu.asc.KernelWarning: ..., core 0: leak: nothing waits for the flag MTE2_V 0.
    """
    token = mode.set(choose("sanitiser mode", on_warning, _MODES))
    try:
        yield
    finally:
        mode.reset(token)
