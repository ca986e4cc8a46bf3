"""A report as text."""

import collections
import os
from collections.abc import Collection, Sequence

from npu_emu.accuracy.reports.rows import Row, Verdict
from precision.display import aligned
from precision.modes import Unit

_COLUMNS = (
    *("node", "type", "source", "pass", "verdict", "runs in", "step", "scale"),
    *("error", "so far", "headroom", "over/NaN/under"),
)
_FIRST_NUMBER = _COLUMNS.index("step")
_MOST_ROWS = {"text": 40, "notebook": 200, "page": 20_000}
_MOST_PROBLEMS = 50


def summary(rows: Sequence[Row]) -> list[str]:
    """Lines of text: pass or fail, and the first row for each kind of failure, excused or not."""
    if not rows:
        return ["FAILED: no operator ran. Only ne.* calls, emulate and npu tensors are recorded."]
    counts: collections.Counter[Verdict] = collections.Counter()
    firsts: dict[Verdict, Row] = {}
    notes: dict[str | None, Row] = {}
    for row in rows:
        counts[row.verdict] += row.runs
        if row.verdict is Verdict.NOTED:
            notes.setdefault(row.note, row)
        if not row.passed:
            firsts.setdefault(row.verdict, row)
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in Verdict if counts[verdict])
    by_events = (row for row in rows if row.error is None and row.lowering.unit is not Unit.HOST)
    if unmeasured := sum(row.runs for row in by_events):
        tally += f" ({unmeasured:,} judged by range events alone)"
    lines = [f"{'FAILED' if firsts or set(counts) == {Verdict.FALLBACK} else 'PASSED'}: {tally}"]
    lines += [f"First {verdict}: {row}" for verdict, row in firsts.items()]
    lines += _porting_problems(rows, firsts.values())
    places: dict[str, dict[str, None]] = {}
    for row in rows:
        if place := _place_off_the_ai_core(row):
            places.setdefault(place, {})[row.operator] = None
    lines += [f"{place}: {', '.join(operators)}" for place, operators in places.items()]
    return lines + [f"Noted: {row}" for row in notes.values()]


def _porting_problems(rows: Sequence[Row], listed: Collection[Row]) -> list[str]:
    """A line for each failure with a note, such as a refusal, once for each line of the script."""

    def problem(row: Row) -> object:
        return row.source, row.note, row.rank if row.verdict is Verdict.INCOMPLETE else None

    problems = {problem(row): row for row in listed if row.note}
    count = len(problems)
    for row in rows:
        if row.note and not row.passed:
            problems.setdefault(problem(row), row)
    lines = [f"Also {row.verdict}: {row}" for row in list(problems.values())[count:]]
    left_out = [f"{len(lines) - _MOST_PROBLEMS:,} more such problems are in the report's rows."]
    return lines if len(lines) <= _MOST_PROBLEMS else lines[:_MOST_PROBLEMS] + left_out


def _place_off_the_ai_core(row: Row) -> str | None:
    """The summary's heading for a row that ran on a CPU. A device's own fallback has a note."""
    if row.verdict is Verdict.FALLBACK:
        ours, devices = "Not emulated, but run on the host", "Run on the host, as on a device"
        return devices if row.note else ours
    return "Run on the chip's AI CPU" if row.lowering.unit is Unit.AI_CPU else None


def _cells(row: Row) -> list[str]:
    def number(x: float | None, spec: str) -> str:
        return "" if x is None else format(x, spec)

    formats = dict.fromkeys(map(str, (row.lowering.input, row.lowering.output)))
    skipped = " (step skipped)" if row.skipped and (not row.passed or row.note) else ""
    return [
        row.name if row.rank is None else f"[rank {row.rank}] {row.name}",
        *(row.operator, os.path.basename(row.source)),
        "backward" if row.backward else "forward",
        row.verdict + skipped + (f" x{row.runs}" if row.runs > 1 else ""),
        *(" > ".join(formats), str(row.step), number(row.loss_scale, "g")),
        *(number(row.error, ".1e"), number(row.accumulated, ".1e"), number(row.headroom, ".1f")),
        "/".join(map(str, row.events)) if any(row.events) else "",
    ]


def _shown(rows: Sequence[Row], view: str) -> tuple[list[list[str]], list[str]]:
    """Table cells for as many rows as `view` shows, and a remark on the rest. Failures are chosen
    first, then failures excused by the verdict "noted", then the largest errors.
    """

    def rank(position: int) -> tuple[bool, bool, float]:
        row = rows[position]
        return row.passed, row.verdict is not Verdict.NOTED, -(row.error or 0) * row.passed

    ranked = sorted(range(len(rows)), key=rank)
    kept = sorted(ranked[: _MOST_ROWS[view]])
    note = f"{len(rows) - len(kept):,} more rows are in report.ops."
    return [_cells(rows[i]) for i in kept], [note] if len(kept) < len(rows) else []


def as_text(rows: Sequence[Row]) -> str:
    """The summary and a table of the rows, as plain text."""
    cells, notes = _shown(rows, "text")
    table = [aligned([_COLUMNS, *cells], _FIRST_NUMBER)] if cells else []
    return "\n".join([*summary(rows), *table, *notes])
