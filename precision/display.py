"""Labelled rows, for the records that print themselves in a notebook."""

import html
from collections.abc import Iterable


def html_rows(rows: Iterable[tuple[str, str]], caption: str = "") -> str:
    """An HTML table with a heading and a text in each row."""
    left = 'style="text-align:left"'
    cells = "".join(
        f"<tr><th {left}>{html.escape(label)}</th><td {left}>{html.escape(text)}</td></tr>"
        for label, text in rows
    )
    return f"<table><caption {left}>{html.escape(caption)}</caption>{cells}</table>"
