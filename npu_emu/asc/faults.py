"""What the sanitiser raises and warns of."""

import contextlib
import contextvars
from collections.abc import Iterator

from precision.errors import choose


class KernelFault(RuntimeError):
    """Ours: a kernel has done what hardware would pass over in silence, or hang on.

    Attributes:
        kind: Such as `"out of range"` or `"race"`. docs/asc.md lists them.
        source: The kernel's line, as "file:line".
        core: The core's number.
        buffer: The memory's or the allocation's name, if one is concerned.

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
    """Ours: a fault after which the kernel can go on. `sanitiser("raise")` raises it.

    >>> with asc.interactive(), pytest.warns(asc.KernelWarning, match="unwritten"):
    ...     _ = asc.LocalTensor(asc.half, tile_size=16).get_value(0)
    """

    __module__ = "npu_emu.asc"


class PortabilityWarning(UserWarning):
    """Ours: this runs here, but real pyasc would refuse it, or a device would do something else.

    >>> with asc.interactive(), pytest.warns(asc.PortabilityWarning, match="TPipe"):
    ...     pipe = asc.Tpipe()
    """

    __module__ = "npu_emu.asc"


class NotEmulated(AttributeError, NotImplementedError):
    """Ours: pyasc has this name or case, and the emulator lacks it.

    >>> asc.mrg_sort
    Traceback (most recent call last):
    npu_emu.asc.NotEmulated: npu-emu does not emulate pyasc's mrg_sort...
    """

    __module__ = "npu_emu.asc"


def not_emulated(what: str) -> NotEmulated:
    """The error for something that we lack."""
    return NotEmulated(f"npu-emu does not emulate pyasc's {what}. docs/asc.md lists what it lacks.")


_MODES = {mode: mode for mode in ("warn", "raise", "off")}
mode = contextvars.ContextVar("sanitiser", default="warn")


@contextlib.contextmanager
def sanitiser(on_warning: str) -> Iterator[None]:
    """Ours: in a `with` block, `"warn"` of races and their kin, `"raise"` them, or look `"off"`.

    Faults after which a kernel cannot go on always raise.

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
