"""`npu-emu diff`: msprobe's metrics for two runs, and the first operator that diverges."""

import collections
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_emu.accuracy.diff.sources import Entry, Place, read_entries
from npu_emu.accuracy.diff.values import Constant, Finding, Tensor, Value, compared, is_broken
from precision.display import aligned

JSON_VERSION = 1
THRESHOLD = 0.01
_MOST_ROWS = 30
# Calls that do not read their first argument, which is often memory that was never written.
_FILLS_FIRST_ARGUMENT = re.compile(
    r"\w+\.(copy_|fill_|zero_|normal_|uniform_|random_|exponential_|new_\w+|\w+_like)\..*"
    r"|\w*Distributed\.(i?recv|broadcast|scatter|_?all_gather|_?reduce_scatter|all_to_all).*"
)


class Difference(NamedTuple):
    """An operator's input or output, compared across two runs. `cause` explains any divergence."""

    name: str
    metrics: dict[str, float]
    cause: str | None


class Diff(NamedTuple):
    """Two runs, compared."""

    # One for each tensor or float in both runs, and any other diverging value, in tested-run order.
    differences: Sequence[Difference]
    unpaired: Sequence[str]  # Names of operator calls that only one of the two runs has.
    not_compared: Mapping[str, Sequence[str]]  # Names of values not fully compared, by reason.

    @property
    def first(self) -> Difference | None:
        """The first value that diverges, if any does."""
        return next((x for x in self.differences if x.cause), None)

    def omissions(self) -> list[str]:
        """A line of text for each reason why values were not compared."""
        kinds = {"only one run has these entries": self.unpaired, **self.not_compared}
        return [
            f"Not compared: {len(names)}, such as {names[0]}: {reason}."
            for reason, names in kinds.items()
            if names
        ]

    def as_text(self) -> str:
        """A table of the values around the first divergence, and a line with the outcome."""
        end = self.differences.index(self.first) + 4 if self.first else len(self.differences)
        shown = self.differences[max(end - _MOST_ROWS, 0) : end]
        columns = list(dict.fromkeys(name for x in shown for name in x.metrics))
        rows = [["result", "", *columns]]
        for name, metrics, cause in shown:
            numbers = (format(metrics[c], ".4g") if c in metrics else "" for c in columns)
            rows.append([name, "diverges" if cause else "", *numbers])
        diverging = sum(bool(x.cause) for x in self.differences)
        count = f"{diverging} of {len(self.differences)} results diverge."
        first = f" The first is {self.first.name}: {self.first.cause}." if self.first else ""
        return "\n".join([aligned(rows, 2), "", *self.omissions(), count + first])

    def as_json(self) -> str:
        """Every difference and omission, as JSON. Numbers that are not finite are null."""
        rows = []
        for name, metrics, cause in self.differences:
            finite = {key: x if math.isfinite(x) else None for key, x in metrics.items()}
            rows.append({"name": name, "metrics": finite, "cause": cause})
        about = {"version": JSON_VERSION, "first": self.first and self.first.name}
        left_out = {"unpaired": self.unpaired, "not_compared": self.not_compared}
        return json.dumps(about | left_out | {"results": rows}, indent=2)


def diff(target: Path, golden: Path, threshold: float = THRESHOLD) -> Diff:
    """Compare two dumps or reports, pairing their entries by name."""
    if not 0 <= threshold < 1:
        raise ValueError(f"The threshold must lie between 0 and 1, not {threshold}.")
    ours, theirs = read_entries(target), read_entries(golden)
    if ours.keys().isdisjoint(theirs):
        examples = " and ".join(repr(next(iter(entries), None)) for entries in (ours, theirs))
        raise ValueError(f"The two have no entry of the same name. They begin with {examples}.")

    differences: list[Difference] = []
    plain_results: list[Difference] = []  # Matching ints and strings, shown if nothing else is.
    unpaired = []
    not_compared = collections.defaultdict(list)
    with np.errstate(all="ignore"):
        for name, entry in (ours | theirs).items():
            if name not in ours or name not in theirs:
                unpaired.append(name)
                if any(_fails(place, value) for place, value in entry.items()):
                    cause = "only one run has it, and there it fails"
                    differences.append(Difference(name, {}, cause))
                continue
            for place, value, finding in _findings(name, ours[name], theirs[name], threshold):
                row = Difference(".".join((name, *place)), finding.metrics or {}, finding.cause)
                if finding.omission:
                    not_compared[finding.omission].append(row.name)
                if finding.metrics is None:
                    continue
                if row.cause or isinstance(value, Tensor):
                    differences.append(row)
                elif not _is_input(place):  # Don't list non-tensor inputs that both runs agree on.
                    (differences if row.metrics else plain_results).append(row)

    found = Diff(differences or plain_results, unpaired, not_compared)
    if not found.differences:
        raise ValueError(" ".join(["No value could be compared.", *found.omissions()]))
    return found


def _findings(
    name: str, ours: Entry, theirs: Entry, threshold: float
) -> Iterator[tuple[Place, Value, Finding]]:
    """Compare each value, inputs first, of the operator call `name`, which both runs have."""
    both = ours | theirs
    if all(x == Constant(None) for x in (*ours.values(), *theirs.values())):
        yield (), Constant(None), Finding(omission="the entries hold no values")
    has_result = any(isinstance(x, Tensor) and not _is_input(at) for at, x in both.items())
    overwritten = [("input", "out")]
    if _FILLS_FIRST_ARGUMENT.match(name):
        overwritten.append(("input", "0"))

    for place in sorted(both, key=lambda place: not _is_input(place)):
        value = both[place]
        if has_result and place[:2] in overwritten:
            yield place, value, Finding(omission="the call does not read them")
        elif place in ours and place in theirs:
            yield place, value, compared(ours[place], theirs[place], threshold)
        elif value != Constant(None):
            yield place, value, _of_one_run(place, value, theirs if place in ours else ours)


def _of_one_run(place: Place, value: Value, other: Entry) -> Finding:
    if _fails(place, value):
        return Finding({}, "only one run has it, and there it fails")
    # A dump may leave out all inputs or all outputs, and a report has only the first output.
    outputs = [x for at, x in other.items() if at[:1] == ("output",)]
    is_report = any(isinstance(x, Tensor) and x.verdict for x in outputs)
    if place[:1] == ("output",) and outputs and not is_report:
        return Finding({}, "only one run has this result")
    return Finding(omission="only one run has these values")


def _is_input(place: Place) -> bool:
    return place[:1] == ("input",)


def _fails(place: Place, value: Value) -> bool:
    if place == ("is_nan",):  # The NaN flag that msprobe's `nan_check` read from the device.
        return isinstance(value, Constant) and bool(value.value)
    return not _is_input(place) and is_broken(value)
