"""A program's graph as SVG: a box for each operator, in order, and arcs for longer edges."""

import html
from collections.abc import Iterator, Sequence

from npu_emu.transform.listing import Step

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {"float32": "#56b4e9", "hf32": "#009e73", "bfloat16": "#f0e442", "float16": "#e69f00"}
_OTHER = "#cc79a7"
_ROW, _BOX, _LETTER, _GUTTER = 30, 20, 7.3, 110
_INK = "#555"


def _colour(format: str) -> str:
    return _COLOURS.get(format.partition("_")[0], _OTHER)


def _label(step: Step) -> str:
    tells_type = step.operator in step.name and not step.backward
    return step.name if tells_type else f"{step.name} ({step.operator})"


def draw(steps: Sequence[Step]) -> str:
    """The operators `steps` as an SVG graph. Hovering over a box shows why it has its format."""
    box = _LETTER * max((len(_label(step)) for step in steps), default=0) + 16
    notes = [f"{list(step.shape)}  {', '.join(step.casts)}" for step in steps]
    formats = dict.fromkeys(str(step.lowering.input) for step in steps)
    width = max(_GUTTER + box + _LETTER * max(map(len, notes), default=0), 130 * len(formats)) + 20
    parts = list(_legend(list(formats)))
    for position, (step, note) in enumerate(zip(steps, notes, strict=True)):
        parts += (_edge(source, position, box) for source in step.reads)
        parts.append(_box(step, note, _top(position), box))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{_top(len(steps))}" '
        'font-family="monospace" font-size="12" style="background:white">'
        f"{''.join(parts)}</svg>"
    )


def _top(position: int) -> int:
    return _ROW * (position + 1) + 10


def _legend(formats: Sequence[str]) -> Iterator[str]:
    for position, format in enumerate(formats):
        left = 10 + 130 * position
        yield f'<rect x="{left}" y="10" width="12" height="12" fill="{_colour(format)}"/>'
        yield f'<text x="{left + 18}" y="21">{format}</text>'


def _edge(source: int, target: int, box: float) -> str:
    if target == source + 1:
        path = f"M{_GUTTER + box / 2:.0f} {_top(source) + _BOX}V{_top(target)}"
    else:
        bulge = _GUTTER * (1 - 1.3 * (target - source) / (target - source + 8))
        start, end = (_top(position) + _BOX // 2 for position in (source, target))
        path = f"M{_GUTTER} {start}C{bulge:.0f} {start} {bulge:.0f} {end} {_GUTTER} {end}"
    return f'<path d="{path}" fill="none" stroke="{_INK}"/>'


def _box(step: Step, note: str, top: int, width: float) -> str:
    tip = html.escape(f"{step.lowering.input}: {step.lowering.reason}")
    return (
        f'<g><title>{tip}</title><rect x="{_GUTTER}" y="{top}" width="{width:.0f}" height="{_BOX}" '
        f'rx="4" fill="{_colour(str(step.lowering.input))}"/>'
        f'<text x="{_GUTTER + 8}" y="{top + 14}">{html.escape(_label(step))}</text>'
        f'<text x="{_GUTTER + width + 8:.0f}" y="{top + 14}" fill="{_INK}">'
        f"{html.escape(note)}</text></g>"
    )
