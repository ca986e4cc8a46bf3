"""Finding, in two runs of a JAX function, the arrays that stand for the same value."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from npu_emu.accuracy.drift.distances import UNRELATED, distance
from npu_emu.transform.tape.tape import Cell, Tap, Tape


class Pair(NamedTuple):
    """A tap of the chip's run, and the other side's array for it, with that array's cell."""

    tap: Tap
    theirs: np.ndarray
    their_cell: Cell


def paired(ours: Tape, theirs: Tape) -> dict[Cell, Pair]:
    """The computed cells of `ours` that have a counterpart in `theirs`, in order.

    Values inside a branch that only one side takes have none.
    """
    pairs: dict[Cell, Pair] = {}
    their_statements = _statements(theirs.taps)
    for key, taps in _statements(ours.taps).items():
        for tap, other in _matched(taps, their_statements.get(key, [])):
            if tap.cell.step and not tap.cell.parts:
                pairs.setdefault(tap.cell, Pair(tap, np.asarray(other.cell.array), other.cell))
    return pairs


def _statements(taps: Sequence[Tap]) -> dict[Hashable, list[Tap]]:
    """Each run of consecutive taps from one line, under a key that the other side shares."""
    seen: collections.Counter[Hashable] = collections.Counter()
    statements: dict[Hashable, list[Tap]] = {}
    for place, run in itertools.groupby(taps, lambda tap: (tap.site, tap.turns)):
        statements[place, seen[place]] = list(run)
        seen[place] += 1
    return statements


def _matched(ours: Sequence[Tap], theirs: Sequence[Tap]) -> Iterable[tuple[Tap, Tap]]:
    """All of a line's values, or only its last if the sides compute it in different steps.

    They do where one chip has a kernel, such as attention's, that the other lacks.
    """
    forms = [[(tap.kind, tap.cell.array.shape) for tap in taps] for taps in (ours, theirs)]
    if forms[0] == forms[1]:
        return zip(ours, theirs, strict=True)
    if not theirs:
        return []
    ends = (np.asarray(taps[-1].cell.array) for taps in (ours, theirs))
    return [(ours[-1], theirs[-1])] if distance(*ends).error < UNRELATED / 2 else []
