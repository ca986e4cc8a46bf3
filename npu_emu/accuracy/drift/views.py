"""A `Drift` as text and as HTML: the answer first, and then the modules that add most."""

import html
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from precision.display import aligned, html_table

if TYPE_CHECKING:
    from npu_emu.accuracy.drift.results import Drift, ModuleDrift

_SHOWN = 5
_STANDS_OUT = 3.0  # The multiple of most modules' own error at which one is worth trying first.
_FAR_AHEAD = 100.0  # The multiple of the next own error that is told even within rounding.


class _Line(NamedTuple):
    """A module's errors in one pass."""

    module: "ModuleDrift"
    own: float
    so_far: float


def as_text(drift: "Drift") -> str:
    """The answer, and a table of the worst modules for each pass."""
    tables = (f"{title}\n{aligned(rows, len(rows[0]))}" for title, rows in _tables(drift))
    return "\n\n".join(["\n".join(_answer(drift)), *tables])


def as_html(drift: "Drift") -> str:
    """What `as_text` says, and a folded table of every module."""
    first, *rest = map(html.escape, _answer(drift))
    parts = [f"<p>{'<br>'.join([f'<b>{first}</b>', *rest])}</p>"]
    parts += [f"<p>{title}</p>{html_table(rows[0], rows[1:])}" for title, rows in _tables(drift)]
    columns = ("module", "type", "own", "so far", "gradient: own", "gradient: so far", "note")
    every = (
        (
            _label(x),
            x.kind,
            *map(_number, (x.own, x.error, x.gradient_own, x.gradient_error)),
            x.note,
        )
        for x in drift.modules
    )
    parts.append(f"<details><summary>Every module</summary>{html_table(columns, every)}</details>")
    return f"<div>{''.join(parts)}</div>"


def _answer(drift: "Drift") -> Iterator[str]:
    sides = f"{drift.chip} against {drift.against}"
    note = f" ({drift.note})" if drift.note else ""
    if not drift.error:
        yield f"{sides}: the output is the same{note}."
    else:
        yield f"{sides}: the output differs by {_number(drift.error)}{note}."
        yield _verdict(drift, drift.error, drift.noise, drift.beyond_rounding)
    if drift.error and drift.changed_tokens is not None:
        yield (
            f"The top token changes at {100 * drift.changed_tokens:.3g}% of positions, "
            f"and the KL divergence is {_number(drift.kl_divergence)}."
        )
    if drift.gradient_error:
        noise, is_beyond = drift.gradient_noise or 0, drift.gradients_beyond_rounding
        verdict = _verdict(drift, drift.gradient_error, noise, is_beyond)
        yield f"The gradients differ by {_number(drift.gradient_error)}. {verdict}"
    elif drift.gradient_error is not None:
        yield "The gradients are the same."
    if first := next((x for x in drift.modules if "NaN" in x.note), None):
        yield f"First Inf or NaN: {_label(first)} ({first.note})."
    if drift.beyond_rounding or drift.gradients_beyond_rounding:
        yield from _advice(_ranked(drift, backward=not drift.beyond_rounding))
    elif len(adding := [x for x in drift.worst if x.own]) > 1:
        worst, ratio = adding[0], adding[0].own / adding[1].own
        if _FAR_AHEAD < ratio < math.inf:
            yield f"Yet {_label(worst)} adds {ratio:,.0f} times the error of any other layer."


def _verdict(drift: "Drift", error: float, noise: float, is_beyond: bool) -> str:
    if error == math.inf:
        return "Rounding does not explain that."
    cause = "another order of summation"
    if drift.against == "float64":
        cause = "the CPU in the same dtypes"
    cause += ", or one rounding of the result, gives"
    if not is_beyond:
        return f"Rounding explains that: {cause} up to {_number(noise)}."
    return f"That is more than rounding explains: {cause} only {_number(noise)}."


def _advice(lines: Sequence[_Line]) -> Iterator[str]:
    if not lines:
        return
    worst, usual = lines[0], lines[len(lines) // 2].own
    if len(lines) > 2 and worst.own < _STANDS_OUT * usual:
        yield "No module stands out. Check the dtype, and the settings that apply to all of them."
        return
    place = f", called at {_place(worst.module)}" if worst.module.source else ""
    yield f"Look first at {_label(worst.module)}{place}."
    yield "If it is in 16 bits or fewer, try it in float32."
    if "conv" in worst.module.kind.lower():
        yield "In float32, a convolution may still round to HF32 or TF32: see conv_allow_hf32."
    yield "ne.check_accuracy shows whether the chip lowers its operators, or approximates them."


def _ranked(drift: "Drift", backward: bool) -> list[_Line]:
    """The modules that add any error in one pass, the worst first."""
    lines = (
        _Line(x, x.gradient_own or 0, x.gradient_error or 0)
        if backward
        else _Line(x, x.own, x.error)
        for x in (drift.modules[::-1] if backward else drift.modules)
    )
    return sorted((line for line in lines if line.own), key=lambda line: -line.own)


def _tables(drift: "Drift") -> Iterator[tuple[str, list[Sequence[str]]]]:
    for backward, what in (False, "error"), (True, "error to the gradients"):
        if not (lines := _ranked(drift, backward)[:_SHOWN]):
            continue
        rows = [["module", "type", "own", "so far", "called at", "note"]]
        rows += [
            [_label(x), x.kind, _number(own), _number(so_far), _place(x), x.note]
            for x, own, so_far in lines
        ]
        filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
        yield f"Modules that add most {what}:", list(zip(*filled, strict=True))


def _label(module: "ModuleDrift") -> str:
    name = module.name or "the model"
    return name if module.is_innermost else f"{name} (between its children)"


def _place(module: "ModuleDrift") -> str:
    return os.path.basename(module.source)


def _number(x: float | None) -> str:
    return "" if x is None else f"{x:.1e}" if x else "0"
