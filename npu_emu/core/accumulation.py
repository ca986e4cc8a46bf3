"""Matrix products in the modelled order, and in the host's.

Arrays here are `[batch, rows, columns]` carriers. A product of two float32 values is exact in
float64, so it does not matter whether the compiler fuses it with the addition that follows.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.reductions import pad_axis
from precision import codes
from precision.formats import FLOAT32, FLOAT64, Integer
from precision.rounding import round_float

# Tuned on x86-64: a strip of B stays in L1 and a tile of sums in L2. None of them affects a bit.
_STRIP_COLUMNS = 128
_TILE_ROWS = 1024
_TILE_ELEMENTS = _STRIP_COLUMNS * _TILE_ROWS
_PRODUCTS_PER_PASS = 16

Settle = Callable[[Array, Array], Array]


def settle_normal(accumulator: Array, group_sum: Array) -> Array:
    """Add a group to a float32 accumulator that is known never to be subnormal."""
    # The no-op `reduce_precision` keeps XLA from cancelling this narrowing with the next widening.
    return lax.reduce_precision(
        (accumulator.astype(jnp.float64) + group_sum).astype(jnp.float32), 8, 23
    )


def settle_any(accumulator: Array, group_sum: Array) -> Array:
    """Add a group to a float32 accumulator that is held in float64."""
    return round_float(accumulator + group_sum, FLOAT32).value


def settle_integer(type: Integer) -> Settle:
    """Add a group to a saturating integer accumulator that is held in float64."""
    return lambda accumulator, group_sum: jnp.clip(accumulator + group_sum, type.min, type.max)


def in_order(a: Array, b: Array, initial: Array, group: int, settle: Settle) -> Array:
    """`initial + a @ b`, with `group` products summed before each `settle`, in ascending K."""
    batch, m, k = a.shape
    n = b.shape[2]
    if n < 16 < m:  # The innermost loop runs along a row, so make the rows long.
        return in_order(b.mT, a.mT, initial.mT, group, settle).mT

    group = min(group, k)
    groups_per_pass = 1 if settle is settle_any else max(_PRODUCTS_PER_PASS // group, 1)
    depth = group * min(groups_per_pass, math.ceil(k / group))
    row_tiles, rows = _divide_evenly(m, _TILE_ROWS)
    all_strips, columns = _divide_evenly(n, _STRIP_COLUMNS, multiple=8 if n > _STRIP_COLUMNS else 1)
    strips_that_fit = max(_TILE_ELEMENTS // (max(rows, 64) * columns), 1)
    column_tiles, strips = _divide_evenly(all_strips, strips_that_fit)
    batch_tiles, items = _divide_evenly(batch, strips_that_fit // strips)

    def padded(x: Array, height: int, width: int, value: float = 0.0) -> Array:
        return pad_axis(pad_axis(pad_axis(x, 0, items), 1, height, value), 2, width, value)

    # Padded products are -0, the one value whose addition changes no bit.
    a = padded(a, rows, depth, -0.0).reshape(batch_tiles, items, row_tiles, rows, -1, depth)
    b = padded(b, depth, strips * columns).reshape(
        batch_tiles, items, -1, depth, column_tiles, strips, columns
    )
    c = padded(initial, rows, strips * columns).reshape(
        batch_tiles, items, row_tiles, rows, column_tiles, strips, columns
    )

    def one_pass(sums: Array, operands: tuple[Array, Array]) -> tuple[Array, None]:
        left, right = operands  # [items, rows, depth] and [items, strips, depth, columns]
        products = [left[:, None, :, i, None] * right[:, :, None, i] for i in range(depth)]
        for start in range(0, depth, group):
            sums = settle(sums, functools.reduce(operator.add, products[start : start + group]))
        return sums, None

    def one_row_of_tiles(a: Array, b: Array, c: Array) -> Array:
        left = codes.load(a, FLOAT64)
        return _each(lambda b, c: lax.scan(one_pass, c, (left, codes.load(b, FLOAT64)))[0], b, c)

    sums = _each(
        lambda a, b, c: _each(lambda a, c: one_row_of_tiles(a, b, c), a, c),
        a.transpose(0, 2, 4, 1, 3, 5),
        b.transpose(0, 4, 2, 1, 5, 3, 6),
        c.transpose(0, 2, 4, 1, 5, 3, 6),
    )
    sums = sums.transpose(0, 3, 1, 5, 2, 4, 6).reshape(batch_tiles * items, row_tiles * rows, -1)
    return sums[:batch, :m, :n]


def _divide_evenly(length: int, most: int, multiple: int = 1) -> tuple[int, int]:
    """How many parts of at most `most` cover `length`, and their size."""
    size = math.ceil(length / math.ceil(length / most) / multiple) * multiple
    return math.ceil(length / size), size


def _each(function: Callable[..., Array], *stacks: Array) -> Array:
    if len(stacks[0]) == 1:
        return function(*(stack[0] for stack in stacks))[None]
    return lax.map(lambda items: function(*items), stacks)


def by_host(a: Array, b: Array, initial: Array | None) -> Array:
    """`initial + a @ b` from the host's GEMM, in the operands' dtype."""
    product = jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    return product if initial is None else product + initial


def least_exponent(x: Array) -> Array:
    """The exponent of the smallest non-zero magnitude, or a huge one if there is none."""
    # Subtracting one sends zero to the top, and costs at most a unit of the exponent.
    return codes.exponent_of((codes.split_sign(x)[1] - 1).min(), codes.format_of(x))
