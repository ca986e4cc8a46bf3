"""The list of a launch's instructions, and the lines of the kernel that issued them."""

import contextlib
import dataclasses
import os
import sys
from typing import NamedTuple

# A vector clock: for each pipe, the number of its latest instruction that is known to be done.
Clock = dict[str, int]
Line = tuple[str, int]  # A file and a line number.

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class PipeStep(NamedTuple):
    """One issued instruction, as `asc.trace` lists it. Numbers run from 1, across all cores."""

    number: int
    core: int
    pipe: str
    name: str
    line: Line
    after: Clock  # What its pipe had waited for when it was issued.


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
