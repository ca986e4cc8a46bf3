"""From the traces of two runs, with all their processes, to one `RunComparison`."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_emu.accuracy.against import traces, words
from npu_emu.accuracy.against.partings import Measured, Walk
from npu_emu.accuracy.against.record import (
    Cause,
    ModuleDistance,
    Parting,
    RunComparison,
    StepDistance,
)
from npu_emu.accuracy.against.traces import Role, Site, Step

_EVERY_STEP = 256  # The record has this many steps, and then only the detailed ones and the last.
_UNTIL_FULL = "Later steps were not compared: a run's trace had reached its limit of size."


class Run(NamedTuple):
    """A run on `chip`, whose traces are in `folder`. `failure` says how it failed, if it did."""

    chip: str
    folder: Path
    failure: str = ""


class _Process:
    """The comparison of the process whose trace has the file name `name` in both runs."""

    def __init__(self, name: str, ours: Run, theirs: Run) -> None:
        rank = re.match(r"rank(\d+)\.", name)
        self.rank = int(rank[1]) if rank else None
        self.walk, self.steps, self.notes = Walk(), dict[int, Measured](), dict[str, None]()
        self.chip, self.count, self._both_overflowed = ours.chip, 0, False
        self.longer: Run | None = None  # The run that goes on after the other has ended.
        sides = (_steps(run, name) for run in (ours, theirs))
        for mine, other in itertools.zip_longest(*sides):
            if not (mine and other):
                self.longer = ours if mine else theirs
                break
            self._add(mine, other)
            if mine.summary.is_last or other.summary.is_last:
                self.notes[_UNTIL_FULL] = None
                break

    def _add(self, ours: Step, theirs: Step) -> None:
        partings = [x.step for x in (self.walk.first, self.walk.sudden) if x]
        last = self.count - 1
        if last >= _EVERY_STEP and not traces.is_detailed(last) and last not in partings:
            del self.steps[last]
        self.steps[self.count] = self.walk.measure(ours, theirs)
        self.count += 1
        self.chip = ours.summary.chip
        self.notes |= dict.fromkeys(_notes_on(ours))
        if not self._both_overflowed and (note := _overflow_of_both(ours, theirs)):
            self.notes[note], self._both_overflowed = None, True


def _steps(run: Run, name: str) -> Iterator[Step]:
    path = run.folder / name
    steps = traces.steps_in(path) if path.exists() else ()
    for step, following in itertools.pairwise(itertools.chain(steps, [None])):
        assert step
        step.summary.is_unfinished = bool(run.failure) and not following
        yield step


def _overflow_of_both(ours: Step, theirs: Step) -> str:
    """A sentence on where Inf or NaN first shows on both sides, if neither loss is finite."""
    if any(math.isfinite(x.summary.loss or 0) for x in (ours, theirs)):
        return ""
    shared = {x.key for x in theirs.entries if x.role is Role.OUTPUT and x.sketch.specials}
    site = next((x.site for x in ours.entries if x.sketch.specials and x.key in shared), None)
    where = f", first in the output of {site.name}" if site else " in the loss"
    chips = f"{ours.summary.chip} and {theirs.summary.chip}"
    return f"At step {ours.summary.step}, {chips} both have Inf or NaN{where}."


def _notes_on(step: Step) -> Iterator[str]:
    summary = step.summary
    if any(x.site.is_node for x in step.entries):
        yield (
            "With no torch module to watch, operators are compared. A step ends at an "
            "optimiser's or a scaler's update, or else when a named node runs again."
        )
    if summary.hides_modules:
        yield "Modules within torch.compile or torch.func are compared only through their callers."
    if summary.is_cut:
        yield f"Beyond {traces.MOST_ENTRIES:,} tensors in a step, only hashes are compared."
    if not summary.is_detailed:
        yield "In later steps, most modules are only hashed, and checked for Inf and NaN."
    if any(x.role is Role.UPDATED and x.sketch.specials for x in step.entries):
        yield f"An update on {summary.chip} leaves Inf or NaN in the weights."
    if summary.hides_loss:
        yield f"Where the scaled loss on {summary.chip} is Inf, the loss itself is not shown."
    elif not math.isfinite(summary.loss or 0) and not summary.skipped:
        yield f"The loss on {summary.chip} is Inf or NaN in at least one step."


def compare(ours: Run, theirs: Run, notes: Sequence[str] = ()) -> RunComparison:
    """Compare the chip's run, `ours`, with the reference's. `notes` are added to the record's."""
    files = sorted({path.name for run in (ours, theirs) for path in run.folder.glob("*.trace")})
    processes = [_Process(name, ours, theirs) for name in files]
    chip = next((x.chip for x in processes if x.count), ours.chip)
    names = words.Names(chip, f"the reference {chip}" if chip == theirs.chip else theirs.chip)
    count = max((x.count for x in processes), default=0)
    numbers = sorted({number for x in processes for number in x.steps})
    measured = [[x.steps[n] for x in processes if n in x.steps] for n in numbers]
    steps = tuple(_merged([x.whole for x in group]) for group in measured)

    notes = [*dict.fromkeys(note for x in processes for note in x.notes), *notes]
    if unpaired := sum(x.walk.unpaired_nodes for x in processes):
        notes.append(f"{unpaired:,} operands and results were left out: only one run has the node.")
    is_lost = any((run.folder / "unwritten").exists() for run in (ours, theirs))
    if is_lost:
        notes.append("A trace could not be written to its end. Set TMPDIR to a disk with room.")

    first = _earliest(processes, "first", names)
    sudden = _earliest(processes, "sudden", names)
    ending = _failure(ours, theirs, names, count)
    ending = ending or (None if is_lost else _other_length(processes, ours, names))
    if ending and sudden:
        notes.insert(0, ending.text)
    sudden = sudden or ending
    headline = words.headline(names, count, steps, first, sudden)
    modules = tuple(_modules(measured))
    return RunComparison(chip, theirs.chip, headline, steps, modules, first, sudden, tuple(notes))


