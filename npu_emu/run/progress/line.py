"""The process that draws a run's progress. It is run by its path, and needs no package.

It takes the terminal's last row out of the region that scrolls, so no output of any process can mix
with the line. As a process of its own, it gives the row back even if the run is killed.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import termios
import time
from typing import Any

_TERMINAL = 2
_TICK, _TICKS_PER_DRAWING = 0.02, 25
_SAVE, _RESTORE, _ERASE_ROW = "\x1b7", "\x1b8", "\x1b[2K"
_MAKE_ROOM = "\x1bD\x1b[A"  # Down a row, which scrolls at the foot, and up again in that column.


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _statuses(folder: str) -> list[dict[str, Any]]:
    found = []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            if _is_alive(int(name)):
                found.append(json.loads(file.readline()))
    return found


def text_of(statuses: list[dict[str, Any]], seconds: float) -> str:
    """The line for a run's processes: the operators of all, and the place of the slowest."""
    minutes, rest = divmod(int(seconds), 60)
    parts = [f"npu-emu {minutes}:{rest:02}"]
    if busy := [x for x in statuses if x["operators"]]:
        slowest = min(busy, key=lambda x: (x["rank"] is None, x["step"] or 0, x["rank"] or 0))
        ranks = sum(x["rank"] is not None for x in statuses)
        parts += [
            slowest["chip"] + f", {ranks} ranks" * (ranks > 1),
            "" if slowest["step"] is None else f"step {slowest['step']:,}",
            f"{sum(x['operators'] for x in busy):,} operators",
            slowest["module"],
        ]
    return " | ".join(filter(None, parts)).encode("unicode_escape").decode()


class _Row:
    """The terminal's last row."""

    def __init__(self) -> None:
        self._taken: int | None = None  # Its number, while it is ours.

    def draw(self, text: str) -> None:
        columns, rows = os.get_terminal_size(_TERMINAL)
        if rows != self._taken:
            self.give_back()
        if rows < 3 or not _is_free():
            self.give_back()
            return
        taking = "" if self._taken else f"{_MAKE_ROOM}{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}"
        self._taken = rows
        line = f"{_SAVE}\x1b[{rows};1H\x1b[0m{_ERASE_ROW}{text[: columns - 1]}{_RESTORE}"
        os.write(_TERMINAL, (taking + line).encode())

    def give_back(self) -> None:
        row, self._taken = self._taken, None
        if row:
            os.write(_TERMINAL, f"{_SAVE}\x1b[r\x1b[{row};1H{_ERASE_ROW}{_RESTORE}".encode())


def _is_free() -> bool:
    """Whether the run is in the foreground, and no debugger, pager or editor has the terminal."""
    with contextlib.suppress(OSError):  # A terminal that controls no session has no foreground.
        if os.tcgetpgrp(_TERMINAL) != os.getpgrp():
            return False
    return bool(termios.tcgetattr(_TERMINAL)[3] & termios.ICANON)


def follow(folder: str, pid: int, delay: float) -> None:
    """Draw the statuses in `folder`, from `delay` seconds on until the process `pid` has ended."""
    row, start, ticks = _Row(), time.monotonic(), 0
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    try:
        while _is_alive(pid):
            time.sleep(_TICK)
            ticks, seconds = ticks + 1, time.monotonic() - start
            if not _is_free():
                row.give_back()
            elif seconds > delay and ticks % _TICKS_PER_DRAWING == 0:
                row.draw(text_of(_statuses(folder), seconds))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        row.give_back()


if __name__ == "__main__" and not os.fork():  # Orphaned, so a script's `os.wait` never finds it.
    with contextlib.suppress(OSError, termios.error):
        follow(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
