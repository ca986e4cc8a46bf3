"""The vector unit's element-wise arithmetic, on narrow formats' values held in float64 arrays."""

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.machine.machine import Machine
from npu_emu.core.machine.step import FUNCTIONS, TRANSCENDENTAL
from precision.formats import FLOAT64, Format
from precision.formats.codes import exponent_of, power_of_two, split_sign


def execute(
    machine: Machine, name: str, format: Format, *operands: Array, saturate: bool | None = None
) -> Array:
    """Apply the function `name` of `step.FUNCTIONS`, and round the result correctly to `format`."""

    def rounded(*operands: Array) -> Array:
        if not (machine.variation and name in TRANSCENDENTAL):
            return machine.step(name, format, *operands, saturate=saturate)
        exact = machine.variation.nudged(FUNCTIONS[name](*operands), format)
        return machine.finish(exact, operands, format, saturate)

    if name not in machine.chip.flushing_instructions:
        return rounded(*operands)

    def flushed(x: Array) -> Array:
        subnormal = (jnp.abs(x) < 2.0**format.min_exponent) & (x != 0)
        machine.note(underflow=subnormal)
        return jnp.where(subnormal, jnp.copysign(0.0, x), x)

    return flushed(rounded(*map(flushed, operands)))


def multiply_add(
    machine: Machine, format: Format, a: Array, b: Array, c: Array, saturate: bool | None = None
) -> Array:
    """`a * b + c`, with one rounding where the chip fuses it and two where it does not."""
    if not machine.chip.fuses_multiply_add:
        product = execute(machine, "mul", format, a, b, saturate=saturate)
        return execute(machine, "add", format, product, c, saturate=saturate)

    return machine.finish(sum_to_odd(a * b, c), (a, b, c), format, saturate)


def sum_to_odd(a: Array, b: Array) -> Array:
    """`a + b` rounded to odd, so that rounding it again gives what the exact sum would."""
    total = a + b
    share = total - a
    error = (a - (total - share)) + (b - share)  # Knuth's two-sum.
    bits = lax.bitcast_convert_type(total, jnp.int64)
    truncated = bits - (jnp.signbit(error) != jnp.signbit(total))
    odd = lax.bitcast_convert_type(truncated | 1, jnp.float64)
    return jnp.where(jnp.isfinite(total) & (error != 0), odd, total)


def reciprocal(machine: Machine, format: Format, x: Array) -> Array:
    """The reciprocal instruction: an 8-bit estimate, or a division."""
    if not machine.chip.estimates_reciprocals:
        return execute(machine, "div", format, jnp.ones_like(x), x)
    fraction, exponent = _frexp(x)
    midpoint = (jnp.floor(512 * fraction) + 0.5) / 512
    estimate = jnp.copysign(jnp.round(256 / midpoint) / 256 * power_of_two(-exponent), x)
    return machine.finish(jnp.where(jnp.isfinite(x) & (x != 0), estimate, 1 / x), (x,), format)


def rsqrt(machine: Machine, format: Format, x: Array) -> Array:
    """The reciprocal square root instruction: an 8-bit estimate, or correctly rounded."""
    if not machine.chip.estimates_reciprocals:
        return execute(machine, "rsqrt", format, x)
    fraction, exponent = _frexp(x)
    midpoint = (jnp.floor(256 * fraction) + 0.5) / jnp.where(exponent & 1, 512, 256)
    estimate = jnp.round(256 / jnp.sqrt(midpoint)) / 256 * power_of_two(-((exponent + 1) >> 1))
    exact = FUNCTIONS["rsqrt"](x)
    return machine.finish(jnp.where(jnp.isfinite(x) & (x > 0), estimate, exact), (x,), format)


def _frexp(x: Array) -> tuple[Array, Array]:
    exponent = exponent_of(split_sign(x)[1], FLOAT64) + 1
    return jnp.abs(x) * power_of_two(-exponent), exponent


def compare(machine: Machine, name: str, a: Array, b: Array) -> Array:
    """The comparison that `lax` calls `name`, as the chip does it in either overflow mode."""
    if name == "ne" and machine.chip.nan_is_never_unequal:
        return (a < b) | (a > b)
    return getattr(lax, name)(*jnp.broadcast_arrays(a, b))
