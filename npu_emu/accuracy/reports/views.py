"""A report as text and as HTML."""

import collections
import html
import math
import os
from collections.abc import Callable, Collection, Sequence

from npu_emu.accuracy.reports.rows import Row, Verdict
from precision.display import aligned, html_table
from precision.modes import Unit

_COLUMNS = (
    *("node", "type", "source", "pass", "verdict", "runs in", "step", "scale"),
    *("error", "so far", "headroom", "over/NaN/under"),
)
_FIRST_NUMBER = _COLUMNS.index("step")
_MOST_ROWS = {"text": 40, "notebook": 200, "page": 20_000}
_MOST_PROBLEMS = 50
_COLOURS = {
    Verdict.OK: "#999999",
    Verdict.LOWERED: "#56b4e9",
    Verdict.FALLBACK: "#009e73",
    Verdict.NOTED: "#0072b2",
    Verdict.OVERFLOW: "#d55e00",
    Verdict.UNDERFLOW: "#e69f00",
    Verdict.MISMATCH: "#cc79a7",
    Verdict.REFUSED: "#882255",
    Verdict.UNSETTLED: "#000000",
    Verdict.INCOMPLETE: "#332288",
}
_STYLE = "body{font:14px sans-serif}td,th{padding:2px 8px}tr:nth-child(even){background:#eee}"
_WIDTH, _HEIGHT, _MARGIN = 760, 170, 50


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


def as_fragment(rows: Sequence[Row], view: str = "notebook") -> str:
    """The summary, plots and a table, as HTML for a notebook or for the body of a page."""
    cells, notes = _shown(rows, view)
    stride = math.ceil(len(rows) / _MOST_ROWS["page"]) or 1
    drawn = [(i, row) for i, row in enumerate(rows) if i % stride == 0 or not row.passed]
    plots = (
        _plot("Own error (log10)", drawn, lambda row: _logarithm(row.error)),
        _plot("Error so far (log10)", drawn, lambda row: _logarithm(row.accumulated)),
        _plot("Headroom (bits, up to 32)", drawn, lambda row: max(min(row.headroom, 32), -32)),
    )
    legend = " ".join(f'<span style="color:{_COLOURS[v]}">&#9679;</span> {v}' for v in Verdict)
    before = "".join(f"<p>{html.escape(line)}</p>" for line in summary(rows))
    after = "".join(f"<p>{html.escape(line)}</p>" for line in notes)
    return f"{before}{''.join(plots)}<p>{legend}</p>{html_table(_COLUMNS, cells)}{after}"


def as_page(rows: Sequence[Row]) -> str:
    """The report as a complete HTML page, with no script and nothing to fetch."""
    return (
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>npu-emu report</title>'
        f"<style>{_STYLE}</style><h1>npu-emu report</h1>{as_fragment(rows, 'page')}"
        "<p>These are the emulator's numbers, and not a device's.</p></html>"
    )


def _logarithm(error: float | None) -> float | None:
    return min(math.log10(error), 2) if error else None


def _plot(
    title: str, rows: Sequence[tuple[int, Row]], height: Callable[[Row], float | None]
) -> str:
    points = [(i, y, row) for i, row in rows if (y := height(row)) is not None and math.isfinite(y)]
    if not points:
        return ""
    floors = [math.floor(y) for _, y, _ in points]
    low, high = min(floors), max(floors) + 1

    def top(y: float) -> float:
        return 30 + (high - y) / (high - low) * (_HEIGHT - 40)

    parts = [f'<text x="{_MARGIN}" y="16">{title}</text>']
    for tick in range(low, high + 1, math.ceil((high - low) / 6)):
        parts.append(
            f'<path d="M{_MARGIN} {top(tick):.0f}H{_WIDTH}" stroke="#ddd"/>'
            f'<text x="{_MARGIN - 6}" y="{top(tick) + 4:.0f}" text-anchor="end">{tick}</text>'
        )
    for position, y, row in points:
        left = _MARGIN + (position + 0.5) / (rows[-1][0] + 1) * (_WIDTH - _MARGIN)
        parts.append(
            f'<circle cx="{left:.0f}" cy="{top(y):.0f}" r="{3 if row.passed else 5}" '
            f'fill="{_COLOURS[row.verdict]}"><title>{html.escape(repr(row))}</title></circle>'
        )
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="12" '
        f'style="display:block;background:white">{"".join(parts)}</svg>'
    )
