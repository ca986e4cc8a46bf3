"""Profiling: torch_npu's `mstx` marks and ranges, on a timeline with the operators that ran."""

import contextlib
import itertools
import json
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.runtime import watch_operators
from npu_emu.npu.streams import Stream
from npu_emu.state import observers
from npu_emu.state.store import is_emulating
from npu_emu.state.threads import PerThread

FORMAT_VERSION = 1
TIMES_NOTE = "The times are those of the emulator on this host, and not a device's."
_HOST, _DEVICES = 0, 1  # The ids of the two "processes" that Perfetto shows.


class Timeline:
    """Profile events in the Trace Event Format, which Perfetto opens. Times are the host's."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in ((_HOST, "mstx"), (_DEVICES, "operators, by device (host times)"))
        ]
        self.metadata: dict[str, object] = {}
        self.open_ranges: dict[tuple[int, str], str] = {}
        self._start = self._last_mark = time.perf_counter_ns()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events and the metadata to `path`, as JSON."""
        about = {**self.metadata, "npu_emu_trace_version": FORMAT_VERSION, "times": TIMES_NOTE}
        document = {"traceEvents": self.events, "otherData": about}
        Path(path).write_text(json.dumps(document), "utf-8")

    def _microseconds(self, nanoseconds: int) -> float:
        return (nanoseconds - self._start) / 1000

    def add_mark(self, phase: str, name: str, domain: str, **fields: object) -> None:
        """Add an event of this thread, now. `phase` and `fields` are the Trace Event Format's."""
        self._last_mark = time.perf_counter_ns()
        now = self._microseconds(self._last_mark)
        event = {"ph": phase, "name": name, "cat": domain, "ts": now}
        self.events.append({**event, "pid": _HOST, "tid": threading.get_native_id(), **fields})

    def add_operator(self, ran: OperatorRan, **notes: object) -> None:
        """Add the event of an operator that `ran`, with `notes` among its details."""
        call, settings = ran.call, ran.call.context.settings
        # Compiled code may start an operator early: draw it after the mstx mark that precedes it.
        start = max(ran.start, self._last_mark) if call.context.in_order else ran.start
        about = {
            "node": settings.node,
            "pass": "backward" if call.context.backward else "forward",
            "operands": [f"{x.dtype}{list(x.shape)}" for x in ran.operands],
            "runs in": str(call.lowering.input),
        }
        event = {
            "ph": "X",
            "name": call.operator.name,
            "cat": str(call.lowering.unit),
            "ts": self._microseconds(start),
            "dur": (ran.end - start) / 1000,
            "pid": _DEVICES,
            "tid": call.context.run.device,
            "args": about | notes,
        }
        self.events.append(event)


class _Profiler:
    def __init__(self) -> None:
        self.timeline: Timeline | None = None  # What `profile` is recording, if anything.
        self.range_ids = itertools.count(1)


_PROFILER = _Profiler()
_pushed_ranges = PerThread[dict[str, list[int]]](defaultdict(list))  # Range ids, by domain.
observers.subscribe(observers.Reset, lambda _: _Profiler.__init__(_PROFILER))


@contextlib.contextmanager
def recording(timeline: Timeline) -> Iterator[None]:
    """A block whose operators and mstx marks, in all threads, are added to `timeline`."""
    if _PROFILER.timeline:
        raise RuntimeError("A profile is being recorded already.")
    _PROFILER.timeline = timeline
    watch_operators("timeline", timeline.add_operator)
    try:
        yield
    finally:
        jax.effects_barrier()
        for range_id, domain in list(timeline.open_ranges):
            mstx.range_end(range_id, domain)
        watch_operators("timeline", None)
        _PROFILER.timeline = None


