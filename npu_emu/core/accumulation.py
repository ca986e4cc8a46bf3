"""Matrix products in the modelled order, and in the host's.

Arrays here are `[batch, rows, columns]` carriers, and `initial` broadcasts. A product of two
float32 values is exact in float64, so the compiler may fuse it with the next addition.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.reductions import pad_axis
from precision import codes
from precision.formats import FLOAT32, FLOAT64, Integer
from precision.rounding import round_float

# Tuned on x86-64: a strip of B stays in L1 and a tile of sums in L2. None of them affects a bit.
_STRIP_COLUMNS = 128
_TILE_ROWS = 1024
_TILE_ELEMENTS = 1 << 18
_PRODUCTS_PER_PASS = 16

Settle = Callable[[Array, Array], Array]
Finish = Callable[[Array], Array]
Shape = tuple[int, int, int]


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


def in_order(
    a: Array, b: Array, initial: Array, group: int, settle: Settle, finish: Finish = lambda x: x
) -> Array:
    """`initial + a @ b`, with `group` products summed before each `settle`, in ascending K."""
    (batch, m, k), n = a.shape, b.shape[2]
    if n < 16 < m:  # The innermost loop runs along a row, so make the rows long.
        return in_order(b.mT, a.mT, initial.mT, group, settle, finish).mT

    group = min(group, k)
    depth = group * min(max(_PRODUCTS_PER_PASS // group, 1), math.ceil(k / group))
    rows = _even_share(m, _TILE_ROWS)
    columns = n if n <= _STRIP_COLUMNS else math.ceil(_even_share(n, _STRIP_COLUMNS) / 8) * 8
    strips_that_fit = _TILE_ELEMENTS // (max(rows, 64) * columns)
    strips = _even_share(math.ceil(n / columns), strips_that_fit)
    items, width = _even_share(batch, strips_that_fit // strips), strips * columns

    # Padded products are -0, the one value whose addition changes no bit.
    a, b = pad_axis(a, 2, depth, -0.0), pad_axis(b, 1, depth)
    if width > n:
        b = pad_axis(b, 2, width)
        initial = initial if initial.shape[2] == 1 else pad_axis(initial, 2, width)

    def in_strips(x: Array) -> Array:
        return x.reshape(items, -1, strips, columns).swapaxes(1, 2)

    def tile(item: Array, row: Array, column: Array, start: Array) -> Array:
        def one_pass(index: Array, sums: Array) -> Array:
            left = lax.dynamic_slice(a, (item, row, index * depth), (items, rows, depth))
            right = lax.dynamic_slice(b, (item, index * depth, column), (items, depth, width))
            left, right = codes.load(left, FLOAT64), in_strips(codes.load(right, FLOAT64))
            products = [left[:, None, :, i, None] * right[:, :, None, i] for i in range(depth)]
            for first in range(0, depth, group):
                sums = settle(sums, functools.reduce(operator.add, products[first : first + group]))
            return sums

        sums = lax.fori_loop(0, a.shape[2] // depth, one_pass, in_strips(start))
        return finish(sums).swapaxes(1, 2).reshape(items, rows, width)

    return _by_tiles(tile, initial, (batch, m, b.shape[2]), (items, rows, width))[..., :n]


def by_host(a: Array, b: Array, initial: Array | None) -> Array:
    """`initial + a @ b` from the host's GEMM, in the operands' dtype."""
    product = jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    return product if initial is None else product + initial


def by_host_in_float64(a: Array, b: Array, initial: Array, finish: Finish) -> Array:
    """`finish(initial + a @ b)` from the host's float64 GEMM, widening a little at a time."""
    (batch, m, k), n = a.shape, b.shape[2]
    rows, columns = _even_share(m, 512), _even_share(n, 512)

    def tile(item: Array, row: Array, column: Array, start: Array) -> Array:
        left = lax.dynamic_slice(a, (item, row, 0), (1, rows, k))
        right = lax.dynamic_slice(b, (item, 0, column), (1, k, columns))
        return finish(by_host(*(codes.load(x, FLOAT64) for x in (left, right, start))))

    return _by_tiles(tile, initial, (batch, m, n), (1, rows, columns))


def _even_share(length: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `length`."""
    return math.ceil(length / math.ceil(length / most))


def _by_tiles(tile: Callable[..., Array], initial: Array, shape: Shape, size: Shape) -> Array:
    """Assemble `tile(item, row, column, its part of initial)`.

    A last tile overlaps its neighbour, and so needs no padded copy of an operand. Working memory
    stays small, which matters: a large scratch buffer is paged in again on every call.
    """
    counts = [math.ceil(n / part) for n, part in zip(shape, size, strict=True)]
    corners = np.minimum(np.indices(counts).reshape(3, -1).T * size, np.subtract(shape, size))

    def compute(corner: Any) -> Array:
        sizes = np.minimum(size, initial.shape).tolist()
        return tile(*corner, jnp.broadcast_to(lax.dynamic_slice(initial, corner, sizes), size))

    if len(corners) == 1:
        return compute(corners[0])

    def place(result: Array, corner: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice(result, compute(corner), corner), None

    dtype = jax.eval_shape(compute, corners[0]).dtype
    return lax.scan(place, jnp.zeros(shape, dtype), corners)[0]


def least_exponent(x: Array) -> Array:
    """The exponent of the smallest non-zero magnitude, or a huge one if there is none."""
    # Subtracting one sends zero to the top, and costs at most a unit of the exponent.
    keys = (codes.split_sign(x)[1] - 1).ravel()
    # XLA vectorises no reduction of integers, so fold them element by element, then reduce floats.
    keys = functools.reduce(jnp.minimum, jnp.split(keys, math.gcd(keys.size, 8)))
    return codes.exponent_of(keys, codes.format_of(x)).astype(jnp.float32).min().astype(jnp.int32)
