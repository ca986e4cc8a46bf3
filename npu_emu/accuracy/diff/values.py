"""What a dump or a report holds of one value, and when two such values diverge."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from npu_emu.accuracy.files.msprobe import STATISTICS, Host, statistics_of

_LEAST_COSINE = 0.99  # msprobe's guidance.


class Tensor(NamedTuple):
    """What is known of a tensor. A file may hold any of it."""

    statistics: Mapping[str, float] = {}
    shape: tuple[int, ...] | None = None
    read: Callable[[], Host] | None = None
    checksum: tuple[str, str] | None = None  # What it is a sum of, and its value.
    verdict: str | None = None
    passed: bool | None = None
    lacks_file: bool = False

    def known_statistics(self) -> Mapping[str, float]:
        """Those that were recorded, or else those of its values."""
        if self.statistics or not self.read:
            return self.statistics
        return dict(zip(STATISTICS, statistics_of(self.read()), strict=True))


class Constant(NamedTuple):
    """Anything else. Devices, dtypes and process groups are `free`: they differ by design."""

    value: Any
    free: bool = False


Value = Tensor | Constant


class Finding(NamedTuple):
    """How two values compare.

    Attributes:
        metrics: How far apart they are, or None if that cannot be told at all.
        cause: Why they diverge, if they do.
        omission: What was not compared, and why.
    """

    metrics: dict[str, float] | None = None
    cause: str | None = None
    omission: str | None = None


def is_broken(value: Value) -> bool:
    """Whether it fails, or holds +Inf or NaN. Masks hold -Inf."""
    if isinstance(value, Constant):
        return isinstance(value.value, float) and not value.value < math.inf
    return value.passed is False or not value.known_statistics().get("Max", 0) < math.inf


def compared(a: Value, b: Value, threshold: float) -> Finding:
    """Compare by the best evidence that both have."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        finding = _of_tensors(a, b, threshold)
        if None not in (a.passed, b.passed) and a.passed != b.passed:
            return finding._replace(cause=f"its verdict is {a.verdict} for {b.verdict}")
        return finding
    ours, theirs = ("a tensor" if isinstance(x, Tensor) else json.dumps(x.value) for x in (a, b))
    cause = None if ours == theirs else f"it is {ours:.60} for {theirs:.60}"
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return Finding({}, cause)
    if a.free or b.free:
        return Finding(omission=cause and "they name other devices, dtypes or groups")
    if {type(a.value), type(b.value)} in ({float}, {float, int}):
        metrics, differs = _of_statistics({"Max": a.value}, {"Max": b.value}, threshold)
        return Finding(metrics, differs and cause)
    return Finding() if a.value is b.value is None else Finding({}, cause)


def _of_tensors(a: Tensor, b: Tensor, threshold: float) -> Finding:
    if a.read and b.read:
        return Finding(*_of_arrays(a.read(), b.read(), threshold))
    if None not in (a.shape, b.shape) and a.shape != b.shape:
        return Finding({}, f"its shape is {a.shape} for {b.shape}")
    if 0 in (a.shape or ()):
        return Finding()

    ours, theirs = a.known_statistics(), b.known_statistics()
    metrics, cause = _of_statistics(ours, theirs, threshold)
    if a.checksum and b.checksum and a.checksum[0] == b.checksum[0]:
        if a.checksum != b.checksum:
            cause = cause or f"its checksum is {a.checksum[1]} for {b.checksum[1]}"
        return Finding(metrics, cause)
    if metrics and (a.lacks_file or b.lacks_file):
        return Finding(metrics, cause, "a tensor's file is missing, so only statistics count")
    if metrics and ours.keys() == theirs.keys():
        return Finding(metrics, cause)
    if a.verdict and b.verdict:
        return Finding({}, None, "a report has no reference, so only verdicts count")
    if is_broken(a) != is_broken(b):
        return Finding(metrics, cause or "it fails in one run, and the other lacks its statistics")
    if metrics:
        return Finding(metrics, cause, "one run lacks some of their statistics")
    return Finding(omission="a run has no values, statistics or like checksum for them")


def _of_arrays(a: Host, b: Host, threshold: float) -> tuple[dict[str, float], str | None]:
    if a.shape != b.shape:
        return {}, f"its shape is {a.shape} for {b.shape}"
    a, b = a.astype(np.float64), b.astype(np.float64)
    special = ~np.isfinite(a) | ~np.isfinite(b)
    if not np.array_equal(a[special], b[special], equal_nan=True):
        return {}, "Inf or NaN is in other places"
    a, b = (np.where(special, 0, x).ravel() if x.size else np.zeros(1) for x in (a, b))
    error, norms = np.abs(a - b), np.linalg.norm(a) * np.linalg.norm(b)
    relative = error / np.where(b == 0, np.finfo(np.float32).eps, np.abs(b))
    metrics = {
        "Cosine": a @ b / norms if error.any() else 1.0,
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
    ours: Mapping[str, float], theirs: Mapping[str, float], threshold: float
) -> tuple[dict[str, float], str | None]:
    # A mean or an extreme near 0 is judged beside the largest magnitude.
    sizes = {name: abs(x) if math.isfinite(x) else 0 for name, x in theirs.items()}
    peak = max((size for name, size in sizes.items() if name != "Norm"), default=0)
    metrics, cause = {}, None
    for name in filter(theirs.__contains__, ours):
        x, y = ours[name], theirs[name]
        gap = metrics[f"{name} diff"] = 0.0 if x == y or math.isnan(x) & math.isnan(y) else x - y
        if not abs(gap) <= threshold * (sizes[name] if name == "Norm" else peak):
            cause = cause or f"its {name} is {x:.6g} for {y:.6g}"
    return metrics, cause
