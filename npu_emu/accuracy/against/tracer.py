"""Writing a process's trace. A front end reports tensors and the ends of steps to `current`."""

import atexit
import collections
import contextlib
import itertools
import multiprocessing
import os
import pickle
import threading
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np

from npu_emu.accuracy.against import traces
from npu_emu.accuracy.against.sketches import digest_of, is_finite, sketch_of
from npu_emu.accuracy.against.traces import Entry, Role, Site, Summary
from npu_emu.dispatch.observing import messages
from npu_emu.dispatch.sources import calling_line
from npu_emu.npu.runtime import watch_operators
from npu_emu.state import activity, observers
from npu_emu.state.rank import Rank, current_rank
from npu_emu.state.store import current_settings

_WATCHER = "against"
_MOST_SPECIAL = 8  # How many tensors with Inf or NaN are kept of a step that is not detailed.


class Tracer:
    """The trace of this process, in a file of its own in `folder`.

    A step that has ended stays the current one until `resume` is called. So several optimisers'
    steps and a scaler's update, one after the other, end one step.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._watches_nodes = True
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked process must."""
        self._lock = threading.RLock()
        self._path: Path | None = None
        self._file: BinaryIO | None = None
        self._summary: Summary | None = None
        self._calls: collections.Counter[object] = collections.Counter()
        self._nodes: set[object] = set()
        self._size = self._kept = self._special = 0
        self._has_ended = self._is_full = False
        self._is_scaled = False  # Whether a loss scaler ends the steps.

    def end_step(self) -> None:
        """End the step, if one has begun."""
        self._has_ended = True
        self.summarize()

    def resume(self, chip: str | None = None) -> None:
        """Begin the next step if the last has ended, on `chip` or else the one that is set."""
        with self._lock:
            last = self._summary
            if last and not self._has_ended:
                return
            if last:
                last.is_last = self._size > traces.MOST_BYTES
                self.summarize()
                self._is_full = last.is_last
            step = last.step + 1 if last else 0
            is_detailed = traces.is_detailed(step) and self._size < traces.DETAILED_BYTES
            self._summary = Summary(step, chip or current_settings().chip, is_detailed)
            self._calls.clear()
            self._nodes.clear()
            self._kept, self._special, self._has_ended = 0, 0, False
            activity.step = step
            self.summarize()

    @property
    def summary(self) -> Summary:
        """The current step's summary, which the caller may add to."""
        if not self._summary:
            self.resume()
        assert self._summary
        return self._summary

    def add(
        self,
        role: Role,
        site: Site,
        part: str,
        x: np.ndarray,
        *,
        is_key: bool = False,
        saturated: Site | None = None,
    ) -> None:
        """Add a tensor, as `Entry` describes it. If `is_key`, it is kept for every step."""
        if self._is_full:
            return
        with self._lock:
            summary, name = self.summary, (role.name, site.name, site.kind, site.backward, part)
            call = self._calls[name]
            self._calls[name] += 1
            is_wanted = is_key or summary.is_detailed
            if is_wanted and self._kept >= traces.MOST_ENTRIES:
                is_wanted, summary.is_cut = False, True
            if not is_wanted and self._special < _MOST_SPECIAL and not is_finite(x):
                is_wanted, self._special = True, self._special + 1
            if is_wanted:
                entry = Entry(role, site, part, call, sketch_of(x), saturated)
                self._kept += 1
                self._write(entry)
            digest = entry.sketch.digest if is_wanted else digest_of(x)
            # Sums, since XLA may run independent nodes in any order.
            summary.digest += _hash(name, call, digest)
            summary.flow += 0 if site.is_node else _hash(name, call, x.shape)

    def summarize(self) -> None:
        """Write what is known of the current step, in case it is the last."""
        with self._lock:
            if self._summary and self._size < 2 * traces.MOST_BYTES:
                self._write(self._summary)

    def _write(self, record: Summary | Entry) -> None:
        if self._is_full:
            return
        try:
            if not self._file:
                self._path, self._file = self._new_file()
            self._size += self._file.write(pickle.dumps(record))
            self._file.flush()
        except OSError:  # A full disk must not end the script. An empty file still fits.
            self._is_full = True
            with contextlib.suppress(OSError):
                (self._folder / "unwritten").touch()

    def _new_file(self) -> tuple[Path, BinaryIO]:
        """A file with the name that this process has in the other run too."""
        rank = current_rank()
        name = f"rank{rank.number}" if rank else multiprocessing.current_process().name
        for number in itertools.count():
            path = self._folder / f"{name.replace(os.sep, '')}.{number}.trace"
            with contextlib.suppress(FileExistsError):
                return path, path.open("xb")
        raise AssertionError

    def name_as_rank(self) -> None:
        """Rename the file, since this process has become a rank."""
        with self._lock, contextlib.suppress(OSError):
            if self._path:
                path, placeholder = self._new_file()
                placeholder.close()
                self._path = self._path.replace(path)

    def stop_watching_nodes(self) -> None:
        """Leave operators alone, since the script has modules. Drop those that only set it up."""
        if not self._watches_nodes:
            return
        self._watches_nodes = False
        watch_operators(_WATCHER, None)
        if self._file and self._path and not (self.summary.step or self._has_ended):
            self._file.close()
            self._path.unlink()
            self.forget()

    def add_node(self, ran: messages.OperatorRan) -> None:
        """Add an operator's operands and results. A named node that runs again begins a step."""
        context, kind = ran.call.context, ran.call.operator.name
        node = context.settings.node
        site = Site(node or kind, kind, "", is_node=True, backward=context.backward)
        with self._lock:
            key = site, tuple(x.shape for x in ran.operands)
            self._has_ended |= key in self._nodes and not self._is_scaled
            self.resume(context.settings.chip)  # A kernel's callback does not see the settings.
            is_first = not self._calls
            if node:
                self._nodes.add(key)
            site = site._replace(source=context.source or calling_line())
            saturated = site if ran.overflowed else None
            for i, x in enumerate(ran.operands):
                self.add(Role.INPUT, site, str(i), np.asarray(x))
            for i, y in enumerate(map(np.asarray, ran.results)):
                self.add(Role.OUTPUT, site, str(i), y, is_key=is_first, saturated=saturated)

    def end_scaled_step(self, scaled: messages.ScaledStep) -> None:
        """End the step with a loss scaler's verdict."""
        jax.effects_barrier()
        self._is_scaled = True
        self.summary.scale = scaled.scale
        self.summary.skipped |= scaled.skipped
        self.end_step()


def _hash(*parts: object) -> int:
    return int.from_bytes(digest_of(np.frombuffer(repr(parts).encode(), np.uint8)), "little")


current: Tracer | None = None  # Only `npu-emu run --against` has one.


def start(folder: Path) -> None:
    """Trace this process, and each fork of it, into `folder`."""
    global current
    current = tracer = Tracer(folder)
    watch_operators(_WATCHER, tracer.add_node)
    observers.subscribe(messages.ScaledStep, tracer.end_scaled_step)
    observers.subscribe(Rank, lambda _: tracer.name_as_rank())
    os.register_at_fork(after_in_child=tracer.forget)
    atexit.register(tracer.summarize)
    atexit.register(jax.effects_barrier)
