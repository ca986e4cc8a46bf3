"""The Cube unit: operands in, a matrix product, and the result out."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core import accumulation, casts, instructions, reductions
from npu_emu.core.machine import Machine
from precision import codes
from precision.formats import FLOAT32, FLOAT64, BlockFormat, DataType, Format, Integer
from precision.lowering import Lowering, Variant
from precision.policy import SPLIT_K_LENGTH
from precision.rounding import round_float


def take_operand(machine: Machine, lowering: Lowering, x: Array, k_axis: int) -> Array:
    """Round an operand to the format that the Cube multiplies, as a carrier."""
    format = lowering.input
    if isinstance(format, Integer):
        return x.astype(jnp.float32)
    if isinstance(format, BlockFormat):
        return casts.round_blocks(machine, casts.wide(x), format, k_axis, lowering.input_rounding)
    if not lowering.narrows_input:
        return casts.carrier(x)
    return casts.round_values(machine, x, format, lowering.input_rounding)


def with_bias(
    machine: Machine,
    lowering: Lowering,
    product: Callable[[Array | None], Array],
    bias: Array | None,
    result: DataType,
) -> Array:
    """Run `product(initial)`, add the bias where the chip does, and narrow the result."""
    output = lowering.output
    if isinstance(output, Integer):
        return product(None if bias is None else bias.astype(jnp.float64)).astype(output.dtype)

    assert isinstance(result, Format)
    in_accumulator = machine.chip.cube_bias and lowering.variant is None
    if bias is not None:
        # The graph's Cast nodes lower a bias along with the result.
        cast_first = output not in (result, FLOAT32) or not machine.chip.cube_bias
        bias = casts.carrier(bias)
        bias = machine.convert(bias, output) if cast_first else bias
    value = product(bias if in_accumulator else None)
    if bias is not None and not in_accumulator:
        value = value if machine.chip.cube_bias else machine.convert(value, output)
        terms = (codes.load(term, FLOAT64) for term in (value, bias))
        value = instructions.execute(machine, "add", FLOAT32, *terms)

    value = machine.convert(value, output)
    if not result.holds(output):
        value = machine.convert(value, result)
    return codes.store(value, result)


def matmul(
    machine: Machine,
    lowering: Lowering,
    a: Array,
    b: Array,
    initial: Array | None = None,
    normal: Array | bool | None = None,
) -> Array:
    """The accumulator of `initial + a @ b`, for carriers whose leading axes broadcast.

    `normal` is `products_are_normal(lowering, a, b)`, where the caller has a cheaper way to it.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    initial = None if initial is None else jnp.atleast_2d(initial)
    leading = jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, b, initial) if x is not None))
    shape, batch = (*leading, m, n), math.prod(leading)
    if math.prod(shape) * k == 0:
        return jnp.broadcast_to(jnp.float32(0) if initial is None else initial, shape)

    normal = products_are_normal(lowering, a, b) if normal is None else normal
    a = jnp.broadcast_to(a, (*leading, m, k))
    if math.prod(b.shape[:-2]) == 1:  # Each row is computed by itself, so batches may join up.
        batch, m = 1, batch * m
    else:
        b = jnp.broadcast_to(b, (*leading, k, n))
    a, b = a.reshape(batch, m, k), b.reshape(batch, k, n)
    if initial is not None:
        one_row = math.prod(initial.shape[:-1]) == 1
        initial = (
            initial if one_row else jnp.broadcast_to(initial, (*shape[:-1], initial.shape[-1]))
        )
        initial = initial.reshape(*((1, 1) if one_row else (batch, m)), -1)

    if lowering.variant is Variant.SPLIT_K:
        return _split_k(machine, lowering, a, b, normal).reshape(shape)
    if lowering.variant is Variant.VECTOR_PRODUCTS:
        return _vector_products(machine, a, b).reshape(shape)
    return _multiply(machine, lowering, a, b, initial, normal).reshape(shape)


