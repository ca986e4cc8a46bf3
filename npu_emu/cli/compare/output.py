"""The results of `npu-emu compare` as a table, as JSON and as a plot."""

import collections
import dataclasses
import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from npu_emu.accuracy.files.storing import json_number
from npu_emu.accuracy.measures.comparison import Comparison
from npu_emu.cli.compare.sweep import Outcome, Refusal
from npu_emu.version import __version__
from precision.display import aligned
from precision.modes import PrecisionMode

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JSON_VERSION = 1
_MEASURES = [field.name for field in dataclasses.fields(Comparison) if field.name != "histogram"]
_COLUMNS = ("chip", "mode", "operands", "result", "bits", "max error", "L2 error", "over/NaN/under")


def as_table(outcomes: list[Outcome], refusals: list[Refusal]) -> str:
    """A table of errors: a row per distinct matmul on a chip. Notes list same or refused modes."""
    rows: list[tuple[str, ...]] = [_COLUMNS]
    notes: dict[str, list[str]] = collections.defaultdict(list)  # The chips for each footnote.
    for chip, (first, *rest), lowering, error in outcomes:
        errors = f"{error.effective_bits:.1f}", f"{error.max_abs:.2e}", f"{error.norm_rel:.2e}"
        events = f"{error.overflow}/{error.invalid}/{error.underflow}"
        rows.append((chip, first, str(lowering.input), str(lowering.output), *errors, events))
        if set(rest) >= set(PrecisionMode):
            rest = [mode for mode in rest if mode not in set(PrecisionMode)]
            rest.append("every precision mode")
        if rest:
            notes[f"same as {first}: {', '.join(rest)}"].append(chip)
    for chip in dict.fromkeys(refusal.chip for refusal in refusals):
        modes = ", ".join(refusal.mode for refusal in refusals if refusal.chip == chip)
        notes[f"not available: {modes}"].append(chip)
    lines = (f"On {', '.join(chips)}, {note}" for note, chips in notes.items())
    wrapped = [textwrap.fill(line, 100, subsequent_indent="    ") for line in lines]
    return "\n".join([aligned(rows, 4), "", *wrapped]).rstrip()


def as_json(header: Mapping[str, object], outcomes: list[Outcome], refusals: list[Refusal]) -> str:
    """Strict JSON with an entry for each chip and mode. An infinite measure is the string "inf"."""

    def entry(outcome: Outcome, mode: str) -> dict[str, object]:
        return {
            "chip": outcome.chip,
            "mode": mode,
            "operands": str(outcome.lowering.input),
            "rounding": outcome.lowering.input_rounding,
            "result": str(outcome.lowering.output),
            "products_per_rounding": outcome.lowering.group,
            **{name: json_number(getattr(outcome.error, name)) for name in _MEASURES},
        }

    document = {
        "version": JSON_VERSION,
        "emulator": __version__,
        **header,
        "results": [entry(outcome, mode) for outcome in outcomes for mode in outcome.modes],
        "unsupported": [refusal._asdict() for refusal in refusals],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def new_figure(path: Path) -> "Figure":
    """An empty figure. Raise now, before the slow matmuls, if it could not be saved to `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: install npu-emu's [plot] extra.") from None
    figure = Figure(layout="constrained")
    kinds = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds or not path.parent.is_dir():
        raise ValueError(
            f"{path}: --plot takes a file in an existing folder, ending in {', '.join(kinds)}."
        )
    return figure


def draw(figure: "Figure", title: str, outcomes: list[Outcome]) -> None:
    """Bars of effective bits, coloured by the operands' format."""
    figure.set_size_inches(9, 1.6 + 0.26 * len(outcomes))
    axes = figure.subplots()
    for format in dict.fromkeys(outcome.lowering.input for outcome in outcomes):
        rows = [i for i, outcome in enumerate(outcomes) if outcome.lowering.input == format]
        bits = [outcomes[i].error.effective_bits for i in rows]
        bars = axes.barh(rows, [min(max(value, 0), 25) for value in bits], label=str(format))
        axes.bar_label(bars, [f"{value:.1f}" for value in bits], padding=3, fontsize=8)
    axes.set_yticks(range(len(outcomes)), [f"{o.chip}  {o.modes[0]}" for o in outcomes], fontsize=8)
    axes.set(xlim=(0, 27), ylim=(len(outcomes) - 0.4, -0.6))
    axes.set_xlabel("effective bits against float64 (-log2 of the median relative error)")
    axes.set_title(title, parse_math=False)
    figure.legend(title="operands", loc="outside right upper")
