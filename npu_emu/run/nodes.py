"""Writing a report that has only some of a run's ranks, whose others may write to the same path.

Each writer keeps its own ranks in a file named for them, and the path gets all such files joined.
"""

import contextlib
import glob
import time
from pathlib import Path

from npu_emu.accuracy.files.storing import is_stream, read_json, write_atomically
from npu_emu.accuracy.reports import json_file, ranks
from npu_emu.accuracy.reports.ranks import Contents
from npu_emu.accuracy.reports.report import report_of


class SharedPath:
    """The path of a report. `own_file` is the file beside it with our ranks, if one is needed."""

    def __init__(self, path: Path) -> None:
        self._path, self._opened = path, time.time_ns()
        self.own_file: Path | None = None

    def save(self, contents: Contents) -> None:
        """Write `contents`, with what the run's other nodes have written to this path so far."""
        earlier, self.own_file = self.own_file, None
        if ranks.absent_ranks(contents.parts) and not is_stream(self._path):
            self.own_file = self._file_of(ranks.in_words(contents.parts))
            write_atomically(self.own_file, json_file.dumps(contents).encode())
        if earlier and earlier != self.own_file:
            earlier.unlink(missing_ok=True)
        # A node that wrote meanwhile may have been overwritten, so look again after writing.
        written = None
        while written != (others := self._others()):
            theirs = (report for file in others for report in _parts_in(file, contents))
            report_of(ranks.joined([contents, *theirs])).save(self._path)
            written = others

    def _file_of(self, numbers: str) -> Path:
        return self._path.with_name(f"{self._path.stem}.ranks{numbers}.json")

    def _others(self) -> dict[Path, tuple[int, int]]:
        """The version of each other node's file. A file from before we began is another run's."""
        found = {}
        pattern = f"{glob.escape(self._path.stem)}.ranks[0-9]*.json"
        for file in sorted(self._path.parent.glob(pattern)) if self.own_file else ():
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                if file != self.own_file and status.st_mtime_ns >= self._opened:
                    found[file] = status.st_mtime_ns, status.st_ino
        return found


def _parts_in(file: Path, ours: Contents) -> list[Contents]:
    """What another node's `file` has, if it is of a run with as many ranks as `ours`."""
    try:
        theirs = json_file.contents_of(read_json(file), file)
    except (OSError, ValueError):
        return []
    counts = {part.rank.world_size for part in ours.parts}
    return [theirs] if any(part.rank.world_size in counts for part in theirs.parts) else []
