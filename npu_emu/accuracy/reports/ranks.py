"""The reports of several ranks, and the one order of their rows in which causes precede effects.

Ranks affect each other only where they meet, in collectives. So the order is that of Lamport's
logical clock, which each meeting advances. It does not depend on which rank ran faster.
"""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from npu_emu.accuracy.reports.history.entries import History, combined
from npu_emu.accuracy.reports.rows import Row, Verdict, host_row
from npu_emu.state.rank import Rank


class Meetings(NamedTuple):
    """`length` collectives in a row of one process group, numbered from `first`."""

    group: str
    first: int
    length: int


class Part(NamedTuple):
    """What one rank recorded.

    Attributes:
        launch: The launcher's name for this start of the ranks.
        started: When the recording began, in nanoseconds, or 0 if the rank was never heard of.
        meetings: Its collectives, in order.
    """

    rank: Rank
    launch: str
    started: int
    meetings: Sequence[Meetings] = ()
    rows: Sequence[Row] = ()
    history: History = History()

    def cut_short(self) -> "Part":
        """This part with a failing last row, which says that the rank's later rows are unknown."""
        known = "its last rows are" if self.rows else "its rows are"
        step = self.rows[-1].step if self.rows else 0
        row = host_row("Rank", Verdict.INCOMPLETE, step, "it stands for rows that are missing")
        note = f"it did not finish its report, so {known} missing"
        row = dataclasses.replace(row, rank=self.rank.number, note=note)
        return self._replace(rows=[*self.rows, row])


class Contents(NamedTuple):
    """A report's rows: those of no rank, with their history, and those of each rank."""

    rows: Sequence[Row]
    parts: Sequence[Part] = ()
    history: History = History()

    def whole_history(self) -> History:
        """The history of every process."""
        parts = (part for launch in launches(self.parts) for part in launch)
        return combined([self.history, *(part.history for part in parts)])

    def in_order(self) -> list[tuple[Part | None, Row]]:
        """Every row, with its part. The rows of no rank come first, and then each launch's."""
        ranked = (pair for launch in launches(self.parts) for pair in _interleaved(launch))
        return [*((None, row) for row in self.rows), *ranked]


def joined(reports: Iterable[Contents]) -> Contents:
    """Several reports as one. Of a part that several of them hold, the fullest copy is kept."""
    rows: list[Row] = []
    parts: dict[Hashable, Part] = {}
    histories = []
    for report in reports:
        rows += report.rows
        histories.append(report.history)
        for part in report.parts:
            key = part.rank, part.launch, part.started
            parts[key] = max(parts.get(key, part), part, key=_fullness)
    return Contents(rows, list(parts.values()), combined(histories))


def _fullness(part: Part) -> tuple[bool, int]:
    is_whole = all(row.verdict is not Verdict.INCOMPLETE for row in part.rows)
    return is_whole, sum(row.runs for row in part.rows)


def absent_ranks(parts: Sequence[Part]) -> list[Part]:
    """An empty part for each rank of the run that has none among `parts`."""
    if not parts:
        return []
    widest = max(parts, key=lambda part: part.rank.world_size)
    absent = set(range(widest.rank.world_size)) - {part.rank.number for part in parts}
    return [
        Part(Rank(number, widest.rank.world_size), widest.launch, 0) for number in sorted(absent)
    ]


def completed(report: Contents) -> Contents:
    """`report`, with a failing row for each rank of the run that it lacks."""
    heard = {(part.rank, part.launch) for part in report.parts if part.started}
    parts = [x for x in report.parts if x.started or (x.rank, x.launch) not in heard]
    return report._replace(parts=[*parts, *(part.cut_short() for part in absent_ranks(parts))])


def launches(parts: Iterable[Part]) -> list[list[Part]]:
    """Group the parts that ran together. Of those with one name, a rank's nth is in the nth."""
    found: dict[Hashable, list[Part]] = defaultdict(list)
    earlier: Counter[Hashable] = Counter()
    for part in sorted(parts, key=lambda part: part.started or math.inf):
        found[part.launch, part.rank.world_size, earlier[part.launch, part.rank]].append(part)
        earlier[part.launch, part.rank] += 1
    return [sorted(launch, key=lambda part: part.rank) for launch in found.values()]


def _interleaved(parts: Sequence[Part]) -> list[tuple[Part, Row]]:
    """The rows by the time of their last meeting, then by the rows since it, and then by rank."""
    timed = []
    for part, times in zip(parts, _logical_times(parts), strict=True):
        for row in part.rows:
            when = (times[row.moment[0]], row.moment[1]) if row.moment else (math.inf, 0)
            timed.append((when, part, row))
    return [(part, row) for _, part, row in sorted(timed, key=lambda entry: entry[0])]


def _logical_times(parts: Sequence[Part]) -> list[list[int]]:
    """For each part, its time after 0, 1, 2 and more meetings.

    A meeting's time is one more than the latest time of those who attend it.
    """
    agendas = [_agenda(part) for part in parts]
    expected = Counter(itertools.chain.from_iterable(map(_agenda, parts)))
    times = [[0] for _ in parts]
    running = list(range(len(parts)))
    waiting: dict[Hashable, list[int]] = defaultdict(list)
    held: dict[Hashable, int] = {}  # The time of each meeting that some have left before all came.
    while running or waiting:
        if running:
            index = running.pop()
            if (meeting := next(agendas[index], None)) is None:
                continue
            waiting[meeting].append(index)
            if len(waiting[meeting]) < expected[meeting]:
                continue
        else:  # Calls that do not block, such as `isend`, may come in another order on each rank.
            meeting = next(iter(waiting))
        present = waiting.pop(meeting)
        expected[meeting] -= len(present)
        time = max(held.get(meeting, 0), *(times[index][-1] + 1 for index in present))
        if expected[meeting]:
            held[meeting] = time
        for index in present:
            times[index].append(time)
        running += present
    return times


def _agenda(part: Part) -> Iterator[Hashable]:
    """A name for each of a rank's meetings, which is the same on every rank that attends it."""
    lives: Counter[str] = Counter()  # A group that is destroyed and made again counts from 0.
    for group, first, length in part.meetings:
        lives[group] += first == 0
        for number in range(first, first + length):
            yield group, lives[group], number


def in_words(parts: Iterable[Part]) -> str:
    """The ranks of `parts` in short, such as "0-3,6"."""
    numbers = sorted({part.rank.number for part in parts})
    groups = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{x[0]}-{x[-1]}" if len(x) > 1 else str(x[0]) for x in spans)
