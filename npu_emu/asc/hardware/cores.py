"""The running core: its memories, registers and pipes, and the order between those.

Instructions run in the order of the program. On a device each pipe runs by itself, so every pipe
has a vector clock of what it has waited for. A conflict with anything later than that is a race.
"""

import contextlib
import contextvars
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npu_emu.asc import faults
from npu_emu.asc.faults import KernelFault, KernelWarning, PortabilityWarning
from npu_emu.asc.hardware.memory import Memory, Places, Touch
from npu_emu.state.store import current_context
from precision.chips.memories import Buffer, core_design

PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
# For each pipe, the number of its latest instruction that is known to be done.
Clock = dict[str, int]
Line = tuple[str, int]

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class Instruction(NamedTuple):
    """Ours: one instruction, as `trace` lists it. They are numbered from 1, across all cores."""

    number: int
    core: int
    pipe: str
    name: str
    line: Line
    after: Clock  # What its pipe had waited for.


@dataclasses.dataclass
class Trace:
    """Ours: the instructions of a launch, and the pairs of them that race."""

    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    races: list[tuple[Instruction, Instruction]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Launch:
    """What the cores of one launch share."""

    count: int
    auto_sync: bool = True
    insert_sync: bool = False
    vectors_per_cube: int = 1
    is_mixed: bool = False
    expects_matmul: bool = True
    cores: Sequence[tuple[int, str | None]] = ((0, None),)  # Each one's index and kind.
    trace: Trace = dataclasses.field(default_factory=Trace)
    reported: set[object] = dataclasses.field(default_factory=set)
    workspace: Any = None


@dataclasses.dataclass
class Registers:
    """A core's control state, as it is when a kernel starts."""

    mask: int = 2**128 - 1  # A bit for each lane, or in counter mode a count.
    counts: bool = False
    atomic: str | None = None
    atomic_type: Any = None
    pad_value: Any = None
    scale_word: int | None = None
    scale_words: Any = None
    matrices: tuple[int, int, int] = (1, 0, 0)
    unit_flag: bool = False  # Whether the latest product had it.
    hf32: bool = False
    hf32_ties_away: bool = False
    saturates: bool | None = None  # None follows the settings.


def calling_line() -> Line:
    """The kernel's line that is running."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def unportable(problem: str, line: Line | None = None) -> None:
    """Warn of what real pyasc would refuse, once for each line of a launch."""
    line, core = line or calling_line(), _current.get()
    if core is None or (problem, line) not in core.launch.reported:
        warnings.warn_explicit(problem, PortabilityWarning, *line)
    if core:
        core.launch.reported.add((problem, line))


class Core:
    """One core, for one launch. `kind` is "vector", "cube", or None for one with every memory."""

    def __init__(self, launch: Launch, index: int, kind: str | None) -> None:
        self.launch, self.index, self.kind = launch, index, kind
        self.context, self.mode = current_context(), faults.mode.get()
        self.design = core_design(self.context.settings.hardware)
        self.registers = Registers()
        self.inserts_sync, self.has_matmul = launch.insert_sync, False
        self.pipe: Any = None  # Its TPipe.
        self.flags: dict[tuple[str, int], tuple[Clock, Line]] = {}
        self.automatic: dict[object, Any] = {}  # Each LocalTensorAuto's place.
        self.unrolled: list[int] = []  # The turn of each static loop that is running.
        self.used = dict.fromkeys(Buffer, 0)
        self._memories: dict[Buffer, Memory] = {}
        self._reads: list[tuple[Instruction, Memory, Places]] = []
        self._first = len(launch.trace.instructions) + 1
        self._issued = dict.fromkeys(PIPES, 0)
        self._clocks = {pipe: dict(self._issued) for pipe in PIPES}

    def memory(self, position: Any) -> Memory:
        """The memory behind a position."""
        buffer = self.design.buffer(position.name) if position.name != "MAX" else Buffer.GM
        if not self.design.sizes.get(buffer):
            problem = f"{position.name} is no local memory on {self.context.settings.chip}"
            raise self.fault("illegal path", problem)
        if buffer not in self._memories:
            self._memories[buffer] = Memory.local(buffer, self.design.sizes[buffer])
        return self._memories[buffer]

    def runs(self, name: str, buffer: Buffer) -> bool:
        """Whether this core has the memory that an instruction works on. If not, it skips it."""
        needed = "vector" if buffer is Buffer.UB else "cube"
        if self.kind in (None, needed) or not self.design.is_split:
            return True
        if self.launch.is_mixed:  # Both kinds of core run the same code.
            return False
        problem = f"{name} does nothing on a {self.kind} core. The kernel_type needs {needed} cores"
        raise self.fault("illegal path", problem, str(buffer))

    def issue(self, name: str, pipe: str) -> Instruction:
        """Put an instruction on a pipe."""
        if pipe == "S" or (pipe == "V" and self.launch.auto_sync):
            self.barrier(pipe)
        listed = self.launch.trace.instructions
        self._issued[pipe] = number = len(listed) + 1
        listed.append(
            Instruction(number, self.index, pipe, name, calling_line(), self._clocks[pipe])
        )
        return listed[-1]

    def signal(self, pipe: str) -> Clock:
        """What is done once all that has been put on a pipe is."""
        return self._clocks[pipe] | {pipe: self._issued[pipe]}

    def wait(self, pipe: str, done: Clock) -> None:
        """Hold a pipe until some work is done. The scalar unit issues all, and so holds all."""
        for held in PIPES if pipe == "S" else (pipe,):
            clock = self._clocks[held]
            self._clocks[held] = {other: max(n, done.get(other, 0)) for other, n in clock.items()}

    def barrier(self, pipe: str | None) -> None:
        """Finish a pipe's work before its next, or with None every pipe's."""
        if pipe is None:
            self.wait("S", self._issued)
        else:
            self._clocks[pipe] = self.signal(pipe)

    def touch(
        self, instruction: Instruction, memory: Memory, cells: Places, touch: Touch, buffer: str
    ) -> None:
        """Look for races, and remember the access."""
        if self.mode == "off":
            return
        if self._reads and self._reads[0][0] is not instruction:
            self._note_reads()
        # The latest comes first, as a wait for it is also one for all that it has waited for.
        covered: list[Clock] = []
        for number, other in sorted(memory.conflicts(cells, touch, self._first), reverse=True):
            earlier = self.launch.trace.instructions[number - 1]
            if number >= self._first and any(number <= done[earlier.pipe] for done in covered):
                continue
            if advice := self._unordered(earlier, instruction):
                covered.append(earlier.after)
                self.launch.trace.races.append((earlier, instruction))
                who = f"on {earlier.pipe}" if number >= self._first else f"of core {earlier.core}"
                self.warn(
                    "race",
                    f"{instruction.name} on {instruction.pipe} {touch} what {earlier.name} {who} "
                    f"{other} at {earlier.line[0]}:{earlier.line[1]}. {advice}",
                    buffer,
                )
        if touch is Touch.READ:
            self._reads.append((instruction, memory, cells))
        else:
            memory.note(cells, touch, instruction.pipe, instruction.number)

    def _note_reads(self) -> None:
        """Reads are noted late, or one in place would hide earlier readers from its own write."""
        for instruction, memory, cells in self._reads:
            memory.note(cells, Touch.READ, instruction.pipe, instruction.number)
        self._reads.clear()

    def _unordered(self, earlier: Instruction, later: Instruction) -> str | None:
        """What would order two instructions, unless something does."""
        if earlier.number < self._first:
            return "Nothing orders two cores"
        is_done = earlier.number <= self._clocks[later.pipe][earlier.pipe]
        if is_done or earlier is later or self.inserts_sync:
            return None
        if self.launch.auto_sync and self.kind != "cube" and "S" in (earlier.pipe, later.pipe):
            # The compiler adds this flag.
            self.wait(later.pipe, earlier.after | {earlier.pipe: earlier.number})
            return None
        if earlier.pipe == later.pipe:
            return f"They need pipe_barrier(PIPE_{later.pipe}) between them"
        return f"They need the flag {earlier.pipe}_{later.pipe}, or a queue, between them"

    def _described(self, kind: str, problem: str, buffer: str, line: Line) -> tuple[Any, ...]:
        core = f"{f'{self.kind} ' * self.launch.is_mixed}core {self.index}"
        where = ", ".join(filter(None, (source := f"{line[0]}:{line[1]}", core, buffer)))
        return f"{where}: {kind}: {problem}.", kind, source, self.index, buffer

    def fault(self, kind: str, problem: str, buffer: str = "") -> KernelFault:
        """An error for the running line."""
        return KernelFault(*self._described(kind, problem, buffer, calling_line()))

    def warn(self, kind: str, problem: str, buffer: str = "", line: Line | None = None) -> None:
        """Report a fault after which the kernel can go on, once for each line of a launch."""
        line = line or calling_line()
        key = (
            kind,
            line,
            buffer.partition(" at ")[0],
            problem.rpartition(". ")[2] * (kind == "race"),
        )
        if self.mode == "off" or key in self.launch.reported:
            return
        self.launch.reported.add(key)
        warning = KernelWarning(*self._described(kind, problem, buffer, line))
        if self.mode == "raise":
            raise warning
        warnings.warn_explicit(warning, KernelWarning, *line)

    def checked(self, parameters: Any, *kinds: type) -> Any:
        """A parameter record with Python's numbers, each within its range."""
        if not isinstance(parameters, kinds):
            raise RuntimeError(f"Expected {kinds[0].__name__}, but got {parameters!r}.")
        try:
            return parameters.plain()  # type: ignore[attr-defined]
        except ValueError as error:
            raise self.fault("bad parameter", str(error)) from None

    def require(self, holds: Any, problem: str, buffer: str = "") -> None:
        """Refuse parameters that break one of an instruction's rules."""
        if not holds:
            raise self.fault("bad parameter", problem, buffer)

    def finish(self) -> None:
        """Look for what the kernel has left behind."""
        self._note_reads()
        if self.pipe:
            self.pipe.destroy()
        for (event, number), (_, line) in self.flags.items():
            self.warn("leak", f"nothing waits for the flag {event} {number}", line=line)


_current: contextvars.ContextVar[Core | None] = contextvars.ContextVar("core", default=None)


def is_running() -> bool:
    """Whether the caller is inside a kernel."""
    return _current.get() is not None


def current() -> Core:
    """The core that is running."""
    if (core := _current.get()) is None:
        raise RuntimeError(
            "This works only inside a kernel. Launch one, as in kernel[cores](...), or try it "
            "within `with asc.interactive():`."
        )
    return core


@contextlib.contextmanager
def running(core: Core) -> Iterator[None]:
    """Run a `with` block on a core."""
    token = _current.set(core)
    try:
        yield
        core.finish()
    finally:
        _current.reset(token)
