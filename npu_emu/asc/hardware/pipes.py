"""The order between a core's pipes, and the races that a lack of order allows.

A pipe is a unit that runs its own instructions in order: S (scalar), V (vector), M (Cube), and the
copy engines MTE1 to MTE3 and FIX. Here everything runs in program order, but on a device the pipes
run in parallel. So each pipe has a vector clock of what it has waited for, and an access that
conflicts with any instruction later than that is a race.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from npu_emu.asc.hardware.storage import Access, Memory, Places

PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
# A vector clock: for each pipe, the number of its latest instruction that is known to be done.
Clock = dict[str, int]
Line = tuple[str, int]  # A file and a line number.

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class PipeStep(NamedTuple):
    """One issued instruction, as `asc.trace` lists it. `number` counts from 1, over all cores."""

    number: int
    core: int
    pipe: str
    name: str
    line: Line
    after: Clock  # What this instruction's pipe had waited for when the instruction was issued.


@dataclasses.dataclass
class LaunchTrace:
    """The instructions of a launch, and the pairs of them that race."""

    instructions: list[PipeStep] = dataclasses.field(default_factory=list)
    races: list[tuple[PipeStep, PipeStep]] = dataclasses.field(default_factory=list)


def calling_line() -> Line:
    """The line of the user's kernel that is running: the innermost frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Pipes:
    """One core's pipes. With `inserts_sync`, the compiler synchronises them, so none race."""

    def __init__(
        self, trace: LaunchTrace, core: int, kind: str | None, auto_sync: bool, inserts_sync: bool
    ) -> None:
        self._trace, self._core, self.inserts_sync = trace, core, inserts_sync
        self._auto_sync, self._syncs_scalars = auto_sync, auto_sync and kind != "cube"
        self._first = len(trace.instructions) + 1  # The number of this core's first instruction.
        self._issued = dict.fromkeys(PIPES, 0)
        self._clocks = {pipe: dict(self._issued) for pipe in PIPES}
        self._reads: list[tuple[PipeStep, Memory, Places]] = []

    def issue(self, name: str, pipe: str) -> PipeStep:
        """Put the instruction `name` on `pipe`, and add it to the launch's trace."""
        if pipe == "S" or (pipe == "V" and self._auto_sync):
            self.barrier(pipe)
        listed = self._trace.instructions
        self._issued[pipe] = number = len(listed) + 1
        listed.append(PipeStep(number, self._core, pipe, name, calling_line(), self._clocks[pipe]))
        return listed[-1]

    def signal(self, pipe: str) -> Clock:
        """The vector clock that holds once everything issued so far on `pipe` has finished."""
        return self._clocks[pipe] | {pipe: self._issued[pipe]}

    def wait(self, pipe: str, done: Clock) -> None:
        """Stall `pipe` until the work in `done` ends. A stall of S, the scalar pipe, stalls all."""
        for held in PIPES if pipe == "S" else (pipe,):
            clock = self._clocks[held]
            self._clocks[held] = {other: max(n, done.get(other, 0)) for other, n in clock.items()}

    def barrier(self, pipe: str | None) -> None:
        """Make `pipe`, or with None every pipe, finish its earlier work before it starts more."""
        if pipe is None:
            self.wait("S", self._issued)
        else:
            self._clocks[pipe] = self.signal(pipe)

    def races(self, step: PipeStep, memory: Memory, cells: Places, access: Access) -> Iterator[str]:
        """Yield a message per earlier instruction that races with `step`'s access to `cells`."""
        if self._reads and self._reads[0][0] is not step:
            self.record_reads()
        # Races are checked latest first: waiting for an instruction covers all that it waited for.
        covered: list[Clock] = []
        for number, other in sorted(memory.conflicts(cells, access, self._first), reverse=True):
            earlier = self._trace.instructions[number - 1]
            if number >= self._first and any(number <= done[earlier.pipe] for done in covered):
                continue
            if advice := self._missing_order(earlier, step):
                covered.append(earlier.after)
                self._trace.races.append((earlier, step))
                who = f"on {earlier.pipe}" if number >= self._first else f"of core {earlier.core}"
                yield (
                    f"{step.name} on {step.pipe} {access} what {earlier.name} {who} "
                    f"{other} at {earlier.line[0]}:{earlier.line[1]}. {advice}"
                )

    def record(self, step: PipeStep, memory: Memory, cells: Places, access: Access) -> None:
        """Remember an access, so that later ones can be checked against it."""
        if access is Access.READ:
            self._reads.append((step, memory, cells))
        else:
            memory.record(cells, access, step.pipe, step.number)

    def record_reads(self) -> None:
        """Log queued reads, delayed so that an in-place write is checked against older readers."""
        for step, memory, cells in self._reads:
            memory.record(cells, Access.READ, step.pipe, step.number)
        self._reads.clear()

    def _missing_order(self, earlier: PipeStep, later: PipeStep) -> str | None:
        """Advice on how to order two instructions, or None if they are ordered already."""
        if earlier.number < self._first:
            return "Nothing orders two cores"
        is_done = earlier.number <= self._clocks[later.pipe][earlier.pipe]
        if is_done or earlier is later or self.inserts_sync:
            return None
        if self._syncs_scalars and "S" in (earlier.pipe, later.pipe):
            # With auto_sync, the compiler adds waits between the scalar pipe and other pipes.
            self.wait(later.pipe, earlier.after | {earlier.pipe: earlier.number})
            return None
        if earlier.pipe == later.pipe:
            return f"They need pipe_barrier(PIPE_{later.pipe}) between them"
        return f"They need the flag {earlier.pipe}_{later.pipe}, or a queue, between them"
