"""Giving both runs the same standard input."""

import contextlib
import os
import select
import stat
import subprocess
import threading
from pathlib import Path

_BLOCK, _PAUSE = 1 << 16, 0.05


class SharedInput:
    """Our standard input, for one run and then for another. A pipe's bytes are kept in `copy`.

    A terminal goes to the second run alone, since nobody sees the first one's prompts.
    """

    def __init__(self, copy: Path) -> None:
        self._copy, self._is_over = copy, threading.Event()
        self._start: int | None = None
        self._pump: threading.Thread | None = None
        self._feeder: subprocess.Popen[bytes] | None = None
        self._pipe = -1

    def for_first(self) -> int | None:
        """The first run's `stdin`, as `subprocess` takes it."""
        try:
            mode = os.fstat(0).st_mode
        except OSError:
            return subprocess.DEVNULL
        if stat.S_ISREG(mode):
            self._start = os.lseek(0, 0, os.SEEK_CUR)
            return None
        if stat.S_ISCHR(mode):
            return subprocess.DEVNULL
        self._pipe, writing = os.pipe()
        self._pump = threading.Thread(target=self._pass_on, args=(writing,), daemon=True)
        self._pump.start()
        return self._pipe

    def _pass_on(self, pipe: int) -> None:
        """Copy our input to `pipe` and to the file, no faster than the first run reads it."""
        os.set_blocking(pipe, False)
        waiting = b""
        with contextlib.suppress(OSError), open(pipe, "wb", 0), self._copy.open("wb") as copy:
            while not self._is_over.is_set():
                if waiting:
                    if select.select([], [pipe], [], _PAUSE)[1]:
                        waiting = waiting[os.write(pipe, waiting) :]
                elif select.select([0], [], [], _PAUSE)[0]:
                    if not (waiting := os.read(0, _BLOCK)):
                        return
                    copy.write(waiting)

    def for_second(self) -> int | None:
        """The second run's `stdin`: all that the first was given, and then the rest."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        if not self._pump:
            return None
        self._is_over.set()
        self._pump.join()
        os.close(self._pipe)
        if not self._copy.stat().st_size:
            return None
        self._feeder = subprocess.Popen(["cat", self._copy, "-"], stdout=subprocess.PIPE)
        assert self._feeder.stdout
        return self._feeder.stdout.fileno()

    def close(self) -> None:
        """Stop reading our input."""
        self._is_over.set()
        if self._feeder:
            self._feeder.kill()
            self._feeder.communicate()
