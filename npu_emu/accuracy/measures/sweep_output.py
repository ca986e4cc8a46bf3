"""A sweep as a table, as JSON and as a plot."""

import collections
import dataclasses
import json
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_emu.accuracy.measures.sweep import Outcome, Refusal
from precision.display import aligned
from precision.modes import PrecisionMode

JSON_VERSION = 1


def as_table(outcomes: Sequence[Outcome], refusals: Sequence[Refusal]) -> str:
    """A row for each distinct lowering, then the modes that repeat one or cannot run."""
    rows = [
        ("chip", "mode", "operands", "result", "bits", "max error", "L2 error", "over/NaN/under")
    ]
    for outcome in outcomes:
        lowering, error = outcome.lowering, outcome.error
        rows.append(
            (
                *(outcome.chip, outcome.modes[0], str(lowering.input), str(lowering.output)),
                *(f"{error.effective_bits:.1f}", f"{error.max_abs:.2e}", f"{error.norm_rel:.2e}"),
                f"{error.overflow}/{error.invalid}/{error.underflow}",
            )
        )

    notes: dict[str, list[str]] = collections.defaultdict(list)
    for outcome in outcomes:
        first, *rest = outcome.modes
        if set(rest) >= set(PrecisionMode):
            rest = [
                *(mode for mode in rest if mode not in set(PrecisionMode)),
                "every precision mode",
            ]
        if rest:
            notes[f"same as {first}: {', '.join(rest)}"].append(outcome.chip)
    for chip in dict.fromkeys(refusal.chip for refusal in refusals):
        modes = ", ".join(refusal.mode for refusal in refusals if refusal.chip == chip)
        notes[f"not available: {modes}"].append(chip)
    lines = (f"On {', '.join(chips)}, {note}" for note, chips in notes.items())
    wrapped = [textwrap.fill(line, 100, subsequent_indent="    ") for line in lines]
    return "\n".join([aligned(rows, 4), "", *wrapped]).rstrip()


def as_json(
    header: dict[str, Any], outcomes: Sequence[Outcome], refusals: Sequence[Refusal]
) -> str:
    """Strict JSON with an entry for each chip and mode. An infinite measure is the string "inf"."""

    def entry(outcome: Outcome, mode: str) -> dict[str, Any]:
        lowering = outcome.lowering
        measures = dataclasses.asdict(outcome.error).items()
        return {
            "chip": outcome.chip,
            "mode": mode,
            "operands": str(lowering.input),
            "rounding": lowering.input_rounding,
            "result": str(lowering.output),
            "products_per_rounding": lowering.group,
            **{
                k: str(v) if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in measures
            },
        }

    document = {
        "version": JSON_VERSION,
        **header,
        "results": [entry(outcome, mode) for outcome in outcomes for mode in outcome.modes],
        "unsupported": [dataclasses.asdict(refusal) for refusal in refusals],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def new_figure(path: Path) -> Any:
    """A figure that can be saved to `path`. Asking first spares a long run that cannot end well."""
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


def draw(figure: Any, title: str, outcomes: Sequence[Outcome]) -> None:
    """Bars of effective bits, coloured by the operands' format."""
    figure.set_size_inches(9, 1.6 + 0.26 * len(outcomes))
    axes = figure.subplots()
    for format in dict.fromkeys(outcome.lowering.input for outcome in outcomes):
        bits = {
            i: o.error.effective_bits for i, o in enumerate(outcomes) if o.lowering.input == format
        }
        bars = axes.barh(
            list(bits), [min(max(value, 0), 25) for value in bits.values()], label=str(format)
        )
        axes.bar_label(bars, [f"{value:.1f}" for value in bits.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(outcomes)), [f"{o.chip}  {o.modes[0]}" for o in outcomes], fontsize=8)
    axes.set(xlim=(0, 27), ylim=(len(outcomes) - 0.4, -0.6))
    axes.set_xlabel("effective bits against float64 (-log2 of the median relative error)")
    axes.set_title(title, parse_math=False)
    figure.legend(title="operands", loc="outside right upper")
