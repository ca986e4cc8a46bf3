"""Walking one process's steps in both runs, to measure each gap and find where the runs part."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npu_emu.accuracy.against import traces
from npu_emu.accuracy.against.record import Cause, StepDistance
from npu_emu.accuracy.against.sketches import Gap, last_place
from npu_emu.accuracy.against.traces import Entry, Role, Site, Step, Summary

# An error is a jump if it is this many times any in its step so far or in the step before,
_JUMP = 30
# and more than one module's rounding gives: this error, and this many last places of the format.
_LEAST_JUMP, _LEAST_PLACES = 0.02, 8
# Rounding can switch a ReLU or the sign of Adam's update, so gradients and updates get more room.
_LEAST_JUMP_OF_TRAINING = 0.25
_PARAMETERS = (Role.GRADIENT, Role.WEIGHT, Role.UPDATED)


class Difference(NamedTuple):
    """A place at which the runs differ, before it is put in words.

    Attributes:
        position: Its place in the order of the step's tensors.
        ours: The chip's tensor, and `theirs` the reference's, where there are such.
        before: The largest error before it.
    """

    cause: Cause
    step: int
    position: float = math.inf
    ours: Entry | None = None
    theirs: Entry | None = None
    error: float | None = None
    before: float = 0.0


class Measured(NamedTuple):
    """One step's distances: as a whole, and of each site's outputs and gradients."""

    whole: StepDistance
    outputs: dict[Site, float]
    gradients: dict[str, float]


class _Pair(NamedTuple):
    position: int
    ours: Entry
    theirs: Entry
    gap: Gap


@dataclasses.dataclass
class Walk:
    """The comparison of one process's two traces, which `measure` is given step by step."""

    first: Difference | None = None
    sudden: Difference | None = None
    unpaired_nodes: int = 0
    _before: float = 0.0  # The largest error of the step before.

    def measure(self, ours: Step, theirs: Step) -> Measured:
        """Compare the next step, and note the first differences."""
        ours, theirs = _unscaled(ours), _unscaled(theirs)
        by_key = {entry.key: entry for entry in theirs.entries}
        pairs = [
            _Pair(position, entry, other, Gap.between(entry.sketch, other.sketch))
            for position, entry in enumerate(ours.entries)
            if (other := by_key.get(entry.key))
        ]
        if ours.summary.is_detailed and theirs.summary.is_detailed:
            nodes = sum(x.site.is_node for x in (*ours.entries, *theirs.entries))
            self.unpaired_nodes += nodes - 2 * sum(x.ours.site.is_node for x in pairs)
        if not self.sudden:
            found = [*self._in_values(pairs, ours, theirs), *_in_structure(ours, theirs)]
            found = _as_scaler_sees(found, ours.summary, theirs.summary)
            found.sort(key=lambda x: x.position)
            self.first = self.first or next(iter(found), None)
            self.sudden = next((x for x in found if x.cause is not Cause.ROUNDING), None)
        return _measured(pairs, ours.summary, theirs.summary)

    def _in_values(self, pairs: list[_Pair], ours: Step, theirs: Step) -> Iterator[Difference]:
        totals = {role: _together(x for x in pairs if x.ours.role is role) for role in _PARAMETERS}
        has_differed, largest = self.first is not None, 0.0
        for position, mine, other, gap in pairs:
            if not gap.distance:
                continue
            # A gradient that should be 0 is all noise, so parameters are judged as parts of all.
            error = (
                gap._replace(norm=totals[mine.role].norm) if mine.role in totals else gap
            ).error
            before = max(largest, self._before)
            cause = _cause(mine, other, error, before, has_differed, ours.summary)
            yield Difference(cause, ours.summary.step, position, mine, other, gap.error, before)
            has_differed, largest = True, max(largest, error if math.isfinite(error) else 0)
        self._before = largest
        if ours.summary.digest != theirs.summary.digest and _are_finished(ours, theirs):
            yield Difference(Cause.ROUNDING, ours.summary.step)  # In a tensor that was not kept.


def _cause(
    ours: Entry, theirs: Entry, error: float, before: float, has_differed: bool, summary: Summary
) -> Cause:
    """Why two tensors differ by `error`, if `before` is the largest error that preceded them."""
    mine, other, role = ours.sketch, theirs.sketch, ours.role
    if role is Role.INPUT and not has_differed:
        return Cause.INPUT
    if mine.shape != other.shape:
        return Cause.SHAPES
    if mine.places != other.places:
        return Cause.OVERFLOW
    if mine.history is not None and role is Role.INPUT:
        is_next_token = mine.history == other.history and summary.loss is None
        return Cause.TOKEN if is_next_token else Cause.INPUT
    if mine.history is not None:
        return Cause.TOKEN
    is_training = role in (Role.GRADIENT, Role.UPDATED) or ours.site.backward
    least = max(_LEAST_JUMP, _LEAST_PLACES * max(last_place(mine), last_place(other)))
    if error <= max(_LEAST_JUMP_OF_TRAINING if is_training else least, _JUMP * before):
        return Cause.ROUNDING
    if ours.saturated or theirs.saturated:
        return Cause.OVERFLOW
    return {Role.INPUT: Cause.INPUT, Role.WEIGHT: Cause.WEIGHTS}.get(role, Cause.JUMP)


