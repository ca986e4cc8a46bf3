"""One process's report and verdict, and what the main process learns of its children's."""

import contextlib
import copy
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_emu.accuracy.files.storing import is_stream
from npu_emu.accuracy.reports.ledger import idle_waivers
from npu_emu.accuracy.reports.recording import record_process
from npu_emu.accuracy.reports.report import Report
from npu_emu.accuracy.reports.rows import Row
from npu_emu.accuracy.reports.views import summary
from precision.errors import first_few


class Reporting(NamedTuple):
    """What the command was asked to report.

    Attributes:
        path: The main process's report, if one is wanted.
        childrens_path: A child process's report file, before its process id is put in the name.
        main: The main process's id.
        outcomes: A folder in which children leave empty files, named `<pid>.passed`,
            `<pid>.failed` and `<pid>.unwritten`. Empty files fit even on a full disk.
    """

    path: str | None
    childrens_path: str | None
    reference: bool
    waive: Sequence[str]
    fail_on_verdict: bool
    main: int
    outcomes: str


class Reporter:
    """Records every operator of this process, and writes the report and verdict on request."""

    def __init__(self, asked: Reporting) -> None:
        self._asked, self._is_main = asked, os.getpid() == asked.main
        self._report = record_process(asked.reference, waive=asked.waive)
        self._name = str(os.getpid())
        self._saved: list[Row] = []
        self._path = Path(asked.path) if asked.path else None
        if not self._is_main:
            self._path = self._childs_path(self._name)

    def _childs_path(self, name: str) -> Path | None:
        pattern = self._asked.childrens_path
        return Path(pattern).with_stem(f"{Path(pattern).stem}.{name}") if pattern else None

    def before_exec(self) -> None:
        """Save the report so far as if from a child process: the exec'd program reuses our pid."""
        earlier = copy.copy(self)
        earlier._is_main, earlier._name = False, f"{self._name}-{time.time_ns()}"
        earlier._path = self._childs_path(earlier._name)
        earlier.finish()

    def update(self) -> None:
        """Save the report so far, lest the process be killed, unless its path is a stream."""
        with contextlib.suppress(Exception):  # If saving keeps failing, `finish` will say so.
            rows = self._report.ops
            if rows != self._saved and not (self._path and is_stream(self._path)):
                self._save(rows)
                self._saved = rows

    def finish(self) -> bool:
        """Print the verdict and write the report. Return whether the run must fail."""
        rows = self._report.ops
        if not (rows or self._is_main):
            return False
        children = self._childrens_outcomes() if self._is_main else {}
        only_launches = bool(children) and not rows
        _say(*(["This process ran no operator."] if only_launches else summary(rows)))
        if rows:
            _say(*(f"warning: {message}" for message in idle_waivers(self._asked.waive, rows)))
        is_written = True
        try:
            self._save(rows)
        except Exception as error:  # Mostly a full disk, but memory can run out too.
            is_written = False
            _say(f"error: the report was not written: {error}")
        if is_written and self._path:
            _say(f"wrote {self._path}")

        words = {"passed": "PASSED", "failed": "FAILED", "unwritten": "error: no report"}
        for outcome, word in words.items():
            if pids := children.get(outcome):
                _say(f"{word} in {len(pids)} of the child processes: {first_few(pids)}")
        failed = "failed" in children or not (only_launches or Report(rows).passed)
        lost = "unwritten" in children or not is_written
        return self._is_main and (lost or (failed and self._asked.fail_on_verdict))

    def _save(self, rows: Sequence[Row]) -> None:
        report = Report(rows)
        verdict = "passed" if report.passed else "failed"
        try:
            if self._path:
                report.save(self._path)
        except Exception:
            self._tell_main(verdict, "unwritten")
            raise
        self._tell_main(verdict)

    def _tell_main(self, *outcomes: str) -> None:
        if self._is_main:
            return
        folder = Path(self._asked.outcomes)
        folder.mkdir(mode=0o700, exist_ok=True)
        files = {folder / f"{self._name}.{outcome}" for outcome in outcomes}
        for file in files:
            file.touch()
        for outdated in set(folder.glob(f"{self._name}.*")) - files:
            outdated.unlink()

    def _childrens_outcomes(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in sorted(Path(self._asked.outcomes).glob("*.*")):
            found.setdefault(file.suffix.removeprefix("."), []).append(file.stem)
        shutil.rmtree(self._asked.outcomes, ignore_errors=True)
        return found


def _say(*lines: str) -> None:
    """Write to descriptor 2, since the script may have replaced `sys.stderr` or be using it."""
    text = "".join(f"npu-emu: {line}\n" for line in lines)
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
