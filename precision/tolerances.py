"""The tolerance test, and the vendor's tables of tolerances."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from precision.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, DataType, Format

RTOL_ATOL_VARIABLE = "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL"

_INDUCTOR_RTOL: dict[DataType, float] = {FLOAT16: 1e-3, BFLOAT16: 1.6e-2}
_INDUCTOR_OTHER_RTOL, _INDUCTOR_ATOL = 1.3e-6, 1e-5

Values = TypeVar("Values", np.ndarray, jax.Array)


class Tolerance(NamedTuple):
    """rtol and atol. None means the default of torch_npu's Inductor accuracy checker."""

    rtol: float | None = None
    atol: float | None = None

    def for_type(self, type: DataType) -> tuple[float, float]:
        """`(rtol, atol)` for results of one type."""
        rtol = _INDUCTOR_RTOL.get(type, _INDUCTOR_OTHER_RTOL) if self.rtol is None else self.rtol
        return rtol, _INDUCTOR_ATOL if self.atol is None else self.atol

    def bound(self, expected: Values, type: DataType) -> Values:
        """The largest absolute error that is allowed at each expected value of a `type` result."""
        rtol, atol = self.for_type(type)
        return atol + rtol * abs(expected)


def inductor_tolerance(environment: Mapping[str, str]) -> Tolerance:
    """Parse Inductor's tolerance variable. As in torch_npu, a malformed part only warns."""
    given = {}
    for part in filter(None, map(str.strip, environment.get(RTOL_ATOL_VARIABLE, "").split(","))):
        with contextlib.suppress(ValueError):
            if match := re.fullmatch(r"([ra]tol)\s*=\s*([0-9.e+-]+)", part.lower()):
                given[match[1]] = float(match[2])
                continue
        message = f"{RTOL_ATOL_VARIABLE}: {part!r} is skipped. Write rtol=1e-6,atol=1e-7."
        warnings.warn(message, stacklevel=2)
    return Tolerance(**given)


class Limits(NamedTuple):
    """One format's error limits in the vendor's accuracy standards for operators."""

    ecosystem: float  # The vendor's limit on mean relative error; 10x this on the largest.
    mixed: float  # Both rtol and atol, in the vendor's mixed (relative plus absolute) error test.
    cap: float  # The largest absolute error allowed in the vendor's test by rtol and atol.


_LIMITS = {
    FLOAT16: Limits(2.0**-10, 2.0**-10, 0.1),
    BFLOAT16: Limits(2.0**-7, 2.0**-7, 0.1),
    FLOAT32: Limits(2.0**-13, 2.0**-13, 0.01),
    E4M3: Limits(2.0**-3, 2.0**-3, 1.0),
    E5M2: Limits(2.0**-2, 2.0**-2, 1.0),
}
_HF32_LIMITS = Limits(2.0**-11, 2.0**-10, 0.1)


def limits_for(format: Format) -> Limits:
    """The limits that the vendor's operator standards set for results in `format`."""
    if format.name.startswith(("hf32", "tf32")):
        return _HF32_LIMITS
    if format not in _LIMITS:
        raise ValueError(f"The vendor's standards have no limits for {format}. Give rtol and atol.")
    return _LIMITS[format]
