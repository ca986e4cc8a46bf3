"""Rewrite the manual's generated tables from the product's own data: `make docs`."""

import collections
import operator
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import npu_emu
from npu_emu.asc.lacking import LACKING
from npu_emu.cli import facts_as_markdown
from npu_emu.context.keys import CONFIGS, KEYS
from npu_emu.npu.options import OPTIONS
from precision.chips import CHIPS, Chip, find_chip
from precision.chips.memories import ALIGNMENT, core_design
from precision.formats import BFLOAT16, E4M3, FLOAT16, FLOAT32, Format
from precision.operators import LETTERS, TABLE, OperatorRecord

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


def operators() -> str:
    """Each operator type's kernels and mix list, with equal rows joined."""
    letter = {format: name for name, format in LETTERS.items()}

    def cell(row: OperatorRecord, chip: str) -> str:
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


def accumulators() -> str:
    """Each chip's accumulator for each format that it multiplies."""

    def cell(chip: Chip, format: Format | None) -> str:
        has = format in (*chip.types, chip.hf32) and (format != FLOAT32 or chip.cube_float32)
        if not (format and has):
            return "-"
        unit = chip.accumulator(format)
        fields = (unit.block, unit.alignment_bits, unit.result_bits if unit.result_bits < 23 else 0)
        return ", ".join(str(field) for field in fields if field)

    names = collections.defaultdict(list)
    for chip in CHIPS:
        formats = (FLOAT16, BFLOAT16, chip.hf32, FLOAT32, E4M3)
        names[" | ".join(cell(chip, format) for format in formats)].append(chip.name)
    head = ["| Chip | float16 | bfloat16 | HF32, TF32 | float32 | E4M3, E5M2 |", "|---" * 6 + "|"]
    return "\n".join(head + [f"| {', '.join(alike)} | {x} |" for x, alike in names.items()])


# Names that answer as a device's do, but have nothing behind them here.
_ONLY_ANSWER = ("utilization", "current_blas_handle", "get_device_capability")


def _statuses(rows: Iterable[tuple[str, bool, str]]) -> str:
    lines = (
        f"| `{name}` | {'emulated' if works else 'stored'} | {note} |" for name, works, note in rows
    )
    return "\n".join(
        ["| Name | Status | What it does, or why it is only stored |", "|---|---|---|", *lines]
    )


def names() -> str:
    """Each name of `ne.npu`, with the first line of its docstring."""
    npu = npu_emu.npu
    found = [*npu.__all__, *(f"amp.{name}" for name in npu.amp.__all__)]
    docs = {name: operator.attrgetter(name)(npu).__doc__ for name in sorted(found, key=str.lower)}
    return _statuses(
        (name, name not in _ONLY_ANSWER, doc.splitlines()[0]) for name, doc in docs.items()
    )


def keys(table: Mapping[str, Any]) -> str:
    """Each key of a table of options."""
    return _statuses((name, key.apply is not None, key.note) for name, key in table.items())


def context() -> str:
    """Each key of `set_context` and of its two dicts."""
    inner = (f"Inside `{name}`:\n\n{keys(table)}" for name, (_, table) in CONFIGS.items())
    return "\n\n".join([keys(KEYS), *inner])


def memories() -> str:
    """Each chip's memories, and its paths for copies."""
    chips = ("910A", "310P", "910B", "950")
    designs = [core_design(find_chip(chip)[0]) for chip in chips]
    columns, rule = "910A | 310P | 910B, A3 | 950 |", "|---" * 6 + "|"
    lines = [f"| Memory, KiB | Alignment, bytes | {columns}", rule]
    for buffer in designs[0].sizes:
        sizes = " | ".join(f"{design.sizes[buffer] / 1024:g}" for design in designs)
        lines.append(f"| {buffer} | {ALIGNMENT[buffer]} | {sizes} |")
    forms = collections.defaultdict(list)
    for key, path in {
        k: path for design in designs[::-1] for k, path in design.paths.items()
    }.items():
        found = (design.paths.get(key) for design in designs)
        cells = " | ".join(("via GM" if x.through_global else "yes") if x else "-" for x in found)
        forms[f"{key[0]} to {key[1]}, on {path.pipe}", cells].append(key[2])
    lines += ["", f"| Path | Forms | {columns}", rule]
    lines += [
        f"| {path} | {', '.join(x)} | {cells} |" for (path, cells), x in sorted(forms.items())
    ]
    return "\n".join(lines)


def lacking() -> str:
    """The names of pyasc that the emulator lacks."""
    return "\n".join(f"- `{owner}`: {', '.join(x.split())}" for owner, x in LACKING.items())


TABLES = {
    "accumulators": accumulators,
    "memories": memories,
    "lacking": lacking,
    "operators": operators,
    "facts": lambda: facts_as_markdown(npu_emu.facts()),
    "names": names,
    "options": lambda: keys(OPTIONS),
    "context": context,
}


def regenerated(text: str) -> str:
    """A page, with each generated block brought up to date."""
    return _BLOCK.sub(lambda block: f"{block[1]}{TABLES[block[2]]()}\n{block[3]}", text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
