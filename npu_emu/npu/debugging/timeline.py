"""mstx marks and ranges, and the trace that holds them beside operators."""

import contextlib
import itertools
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.runtime import watch_operators
from npu_emu.npu.streams import Stream
from npu_emu.state import observers
from npu_emu.state.store import is_emulating

FORMAT_VERSION = 1
_HOST, _DEVICES = 0, 1  # The trace's two processes.


class Trace:
    """Events in the Trace Event Format, which Perfetto opens. Times are the host's."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in ((_HOST, "mstx"), (_DEVICES, "operators, by device"))
        ]
        self.open_ranges: dict[tuple[int, str], str] = {}
        self._start = self._last_mark = time.perf_counter_ns()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as JSON."""
        document = {
            "traceEvents": self.events,
            "otherData": {"npu_emu_trace_version": FORMAT_VERSION},
        }
        Path(path).write_text(json.dumps(document), "utf-8")

    def _microseconds(self, nanoseconds: int) -> float:
        return (nanoseconds - self._start) / 1000

    def _add(self, phase: str, name: str, domain: str, **fields: Any) -> None:
        self._last_mark = time.perf_counter_ns()
        now = self._microseconds(self._last_mark)
        self.events.append(
            {
                "ph": phase,
                "name": name,
                "cat": domain,
                "ts": now,
                "pid": _HOST,
                "tid": threading.get_native_id(),
                **fields,
            }
        )

    def _add_operator(self, execution: OperatorRan) -> None:
        call, settings = execution.call, execution.call.context.settings
        # In compiled code, an operator's operands may be ready before the mark that precedes it.
        start = max(execution.start, self._last_mark) if call.context.in_order else execution.start
        about = {
            "node": settings.node,
            "pass": "backward" if call.context.backward else "forward",
            "operands": [f"{x.dtype}{list(x.shape)}" for x in execution.operands],
            "runs in": str(call.lowering.input),
        }
        self.events.append(
            {
                "ph": "X",
                "name": call.operator.name,
                "cat": str(call.lowering.unit),
                "ts": self._microseconds(start),
                "dur": (execution.end - start) / 1000,
                "pid": _DEVICES,
                "tid": call.context.run.device,
                "args": about,
            }
        )


_recording: list[Trace] = []
_range_ids = itertools.count(1)
_thread = threading.local()


def _on_execution(execution: OperatorRan) -> None:
    for trace in _recording:
        trace._add_operator(execution)


observers.subscribe(OperatorRan, _on_execution)


@contextlib.contextmanager
def profile(path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
    """Record mstx marks, ranges and operators, and save them to `path` for Perfetto.

    It stands in for torch_npu's profiler. The times are the emulator's, and not a device's.

    >>> with ne.npu.profile("trace.json") as trace:
    ...     ne.npu.mstx.mark("start"); _ = ne.exp(1.0)
    >>> [event["name"] for event in trace.events if event["ph"] != "M"]
    ['start', 'Exp']
    """
    if _recording:
        raise RuntimeError("A profile is being recorded already.")
    if path is not None and not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    _recording.append(trace := Trace())
    watch_operators("timeline", True)
    try:
        yield trace
    finally:
        jax.effects_barrier()
        for range_id, domain in list(trace.open_ranges):
            mstx.range_end(range_id, domain)
        watch_operators("timeline", False)
        _recording.clear()
        if path is not None:
            trace.save(path)


def _mark(phase: str, name: str, domain: str, **fields: Any) -> None:
    def add() -> None:
        for trace in _recording:
            trace._add(phase, name, domain, **fields)

    if is_emulating():  # The function's Python runs once, but each run of it has the mark.
        jax.debug.callback(add, ordered=True)
    else:
        jax.effects_barrier()  # So that the operators launched so far come before it.
        add()


def _is_valid(message: object, stream: object, domain: object) -> bool:
    valid = (
        isinstance(message, str)
        and bool(message)
        and isinstance(domain, str)
        and isinstance(stream, Stream | None)
    )
    if not valid:
        warnings.warn(
            "Invalid input to mstx: give a non-empty message, a Stream or None, and a domain.",
            stacklevel=3,
        )
    return valid


def _stack(domain: str) -> list[int]:
    return vars(_thread).setdefault(domain, [])


class mstx:
    """Marks and ranges, which `profile` records. Bad input warns, and never raises.

    >>> with ne.npu.profile() as trace, ne.npu.mstx.annotate("step"):
    ...     pass
    >>> [event["ph"] for event in trace.events if event["name"] == "step"]
    ['b', 'e']
    """

    @staticmethod
    def mark(message: str, stream: Stream | None = None, domain: str = "default") -> None:
        """Mark an instant."""
        if _is_valid(message, stream, domain) and _recording:
            _mark("i", message, domain, s="t")

    @staticmethod
    def range_start(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """Open a range, and return its id: 0 for bad input, or when nothing is recording."""
        if not (_is_valid(message, stream, domain) and _recording):
            return 0
        range_id = next(_range_ids)
        _recording[0].open_ranges[range_id, domain] = message
        _mark("b", message, domain, id=range_id)
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        """Close a range."""
        if not (isinstance(range_id, int) and isinstance(domain, str)):
            warnings.warn(
                "Invalid input to mstx: range_end takes an id and a domain's name.", stacklevel=2
            )
        elif _recording and (message := _recording[0].open_ranges.pop((range_id, domain), None)):
            _mark("e", message, domain, id=range_id)

    @staticmethod
    def range_push(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """Open a range inside this thread's last, and return its depth, or -1 for bad input."""
        if not _is_valid(message, stream, domain):
            return -1
        _stack(domain).append(mstx.range_start(message, stream, domain))
        return len(_stack(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Close this thread's last range, and return its depth, or -1 if there is none."""
        if not (_is_valid("range", None, domain) and _stack(domain)):
            return -1
        mstx.range_end(_stack(domain).pop(), domain)
        return len(_stack(domain))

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
        """A decorator for a range around each call. Unlike torch_npu's, errors close it too."""
        return mstx.annotate(message, stream, domain)
