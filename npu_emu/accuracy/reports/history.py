"""What a report knows of a run besides its rows."""

from collections.abc import Mapping
from typing import NamedTuple


class UsedSettings(NamedTuple):
    """Settings under which operators ran.

    Attributes:
        chip: The chip's name.
        values: Every setting, as text, by name.
        changed: The names of those that differ from the defaults.
        step: The step in which they were first used.
    """

    chip: str
    values: Mapping[str, str]
    changed: tuple[str, ...]
    step: int = 0


class Scale(NamedTuple):
    """A loss scaler over `steps` training steps from `step` on.

    Attributes:
        scale: The least scale in those steps.
        skipped: How many of them the scaler skipped.
        scaler: Which scaler it is, counted from 0.
    """

    step: int
    steps: int
    scale: float
    skipped: int
    scaler: int = 0
    rank: int | None = None


class Headroom(NamedTuple):
    """The least headroom, in bits, in `steps` training steps from `step` on, and its node."""

    step: int
    steps: int
    bits: float
    name: str
    rank: int | None = None
