"""The file in which a process leaves the sketches of its steps, and what bounds its size."""

import dataclasses
import enum
import itertools
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from npu_emu.accuracy.against.sketches import Sketch

DETAILED_BYTES = 256 << 20  # Once a trace is this large, no further step is kept in detail.
MOST_BYTES = 512 << 20  # Once it is this large, no further step is kept at all.
MOST_ENTRIES = 8192  # In one step.
_FIRST_STEPS, _PER_DOUBLING = 32, 8


def is_detailed(step: int) -> bool:
    """Whether every module is kept for `step`: the first 32, and then 8 in each doubling."""
    return step < _FIRST_STEPS or step % (2 ** (step.bit_length() - 1) // _PER_DOUBLING) == 0


class Role(enum.Enum):
    """What a tensor is to its module or node."""

    INPUT = enum.auto()
    OUTPUT = enum.auto()
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    WEIGHT = enum.auto()  # As it was first seen.
    UPDATED = enum.auto()  # A weight after an optimiser's step.


class Site(NamedTuple):
    """A module, or a node, which is one of `ne`'s operators.

    Attributes:
        kind: The module's class, or the node's type of operator.
        root: For a module within another, the name of the outermost.
    """

    name: str
    kind: str = ""
    source: str = ""
    root: str = ""
    is_node: bool = False
    backward: bool = False


class Entry(NamedTuple):
    """One tensor of a step.

    Attributes:
        part: Which of the site's arguments, results or parameters it is.
        call: How often the step had had that tensor before.
        saturated: The site, this one or one within it, that saturated a value while this one ran.
    """

    role: Role
    site: Site
    part: str
    call: int
    sketch: Sketch
    saturated: Site | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """What pairs it with the other run's entry."""
        return self.role, self.site._replace(source=""), self.part, self.call


@dataclasses.dataclass
class Summary:
    """What is known of a whole step. A trace may have several for a step, of which the last holds.

    Attributes:
        digest: A hash of every tensor's bits, kept or not. `flow` is one of their names and shapes.
        scale: The loss scale. `loss` is the sum of what `backward` was called on, with that scale.
        is_cut: Whether the step had more tensors than were kept.
        is_unfinished: Whether the run failed in or after this step. The reader sets it.
        is_last: Whether the trace is full, so that later steps are missing.
        hides_modules: Whether modules ran where they cannot be watched.
    """

    step: int
    chip: str
    is_detailed: bool
    digest: int = 0
    flow: int = 0
    loss: float | None = None
    scale: float = 1.0
    skipped: bool = False
    is_cut: bool = False
    is_unfinished: bool = False
    is_last: bool = False
    hides_modules: bool = False

    @property
    def hides_loss(self) -> bool:
        """Whether the scaled loss is Inf, so that the loss itself may well be finite."""
        return self.scale > 1 and math.isinf(self.loss or 0)


class Step(NamedTuple):
    """A step as it is read from a trace."""

    summary: Summary
    entries: list[Entry]


def steps_in(path: Path) -> Iterator[Step]:
    """The steps of a trace, in which each begins with a summary. A killed writer's last is cut."""
    for _, group in itertools.groupby(_numbered(path), lambda pair: pair[0]):
        records = [record for _, record in group]
        summaries = [x for x in records if isinstance(x, Summary)]
        yield Step(summaries[-1], [x for x in records if isinstance(x, Entry)])


def _numbered(path: Path) -> Iterator[tuple[int, Summary | Entry]]:
    step = 0
    with path.open("rb") as file:
        while True:
            try:
                record = pickle.load(file)  # The run's own file, in a folder closed to others.
            except (EOFError, pickle.UnpicklingError):
                return
            step = record.step if isinstance(record, Summary) else step
            yield step, record