def dot_general(
    machine: Machine, lowering: Lowering, a: Array, b: Array, dimensions: lax.DotDimensionNumbers
) -> Array:
    """`lax.dot_general` on the Cube, for carriers."""
    (a_summed, b_summed), (a_batch, b_batch) = dimensions
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_batch, *a_summed)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_batch, *b_summed)]
    shape = [a.shape[axis] for axis in (*a_batch, *a_free)] + [b.shape[axis] for axis in b_free]

    def as_matrices(x: Array, *parts: list[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
        return x.transpose([axis for part in parts for axis in part]).reshape(sizes)

    a = as_matrices(a, list(a_batch), a_free, list(a_summed))
    b = as_matrices(b, list(b_batch), list(b_summed), b_free)
    return matmul(machine, lowering, a, b).reshape(shape)


def products_are_normal(lowering: Lowering, a: Array, b: Array) -> Array | bool:
    """Whether the host's float32 arithmetic, which flushes subnormals, is safe for these operands.

    It is if every product is a multiple of 2**-126, for then every partial sum is too.
    """
    format, least = lowering.input, FLOAT32.min_exponent
    if isinstance(format, BlockFormat):  # Scaled elements can also exceed float32's range.
        return False
    if (
        isinstance(format, Integer)
        or format.smallest >= 2.0 ** (least / 2)
        or 0 in (a.size, b.size)
    ):
        return True
    exponents = jnp.stack([accumulation.least_exponent(x) for x in (a, b)])
    return (exponents > least).all() & (exponents.sum() - 2 * format.fraction_bits >= least)


def _multiply(
    machine: Machine,
    lowering: Lowering,
    a: Array,
    b: Array,
    initial: Array | None,
    normal: Array | bool,
) -> Array:
    group = lowering.group
    if machine.variation and not isinstance(lowering.compute, Integer):
        order = machine.variation.order(a.shape[2])
        a, b, group = a[:, :, order], b[:, order], 1 if machine.variation.sequential else group
    # The barrier hides the zero, or XLA would drop its addition and leave a -0.
    start = (
        lax.optimization_barrier(jnp.zeros((1, 1, 1), jnp.float32)) if initial is None else initial
    )

    if isinstance(lowering.compute, Integer):
        assert group is not None
        settle = accumulation.settle_integer(lowering.compute)
        sums = accumulation.in_order(a, b, start.astype(jnp.float64), group, settle)
        if machine.counting:
            machine.note(overflow=sums != accumulation.by_host_in_float64(a, b, start, lambda x: x))
        return sums

    def native() -> Array:
        if group is None:
            return accumulation.by_host(a.astype(jnp.float32), b.astype(jnp.float32), initial)
        return accumulation.in_order(a, b, start, group, accumulation.settle_normal)

    def narrow(x: Array) -> Array:
        return codes.store(round_float(x, FLOAT32).value, FLOAT32)

    def with_subnormals() -> Array:
        if group is None:
            return accumulation.by_host_in_float64(a, b, start, narrow)
        return accumulation.in_order(
            a, b, casts.wide(start), group, accumulation.settle_any, narrow
        )

    if initial is not None:
        normal &= (
            accumulation.least_exponent(initial) - FLOAT32.fraction_bits >= FLOAT32.min_exponent
        )
    if isinstance(normal, bool):
        sums = native() if normal else with_subnormals()
    else:
        sums = lax.cond(normal, native, with_subnormals)
    if machine.counting:
        is_clean = jnp.isfinite(sums.sum()) & normal  # Then the operands need not be read again.
        machine.count_if(~is_clean, lambda inner: _note_events(inner, a, b, start, sums, normal))
    machine.raise_flag(~jnp.isfinite(sums))
    return sums


def _note_events(
    machine: Machine, a: Array, b: Array, start: Array, sums: Array, normal: Array | bool
) -> None:
    def any_operand(test: Callable[[Array], Array]) -> Array:
        return test(a).any(axis=2)[:, :, None] | test(b).any(axis=1)[:, None, :] | test(start)

    def is_tiny(exact: Array) -> Array:
        return (exact != 0) & (jnp.abs(exact) < 2.0**FLOAT32.min_exponent)

    def lost_to_zero() -> Array:
        tiny = accumulation.by_host_in_float64(a, b, start, is_tiny)
        return tiny & (codes.split_sign(sums)[1] == 0)

    machine.note(
        overflow=~jnp.isfinite(sums) & ~any_operand(lambda x: ~jnp.isfinite(x)),
        invalid=jnp.isnan(sums) & ~any_operand(jnp.isnan),
        underflow=lax.cond(normal, lambda: jnp.zeros(sums.shape, bool), lost_to_zero),
    )


def _split_k(
    machine: Machine, lowering: Lowering, a: Array, b: Array, normal: Array | bool
) -> Array:
    (batch, m, _), n = a.shape, b.shape[2]
    a = reductions.pad_axis(a, 2, SPLIT_K_LENGTH, -0.0).reshape(batch, m, -1, SPLIT_K_LENGTH)
    b = reductions.pad_axis(b, 1, SPLIT_K_LENGTH).reshape(-1, SPLIT_K_LENGTH, n)
    parts = _multiply(
        machine, lowering, a.swapaxes(1, 2).reshape(-1, m, SPLIT_K_LENGTH), b, None, normal
    )
    return reductions.tree(
        machine, "add", FLOAT32, codes.load(parts, FLOAT64).reshape(batch, -1, m, n), [1]
    )


def _vector_products(machine: Machine, a: Array, b: Array) -> Array:
    b = codes.load(b, FLOAT64)

    def one_row(machine: Machine, row: Array) -> Array:
        products = instructions.execute(machine, "mul", FLOAT32, row[:, :, None], b)
        return reductions.tree(machine, "add", FLOAT32, products, [1])

    rows: Array = machine.map(one_row, codes.load(a, FLOAT64).swapaxes(0, 1))
    return rows.swapaxes(0, 1)
