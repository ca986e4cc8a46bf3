"""Progress on a terminal: the line of `npu-emu run`, and the tools' bars."""

import contextlib
import io
import os
import pty
import re
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from npu_emu.accuracy.progress import progress
from npu_emu.run.progress.line import text_of
from npu_emu.state import activity

SCRIPT = """
import os, time, npu_emu as ne
ne.exp(1.0)
while not os.path.exists("seen"):
    time.sleep(0.05)
os.kill(os.getpid(), 9)
"""


def test_one_line_has_all_ranks():
    statuses = [
        {"rank": None, "chip": 0, "step": None, "operators": 0, "module": ""},
        {"rank": 0, "chip": "910B", "step": 4, "operators": 1000, "module": "head"},
        {"rank": 1, "chip": "910B", "step": 3, "operators": 900, "module": "a\nb"},
    ]
    expected = r"npu-emu 1:05 | 910B, 2 ranks | step 3 | 1,900 operators | a\nb"
    assert text_of(statuses, 65) == expected


@pytest.mark.parametrize(("is_terminal", "switch"), [(True, "1"), (True, "0"), (False, "1")])
def test_a_bar_needs_a_terminal(is_terminal, switch, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(activity, "DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv(activity.SWITCH, switch)
    with progress("tool", 2) as bar:
        bar.update()
    assert ("tool: 0/2 runs" in stream.getvalue()) == (is_terminal and switch == "1")


@pytest.mark.slow
def test_the_row_is_given_back_even_after_a_kill(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    Path("script.py").write_text(SCRIPT)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    child = subprocess.Popen([sys.executable, "-m", "npu_emu", "run", "script.py"], stderr=theirs)
    os.close(theirs)
    shown, end = b"", time.monotonic() + 120
    while not re.search(rb"910B \| \d+ operator", shown) and time.monotonic() < end:
        shown += os.read(ours, 4096)
    Path("seen").touch()
    child.wait()
    with contextlib.suppress(OSError):
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert b"\x1b[1;23r" in shown
    assert re.search(rb"\x1b\[24;1H[^|]*npu-emu \d+:\d\d \| 910B", shown)
    assert shown.endswith(b"\x1b7\x1b[r\x1b[24;1H\x1b[2K\x1b8")
