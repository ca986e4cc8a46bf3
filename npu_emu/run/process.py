"""Starting the script's process, and applying the command's options inside it and its children."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from npu_emu.accuracy.files.storing import check_writable, is_stream
from npu_emu.run import endings
from npu_emu.run.reporter import Reporter, Reporting
from npu_emu.state.store import configure, settings

VARIABLE = "NPU_EMU_RUN"
_STARTUP = Path(__file__).with_name("startup")


def plan_reports(
    path: Path | None, reference: bool, waive: Sequence[str], fail_on_verdict: bool
) -> Reporting:
    """Gather what each process of the run must report. An unwritable `path` is refused."""
    pattern = path
    if path:
        try:
            check_writable(path)
        except OSError as error:
            raise ValueError(f"The report cannot be written to {path}: {error.strerror}.") from None
        if is_stream(path):  # Children's reports are named after `path`, unless it is a stream.
            pattern = Path(f"npu-emu-report{path.suffix or '.json'}")
    return Reporting(
        path=str(path.absolute()) if path else None,
        childrens_path=str(pattern.absolute()) if pattern else None,
        reference=reference,
        waive=waive,
        fail_on_verdict=fail_on_verdict,
        main=os.getpid(),
        outcomes=os.path.join(tempfile.gettempdir(), f"npu-emu-{secrets.token_hex(8)}"),
    )


def start(
    arguments: Sequence[str], changes: Mapping[str, object], reporting: Reporting | None
) -> NoReturn:
    """Become `python *arguments`, so that the exit status and signals are the script's own."""
    with settings(**changes):  # Refuse bad settings before the script starts.
        pass
    request = {"settings": changes, "reporting": reporting and reporting._asdict()}
    if reporting and (arguments[0] == "-m" or os.path.exists(arguments[0])):
        arguments = ["-m", "npu_emu.run.script", *arguments]
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {VARIABLE: json.dumps(request), "PYTHONPATH": path}
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def join() -> None:
    """Apply the options of `npu-emu run` to this process, which has just imported `npu_emu`."""
    request = json.loads(os.environ[VARIABLE])
    configure(**request["settings"])
    if request["reporting"]:
        endings.watch(lambda: Reporter(Reporting(**request["reporting"])))
