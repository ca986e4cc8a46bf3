"""Building HTML in which text always stays text."""

import html
from collections.abc import Iterable


class Html(str):
    """Markup, as opposed to text that has yet to be escaped."""


def escaped(text: str) -> Html:
    """`text` as markup. A lone surrogate, which no file can hold, is spelt out as in Python."""
    if isinstance(text, Html):
        return text
    return Html(html.escape(text.encode(errors="backslashreplace").decode()))


def joined(parts: Iterable[str]) -> Html:
    """Markup and text, one after another."""
    return Html("".join(map(escaped, parts)))


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An element. `class_` gives the attribute "class", and `data_rows` gives "data-rows"."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{escaped(str(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{written}>{joined(children)}</{name}>")


def shortened(text: str, most: int = 600) -> str:
    """`text`, cut in the middle if it is longer than `most`."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
