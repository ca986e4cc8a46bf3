"""Findings from the run's history: the loss scaler, memory, and where two runs part."""

from collections.abc import Iterator, Sequence

from npu_emu.accuracy.against.record import RunComparison
from npu_emu.accuracy.memory import profile, text
from npu_emu.accuracy.memory.profile import MemoryProfile
from npu_emu.accuracy.reports.findings import remedies
from npu_emu.accuracy.reports.findings.finding import Finding, Place, Severity
from npu_emu.accuracy.reports.findings.wording import counted, named
from npu_emu.accuracy.reports.history.entries import Raiser, Scale
from npu_emu.accuracy.reports.rows import CAUGHT, Row, Verdict
from npu_emu.npu.memory.reports import readable_size

_MANY_SKIPS, _SKIPS_TO_SETTLE = 0.1, 16  # A share of the steps, and the halvings from 2^16 to 1.


def scalers(rows: Sequence[Row], scales: Sequence[Scale]) -> Iterator[Finding]:
    """Each loss scaler's skips and scale, and what made it skip. Of several ranks', the worst."""
    series: dict[int, dict[int | None, list[Scale]]] = {}
    for entry in scales:
        series.setdefault(entry.scaler, {}).setdefault(entry.rank, []).append(entry)
    for ranks in series.values():
        own = max(ranks.values(), key=lambda x: (_skips(x), any(entry.raiser for entry in x)))
        yield _scaler(rows, own)


def _skips(entries: Sequence[Scale]) -> int:
    return sum(entry.skipped for entry in entries)


def _scaler(rows: Sequence[Row], entries: Sequence[Scale]) -> Finding:
    skips, first, last = _skips(entries), entries[0].scale, entries[-1].scale
    # Several scalers take turns, so the steps that an entry spans may not all be this one's.
    steps = sum(entry.steps for entry in entries)
    scale = f"its scale went from {first:g} to {last:g}" if first != last else f"scale {last:g}"
    message = f"Loss scaler: skipped {skips:,} of {counted(steps, 'step')} ({scale})"
    if not skips:
        return Finding("scaler", Severity.NOTE, f"{message}.")
    is_unsettled = any(row.verdict is Verdict.UNSETTLED for row in rows)
    is_wasteful = skips > max(_SKIPS_TO_SETTLE, _MANY_SKIPS * steps)
    severity = Severity.WARNING if is_unsettled or is_wasteful else Severity.NOTE
    skipped = [row for row in rows if row.skipped]
    causes = [row for row in skipped if row.verdict is Verdict.OVERFLOW or row.note == CAUGHT]
    flagged = next((entry for entry in entries if entry.raiser), None)
    if flagged and (raiser := flagged.raiser) and not any(_is_of(x, raiser) for x in causes):
        return _flag_without_overflow(message, severity, flagged, raiser, skipped)
    if not causes:
        advice = "No row overflowed, so look for an Inf or NaN in the data, or on another rank."
        return Finding("scaler", severity, f"{message}.", advice=advice)
    cause = causes[0]
    advice = f"Start at init_scale={last:g}, to skip fewer steps." if last < first else ""
    if not cause.backward:
        advice = f"No scale mends a forward pass. {remedies.for_failure(cause)}"
    elif severity is Severity.WARNING:
        advice = f"Lower init_scale if the run was short. Otherwise: {remedies.for_range(cause)}"
    message += f", first for an overflow in {named(cause)}."
    return Finding("scaler", severity, message, Place.of(cause), causes, advice)


def _is_of(row: Row, raiser: Raiser) -> bool:
    return (row.name, row.operator, row.source, row.backward) == raiser


def _flag_without_overflow(
    opening: str, severity: Severity, entry: Scale, raiser: Raiser, rows: Sequence[Row]
) -> Finding:
    """The finding for steps that were skipped because of an operator whose row passes."""
    message = (
        f"{opening}, because {raiser} raised the overflow flag, though its row passes. "
        "In saturation mode a mask of -inf does that."
    )
    clear = ", or call torch.npu.clear_npu_overflow_flag() before the backward pass"
    advice = f"Use a finite mask, such as -1e4{'' if raiser.backward else clear}."
    place = Place(raiser.name, raiser.source, entry.step, entry.rank)
    behind = [row for row in rows if _is_of(row, raiser)]
    return Finding("scaler", severity, message, place, behind, advice)


def memory(profiles: Sequence[MemoryProfile]) -> Iterator[Finding]:
    """The peak of the device that is worst off, or where it ran out of memory."""
    used = [x for x in profiles if x.allocated or not x.fits]
    if not used:
        return
    worst = max(used, key=profile.distress)
    short, which = worst.out_of_memory, f", on the fullest of {len(used)} devices" * (len(used) > 1)
    if short:
        need = f" (the whole run needs {readable_size(worst.allocated)})" * short.went_on
        caught = ", which the script caught" * short.was_caught
        message = (
            f"Out of memory{which}{caught}: no room for {readable_size(short.requested)}, with "
            f"{readable_size(short.allocated)} of {readable_size(short.limit)} in use{need}"
        )
    else:
        sizes = f"{readable_size(worst.allocated)} of {readable_size(worst.capacity)}"
        message = f"Memory peak{which}: {sizes}"
    if contents := _contents(text.shown_parts(worst)):
        message += f", of which {contents}"
    if short:
        severity = Severity.WARNING if short.was_caught else Severity.ERROR
    else:
        severity = Severity.WARNING if text.is_tight(worst) else Severity.NOTE
    advice = "" if severity is Severity.NOTE else " ".join(text.advice(worst))
    at = short.place if short else worst.place
    place = Place(at.module, at.source, at.step, worst.rank)
    yield Finding("memory", severity, f"{message}.", place, advice=advice)


def _contents(parts: Sequence[profile.Part]) -> str:
    kinds = profile.by_kind(parts)
    total = sum(kinds.values()) or 1
    shares = [(kind, size / total) for kind, size in kinds.items()][:3]
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares if share >= 0.01)


def parting(comparison: RunComparison | None) -> Iterator[Finding]:
    """Where the run parts from the same script's run on a reference."""
    if not comparison:
        return
    severity = Severity.WARNING if comparison.sudden else Severity.NOTE
    if not (at := comparison.sudden or comparison.first):
        yield Finding("parting", severity, comparison.headline)
        return
    place = Place(at.module, at.source, at.step, at.rank)
    yield Finding("parting", severity, comparison.headline, place, advice=at.advice)
