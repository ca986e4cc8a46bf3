"""The folder through which the ranks on one machine tell the main process about themselves.

Each rank has three files there: who it is, its report so far, and why it died, if it did.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

from npu_emu.accuracy.files.storing import read_json, write_atomically
from npu_emu.accuracy.reports import json_file
from npu_emu.accuracy.reports.ranks import Contents, Part
from npu_emu.state.rank import Rank, launch_name, ranks_of_node

VARIABLE = "NPU_EMU_RUN"  # The command's request to each of its processes, as JSON.


class Member(NamedTuple):
    """A rank in the roster, published as it enrols. `node` has the ranks started with it."""

    file: Path
    pid: int
    rank: Rank
    launch: str
    started: int
    node: list[int]

    @property
    def report(self) -> Path:
        """The file with the rank's report so far."""
        return self.file.with_suffix(".report")

    @property
    def last_words(self) -> Path:
        """The file that says why the rank died."""
        return self.file.with_suffix(".death")

    def is_alive(self) -> bool:
        """Whether the rank still holds its lock. A process id could be another's by this time."""
        with contextlib.suppress(FileNotFoundError), self.file.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return True
        return False

    def parts(self) -> list[Part]:
        """What the rank has recorded, or a failing stand-in if none of that can be read."""
        try:
            return list(json_file.contents_of(read_json(self.report), self.report).parts)
        except (OSError, ValueError):
            return [Part(self.rank, self.launch, self.started).cut_short()]

    def save(self, part: Part) -> None:
        """Store what the rank has recorded."""
        write_atomically(self.report, json_file.dumps(Contents([], [part])).encode())

    def withdraw(self) -> None:
        """Leave the roster."""
        self.file.unlink(missing_ok=True)


class Roster(NamedTuple):
    """The roster in `folder`, which the process with the id `main` reads and then removes."""

    folder: str
    main: int

    @classmethod
    def of_run(cls) -> "Roster | None":
        """The roster of the `npu-emu run` that this process belongs to, if that has one."""
        fields = json.loads(os.environ.get(VARIABLE, "{}")).get("roster")
        return cls(**fields) if fields else None

    def remove(self) -> None:
        """Delete the folder."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def enrol(self, rank: Rank) -> Member:
        """Enter this process as `rank`. If its entry cannot be written, it counts as absent."""
        started = time.time_ns()
        file = Path(self.folder, "ranks", f"{started}-{os.getpid()}.rank")
        node = list(ranks_of_node(rank) or [rank.number])
        member = Member(file, os.getpid(), rank, launch_name(), started, node)
        with contextlib.suppress(OSError):
            Path(self.folder).mkdir(mode=0o700, exist_ok=True)
            file.parent.mkdir(exist_ok=True)
            write_atomically(file, json.dumps(member[1:]).encode())
            fcntl.lockf(os.open(file, os.O_WRONLY), fcntl.LOCK_EX)  # Held until the process ends.
        return member

    def members(self) -> list[Member]:
        """Every rank that has enrolled, the earliest first."""
        found = []
        for file in sorted(Path(self.folder, "ranks").glob("*.rank")):
            with contextlib.suppress(FileNotFoundError):
                pid, rank, *rest = read_json(file)
                found.append(Member(file, pid, Rank(*rank), *rest))
        return found

    def parts(self) -> list[Part]:
        """What the ranks have recorded, with a failing part for each that never enrolled."""
        members = self.members()
        present = {(x.launch, x.rank) for x in members}
        expected = {
            (x.launch, Rank(number, x.rank.world_size)) for x in members for number in x.node
        }
        absent = [Part(rank, launch, 0).cut_short() for launch, rank in sorted(expected - present)]
        return [part for member in members for part in member.parts()] + absent

    def is_read(self) -> bool:
        """Whether the main process is still there to read the roster."""
        try:
            os.kill(self.main, 0)
        except OSError:
            return False
        return True

    def wait(self, seconds: float, *, terminate: bool) -> None:
        """Wait up to `seconds` for the other ranks to end. If `terminate`, ask them to."""
        others = [member for member in self.members() if member.pid != os.getpid()]
        for member in filter(Member.is_alive, others if terminate else ()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(member.pid, signal.SIGTERM)
        end = time.monotonic() + seconds
        while any(map(Member.is_alive, others)) and time.monotonic() < end:
            time.sleep(0.02)
