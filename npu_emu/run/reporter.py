"""One process's report and verdict, and what the main process learns of its children's."""

import contextlib
import copy
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_emu.accuracy.files.storing import is_stream
from npu_emu.accuracy.memory.text import describe
from npu_emu.accuracy.reports.ledger import idle_waivers
from npu_emu.accuracy.reports.ranks import Contents, absent_ranks, in_words
from npu_emu.accuracy.reports.recording import record_process
from npu_emu.accuracy.reports.report import Report, report_of
from npu_emu.accuracy.reports.views import summary
from npu_emu.run.against.sides import Side
from npu_emu.run.nodes import SharedPath
from npu_emu.run.roster import Member, Roster
from precision.errors import first_few

_WAIT_FOR_RANKS = 10.0  # Seconds that the main process, as it ends, waits for ranks that still run.
_DRY_RUN = (
    "In a dry run, floats such as the loss read as 1.",
    "Only PyTorch's tensors are skipped: any ne.Tensor, ne.* call or emulate has run for real.",
)


class Reporting(NamedTuple):
    """What the command was asked to report.

    Attributes:
        path: The main process's report, if one is wanted.
        childrens_path: A child process's report file, before its process id is put in the name.
    """

    path: str | None
    childrens_path: str | None
    reference: bool
    waive: Sequence[str]
    fail_on_verdict: bool
    is_dry: bool = False
    ignore_capacity: bool = False


