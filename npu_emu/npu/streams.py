"""Streams and events.

Work runs in the order of the program, whatever its stream, so waiting is never needed for a correct
result. Streams still matter: each has its own pools of memory.
"""

import contextlib
import time
from typing import NoReturn, Self

from npu_emu.dispatch.arguments import ints
from npu_emu.npu import devices
from npu_emu.npu.errors import coded, invalid_parameter, invalid_type
from npu_emu.npu.runtime import RUNTIME, DeviceLike, StreamQueue
from npu_emu.state.threads import PerThread

# The blocks of `with some_stream:` that this thread is inside, outermost first.
_entered: PerThread[tuple["StreamContext", ...]] = PerThread(())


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
    device_type = 20  # PyTorch's number for an added kind of device, PrivateUse1.

    def __enter__(self) -> Self:
        (block := StreamContext(self)).__enter__()
        _entered.value = (*_entered.value, block)
        return self

    def __exit__(self, *error: object) -> None:
        block, _entered.value = _entered.value[-1], _entered.value[:-1]
        block.__exit__(*error)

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
    def device_index(self) -> int:
        """The index of the stream's device."""
        return self._queue.device

    @property
    def stream_id(self) -> int:
        """The number that tells the stream from the others of its device. The default's is 0."""
        return self._queue.id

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
        self._refuse_external("Cannot query")
        RUNTIME.synchronize()
        return True

    def synchronize(self) -> None:
        """Wait for the stream's work."""
        self._refuse_external("NPUStream::synchronize cannot wait for")
        RUNTIME.note_synchronizing()
        devices.synchronize(self._queue.device)

    def _refuse_external(self, opening: str) -> None:
        if self._queue.external:
            message = f"{opening} an external stream. Use npu.synchronize()."
            raise RuntimeError(coded(message, "feature not supported"))


class Stream(BaseStream):
    """A stream of `device`, taken in turn from a pool of 32, or 8 with `STREAMS_PER_DEVICE=8`.

    A negative `priority` takes it from a second pool, of high-priority streams. Given the
    `stream_id`, `device_index` and `device_type` of another stream, it is that stream.

    >>> ne.npu.Stream()
    <torch_npu.npu.Stream device=npu:0 npu_stream=0x...>
    """

    def __init__(
        self,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        stream_id: int | None = None,
        device_index: int | None = None,
        device_type: int = BaseStream.device_type,
    ) -> None:
        owner = RUNTIME.device(device if device_index is None else device_index)
        if device_type != self.device_type:
            raise invalid_parameter(f"An NPU's device_type is {self.device_type}.")
        if stream_id is None:
            pool = owner.high_priority_queues if priority < 0 else owner.normal_queues
            with owner.lock:
                self._queue = next(pool)
        elif stream_id in owner.queues:
            self._queue = owner.queues[stream_id]
        else:
            raise invalid_parameter(f"npu:{owner.index} has no stream with the id {stream_id}.")


class ExternalStream(Stream):
    """The stream with the handle `stream_ptr` that another library made on `device`.

    As on a device, its `query` and `synchronize` raise.

    >>> ne.npu.ExternalStream(0x1000)
    <torch_npu.npu.ExternalStream device=npu:0 npu_stream=0x1000>
    """

    def __init__(self, stream_ptr: int, device: DeviceLike = None) -> None:
        (handle,) = ints(stream_ptr, "stream_ptr", 1, least=1)
        self._queue = RUNTIME.device(device).external_queue(handle)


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


class StreamContext(contextlib.ContextDecorator):
    """The `with` block that the function `stream` returns, in which `stream` is current.

    >>> with ne.npu.StreamContext(side := ne.npu.Stream()):
    ...     ne.npu.current_stream() == side
    True
    """

    def __init__(self, stream: BaseStream | None) -> None:
        self.stream = stream
        self._blocks: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        index = -1 if self.stream is None else queue_of(self.stream).device
        with contextlib.ExitStack() as block:
            block.enter_context(devices.device(index))
            block.callback(set_stream, current_stream())
            set_stream(self.stream)
            self._blocks.append(block.pop_all())

    def __exit__(self, *error: object) -> None:
        self._blocks.pop().close()

    def _recreate_cm(self) -> "StreamContext":
        """A new block for each call of a decorated function, which may run in any thread."""
        return StreamContext(self.stream)


def stream(stream: BaseStream | None) -> StreamContext:
    """Make `stream`, and its device, current within a `with` block. None changes nothing.

    >>> with ne.npu.stream(ne.npu.Stream()):
    ...     ne.npu.current_stream() == ne.npu.default_stream()
    False
    """
    return StreamContext(stream)