def _earliest(processes: Sequence[_Process], which: str, names: words.Names) -> Parting | None:
    """The earliest of the processes' "first" or "sudden" differences, as `which` says."""
    found = [(difference, x) for x in processes if (difference := getattr(x.walk, which))]
    if not found:
        return None
    difference, process = min(found, key=lambda pair: (pair[0].step, pair[0].position))
    return words.parting_of(difference, names, process.steps[difference.step].whole, process.rank)


def _failure(ours: Run, theirs: Run, names: words.Names, count: int) -> Parting | None:
    runs = zip(names, (ours, theirs), strict=True)
    texts = [f"The run on {name} failed: {run.failure}" for name, run in runs if run.failure]
    return Parting(Cause.FAILURE, max(count - 1, 0), "", " ".join(texts)) if texts else None


def _other_length(processes: Sequence[_Process], ours: Run, names: words.Names) -> Parting | None:
    uneven = min((x for x in processes if x.longer), key=lambda x: x.count, default=None)
    if uneven is None:
        return None
    longer, shorter = names if uneven.longer is ours else names[::-1]
    text = f"The run on {shorter} ends before step {uneven.count}, and that on {longer} goes on."
    advice = "Look for an early stop, a limit of time, or a checkpoint that one run resumed from."
    return Parting(Cause.CONTROL_FLOW, uneven.count, "", text, advice, rank=uneven.rank)


def _largest(errors: Iterable[float | None]) -> float | None:
    return max((x for x in errors if x is not None), default=None)


def _mean(losses: Iterable[float | None]) -> float | None:
    given = [x for x in losses if x is not None]
    return sum(given) / len(given) if given else None


def _merged(steps: Sequence[StepDistance]) -> StepDistance:
    """One step of all processes."""
    return StepDistance(
        steps[0].step,
        _mean(x.loss for x in steps),
        _mean(x.reference_loss for x in steps),
        _largest(x.output_error for x in steps),
        _largest(x.gradient_error for x in steps),
        _largest(x.weight_error for x in steps),
        any(x.skipped for x in steps),
        any(x.reference_skipped for x in steps),
    )


def _modules(measured: Sequence[Sequence[Measured]]) -> Iterator[ModuleDistance]:
    """Each site's errors by step. `measured` has, for each step, what each process measured."""
    sites: dict[str, Site] = {}
    outputs: list[dict[str, float]] = []
    for group in measured:
        outputs.append(errors := dict[str, float]())
        for site, error in (item for x in group for item in x.outputs.items()):
            sites.setdefault(site.name, site)
            errors[site.name] = max(error, errors.get(site.name, 0.0))
    for name in (name for group in measured for x in group for name in x.gradients):
        sites.setdefault(name, Site(name))
    for name, site in sites.items():
        gradients = (_largest(x.gradients.get(name) for x in group) for group in measured)
        by_step = tuple(errors.get(name) for errors in outputs)
        yield ModuleDistance(name, site.kind, site.source, by_step, tuple(gradients))
