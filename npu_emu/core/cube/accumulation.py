"""Matrix products in JAX: the definition of an `Accumulator`'s arithmetic, and XLA's own product.

Arrays here are `[batch, rows, columns]` floats; `initial`, where the sums start, broadcasts. A
product of two float32 values is exact in float64, so XLA may fuse it with the next addition.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine import carriers, casts, ranges
from npu_emu.core.vector.arithmetic import sum_to_odd
from npu_emu.core.vector.reductions import pad_axis
from precision.chips.accumulators import Accumulator
from precision.formats import FLOAT32, FLOAT64, BlockFormat, DataType, Format, Integer, codes
from precision.rounding import round_float

# Tuned on x86-64: a strip of B stays in L1 and a tile of sums in L2. No size changes any result.
_STRIP_COLUMNS = 128
_TILE_ROWS = 1024
_TILE_ELEMENTS = 1 << 18
_PRODUCTS_PER_PASS = 16
_BELOW_ANY = -400  # An exponent that no operand has.

Bool = Array | bool  # A plain bool if it is known while tracing.
AddGroup = Callable[[Array, Array], Array]
Finish = Callable[[Array], Array]
Shape = tuple[int, int, int]
OperandFormats = tuple[DataType | BlockFormat, DataType | BlockFormat]


def by_accumulator(
    a: Array, b: Array, start: Array, accumulator: Accumulator, formats: OperandFormats
) -> Array:
    """`start + a @ b` in float32, summed as `accumulator` says. `a` and `b` fit `formats`."""
    a, b = casts.carrier(a), casts.carrier(b)
    # With products of at most 24 bits, rounding a sum to float64 before float32 does no harm.
    is_short = all(isinstance(x, Format) and x.fraction_bits <= 11 for x in formats)
    if not accumulator.is_plain or (accumulator.adds_exactly and not is_short):
        return _block_by_block(a, b, start, accumulator, least_exponents(formats))
    return either(
        sums_are_normal(formats[0], a, b, start),
        lambda: in_order(a, b, start, accumulator.block, _add_to_normal),
        lambda: in_order(a, b, casts.wide(start), accumulator.block, _add_to_any, to_float32),
    )


def least_exponents(formats: OperandFormats) -> tuple[int, int]:
    """Each operand's least exponent when the accumulator aligns terms. MX formats have no limit."""
    left, right = (x.min_exponent if isinstance(x, Format) else _BELOW_ANY for x in formats)
    return left, right


def to_float32(x: Array) -> Array:
    """Round float64 values to a float32 array, keeping the subnormals that XLA would flush."""
    return carriers.store(round_float(x, FLOAT32).value, FLOAT32)


def either(condition: Bool, if_true: Callable[[], Array], if_false: Callable[[], Array]) -> Array:
    """`lax.cond`, which traces only one side if the condition is known."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def _block_by_block(
    a: Array, b: Array, start: Array, accumulator: Accumulator, least: tuple[int, int]
) -> Array:
    """`start + a @ b` for any accumulator, adding `accumulator.block` products at a time."""
    (batch, m, k), n = a.shape, b.shape[2]
    accumulator = accumulator.for_length(k)
    block, elements = accumulator.block, max(_TILE_ELEMENTS // accumulator.block, 64)
    columns = _even_share(n, _STRIP_COLUMNS)
    rows = _even_share(m, max(elements // columns, 1))
    items = _even_share(batch, max(elements // (rows * columns), 1))
    a, b = pad_axis(a, 2, block, -0.0), pad_axis(b, 1, block)

    def tile(item: Array, row: Array, column: Array, start: Array) -> Array:
        def add_block(index: Array, sums: Array) -> Array:
            left = lax.dynamic_slice(a, (item, row, index * block), (items, rows, block))
            right = lax.dynamic_slice(b, (item, index * block, column), (items, block, columns))
            left, right = casts.wide(left)[..., None], casts.wide(right)[:, None]
            if accumulator.alignment_bits is None:
                return _add_unaligned(accumulator, sums, left * right)
            exponents = _exponents(left, least[0]) + _exponents(right, least[1])
            return _add_aligned(accumulator, sums, left * right, exponents)

        sums = lax.fori_loop(0, a.shape[2] // block, add_block, casts.wide(start))
        return carriers.store(sums, FLOAT32)

    return _by_tiles(tile, start, (batch, m, n), (items, rows, columns))


def _rounded(accumulator: Accumulator, x: Array) -> Array:
    rounded = round_float(x, accumulator.format, accumulator.rounding)
    return jnp.where(rounded.overflow, jnp.copysign(jnp.inf, x), rounded.value)


def _exponents(x: Array, least: int) -> Array:
    """`x`'s exponents, at least `least`. 0, Inf and NaN get a very low one, to lose any `max`."""
    exponents = jnp.maximum(codes.exponent_of(codes.split_sign(x)[1], FLOAT64), least)
    return jnp.where((x != 0) & jnp.isfinite(x), exponents, 4 * _BELOW_ANY).astype(jnp.float32)


