"""Streams and events.

Work runs in the order of the program, whatever its stream, so waiting is never needed for a correct
result. Streams still matter: each has its own pools of memory.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NoReturn

from npu_emu.npu import devices
from npu_emu.npu.errors import coded, invalid_parameter, invalid_type
from npu_emu.npu.runtime import RUNTIME, DeviceLike, StreamQueue


class Event:
    """A point in a stream's work. Its times are the host's, and say nothing of a device's speed.

    `elapsed_time` needs `enable_timing`. `blocking` and `interprocess` have no effect.

    >>> start, end = ne.npu.Event(enable_timing=True), ne.npu.Event(enable_timing=True)
    >>> start.record(); end.record(); start.elapsed_time(end) >= 0
    True
    """

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed = enable_timing
        self._nanoseconds: int | None = None

    def __repr__(self) -> str:
        handle = "uninitialized" if self._nanoseconds is None else hex(id(self))
        return f"<torch_npu.npu.Event {handle}>"

    def record(self, stream: "BaseStream | None" = None) -> None:
        """Mark the work launched so far on `stream`, or on the current stream."""
        RUNTIME.device(None if stream is None else queue_of(stream).device).check_running()
        if self._timed:
            RUNTIME.synchronize()
        self._nanoseconds = time.perf_counter_ns()

    def wait(self, stream: "BaseStream | None" = None) -> None:
        """Make `stream` wait for this event: a no-op, since all work runs in program order."""
        queue_of(stream or current_stream())

    def query(self) -> bool:
        """Wait for the work before the event, and return True to say that it is done."""
        RUNTIME.synchronize()
        return True

    def synchronize(self) -> None:
        """Wait for the work before the event."""
        RUNTIME.synchronize()

    def recorded_time(self) -> int:
        """When the event was recorded, in microseconds."""
        if self._nanoseconds is None:
            raise invalid_parameter("The event must be recorded first.")
        return self._nanoseconds // 1000

    def elapsed_time(self, end_event: "Event") -> float:
        """The milliseconds from this event to `end_event`."""
        if self._nanoseconds is None or end_event._nanoseconds is None:
            raise invalid_parameter("Both events must be recorded before calculating elapsed time.")
        if not (self._timed and end_event._timed):
            raise invalid_parameter("Both events must be made with enable_timing=True.")
        return (end_event._nanoseconds - self._nanoseconds) / 1e6


class BaseStream:
    """What `Stream` and `SyncLaunchStream` share. As in torch_npu, neither is the other's base."""

    _queue: StreamQueue

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<torch_npu.npu.{kind} device={self.device} npu_stream={self.npu_stream:#x}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseStream) and self._queue == other._queue

    def __hash__(self) -> int:
        return hash(self._queue)

    @property
    def device(self) -> devices.DeviceName:
        """The stream's device, such as "npu:0"."""
        return devices.DeviceName(f"npu:{self._queue.device}")

    @property
    def npu_stream(self) -> int:
        """The integer handle that identifies the stream."""
        return self._queue.handle

    @property
    def priority(self) -> int:
        """Raises RuntimeError, since an NPU cannot report a stream's priority."""
        return self.priority_range()

    @staticmethod
    def priority_range() -> NoReturn:
        """Raise RuntimeError, since an NPU cannot report its range of stream priorities."""
        message = "The NPU cannot report stream priorities."
        raise RuntimeError(coded(message, "feature not supported"))

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new event, on this stream, and return it."""
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Order this stream's later work after `event`."""
        event.wait(self)

    def wait_stream(self, stream: "BaseStream") -> None:
        """Order this stream's later work after the work launched so far on `stream`."""
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        """Wait for the stream's work, and return True to say that it is done."""
        RUNTIME.synchronize()
        return True

    def synchronize(self) -> None:
        """Wait for the stream's work."""
        RUNTIME.note_synchronizing()
        devices.synchronize(self._queue.device)


class Stream(BaseStream):
    """A stream of `device`, taken in turn from a pool of 32, or 8 with `STREAMS_PER_DEVICE=8`.

    A negative `priority` takes it from a second pool, of high-priority streams.

    >>> ne.npu.Stream()
    <torch_npu.npu.Stream device=npu:0 npu_stream=0x...>
    """

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        owner = RUNTIME.device(device)
        with owner.lock:
            self._queue = next(owner.high_priority_queues if priority < 0 else owner.normal_queues)


class SyncLaunchStream(BaseStream):
    """A stream on which a tensor's operator returns only when it is done.

    It is taken in turn from a pool of 4 on `device`. `priority` has no effect.

    >>> streams = [ne.npu.SyncLaunchStream() for _ in range(5)]
    >>> streams[4] == streams[0]
    True
    """

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        owner = RUNTIME.device(device)
        with owner.lock:
            self._queue = next(owner.blocking_queues)


def queue_of(stream: object) -> StreamQueue:
    """Check that `stream` is an NPU stream, and return the `StreamQueue` that is its identity."""
    if not isinstance(stream, BaseStream):
        raise invalid_type(f"Expected a Stream, but got {stream!r}.")
    return stream._queue


def _stream_for(queue: StreamQueue) -> Stream:
    stream = object.__new__(Stream)
    stream._queue = queue
    return stream


def current_stream(device: DeviceLike = None) -> Stream:
    """This thread's current stream on `device`.

    >>> ne.npu.current_stream() == ne.npu.default_stream()
    True
    """
    return _stream_for(RUNTIME.device(device).queue)


def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that each thread starts with on `device`.

    >>> ne.npu.default_stream(1).device
    'npu:1'
    """
    return _stream_for(RUNTIME.device(device).default_queue)


def set_stream(stream: BaseStream | None) -> None:
    """Make `stream`, and its device, current in this thread. None changes nothing.

    >>> ne.npu.set_stream(side := ne.npu.Stream()); ne.npu.current_stream() == side
    True
    """
    if stream is not None:
        queue = queue_of(stream)
        devices.set_device(queue.device)
        RUNTIME.device().queue = queue


@contextlib.contextmanager
def stream(stream: BaseStream | None) -> Iterator[None]:
    """Make `stream`, and its device, current within a `with` block. None changes nothing.

    >>> with ne.npu.stream(ne.npu.Stream()):
    ...     ne.npu.current_stream() == ne.npu.default_stream()
    False
    """
    with devices.device(-1 if stream is None else queue_of(stream).device):
        before = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)
