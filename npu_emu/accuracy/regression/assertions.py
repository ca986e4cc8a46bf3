"""Assertions on arrays, with the vendor's tolerances."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from npu_emu.accuracy.measures.comparison import compare, spacing, unit_of
from npu_emu.accuracy.programs import plain
from npu_emu.dispatch.arguments import real
from npu_emu.dispatch.dispatcher import as_host_array
from npu_emu.dispatch.operands import DeviceOperand
from precision.errors import choose
from precision.formats import FLOAT32, Format, Integer
from precision.tolerances import Tolerance, limits_for

Host = np.ndarray[Any, Any]
# From the errors, the expected values and their format to what is wrong, if anything is.
Standard = Callable[[Host, Host, Format], str | None]


def _is_array(x: object) -> bool:
    """A list of numbers is one array, and a list of arrays a pytree."""
    is_numbers = isinstance(x, list | tuple) and all(
        isinstance(n, int | float) for n in jax.tree.leaves(x)
    )
    return is_numbers or isinstance(x, DeviceOperand)


def named_arrays(tree: Any) -> dict[str, Host]:
    """A pytree's arrays on the host, by their paths."""
    leaves = jax.tree.leaves_with_path(plain(tree), _is_array)
    if not leaves:
        raise ValueError(f"There is no array to compare in {tree!r}.")
    return {jax.tree_util.keystr(path): as_host_array(x) for path, x in leaves}


def _within(rtol: float, atol: float) -> Standard:
    def judge(error: Host, expected: Host, format: Format) -> str | None:
        wrong = np.count_nonzero(error > atol + rtol * np.abs(expected))
        return (
            f"{wrong:,} of {error.size:,} values are beyond rtol={rtol:g}, atol={atol:g}"
            if wrong
            else None
        )

    return judge


def _ecosystem(error: Host, expected: Host, format: Format) -> str | None:
    relative, limit = error / (np.abs(expected) + 1e-7), limits_for(format).ecosystem
    if relative.mean() < limit and relative.max() < 10 * limit:
        return None
    found = f"MERE is {relative.mean():.3g} and MARE {relative.max():.3g}"
    return f"{found}, for limits of {limit:.3g} and {10 * limit:.3g}"


def _mixed(error: Host, expected: Host, format: Format) -> str | None:
    _, limit, cap = limits_for(format)
    share = np.mean(error <= limit * (1 + np.abs(expected)))
    if share < 0.99:
        return f"{share:.1%} of the values are within rtol=atol={limit:.3g}, and 99% must be"
    too_far = error > np.maximum(cap, 32 * spacing(format, expected))
    return f"an error of {error[too_far].max():.3g} is beyond the cap" if too_far.any() else None


def _ulp(error: Host, expected: Host, format: Format) -> str | None:
    ulps = error / spacing(format, np.where(expected == 0, 1.0, expected))
    if format != FLOAT32:
        share = np.mean(ulps > 1)
        return None if share < 0.001 else f"{share:.2%} of the values are beyond 1 ULP"
    if ulps.mean() < 64 or np.mean(ulps > 32) < 0.05:
        return None
    return f"the mean is {ulps.mean():.3g} ULP, and {np.mean(ulps > 32):.1%} are beyond 32"


_STANDARDS: dict[str, Standard | None] = {
    "inductor": None,
    "ecosystem": _ecosystem,
    "mixed": _mixed,
    "ulp": _ulp,
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    format: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    standard: str = "inductor",
    msg: str = "",
) -> None:
    """Raise `AssertionError` unless two arrays, or pytrees of them, are close. NaN equals NaN.

    The default is the vendor's table for the dtype of `actual`. Integers must be equal.

    Args:
        actual: The result.
        expected: What it should be, with the same shapes, in any dtype.
        format: Judge as for this format, such as the `"float16"` or `"hf32"` that an operator was
            lowered to. Its rounding acts on every term of a sum, so `atol` grows with `expected`.
        rtol: With `atol`, it replaces the table's. Either may be given alone.
        atol: `abs(actual - expected) <= atol + rtol * abs(expected)`.
        standard: `"inductor"`, or the vendor's `"ecosystem"`, `"mixed"` or `"ulp"`.
        msg: Words to put before the message.

    >>> ne.testing.assert_close(np.float16([1000.5]), [1000.0])
    >>> ne.testing.assert_close(np.float32([1000.5]), [1000.0])
    Traceback (most recent call last):
    AssertionError: 1 of 1 values are beyond rtol=1.3e-06, atol=1e-05...
    """
    __tracebackhide__ = True
    judge = choose("standard", standard, _STANDARDS)
    if judge and (rtol, atol) != (None, None):
        raise ValueError(f"The {standard} standard has its own limits, so leave out rtol and atol.")
    if not all(x is None or real(x, "A tolerance") >= 0 for x in (rtol, atol)):
        raise ValueError(f"rtol and atol must not be negative or NaN, but are {rtol} and {atol}.")
    ours, theirs = named_arrays(actual), named_arrays(expected)
    if ours.keys() != theirs.keys():
        raise AssertionError(f"The structures differ: {list(ours)} for {list(theirs)}.")
    for name, x in ours.items():
        label, y = f"{msg}{name}: " * bool(msg or name), theirs[name]
        if x.shape != y.shape:
            raise AssertionError(f"{label}the shape is {x.shape}, and should be {y.shape}.")
        if x.size and (problem := _problem(x, y, format, Tolerance(rtol, atol), judge)):
            raise AssertionError(f"{label}{problem}.\n{compare(x, y, format=format)}")


def _problem(x: Host, y: Host, format: Any, given: Tolerance, judge: Standard | None) -> str | None:
    unit = unit_of(x, format)
    if isinstance(unit, Integer) and not any(given):
        return None if np.array_equal(x, y) else "integers differ"
    got, want = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
    special = ~np.isfinite(got) | ~np.isfinite(want)
    if not np.array_equal(got[special], want[special], equal_nan=True):
        return "Inf or NaN is in other places"
    got, want = np.where(special, 0, got), np.where(special, 0, want)
    unit = FLOAT32 if isinstance(unit, Integer) else unit
    rtol, atol = given.for_type(unit)
    if format is not None and unit.fraction_bits < FLOAT32.fraction_bits:
        # The table has no row for other formats: they get two of their last places.
        rtol = max(rtol, 2.0 ** (1 - unit.fraction_bits)) if given.rtol is None else rtol
        typical = np.median(np.abs(want[want != 0])) if want.any() else 0.0
        atol = atol + 2 * rtol * typical if given.atol is None else atol
    return (judge or _within(rtol, atol))(np.abs(got - want), want, unit)


def assert_same_bits(actual: Host, expected: Host, label: str) -> None:
    """Assert that arrays of one dtype and shape have equal bits. NaN equals NaN."""
    __tracebackhide__ = True
    words = f"u{actual.itemsize}"
    differing = (actual.view(words) != expected.view(words)) & ~(
        (actual != actual) & (expected != expected)
    )
    if differing.any():
        count = f"{differing.sum():,} of {actual.size:,} values"
        raise AssertionError(f"{label}: the bits of {count} differ.\n{compare(actual, expected)}")
