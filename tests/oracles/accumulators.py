"""Any accumulator, in exact fractions, one sum at a time.

Values are Python floats, so that zeros keep their signs and Inf and NaN follow IEEE 754.
"""

import math
from fractions import Fraction

import numpy as np


def exponent(x, least):
    return max(math.frexp(x)[1] - 1, least)


def rounded(exact, fraction_bits, mode):
    """A fraction that is not zero, in float32's range. Beyond it, every mode gives Inf."""
    size, is_negative = abs(exact), exact < 0
    top = size.numerator.bit_length() - size.denominator.bit_length()
    top -= Fraction(2) ** top > size
    step = Fraction(2) ** (max(top, -126) - fraction_bits)
    down, rest = divmod(size, step)
    goes_up = {
        "nearest_even": 2 * rest > step or (2 * rest == step and down % 2),
        "nearest_away": 2 * rest >= step,
        "floor": rest and is_negative,
        "ceil": rest and not is_negative,
        "trunc": False,
        "odd": rest and down % 2 == 0,
    }[mode]
    size = (down + bool(goes_up)) * step
    return math.copysign(math.inf if size >= 2**128 else float(size), -1 if is_negative else 1)


def add(terms, unit):
    """The exact sum of some floats, rounded once."""
    if not all(map(math.isfinite, terms)) or not any(terms):
        return sum(terms[1:], terms[0])
    exact = sum(map(Fraction, terms))
    return rounded(exact, unit.result_bits, unit.rounding) if exact else 0.0


def add_block(total, pairs, unit, least_exponents):
    products = [x * y for x, y in pairs]  # Two float32 values have an exact product.
    if unit.lanes > 1:
        chains = [0.0] * unit.lanes
        for i, product in enumerate(products):
            chains[i % unit.lanes] = add([chains[i % unit.lanes], product], unit)
        for chain in chains[1:]:
            chains[0] = add([chains[0], chain], unit)
        return add([total, chains[0]], unit)

    if unit.alignment_bits is None:
        block = products[0]
        for product in products[1:]:
            block += product
        is_in_float64 = unit.block > 1 and unit.rounding == "nearest_even"
        return add([total + block] if is_in_float64 else [total, block], unit)

    terms = [total, *products]
    if not all(map(math.isfinite, terms)):
        return add(terms, unit)
    exponents = [sum(map(exponent, pair, least_exponents)) for pair in pairs if all(pair)]
    exponents += [exponent(total, -126)] if total else []
    step = Fraction(2) ** (max(exponents, default=0) - unit.alignment_bits)
    exact = sum(math.trunc(Fraction(term) / step) for term in terms) * step
    return rounded(exact, unit.result_bits, unit.rounding) if exact else 0.0


def mmad(a, b, c, unit, least_exponents=(-126, -126)):
    """`c + a @ b` as float32. `unit` has an accumulator's five fields."""
    a, b = (np.asarray(x).astype(np.float64) for x in (a, b))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], np.shape(c)[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    sums = np.broadcast_to(np.float64(c), (*batch, a.shape[-2], b.shape[-1])).copy()
    for index in np.ndindex(sums.shape):
        row, column = a[index[:-1]].tolist(), b[index[:-2]][:, index[-1]].tolist()
        pairs, total = list(zip(row, column, strict=True)), float(sums[index])
        for first in range(0, len(pairs), unit.block):
            total = add_block(total, pairs[first : first + unit.block], unit, least_exponents)
        sums[index] = total
    return sums.astype(np.float32)
