"""Rounding in exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

MODES = ("nearest_even", "nearest_away", "floor", "ceil", "trunc", "odd")


def to_whole(x: Fraction, mode: str) -> int:
    low, high = math.floor(x), math.ceil(x)
    inward, outward = (low, high) if x > 0 else (high, low)
    if mode.startswith("nearest") and x - low != high - x:
        return low if x - low < high - x else high
    return {
        "nearest_even": high if low % 2 else low,
        "nearest_away": outward,
        "floor": low,
        "ceil": high,
        "trunc": inward,
        "odd": low if low % 2 else high,
    }[mode]


def round_exactly(x, exponent_bits, fraction_bits, mode="nearest_even") -> float:
    """A number in an IEEE-style format."""
    if not isinstance(x, Fraction | int) and (x == 0 or not math.isfinite(x)):
        return x
    x, top = Fraction(x), 2 ** (exponent_bits - 1) - 1
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, 1 - top) - fraction_bits)
    result = abs(to_whole(x / spacing, mode) * spacing)
    largest = (2 - Fraction(1, 2**fraction_bits)) * 2**top
    if result > largest:
        outward = mode.startswith("nearest") or mode == ("ceil" if x > 0 else "floor")
        result = math.inf if outward else largest
    return -float(result) if x < 0 else float(result)


def rounded(x, exponent_bits, fraction_bits, mode="nearest_even", dtype=np.float32):
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        values = x.astype(np.float64).ravel().tolist()
    results = [round_exactly(value, exponent_bits, fraction_bits, mode) for value in values]
    return np.reshape(results, x.shape).astype(dtype)


def saturated(x):
    largest = float(ml_dtypes.finfo(x.dtype).max)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    return np.nan_to_num(wide, nan=0.0, posinf=largest, neginf=-largest).astype(x.dtype)


def hifloat8_value(code: int) -> float:
    """One code, read off its bit string."""
    special = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
    if code in special:
        return special[code]
    sign, bits = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    prefix, width = next(
        pair
        for pair in [("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)]
        if bits.startswith(pair[0])
    )
    field, fraction = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if width else 0
    return sign * 2.0**exponent * (1 + int(fraction, 2) / 2 ** len(fraction))


# Ascending, with the value that the infinity's code stands in for.
HIFLOAT8_GRID = np.array(sorted(min(hifloat8_value(code), 49152.0) for code in range(128)))


def hifloat8_neighbours(x):
    size = np.minimum(np.abs(x), 49152.0)
    above = np.minimum(np.searchsorted(HIFLOAT8_GRID, size, side="right"), 127)
    return size, HIFLOAT8_GRID[above - 1], HIFLOAT8_GRID[above]


def signed_hifloat8(size, x):
    return (np.copysign(np.where(size > 32768, np.inf, size), x) + 0.0).astype(np.float32)
