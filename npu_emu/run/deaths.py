"""Finding the rank whose death ended a run, among the others that then lost their connections."""

import contextlib
import functools
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from npu_emu.accuracy.files.storing import read_json, write_atomically
from npu_emu.run.roster import Member

_LOST_PEER = re.compile(
    r"(?is)(?=.*(gloo|DistNetworkError))"
    r".*(connection (was likely )?(closed|reset)|broken pipe|failed to recv)"
)


class _Death(NamedTuple):
    """A rank's own account of its end. The least of several is the likeliest cause of them all."""

    lost_peer: bool
    time: int
    rank: int
    message: str


def leave_last_words(member: Member) -> None:
    """Have this process, the rank `member`, write down any exception or status that ends it."""
    show_exception, exit = sys.excepthook, sys.exit

    def write(message: str, lost_peer: bool = False) -> None:
        if os.getpid() == member.pid and threading.current_thread() is threading.main_thread():
            death = _Death(lost_peer, time.time_ns(), member.rank.number, message)
            with contextlib.suppress(OSError):
                write_atomically(member.last_words, json.dumps(death).encode())

    def write_exception(error: Exception) -> None:
        text = "".join(traceback.format_exception(error)).rstrip()
        write(f"raised an exception:\n{text}", _is_lost_peer(error))

    def on_exception(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            write_exception(error)
        if _is_lost_peer(error):
            print("npu-emu: stopped, as the connection to another rank was lost.", file=sys.stderr)
        else:
            show_exception(kind, error, frames)

    @functools.wraps(exit)
    def on_exit(status: str | int | None = None, /) -> NoReturn:
        if status and isinstance(error := sys.exception(), Exception):
            write_exception(error)  # `torch.multiprocessing.spawn` ends a rank in this way.
        elif status and not member.last_words.exists():  # A spawned process exits twice.
            write(_of_status(status) if isinstance(status, int) else f"exited: {status}")
        exit(status)

    sys.excepthook, sys.exit = on_exception, on_exit


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.match(repr(error)))


def is_torchruns(error: BaseException | None) -> bool:
    """Whether `error` is how `torchrun` says that ranks failed."""
    return type(error).__name__ == "ChildFailedError" and hasattr(error, "failures")


def _statuses(error: Any, members: Sequence[Member]) -> dict[int, int]:
    """The status of each rank that failed, if `error` is from `torchrun` or PyTorch's `spawn`."""
    if is_torchruns(error):
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    ranks = (x.rank.number for x in members if x.pid == getattr(error, "error_pid", None))
    return dict.fromkeys(ranks, getattr(error, "exit_code", 1))


def cause(members: Sequence[Member], error: Exception | None) -> str | None:
    """Say which rank ended a failed run, and how. `error` is the main process's, if it had one."""
    statuses = _statuses(error, members)
    latest = {x.rank.number: x for x in members if x.launch == members[-1].launch}
    deaths = []
    for member in latest.values():
        with contextlib.suppress(OSError, ValueError):
            deaths.append(_Death(*read_json(member.last_words)))
    if deaths and not min(deaths).lost_peer:
        return f"rank {min(deaths).rank} {min(deaths).message}"
    silent = sorted(statuses.keys() - {death.rank for death in deaths})
    # A launcher ends the surviving ranks with SIGTERM.
    if unasked := [rank for rank in silent if statuses[rank] != -signal.SIGTERM]:
        return f"rank {unasked[0]} {_of_status(statuses[unasked[0]])}"
    if deaths and statuses:
        # Only `torchrun` lists every rank that failed, so that the rest are known to have not.
        done = sorted(latest.keys() - statuses.keys() - {death.rank for death in deaths})
        peer = "a rank that had ended, here or on another machine,"
        if done and is_torchruns(error):
            peer = f"another rank, after rank {done[0]} had ended with status 0,"
        return f"rank {min(deaths).rank} lost its connection to {peer} and {min(deaths).message}"
    return f"rank {silent[0]} {_of_status(statuses[silent[0]])}" if silent else None


def _of_status(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names[status]}." if status in names else f"exited with status {status}."
