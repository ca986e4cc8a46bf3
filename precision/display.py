"""Tables, for the records that print themselves in a notebook."""

import html
from collections.abc import Iterable, Sequence


def html_rows(rows: Iterable[tuple[str, str]], caption: str = "") -> str:
    """An HTML table with a heading and a text in each row."""
    left = 'style="text-align:left"'
    cells = "".join(
        f"<tr><th {left}>{html.escape(label)}</th><td {left}>{html.escape(text)}</td></tr>"
        for label, text in rows
    )
    return f"<table><caption {left}>{html.escape(caption)}</caption>{cells}</table>"


def html_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """An HTML table with a heading over each column."""

    def line(tag: str, cells: Sequence[str]) -> str:
        texts = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in cells)
        return f"<tr>{''.join(texts)}</tr>"

    return f"<table>{line('th', columns)}{''.join(line('td', row) for row in rows)}</table>"


def aligned(rows: Sequence[Sequence[str]], numbers_from: int) -> str:
    """A plain-text table. Columns from the index `numbers_from` on are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust] * numbers_from + [str.rjust] * (len(widths) - numbers_from)
    lines = (
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
