"""Starting the script's process, and applying the command's options inside it and its children."""

import atexit
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from npu_emu.accuracy.recording import record_process
from npu_emu.accuracy.report import Report
from npu_emu.accuracy.report_views import summary
from npu_emu.settings import configure, settings

VARIABLE = "NPU_EMU_RUN"
_STARTUP = Path(__file__).with_name("startup")


def start(
    arguments: Sequence[str], changes: Mapping[str, Any], report: Path | None, reference: bool
) -> NoReturn:
    """Become `python *arguments`, so that the exit status and signals are the script's own."""
    with settings(**changes):  # Refuse bad ones now.
        pass
    if report and (report.is_dir() or not report.absolute().parent.is_dir()):
        raise ValueError(f"The report cannot be written to {report}: name a file in a folder.")
    request = {
        "settings": changes,
        "report": report and str(report.absolute()),
        "reference": reference,
        "main": os.getpid(),
    }
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {VARIABLE: json.dumps(request), "PYTHONPATH": path}
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def join() -> None:
    """Apply the options, once this process has imported `npu_emu`."""
    request = json.loads(os.environ[VARIABLE])
    configure(**request["settings"])
    if request["report"]:
        report = record_process(request["reference"])
        atexit.register(_write, report, Path(request["report"]), request["main"])


def _write(report: Report, path: Path, main: int) -> None:
    if os.getpid() != main:
        if not report.ops:
            return
        path = path.with_stem(f"{path.stem}.{os.getpid()}")
    report.save(path)
    print(*(f"npu-emu: {line}" for line in summary(report.ops)), sep="\n", file=sys.stderr)
    print(f"npu-emu: wrote {path}", file=sys.stderr)