@contextlib.contextmanager
def profile(path: str | os.PathLike[str] | None = None) -> Iterator[Timeline]:
    """Record mstx marks, ranges and operators, and save them to `path` for Perfetto.

    `torch_npu.profiler` writes the same trace. The times are the emulator's, and not a device's.

    >>> with ne.npu.profile("trace.json") as trace:
    ...     ne.npu.mstx.mark("start"); _ = ne.exp(1.0)
    >>> [event["name"] for event in trace.events if event["ph"] != "M"]
    ['start', 'Exp']
    """
    if path is not None and not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    timeline, stack = Timeline(), contextlib.ExitStack()
    stack.enter_context(recording(timeline))
    try:
        yield timeline
    finally:
        stack.close()
        if path is not None:
            timeline.save(path)


def _mark(phase: str, name: str, domain: str, **fields: object) -> None:
    def add() -> None:
        if timeline := _PROFILER.timeline:
            timeline.add_mark(phase, name, domain, **fields)

    if is_emulating():  # Python runs only while tracing, but each compiled run must add the event.
        jax.debug.callback(add, ordered=True)
    else:
        jax.effects_barrier()  # So that operators launched so far precede this mstx event.
        add()


def _is_valid(message: object, stream: object, domain: object) -> bool:
    has_message = isinstance(message, str) and message != ""
    if has_message and isinstance(domain, str) and isinstance(stream, Stream | None):
        return True
    problem = "Invalid input to mstx: give a non-empty message, a Stream or None, and a domain."
    warnings.warn(problem, stacklevel=3)
    return False


class mstx:
    """torch_npu's marks and ranges of time, which `profile` records. Bad input only warns.

    `message` labels a mark or range, and `domain` is its category. `stream` is only checked.

    >>> with ne.npu.profile() as trace, ne.npu.mstx.annotate("step"):
    ...     pass
    >>> [event["ph"] for event in trace.events if event["name"] == "step"]
    ['b', 'e']
    """

    @staticmethod
    def mark(message: str, stream: Stream | None = None, domain: str = "default") -> None:
        """Mark an instant."""
        if _is_valid(message, stream, domain) and _PROFILER.timeline:
            _mark("i", message, domain, s="t")

    @staticmethod
    def range_start(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """Open a range, and return its id: 0 for bad input, or when nothing is recording."""
        if not (_is_valid(message, stream, domain) and (timeline := _PROFILER.timeline)):
            return 0
        range_id = next(_PROFILER.range_ids)
        timeline.open_ranges[range_id, domain] = message
        _mark("b", message, domain, id=range_id)
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        """Close the range for which `range_start` returned `range_id`."""
        timeline = _PROFILER.timeline
        if not (isinstance(range_id, int) and isinstance(domain, str)):
            problem = "Invalid input to mstx: range_end takes an id and a domain's name."
            warnings.warn(problem, stacklevel=2)
        elif timeline and (message := timeline.open_ranges.pop((range_id, domain), None)):
            _mark("e", message, domain, id=range_id)

    @staticmethod
    def range_push(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """Open a nested range on this thread, and return its depth, or -1 for bad input."""
        if not _is_valid(message, stream, domain):
            return -1
        _pushed_ranges.value[domain].append(mstx.range_start(message, stream, domain))
        return len(_pushed_ranges.value[domain]) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Close this thread's innermost range, and return its depth, or -1 if there is none."""
        if not (_is_valid("range", None, domain) and _pushed_ranges.value[domain]):
            return -1
        mstx.range_end(_pushed_ranges.value[domain].pop(), domain)
        return len(_pushed_ranges.value[domain])

    @staticmethod
    @contextlib.contextmanager
    def annotate(
        message: str, stream: Stream | None = None, domain: str = "default"
    ) -> Iterator[None]:
        """A range around a `with` block, or around each call of a function."""
        range_id = mstx.range_start(message, stream, domain)
        try:
            yield
        finally:
            if range_id:
                mstx.range_end(range_id, domain)

    @staticmethod
    def mstx_range(
        message: str, stream: Stream | None = None, domain: str = "default"
    ) -> Callable[..., Any]:
        """Decorator: an mstx range around each call. Unlike torch_npu, it closes on errors."""
        return mstx.annotate(message, stream, domain)