def _add_aligned(accumulator: Accumulator, sums: Array, products: Array, exponents: Array) -> Array:
    assert accumulator.alignment_bits is not None
    top = jnp.maximum(exponents.max(2), _exponents(sums, FLOAT32.min_exponent))
    last_place = jnp.maximum(top, 2 * _BELOW_ANY) - accumulator.alignment_bits
    scale = codes.power_of_two(-last_place)
    total = jnp.trunc(sums * scale) + jnp.trunc(products * scale[:, :, None]).sum(2)
    return _rounded(accumulator, jnp.where(total == 0, 0.0, total * codes.power_of_two(last_place)))


def _add_unaligned(accumulator: Accumulator, sums: Array, products: Array) -> Array:
    def add(total: Array, term: Array) -> Array:
        return _rounded(accumulator, sum_to_odd(total, term))

    def fold(combine: AddGroup, first: Array, rest: Array) -> Array:
        return lax.scan(lambda total, term: (combine(total, term), None), first, rest)[0]

    products = jnp.moveaxis(products, 2, 0)
    if accumulator.lanes > 1:
        steps = products.reshape(-1, accumulator.lanes, *sums.shape)
        # The barrier keeps XLA from optimising away `0 + product`, which turns -0 into +0.
        chains = fold(add, lax.optimization_barrier(jnp.zeros_like(steps[0])), steps)
        return add(sums, fold(add, chains[0], chains[1:]))
    total = fold(jnp.add, products[0], products[1:]) if accumulator.block > 1 else products[0]
    return add(sums, total) if accumulator.adds_exactly else _rounded(accumulator, sums + total)


def _add_to_normal(accumulator: Array, group_sum: Array) -> Array:
    """Add a partial sum of products to a float32 accumulator that is never subnormal."""
    # The no-op `reduce_precision` keeps XLA from cancelling this narrowing with the next widening.
    total = (accumulator.astype(jnp.float64) + group_sum).astype(jnp.float32)
    return lax.reduce_precision(total, 8, 23)


def _add_to_any(accumulator: Array, group_sum: Array) -> Array:
    """Add a partial sum of products to an accumulator held in float64, and round to float32."""
    return round_float(accumulator + group_sum, FLOAT32).value


def integer_adder(type: Integer) -> AddGroup:
    """A function that adds a partial sum to an accumulator held in float64, clamping to `type`."""
    return lambda accumulator, group_sum: jnp.clip(accumulator + group_sum, type.min, type.max)


