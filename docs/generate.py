"""Rewrite the manual's generated tables from the product's own data: `make docs`."""

import collections
import re
from pathlib import Path

import npu_emu
from npu_emu.cli import facts_as_markdown
from precision.chips import find_chip
from precision.operators import LETTERS, TABLE, Row

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


def operators() -> str:
    """Each operator type's kernels and mix list, with equal rows joined."""
    letter = {format: name for name, format in LETTERS.items()}

    def cell(row: Row, chip: str) -> str:
        family = find_chip(chip)[0].family
        kernels = [
            ">".join(dict.fromkeys(map(letter.get, kernel))) for kernel in row.kernels[family]
        ]
        return f"{' '.join(kernels)} ({row.lists[family]})" if kernels else "-"

    names = collections.defaultdict(list)
    for row in TABLE.values():
        names[" | ".join(cell(row, chip) for chip in ("910A", "310P", "910B", "950"))].append(
            row.name
        )
    rows = [f"| {', '.join(alike)} | {cells} |" for cells, alike in names.items()]
    return "\n".join(
        ["| Operator types | 910A | 310P | 910B, A3 | 950 |", "|---|---|---|---|---|", *rows]
    )


TABLES = {"operators": operators, "facts": lambda: facts_as_markdown(npu_emu.facts())}


def regenerated(text: str) -> str:
    """A page, with each generated block brought up to date."""
    return _BLOCK.sub(lambda block: f"{block[1]}{TABLES[block[2]]()}\n{block[3]}", text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
