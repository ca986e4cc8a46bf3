"""The error of one array against a reference, measured on the host in float64."""

import dataclasses
import math
from typing import Any

import numpy as np

from npu_emu.dispatch.arguments import ArrayLike
from npu_emu.dispatch.dispatcher import as_host_array
from npu_emu.state.store import current_settings
from precision.display import html_rows
from precision.formats import FLOAT64, BlockFormat, Format, Integer, data_type


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """Error measures. An Inf or NaN that the other array does not share is an infinite error.

    Attributes:
        format: The format whose ULP and range are used.
        count: The number of values.
        different: How many are not equal. NaN equals NaN, and -0 equals +0.
        max_abs: The largest absolute error, which is at `worst_index`.
        mean_abs: The mean absolute error.
        max_rel: The largest error relative to the reference's magnitude.
        median_rel: The median of those.
        norm_rel: The L2 norm of the errors over that of the reference's finite values.
        max_ulp: The largest error, in units of the format's spacing at the reference.
        mean_ulp: The mean of those.
        effective_bits: `-log2(median_rel)`. It is infinite when most values are exact.
        overflow: Finite references that gave Inf, and references beyond the format's range that
            did not come out as they are, so saturation counts too.
        invalid: Places where only one array is NaN.
        underflow: Non-zero references that gave zero.

    >>> ne.compare([1.0, 2.5], [1.0, 2.0]).worst_index
    (1,)
    """

    format: str
    count: int
    different: int
    max_abs: float
    mean_abs: float
    worst_index: tuple[int, ...]
    max_rel: float
    median_rel: float
    norm_rel: float
    max_ulp: float
    mean_ulp: float
    effective_bits: float
    overflow: int
    invalid: int
    underflow: int

    def _rows(self) -> list[tuple[str, str]]:
        bits = f"{self.effective_bits:.2f}" if self.median_rel else "all: most values are exact"
        return [
            ("values", f"{self.count:,}, of which {self.different:,} differ"),
            (
                "absolute error",
                f"max {self.max_abs:.3g} at {self.worst_index}, mean {self.mean_abs:.3g}",
            ),
            (
                "relative error",
                f"max {self.max_rel:.3g}, median {self.median_rel:.3g}, L2 {self.norm_rel:.3g}",
            ),
            (f"ULP of {self.format}", f"max {self.max_ulp:.4g}, mean {self.mean_ulp:.4g}"),
            ("effective bits", bits),
            (
                "range events",
                f"{self.overflow:,} overflow, {self.invalid:,} invalid, "
                f"{self.underflow:,} underflow",
            ),
        ]

    def __repr__(self) -> str:
        width = max(len(label) for label, _ in self._rows())
        return "\n".join(f"{label:{width}}  {text}" for label, text in self._rows())

    def _repr_html_(self) -> str:
        return html_rows(self._rows())


def compare(actual: ArrayLike, reference: ArrayLike, *, format: Any = None) -> Comparison:
    """Measure the error of `actual` against `reference`, in float64. The result prints.

    ULPs and range are those of `actual`'s dtype, or of `format`.

    >>> ne.compare(np.float16([1.0, 65504.0, 0.0]), [1.0001, 1e5, 1e-9])
    values          3, of which 3 differ
    absolute error  max 3.45e+04 at (1,), mean 1.15e+04
    relative error  max 1, median 0.345, L2 0.345
    ULP of float16  max 539, mean 179.7
    effective bits  1.54
    range events    1 overflow, 0 invalid, 1 underflow
    """
    given, expected = as_host_array(actual), as_host_array(reference)
    if given.shape != expected.shape or given.size == 0:
        raise ValueError(
            f"compare needs non-empty arrays of one shape, not {given.shape} and {expected.shape}."
        )
    unit = unit_of(given, format)
    with np.errstate(all="ignore"):
        got, want = given.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        same = (got == want) | (np.isnan(got) & np.isnan(want))

        def errors(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
            return np.where(same, 0.0, np.where(np.isnan(values), np.inf, values))

        absolute = errors(np.abs(got - want))
        relative = errors(absolute / np.abs(want))
        ulps = errors(absolute / spacing(unit, want))
        median = float(np.median(relative))
        largest = unit.max + spacing(unit, np.float64(unit.max)) / 2
        beyond = np.isinf(got) | (np.abs(want) >= largest)
        return Comparison(
            format=unit.name,
            count=got.size,
            different=int(np.count_nonzero(~same)),
            max_abs=float(absolute.max()),
            mean_abs=float(absolute.mean()),
            worst_index=tuple(map(int, np.unravel_index(absolute.argmax(), given.shape))),
            max_rel=float(relative.max()),
            median_rel=median,
            norm_rel=float(_norm(absolute) / _norm(want[np.isfinite(want)]))
            if absolute.any()
            else 0.0,
            max_ulp=float(ulps.max()),
            mean_ulp=float(ulps.mean()),
            effective_bits=0.0 - math.log2(median) if median else math.inf,
            overflow=int(np.count_nonzero(beyond & ~same & ~np.isnan(want))),
            invalid=int(np.count_nonzero(np.isnan(got) != np.isnan(want))),
            underflow=int(np.count_nonzero((got == 0) & np.isfinite(want) & (want != 0))),
        )


def unit_of(actual: np.ndarray[Any, Any], format: Any) -> Format | Integer:
    """The format that an array is judged in: `format`, or else its dtype."""
    if format is None:
        return data_type("uint8" if actual.dtype == bool else actual.dtype)
    if str(format) == FLOAT64.name or format is np.float64:
        return FLOAT64
    found = current_settings().hardware.number_format(format)
    if isinstance(found, BlockFormat):
        raise ValueError(f"{found} has no fixed ULP. Give its element format, {found.element}.")
    return found


def spacing(unit: Format | Integer, x: Any) -> Any:
    """The last place of a format at each of `x`."""
    if isinstance(unit, Integer):
        return 1.0
    exponent = np.where(
        x == 0, unit.min_exponent, np.maximum(np.frexp(x)[1] - 1, unit.min_exponent)
    )
    return np.ldexp(1.0, exponent - unit.fraction_bits_at(exponent))


def _norm(x: np.ndarray[Any, Any]) -> np.float64:
    """The L2 norm, scaled so that the squares stay in range."""
    scale = np.abs(x).max(initial=0.0)
    return np.float64(scale * np.linalg.norm(x / scale) if 0 < scale < np.inf else scale)