def _in_structure(ours: Step, theirs: Step) -> Iterator[Difference]:
    """The differences that tensors without a partner show."""
    step, both = ours.summary.step, (ours.summary, theirs.summary)
    are_finished = _are_finished(ours, theirs)
    if all(x.is_detailed for x in both):
        # Which operators a call takes depends on the chip, so nodes say nothing of control flow.
        calls = (
            [x for x in enumerate(side.entries[: _kept(side)]) if not x[1].site.is_node]
            for side in (ours, theirs)
        )
        for (position, mine), (_, other) in itertools.zip_longest(*calls, fillvalue=(None, None)):
            if mine and other and mine.key == other.key:
                continue
            if (mine and other) or (are_finished and not any(x.is_cut for x in both)):
                place = len(ours.entries) if position is None else position
                yield Difference(Cause.CONTROL_FLOW, step, place - 0.5, mine, other)
            break
    if ours.summary.flow != theirs.summary.flow and are_finished:
        yield Difference(Cause.CONTROL_FLOW, step)
    if not are_finished or all(x.is_detailed and not x.is_cut for x in both):
        return
    # Such a step has tensors that were kept only for their Inf or NaN.
    for side, other_side in ((ours, theirs), (theirs, ours)):
        partners = {x.key for x in other_side.entries}
        for place, entry in enumerate(side.entries):
            if entry.sketch.specials and entry.key not in partners:
                mine, other = (entry, None) if side is ours else (None, entry)
                yield Difference(Cause.OVERFLOW, step, place - 0.5, mine, other, math.inf)
                break


def _are_finished(*steps: Step) -> bool:
    return not any(x.summary.is_unfinished for x in steps)


def _kept(step: Step) -> int | None:
    """How many of a detailed step's entries were kept whatever their values."""
    return traces.MOST_ENTRIES if step.summary.is_cut else None


def _as_scaler_sees(found: list[Difference], ours: Summary, theirs: Summary) -> list[Difference]:
    """`found`, with a skipped step in place of the differences that a loss scaler deals with."""
    if not (ours.skipped or theirs.skipped):
        return found

    def is_discarded(x: Difference) -> bool:
        entry = x.ours or x.theirs
        if entry is None:
            return x.cause is Cause.CONTROL_FLOW
        return entry.role in (Role.GRADIENT, Role.UPDATED) or entry.site.backward

    kept = [x for x in found if not is_discarded(x)]
    if ours.skipped == theirs.skipped:
        return kept
    overflows = (x for x in found if is_discarded(x) and x.cause is Cause.OVERFLOW)
    skip = min(overflows, key=lambda x: x.position, default=Difference(Cause.OVERFLOW, ours.step))
    return [skip._replace(cause=Cause.SKIPPED_STEP), *kept]


def _unscaled(step: Step) -> Step:
    """`step`, with its loss and gradients divided by the loss scale."""
    if (scale := step.summary.scale) in (0, 1):
        return step
    entries = [
        x._replace(sketch=x.sketch.divided(scale)) if x.role in (Role.LOSS, Role.GRADIENT) else x
        for x in step.entries
    ]
    return Step(step.summary, entries)


def _together(pairs: Iterable[_Pair]) -> Gap:
    return functools.reduce(Gap.plus, (x.gap for x in pairs), Gap())


def _measured(pairs: list[_Pair], ours: Summary, theirs: Summary) -> Measured:
    by_role: dict[Role, list[_Pair]] = collections.defaultdict(list)
    for pair in pairs:
        by_role[pair.ours.role].append(pair)
    is_detailed = ours.is_detailed and theirs.is_detailed
    outputs: dict[Site, Gap] = collections.defaultdict(Gap)
    for _, entry, _, gap in by_role[Role.OUTPUT]:
        outputs[entry.site] = outputs[entry.site].plus(gap)
    gradients: dict[str, Gap] = collections.defaultdict(Gap)
    for _, entry, _, gap in by_role[Role.GRADIENT] if is_detailed else ():
        paths = itertools.accumulate(entry.site.name.split("."), "{}.{}".format)
        for name in {*paths, entry.site.root} - {""}:
            gradients[name] = gradients[name].plus(gap)

    def error_of(chosen: list[_Pair]) -> float | None:
        return _together(chosen).error if chosen else None

    def loss_of(x: Summary) -> float | None:
        return None if x.loss is None or x.hides_loss else x.loss / (x.scale or 1)

    outermost = [x for x in by_role[Role.OUTPUT] if not (x.ours.site.root or x.ours.site.is_node)]
    model = [x for x in outermost if x.ours.site.name == outermost[0].ours.site.name]
    whole = StepDistance(
        ours.step,
        loss_of(ours),
        loss_of(theirs),
        error_of(model or by_role[Role.OUTPUT][-1:]),
        error_of(by_role[Role.GRADIENT]) if is_detailed else None,
        error_of(by_role[Role.UPDATED]) if is_detailed else None,
        ours.skipped,
        theirs.skipped,
    )
    return Measured(
        whole,
        {site: gap.error for site, gap in outputs.items()},
        {name: gap.error for name, gap in gradients.items()},
    )
