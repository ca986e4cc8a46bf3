"""What a host program asks of pyasc's runtime. Launches are synchronous, so there is little."""

from npu_emu.state.store import current_context

__all__ = ["current_device", "current_stream", "synchronize"]


def current_stream() -> None:
    """What to put in a launch's brackets, for the current device.

    >>> asc.lib.runtime.current_stream()
    """


def current_device() -> int:
    """The index of this thread's device.

    >>> asc.lib.runtime.current_device()
    0
    """
    return current_context().run.device


def synchronize() -> None:
    """Wait for the launches, which have all ended.

    >>> asc.lib.runtime.synchronize()
    """
