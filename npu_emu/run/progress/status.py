"""Starting the process that draws the line, and telling it how far each of the run's is."""

import _thread
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from npu_emu.dispatch.observing.messages import OptimiserStepped, ScaledStep
from npu_emu.state import activity, observers
from npu_emu.state.rank import current_rank
from npu_emu.state.store import current_settings

_VARIABLE = "NPU_EMU_STATUS"  # The folder in which each process keeps a file with its status.
_PAUSE = 0.5


def show() -> None:
    """On a terminal, show the progress of this process and its children for as long as it lives."""
    if _VARIABLE in os.environ or current_rank() or not activity.may_show_progress():
        return
    with contextlib.suppress(OSError):
        folder = os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="npu-emu-status-")
        script = Path(__file__).with_name("line.py")
        arguments = folder, str(os.getpid()), str(activity.DELAY)
        quiet = subprocess.DEVNULL
        subprocess.run([sys.executable, "-IS", script, *arguments], stdin=quiet, stdout=quiet)


def join() -> None:
    """Keep this process's status up to date, if a line shows it."""
    if not (folder := os.environ.get(_VARIABLE)):
        return
    updates: collections.Counter[int] = collections.Counter()

    def count(updater: int) -> None:
        updates[updater] += 1
        activity.step = max(activity.step or 0, updates[updater])

    observers.subscribe(ScaledStep, lambda scaled: count(scaled.scaler))
    observers.subscribe(OptimiserStepped, lambda stepped: count(id(stepped.optimiser)))
    # Not one of `threading`'s, for a script may join all of those.
    _thread.start_new_thread(_keep_writing, (folder,))


def _keep_writing(folder: str) -> None:
    # One descriptor, since each opening of a file is a change that a journal would have to note.
    with (
        contextlib.suppress(OSError),
        open(os.path.join(folder, str(os.getpid())), "wb", 0) as file,
    ):
        while True:
            time.sleep(_PAUSE)
            rank = current_rank()
            fields = {
                "rank": rank and rank.number,
                "chip": activity.operators and current_settings().chip,
                "step": activity.step,
                "operators": activity.operators,
                "module": activity.module,
            }
            os.pwrite(file.fileno(), f"{json.dumps(fields)}\n".encode(), 0)
            activity.wants_module = True