class Reporter:
    """Records every operator of this process, and writes the report and verdict on request.

    A rank gives its rows to the main process, whose report has them all. Any other child writes its
    own report, and leaves empty files in the roster's folder, named `<pid>.passed`, `<pid>.failed`
    and `<pid>.unwritten`. Empty files fit even on a full disk.
    """

    def __init__(self, asked: Reporting, roster: Roster) -> None:
        self._asked, self._roster, self._is_main = asked, roster, os.getpid() == roster.main
        self._report = record_process(
            asked.reference, waive=asked.waive, ignore_capacity=asked.ignore_capacity
        )
        self._name = str(os.getpid())
        self._member: Member | None = None
        self._saved = Contents([], [])
        self._has_own_report = False
        self._path = Path(asked.path) if asked.path else None
        self._shared_path = SharedPath(self._path) if self._path and self._is_main else None
        if not self._is_main:
            self._path = self._childs_path(self._name)

    def report_as(self, member: Member) -> None:
        """Give this process's rows, past and future, to the main process, as the rank `member`."""
        self._member = member

    def _childs_path(self, name: str) -> Path | None:
        pattern = self._asked.childrens_path
        return Path(pattern).with_stem(f"{Path(pattern).stem}.{name}") if pattern else None

    def before_exec(self) -> None:
        """Save the report so far as if from a child process: the exec'd program reuses our pid."""
        if self._member and not self._report.ops:
            self._member.withdraw()
            return
        earlier = copy.copy(self)
        earlier._is_main, earlier._name = False, f"{self._name}-{time.time_ns()}"
        earlier._path, earlier._shared_path = self._childs_path(earlier._name), None
        earlier.finish()

    def _contents(self, *, is_final: bool) -> Contents:
        """This process's rows, and in the main process every rank's. Until a rank's are final, they
        end in a failing row, which stays if the rank is killed.
        """
        own = self._report._contents()
        parts = [part if is_final else part.cut_short() for part in own.parts]
        return own._replace(parts=parts + (self._roster.parts() if self._is_main else []))

    def update(self) -> None:
        """Save the report so far, lest the process be killed, unless its path is a stream."""
        with contextlib.suppress(Exception):  # If saving keeps failing, `finish` will say so.
            contents = self._contents(is_final=False)
            if contents == self._saved or self._gave_to_main(contents):
                self._saved = contents
            elif not (self._path and is_stream(self._path)):
                self._save(contents)
                self._saved = contents

    def _gave_to_main(self, contents: Contents) -> bool:
        """If this is a rank, and the main process is there to take its rows, hand them over."""
        if not (self._member and contents.parts and self._member.file.exists()):
            return False
        try:
            self._member.save(contents.parts[0])
        except OSError:
            return False
        if self._has_own_report:  # From before it became a rank.
            self._has_own_report = False
            self._tell_main()
            if self._path:
                self._path.unlink(missing_ok=True)
        return self._roster.is_read()

    def finish(self, *, is_signalled: bool = False) -> bool:
        """Print the verdict and write the report. Return whether the run must fail.

        If a signal ends the main process, as `is_signalled` says, its ranks are ended first.
        """
        if self._is_main:
            self._roster.wait(_WAIT_FOR_RANKS, terminate=is_signalled)
        contents = self._contents(is_final=True)
        if self._gave_to_main(contents):
            return False
        report = report_of(contents)
        rows = report.ops
        if not (rows or self._is_main):
            return False
        children = self._childrens_outcomes() if self._is_main else {}
        only_launches = bool(children) and not rows
        history = contents.whole_history()
        # A dry run gives its memory in full, in place of the finding.
        in_full = history.memory if self._asked.is_dry else ()
        lines = summary(rows, history._replace(memory=()) if in_full else history)
        say(*(["This process ran no operator."] if only_launches else lines))
        say(*describe(in_full))
        if self._asked.is_dry and self._is_main:
            say(*_DRY_RUN)
        if rows:
            say(*(f"warning: {message}" for message in idle_waivers(self._asked.waive, rows)))
        if absent := absent_ranks(contents.parts):
            say(f"The run's other ranks, {in_words(absent)}, report by themselves.")
        is_written = True
        try:
            if self._is_main and self._path and (side := Side.of_run()):
                history = contents.history._replace(parting=side.compare())
                contents = contents._replace(history=history)
            self._save(contents)
        except Exception as error:  # Mostly a full disk, but memory can run out too.
            is_written = False
            say(f"error: the report was not written: {error}")
        if is_written and self._path:
            say(f"wrote {self._path}")
        if is_written and self._shared_path and self._shared_path.own_file:
            say(f"wrote {self._shared_path.own_file}, for ne.Report.merge")

        words = {"passed": "PASSED", "failed": "FAILED", "unwritten": "error: no report"}
        for outcome, word in words.items():
            if pids := children.get(outcome):
                say(f"{word} in {len(pids)} of the child processes: {first_few(pids)}")
        failed = "failed" in children or not (only_launches or _succeeded(report))
        lost = "unwritten" in children or not is_written
        return self._is_main and (lost or (failed and self._asked.fail_on_verdict))

    def _save(self, contents: Contents) -> None:
        report = report_of(contents)
        verdict = ("dry" if report.is_dry else "passed") if _succeeded(report) else "failed"
        self._has_own_report = True
        try:
            if self._shared_path:
                self._shared_path.save(contents)
            elif self._path:
                report.save(self._path)
        except Exception:
            self._tell_main(verdict, "unwritten")
            raise
        self._tell_main(verdict)

    def _tell_main(self, *outcomes: str) -> None:
        if self._is_main:
            return
        folder = Path(self._roster.folder)
        folder.mkdir(mode=0o700, exist_ok=True)
        files = {folder / f"{self._name}.{outcome}" for outcome in outcomes}
        for file in files:
            file.touch()
        for outdated in set(folder.glob(f"{self._name}.*")) - files:
            outdated.unlink()

    def _childrens_outcomes(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in sorted(Path(self._roster.folder).glob("*.*")):
            found.setdefault(file.suffix.removeprefix("."), []).append(file.stem)
        self._roster.remove()
        return found


def _succeeded(report: Report) -> bool:
    """Whether `report` passed, or is of a dry run in which nothing failed."""
    if any(x.out_of_memory and x.out_of_memory.went_on for x in report.memory):
        return False  # On a device, the script would have got an error.
    return report.passed or (report.is_dry and not report.failures)


def say(*lines: str) -> None:
    """Write to descriptor 2, since the script may have replaced `sys.stderr` or be using it."""
    text = "".join(f"npu-emu: {line}\n" for line in lines)
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
