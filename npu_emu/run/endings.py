"""Getting the report written however a process ends: by exit, `os._exit`, exec, a signal or a kill.

One thread does all the writing, and the others only ask it to. So a signal's handler, which may
have interrupted any line, never needs a lock. The threads are `_thread`'s, for a script that joins
all of `threading.enumerate()` must not find them.
"""

import _thread
import atexit
import contextlib
import ctypes
import functools
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import jax

from npu_emu.run.reporter import Reporter
from npu_emu.run.roster import Member
from npu_emu.state import observers
from npu_emu.state.threads import PerThread

_SIGNALS = {number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")}
_LEAST_PAUSE = 1.0  # Seconds between two updates of the report.
_WRITING_SHARE = 0.05  # A large report is updated less often, so as to take this share of the time.
_PATIENCE = 3.0  # Seconds the main and report-writing threads await each other after a signal.
_DEADLINE = 60.0  # Seconds to wait for the report after a signal or `os._exit`, before giving up.

_exit, _set_handler, _get_handler = os._exit, signal.signal, signal.getsignal


class _Writer:
    """The thread that updates a process's report from time to time, and writes the final one."""

    def __init__(self, reporter: Reporter) -> None:
        self.is_done, self.run_fails = False, True
        self.reporter = reporter
        self.signal: int | None = None
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in signal handlers.
        _thread.start_new_thread(self._write, (reporter,))

    def _write(self, reporter: Reporter) -> None:
        pause = _LEAST_PAUSE
        try:
            while not self._is_stopped_within(pause):
                start = time.monotonic()
                reporter.update()
                pause = max(_LEAST_PAUSE, (time.monotonic() - start) / _WRITING_SHARE)
            self.run_fails = reporter.finish(is_signalled=bool(self.signal))
        finally:
            self.is_done = True

    def _is_stopped_within(self, seconds: float) -> bool:
        try:
            self._stop.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def finish(self, seconds: float) -> None:
        """Wait up to `seconds` for the final report. If it is done, die of any caught signal."""
        self._stop.put(None)
        end = time.monotonic() + seconds
        while not self.is_done and time.monotonic() < end:
            time.sleep(0.005)
        if self.is_done and self.signal:
            die_of(self.signal)

    def finish_and_die(self, number: int) -> NoReturn:
        """Give the main thread time to handle the signal `number`, then report and die of it."""
        self.signal = number
        time.sleep(_PATIENCE)
        self.finish(_DEADLINE)
        die_of(number)


# The report-writing thread and signal handlers last as long as the process, despite `state.reset`.
_writer: _Writer
_is_watched = False
_never_handled = set(_SIGNALS)  # The signals for which the script has set no handler so far.
_wakeup_pipe = -1
_mask_before_fork = PerThread[set[int]](set())


def watch(new_reporter: Callable[[], Reporter]) -> None:
    """Keep a precision report for this process, and a new one for each fork of it."""

    def begin() -> None:
        global _writer, _is_watched
        _writer, _is_watched = _Writer(new_reporter()), True
        if threading.current_thread() is threading.main_thread():
            _catch_signals()

    def after_fork_in_child() -> None:
        try:
            begin()
        finally:
            _after_fork()

    begin()
    observers.subscribe(Member, lambda member: _writer.reporter.report_as(member))
    atexit.register(at_exit)
    os._exit = _finish_and_exit
    # The other forms of exec call these two.
    os.execv, os.execve = _reporting_first(os.execv), _reporting_first(os.execve)
    signal.signal, signal.getsignal = _signal, _getsignal
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=after_fork_in_child
        )


def finish(seconds: float = math.inf) -> bool:
    """Write the final accuracy report, waiting up to `seconds`. Return whether the run fails."""
    if not _is_watched:
        return False
    _wait_for_kernels()
    _writer.finish(seconds)
    return _writer.run_fails


