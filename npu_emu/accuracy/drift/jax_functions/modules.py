"""The errors of each named scope of a JAX function, and of each operator that is in none."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from npu_emu.accuracy.drift.distances import Distance, are_related, distance, furthest, pooled
from npu_emu.accuracy.drift.jax_functions.pairing import Pair, paired
from npu_emu.accuracy.drift.results import ModuleDrift
from npu_emu.transform.tape.tape import Cell, Tap, Tape, Turn, replayed

# Equinox names a scope after its class, so only its operators' names tell two layers apart.
_CLASS_SCOPES = "eqx."


class _Visit(NamedTuple):
    """A module's work in one pass, and in one turn of each loop around it."""

    name: str
    backward: bool
    turns: tuple[Turn, ...]


@dataclasses.dataclass
class _Module:
    """What is known of a module. The distances are those of its visits, forward then backward."""

    source: str = ""
    kind: str = ""
    calls: int = 0
    is_innermost: bool = True
    so_far: tuple[list[Distance], list[Distance]] = dataclasses.field(
        default_factory=lambda: ([], [])
    )
    own: tuple[list[Distance], list[Distance]] = dataclasses.field(default_factory=lambda: ([], []))

    def as_drift(self, name: str) -> ModuleDrift:
        error, gradient_error = map(furthest, self.so_far)
        own, gradient_own = map(furthest, self.own)
        has_gradients = bool(self.so_far[True])
        return ModuleDrift(
            name=name,
            error=error.error,
            own=own.error,
            gradient_error=gradient_error.error if has_gradients else None,
            gradient_own=gradient_own.error if has_gradients else None,
            is_innermost=self.is_innermost,
            kind=self.kind,
            source=self.source,
            calls=max(self.calls, 1),
            note=error.note
            or own.note
            or (gradient_own.note and f"gradients: {gradient_own.note}"),
        )


def module_drifts(ours: Tape, theirs: Tape, is_float64: bool) -> list[ModuleDrift]:
    """Compare two runs of a function. The modules come in the order in which they finish.

    If `theirs` `is_float64`, the chip could take its values only rounded, and each module would be
    charged for that. So it is given the chip's values instead, unless the runs are unrelated.
    """
    pairs = paired(ours, theirs)
    paths = {cell: _path(pair.tap) for cell, pair in pairs.items()}
    modules, readers = _modules(pairs, paths), _readers(ours, pairs)
    whole: dict[_Visit, dict[Cell, None]] = collections.defaultdict(dict)  # Ordered sets.
    direct: dict[_Visit, dict[Cell, None]] = collections.defaultdict(dict)  # Less the children.
    for cell, path in paths.items():
        for visit in path:
            whole[visit][cell] = None
        if path:
            direct[path[-1]][cell] = None

    def leaving(visit: _Visit, cells: Mapping[Cell, None]) -> list[Cell]:
        """The `cells` that are returned, or read by others in their pass. At least the last."""

        def is_outside(reader: Cell | None) -> bool:
            return reader is None or (
                reader not in cells and pairs[reader].tap.site.backward == visit.backward
            )

        return [x for x in cells if any(map(is_outside, readers[x]))] or [list(cells)[-1]]

    for visit, cells in whole.items():
        outputs = leaving(visit, cells)
        so_far = _measured(visit, (x.array for x in outputs), (pairs[x].theirs for x in outputs))
        modules[visit.name].so_far[visit.backward].append(so_far)
    found = ((back, x) for m in modules.values() for back in (False, True) for x in m.so_far[back])
    replays_theirs = is_float64 and are_related(found)
    our_cells = {pair.their_cell: cell for cell, pair in pairs.items()}
    for visit, cells in direct.items():
        outputs = leaving(visit, cells)
        if replays_theirs:
            wanted = [pairs[x].their_cell for x in outputs]
            exact = replayed(wanted, functools.partial(_widened, our_cells, cells))
            own = _measured(visit, (x.array for x in outputs), exact)
        else:
            arrays = replayed(outputs, functools.partial(_given, pairs, cells))
            own = _measured(visit, arrays, (pairs[x].theirs for x in outputs))
        modules[visit.name].own[visit.backward].append(own)
    return [module.as_drift(name) for name, module in modules.items()]


def _measured(visit: _Visit, ours: Iterable[object], theirs: Iterable[object]) -> Distance:
    both = [(np.asarray(x), np.asarray(y)) for x, y in zip(ours, theirs, strict=True)]
    # Gradients are pooled: one that is zero but for rounding has no useful error of its own.
    return pooled(both) if visit.backward else furthest(distance(*pair) for pair in both)


def _widened(our_cells: Mapping[Cell, Cell], inside: Mapping[Cell, None], theirs: Cell) -> object:
    """The chip's array for a cell of the other side, in its dtype. None if it is `inside`."""
    if (cell := our_cells.get(theirs)) is None or cell in inside:
        return None
    return np.asarray(cell.array).astype(theirs.array.dtype)


def _given(pairs: Mapping[Cell, Pair], inside: Mapping[Cell, None], cell: Cell) -> object:
    """The other side's array for a `cell` that is not `inside`, in the chip's dtype. Else None."""
    if cell in inside or cell not in pairs:
        return None
    with np.errstate(over="ignore"):
        return pairs[cell].theirs.astype(cell.array.dtype, copy=False)


def _operator(tap: Tap) -> str | None:
    """The name of the operator that made the tapped array, if that is a module by itself."""
    scopes, step = tap.site.scopes, tap.cell.step
    stands_alone = not scopes or scopes[-1].startswith(_CLASS_SCOPES)
    return step.name if step and stands_alone else None


def _path(tap: Tap) -> list[_Visit]:
    """The visits that the tapped array is computed in, from the outside in."""
    scopes, backward, _ = tap.site
    path = [
        _Visit("/".join(scopes[:n]), backward, tuple(x for x in tap.turns if x.depth < n))
        for n in range(1, len(scopes) + 1)
    ]
    return [*path, _Visit(name, backward, tap.turns)] if (name := _operator(tap)) else path


def _modules(pairs: Mapping[Cell, Pair], paths: Mapping[Cell, list[_Visit]]) -> dict[str, _Module]:
    """The modules on the `paths`, without distances, in the order in which they finish."""
    modules: dict[str, _Module] = {}
    before: list[_Visit] = []
    for cell, path in paths.items():
        tap = pairs[cell].tap
        for visit in reversed(path):
            module = modules.setdefault(visit.name, _Module())
            if visit is not path[-1]:
                module.is_innermost = False
            elif not module.source:
                module.source = tap.site.source
                module.kind = re.sub(r"^.*/|_\d+$", "", _operator(tap) or "")
            if not visit.backward:
                module.calls += visit not in before
                modules[visit.name] = modules.pop(visit.name)
        before = path
    return modules


def _readers(tape: Tape, pairs: Mapping[Cell, Pair]) -> dict[Cell, set[Cell | None]]:
    """For each paired cell, the next paired cells that depend on it, and None if it is returned."""
    readers: dict[Cell, set[Cell | None]] = collections.defaultdict(set)
    for cell in tape.results:
        readers[cell].add(None)
    for step in reversed(tape.steps):
        after = set().union(*({x} if x in pairs else readers[x] for x in step.outputs))
        for cell in step.inputs:
            readers[cell] |= after
    return readers
