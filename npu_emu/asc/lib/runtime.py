"""What a host program asks of pyasc's runtime. Launches are synchronous, so there is little."""

from npu_emu.state.store import current_context

__all__ = ["current_device", "current_stream", "synchronize"]


def current_stream() -> None:
    """The stream to pass as in `kernel[cores, stream](...)`: None, for the current device.

    >>> asc.lib.runtime.current_stream()
    """


def current_device() -> int:
    """The index of this thread's device.

    >>> asc.lib.runtime.current_device()
    0
    """
    return current_context().run.device


def synchronize() -> None:
    """Do nothing, because every launch has finished when it returns.

    >>> asc.lib.runtime.synchronize()
    """
