"""`npu-emu diff`: msprobe's metrics for two runs, and the first operator that diverges."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from npu_emu.accuracy.diff_sources import Output, read_entries
from npu_emu.accuracy.msprobe import STATISTICS, Host, statistics_of
from precision.display import aligned

JSON_VERSION = 1
THRESHOLD = 0.01
_LEAST_COSINE = 0.99  # msprobe's guidance.
_MOST_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Difference:
    """One result of an operator in both runs. `cause` says why it diverges, if it does."""

    name: str
    metrics: dict[str, float]
    cause: str | None


@dataclasses.dataclass(frozen=True)
class Diff:
    """The results that both runs have, in the target's order, and the names that only one has."""

    differences: Sequence[Difference]
    unpaired: Sequence[str]

    @property
    def first(self) -> Difference | None:
        """The first that diverges."""
        return next((x for x in self.differences if x.cause), None)

    def as_text(self) -> str:
        """The rows around the first divergence, and the outcome."""
        end = self.differences.index(self.first) + 4 if self.first else len(self.differences)
        shown = self.differences[max(end - _MOST_ROWS, 0) : end]
        columns = list(dict.fromkeys(name for x in shown for name in x.metrics))
        rows = [
            [
                x.name,
                "diverges" if x.cause else "",
                *(format(x.metrics.get(c, math.nan), ".4g") for c in columns),
            ]
            for x in shown
        ]
        lines = [aligned([["result", "", *columns], *rows], 2), ""]
        if self.unpaired:
            lines.append(f"Only in one run: {len(self.unpaired)}, such as {self.unpaired[0]}.")
        if blind := sum(not (x.metrics or x.cause) for x in self.differences):
            lines.append(f"Values not compared, as a report has no reference: {blind}.")
        diverging = sum(bool(x.cause) for x in self.differences)
        count = f"{diverging} of {len(self.differences)} results diverge."
        first = f" The first is {self.first.name}: {self.first.cause}." if self.first else ""
        return "\n".join([*lines, count + first])

    def as_json(self) -> str:
        """Every row. Numbers that are not finite are null."""
        rows = [
            vars(x)
            | {"metrics": {k: v if math.isfinite(v) else None for k, v in x.metrics.items()}}
            for x in self.differences
        ]
        about = {"version": JSON_VERSION, "first": self.first and self.first.name}
        return json.dumps(about | {"unpaired": self.unpaired, "results": rows}, indent=2)


def diff(target: Path, golden: Path, threshold: float = THRESHOLD) -> Diff:
    """Compare two dumps or reports, pairing their entries by name."""
    if not 0 <= threshold < 1:
        raise ValueError(f"The threshold must lie between 0 and 1, not {threshold}.")
    ours, theirs = read_entries(target), read_entries(golden)

    def differences() -> Iterator[Difference]:
        for name in ours | theirs:
            if name not in ours or name not in theirs:
                if any(map(_is_broken, ours[name] if name in ours else theirs[name])):
                    yield Difference(name, {}, "only one run has it, and there it fails")
                continue
            if len(ours[name]) != len(theirs[name]):
                yield Difference(name, {}, f"{len(ours[name])} results for {len(theirs[name])}")
            for index, pair in enumerate(zip(ours[name], theirs[name], strict=False)):
                yield Difference(f"{name}.output.{index}", *_compared(*pair, threshold))

    with np.errstate(all="ignore"):
        found = list(differences())
    if not found or ours.keys().isdisjoint(theirs):
        examples = " and ".join(repr(next(iter(entries), None)) for entries in (ours, theirs))
        raise ValueError(f"The two have no entry of the same name. They begin with {examples}.")
    return Diff(found, [name for name in ours | theirs if (name in ours) != (name in theirs)])


def _is_broken(output: Output) -> bool:
    statistics = output.statistics or (statistics_of(output.read()) if output.read else ())
    return output.passed is False or not all(x < math.inf for x in statistics[:1])


def _compared(a: Output, b: Output, threshold: float) -> tuple[dict[str, float], str | None]:
    if a.read and b.read:
        return _of_tensors(a.read().astype(np.float64), b.read().astype(np.float64), threshold)
    if None not in (a.shape, b.shape) and a.shape != b.shape:
        return {}, f"its shape is {a.shape} for {b.shape}"
    ours, theirs = (x.statistics or (x.read and statistics_of(x.read())) for x in (a, b))
    metrics, cause = _of_statistics(ours, theirs, threshold) if ours and theirs else ({}, None)
    if a.passed is not None and b.passed is not None and a.passed != b.passed:
        cause = f"its verdict is {a.verdict} for {b.verdict}"
    return metrics, cause


def _of_tensors(a: Host, b: Host, threshold: float) -> tuple[dict[str, float], str | None]:
    if a.shape != b.shape:
        return {}, f"its shape is {a.shape} for {b.shape}"
    special = ~np.isfinite(a) | ~np.isfinite(b)
    if not np.array_equal(a[special], b[special], equal_nan=True):
        return {}, "Inf or NaN is in other places"
    a, b = (np.where(special, 0, x).ravel() if x.size else np.zeros(1) for x in (a, b))
    error, norms = np.abs(a - b), np.linalg.norm(a) * np.linalg.norm(b)
    relative = error / np.where(b == 0, np.finfo(np.float32).eps, np.abs(b))
    metrics = {
        "Cosine": a @ b / norms if a.any() or b.any() else 1.0,
        "EucDist": np.linalg.norm(error),
        "MaxAbsErr": error.max(),
        "MaxRelativeErr": relative.max(),
        "One Thousandth": np.mean(relative < 0.001),
        "Five Thousandths": np.mean(relative < 0.005),
    }
    cause, share = None, metrics["EucDist"] / np.linalg.norm(b)
    if not metrics["Cosine"] > _LEAST_COSINE:
        cause = f"its cosine is {metrics['Cosine']:.4g}"
    elif share > threshold:
        cause = f"its error is {share:.2g} of its norm"
    return {name: float(value) for name, value in metrics.items()}, cause


def _of_statistics(
    ours: Sequence[float], theirs: Sequence[float], threshold: float
) -> tuple[dict[str, float], str | None]:
    a, b = np.array(ours), np.array(theirs)
    gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b)
    metrics = {f"{name} diff": float(gap) for name, gap in zip(STATISTICS, gaps, strict=True)}
    # A mean or an extreme near 0 is judged beside the largest magnitude.
    peak = np.abs(b[:2][np.isfinite(b[:2])]).max(initial=0)
    for name, gap, size, x, y in zip(STATISTICS, gaps, (peak, peak, peak, b[3]), a, b, strict=True):
        if gap and not abs(gap) <= threshold * np.nan_to_num(size, posinf=0):
            return metrics, f"its {name} is {x:.6g} for {y:.6g}"
    return metrics, None
