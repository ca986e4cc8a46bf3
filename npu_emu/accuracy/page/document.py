"""A report as HTML."""

import html
import math
from collections.abc import Callable, Sequence

from npu_emu.accuracy.reports.rows import Row, Verdict
from npu_emu.accuracy.reports.views import _COLUMNS, _MOST_ROWS, _shown, summary
from precision.display import html_table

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