def flush_output() -> None:
    """Flush stdout and stderr, so that the script's output precedes the pass/fail summary."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def at_exit() -> None:
    """Report at the exit of a process not started by `script.py`. Exit with 1 if the run fails."""
    flush_output()
    if finish():
        _exit(1)


@functools.wraps(os._exit)
def _finish_and_exit(status: int) -> NoReturn:
    try:
        run_fails = finish(_DEADLINE)  # Limit the wait, as a signal handler may be exiting.
        status = status or int(run_fails)
    finally:
        _exit(status)


def _reporting_first(execute: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wrap an `os.exec*` function, so that the report is saved before the process is replaced."""

    @functools.wraps(execute)
    def report_and_execute(path: str, *args: object, **kwargs: object) -> NoReturn:
        if os.access(path, os.X_OK):  # `execvp` tries every folder of the PATH.
            _writer.reporter.before_exec()
        execute(path, *args, **kwargs)

    return report_and_execute


def _wait_for_kernels() -> None:
    """Wait for this thread's asynchronous JAX work, so that its operators reach the report."""
    with contextlib.suppress(Exception):  # One failed computation must not lose the whole report.
        jax.effects_barrier()


def _before_fork() -> None:
    # Block signals until the child has its own report-writing thread and signal wakeup pipe.
    _mask_before_fork.value = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    _wait_for_kernels()  # The child would wait for ever for its parent's unfinished JAX work.


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask_before_fork.value)


def _catch_signals() -> None:
    global _wakeup_pipe
    for number in _SIGNALS:
        if _get_handler(number) == signal.SIG_DFL:
            _set_handler(number, _on_signal)
        elif _get_handler(number) is not _on_signal:
            _never_handled.discard(number)
    # Python's signal handlers wait for compiled code, which may hang. A wakeup pipe hears at once.
    inherited, (reading, _wakeup_pipe) = _wakeup_pipe, os.pipe()
    os.set_blocking(_wakeup_pipe, False)
    earlier = signal.set_wakeup_fd(_wakeup_pipe, warn_on_full_buffer=False)
    if earlier not in (-1, inherited):  # The user's script has Python's only wakeup fd: restore it.
        signal.set_wakeup_fd(earlier)
    _thread.start_new_thread(_listen, (reading,))


def _listen(pipe: int) -> None:
    with contextlib.suppress(OSError):  # A script that daemonises closes the wakeup `pipe`.
        while arrived := os.read(pipe, 1):
            if arrived[0] in _never_handled and _get_handler(arrived[0]) is _on_signal:
                _writer.finish_and_die(arrived[0])


def _on_signal(number: int, frame: FrameType | None) -> None:
    _writer.signal = number
    if not _writer.is_done:
        _thread.start_new_thread(_writer.finish_and_die, (number,))
        _wait_for_kernels()
    # Wait only briefly: the interrupted code may hold a lock that the report's writer needs.
    _writer.finish(_PATIENCE)


def die_of(number: int) -> NoReturn:
    """End this process by the signal `number`."""
    ctypes.pythonapi.PyOS_setsig(int(number), None)  # `signal.signal` is only for the main thread.
    os.kill(os.getpid(), number)
    _exit(128 + number)  # Process 1 of a container ignores signals that it does not handle.


# The script sees our handler as SIG_DFL. So libraries that look for a free signal find one, none
# calls our handler from its own, and a handler that ends by restoring SIG_DFL restores ours.


@functools.wraps(signal.signal)
def _signal(signalnum: int, handler: Any) -> Any:
    is_ours = signalnum in _SIGNALS and handler == signal.SIG_DFL
    earlier = _set_handler(signalnum, _on_signal if is_ours else handler)
    if not is_ours:
        _never_handled.discard(signalnum)
    return signal.SIG_DFL if earlier is _on_signal else earlier


@functools.wraps(signal.getsignal)
def _getsignal(signalnum: int) -> Any:
    handler = _get_handler(signalnum)
    return signal.SIG_DFL if handler is _on_signal else handler
