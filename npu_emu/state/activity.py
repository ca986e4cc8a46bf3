"""How far this process has come, and whether a terminal may be told."""

import os
import sys

SWITCH = "NPU_EMU_PROGRESS"  # An environment variable. "0" switches all progress off.
DELAY = 3.0  # Seconds of work before progress is shown.

operators = 0  # How many kernels have been launched. Threads may lose a few counts.

# For the line of `npu-emu run`.
step: int | None = None
module = ""  # The module that last called an operator while `wants_module` was set.
wants_module = False


def may_show_progress() -> bool:
    """Whether standard error is a terminal that can redraw a line, and progress is wanted."""
    if os.environ.get(SWITCH) == "0" or os.environ.get("TERM") == "dumb":
        return False
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no such stream, or it is closed.
        return False
