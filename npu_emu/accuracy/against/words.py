"""What the terminal says of two runs: each parting as a sentence, and the tables that follow."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_emu.accuracy.against.partings import Difference
from npu_emu.accuracy.against.record import Cause, Parting, RunComparison, StepDistance
from npu_emu.accuracy.against.traces import Entry, Role, Site

_SHOWN_STEPS, _SHOWN_MODULES = 8, 3
_ADVICE = {
    Cause.OVERFLOW: "Keep that module in float32 or bfloat16, or scale its values down. "
    "--report names the operator.",
    Cause.JUMP: "Look at that module's operators with --report and --reference, "
    "or give it to ne.drift.",
    Cause.SKIPPED_STEP: "One skip near the scale's limit is harmless, but the runs differ by an "
    "update from there on. A lower init_scale keeps them in step.",
    Cause.TOKEN: "Rounding can tip a close choice, and all that follows then differs. "
    "To compare further, give both runs the same tokens.",
    Cause.SHAPES: "Look for a shape that depends on values, such as a mask's or a threshold's.",
    Cause.CONTROL_FLOW: "Look for a branch on a value, on the time or on the device's name.",
    Cause.INPUT: "Look for data that depend on the time, on unseeded entropy, on the order of "
    "threads, or on a file that the other run changed.",
    Cause.WEIGHTS: "Look for a checkpoint that only one run loaded, or for unseeded entropy.",
}
_LOSS_ADVICE = (
    "Compute the loss in float32, which force_fp16 rules out, or lower the scaler's init_scale. "
    "--report names the operator."
)


class Names(NamedTuple):
    """What the two runs are called."""

    ours: str
    theirs: str


def _subject(entry: Entry) -> str:
    site = entry.site
    name = site.name if site.kind in site.name else f"{site.name} ({site.kind})"
    parameter = f"{site.name}.{entry.part}" if entry.part else site.name
    return {
        Role.INPUT: f"the input of {name}",
        Role.OUTPUT: f"the output of {name}" + " in the backward pass" * site.backward,
        Role.LOSS: "the loss, with any scale,",
        Role.GRADIENT: f"the gradient of {parameter}",
        Role.WEIGHT: f"the initial {parameter}",
        Role.UPDATED: f"the updated {parameter}",
    }[entry.role]


def _what_happened(found: Difference, names: Names, step: StepDistance | None) -> str:
    ours, theirs, entry = found.ours, found.theirs, found.ours or found.theirs
    if found.cause is Cause.SKIPPED_STEP:
        skipper, other = names if step and step.skipped else names[::-1]
        reason = f", as {_subject(entry)} overflows" if entry else ""
        return f"the loss scaler skips the step on {skipper} but not on {other}{reason}"
    if entry is None:
        if found.cause is Cause.CONTROL_FLOW:
            return "the runs call other modules, or with other shapes"
        return "the hashes of the tensors that were not compared one by one differ"
    subject, error = _subject(entry), number(found.error)
    counts = [x.sketch.specials if x else 0 for x in (ours, theirs)]
    match found.cause:
        case Cause.CONTROL_FLOW:
            mine, other = (_subject(x) if x else "the end of the step" for x in (ours, theirs))
            return f"{names.ours} comes to {mine}, where {names.theirs} comes to {other}"
        case Cause.SHAPES if ours and theirs:
            shapes = f"{ours.sketch.shape} on {names.ours}, and {theirs.sketch.shape}"
            return f"{subject} has the shape {shapes} on {names.theirs}"
        case Cause.OVERFLOW if not math.isfinite(found.error or 0):
            text = f"{subject} has {counts[0]:,} Inf or NaN on {names.ours}, and {counts[1]:,}"
            reason = f"; {names.ours} saturates instead" if ours and ours.saturated else ""
            return f"{text} on {names.theirs}{reason}"
        case Cause.OVERFLOW:
            chip = names.ours if ours and ours.saturated else names.theirs
            return f"{_site(found).name} saturates on {chip}, and {subject} differs by {error}"
        case Cause.TOKEN if entry.role is Role.INPUT:
            return f"{subject} ends in another token, as the choice before it fell otherwise"
        case Cause.TOKEN:
            return f"{subject} has other indices"
        case Cause.INPUT | Cause.WEIGHTS:
            return f"{subject} is not the same in both runs"
        case Cause.JUMP:
            before = f"at most {number(found.before)}" if found.before else "nothing"
            return f"{subject} differs by {error}, where {before} differed before"
    return f"{subject} differs by {error}"


def _site(found: Difference) -> Site:
    entries = [x for x in (found.ours, found.theirs) if x]
    saturated = [x.saturated for x in entries if x.saturated and found.cause is Cause.OVERFLOW]
    return next(iter([*saturated, *(x.site for x in entries)]), Site(""))


def parting_of(
    found: Difference, names: Names, step: StepDistance | None, rank: int | None
) -> Parting:
    """A difference of `rank`, in words. `step` has the distances of its step."""
    site, entry = _site(found), found.ours or found.theirs
    is_loss = entry is not None and entry.role is Role.LOSS
    when = f"At step {found.step}" + ("" if rank is None else f" on rank {rank}")
    return Parting(
        found.cause,
        found.step,
        site.name,
        f"{when}, {_what_happened(found, names, step)}.",
        _LOSS_ADVICE if is_loss and found.cause is Cause.OVERFLOW else _ADVICE.get(found.cause, ""),
        site.source,
        backward=site.backward or bool(entry and entry.role is Role.GRADIENT),
        error=found.error,
        rank=rank,
    )


def headline(
    names: Names,
    count: int,
    steps: Sequence[StepDistance],
    first: Parting | None,
    sudden: Parting | None,
) -> str:
    """The answer in one sentence, for runs of which `count` steps were compared."""
    both, length = f"{names.ours} and {names.theirs}", f"{count:,} step{'s' * (count != 1)}"
    if sudden and sudden.cause is Cause.FAILURE:
        return sudden.text
    if sudden:
        where = f", in {sudden.module}" if sudden.module else ""
        return f"{both} part suddenly at step {sudden.step}{where}: {sudden.cause}."
    if not count:
        return f"Nothing was compared: {both} ran no operator on the device."
    if not first:
        return f"{both} are identical, bit for bit, in all that was compared in {length}."
    measured = [x for x in steps if x.output_error is not None]
    worst = max(measured, key=lambda x: x.output_error or 0, default=None)
    size = f": outputs differ by up to {number(worst.output_error)}" if worst else ""
    return f"{both} part only gradually, as rounding does, in {length}{size}."


def number(error: float | None) -> str:
    """An error in two digits, which is all that its estimate is good for."""
    return "" if error is None else f"{error:.1e}" if error else "0"


def lines(found: RunComparison) -> Iterator[str]:
    """The comparison for a terminal, with the answer first."""
    yield found.headline
    if found.sudden:
        if found.sudden.text != found.headline:
            yield from _described("First cause", found.sudden)
        if found.sudden.advice:
            yield f"  Try: {found.sudden.advice}"
    if found.first and found.first != found.sudden:
        yield from _described("First difference", found.first)
    if found.first:
        yield from _largest_rises(found)
        yield from _table(found)
        yield "  Distances are relative L2, estimated to about 10%. 0 means identical bits."
    yield from (f"  Note: {note}" for note in found.notes)


def _described(label: str, parting: Parting) -> Iterator[str]:
    yield f"  {label}: {parting.text}"
    if parting.source:
        yield f"    at {parting.source}"


def _largest_rises(found: RunComparison) -> Iterator[str]:
    """The modules that raise the distance the most, in the first step in which outputs differ."""
    for i, step in enumerate(found.steps):
        rises, before = [], 0.0
        for module in found.modules:
            if (error := module.output_errors[i]) and math.isfinite(error) and error > before:
                rises.append((error - before, f"{module.name} (+{number(error - before)})"))
                before = error
        if rises:
            listed = ", ".join(text for _, text in sorted(rises, reverse=True)[:_SHOWN_MODULES])
            yield f"  In step {step.step}, the distance rises most in: {listed}"
            yield "    A rise includes the operators before the module. ne.drift gives own shares."
            return


def _table(found: RunComparison) -> Iterator[str]:
    def loss(value: float | None, skipped: bool) -> str:
        return ("" if value is None else f"{value:.7g}") + " (skipped)" * skipped

    def distance(step: StepDistance, error: float | None) -> str:
        is_lost = not any(math.isfinite(x or 0) for x in (step.loss, step.reference_loss))
        return "both overflow" if is_lost and error == 0 else number(error)

    last, partings = len(found.steps) - 1, [x.step for x in (found.first, found.sudden) if x]
    spread = {round(i * last / (_SHOWN_STEPS - 1)) for i in range(_SHOWN_STEPS)}
    rows = [
        [
            str(x.step),
            loss(x.loss, x.skipped),
            loss(x.reference_loss, x.reference_skipped),
            *(distance(x, error) for error in (x.output_error, x.gradient_error)),
            number(x.weight_error),
        ]
        for i, x in enumerate(found.steps)
        if i in spread or x.step in partings
    ]
    losses = (f"loss on {found.chip}", f"loss on {found.against}")
    head = ["step", *losses, "outputs", "gradients", "weights"]
    columns = [column for column in zip(head, *rows, strict=True) if any(column[1:])]
    padded = ([cell.rjust(max(map(len, column))) for cell in column] for column in columns)
    yield from (f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True))