def in_order(
    a: Array, b: Array, initial: Array, group: int, add: AddGroup, finish: Finish = lambda x: x
) -> Array:
    """`finish(initial + a @ b)` in ascending K. `add` accumulates each sum of `group` products."""
    (batch, m, k), n = a.shape, b.shape[2]
    if n < 16 < m:  # The innermost loop runs along a row, so make the rows long.
        return in_order(b.mT, a.mT, initial.mT, group, add, finish).mT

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
            left, right = carriers.load(left, FLOAT64), in_strips(carriers.load(right, FLOAT64))
            products = [left[:, None, :, i, None] * right[:, :, None, i] for i in range(depth)]
            for first in range(0, depth, group):
                sums = add(sums, functools.reduce(operator.add, products[first : first + group]))
            return sums

        sums = lax.fori_loop(0, a.shape[2] // depth, one_pass, in_strips(start))
        return finish(sums).swapaxes(1, 2).reshape(items, rows, width)

    return _by_tiles(tile, initial, (batch, m, b.shape[2]), (items, rows, width))[..., :n]


def by_host(a: Array, b: Array, initial: Array | None) -> Array:
    """`initial + a @ b` by XLA's own matrix product, in its own order and the operands' dtype."""
    product = jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    return product if initial is None else product + initial


def by_host_in_float64(a: Array, b: Array, initial: Array, finish: Finish) -> Array:
    """`finish(initial + a @ b)` by XLA's float64 product, widening one tile at a time."""
    (batch, m, k), n = a.shape, b.shape[2]
    rows, columns = _even_share(m, 512), _even_share(n, 512)

    def tile(item: Array, row: Array, column: Array, start: Array) -> Array:
        left = lax.dynamic_slice(a, (item, row, 0), (1, rows, k))
        right = lax.dynamic_slice(b, (item, 0, column), (1, k, columns))
        return finish(by_host(*(carriers.load(x, FLOAT64) for x in (left, right, start))))

    return _by_tiles(tile, initial, (batch, m, n), (1, rows, columns))


def _even_share(length: int, most: int) -> int:
    """The size of each of the fewest equal parts, none above `most`, that cover `length`."""
    return math.ceil(length / math.ceil(length / most))


def _by_tiles(tile: Callable[..., Array], initial: Array, shape: Shape, size: Shape) -> Array:
    """An array of `shape`, made in tiles of `size` by `tile(item, row, column, part_of_initial)`.

    A last tile overlaps its neighbour, and so needs no padded copy of an operand. Working memory
    stays small, which matters: a large scratch buffer is paged in again on every call.
    """
    counts = [math.ceil(n / part) for n, part in zip(shape, size, strict=True)]
    corners = np.minimum(np.indices(counts).reshape(3, -1).T * size, np.subtract(shape, size))

    def compute(corner: Array) -> Array:
        sizes = np.minimum(size, initial.shape).tolist()
        return tile(*corner, jnp.broadcast_to(lax.dynamic_slice(initial, corner, sizes), size))

    if len(corners) == 1:
        return compute(corners[0])

    def place(result: Array, corner: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice(result, compute(corner), corner), None

    dtype = jax.eval_shape(compute, corners[0]).dtype
    return lax.scan(place, jnp.zeros(shape, dtype), corners)[0]


def sums_are_normal(
    format: DataType | BlockFormat, a: Array, b: Array, start: Array | None = None
) -> Bool:
    """Whether XLA's float32 arithmetic, which flushes subnormals, is safe for these operands.

    It is if every term is a multiple of 2**-126, for then every partial sum is too.
    """
    least = FLOAT32.min_exponent
    if isinstance(format, BlockFormat):  # Scaled elements can also exceed float32's range.
        return False
    is_safe: Bool = start is None or start_is_normal(start)
    is_empty = 0 in (a.size, b.size)
    if is_empty or isinstance(format, Integer) or format.smallest >= 2.0 ** (least / 2):
        return is_safe
    left, right = map(ranges.least_exponent, (a, b))
    is_safe &= jnp.minimum(left, right) > least
    return is_safe & (left + right >= least + 2 * format.fraction_bits)


def start_is_normal(start: Array) -> Array:
    """Whether an accumulator's first values are multiples of 2**-126, so give no subnormal sum."""
    return ranges.least_exponent(start) - FLOAT32.fraction_bits >= FLOAT32.min_exponent
