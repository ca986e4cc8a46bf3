"""Phrases that several findings use."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from npu_emu.accuracy.reports.rows import Row

Key = TypeVar("Key", bound=Hashable)


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """`rows` by their `key`, in the order in which the keys first come."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def family(name: str) -> str:
    """The pattern that a node shares with its like in other layers, such as "layers.*.mlp"."""
    return re.sub(r"(?<![A-Za-z\d])\d+(?![A-Za-z\d])", "*", name)


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 call" or "1,024 calls"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], most: int = 3) -> str:
    """The first `most` different `names`, and a count of the rest."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest


def named(row: Row) -> str:
    """The row's node in a sentence, where a `Sequential`'s child must not read as a number."""
    return f"module {row.label}" if row.name[:1].isdigit() else row.label
