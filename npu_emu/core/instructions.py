"""The vector unit's element-wise arithmetic, on float64 carriers.

float64 has more than twice float32's precision, so computing +, -, *, / or a square root in it and
then rounding gives the correctly rounded result. A transcendental function does too, except within
about 2**-28 ULP of a tie.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine import Machine
from precision.codes import exponent_of, power_of_two, split_sign
from precision.formats import FLOAT64, Format

_FAR_BELOW_FLOAT32 = 2.0**-1000


def _divide(a: Array, b: Array) -> Array:
    # A divisor that depends on each numerator cannot be traded for its reciprocal.
    return a / jnp.where(jnp.isnan(a), a, b)


def _never_zero(function: Callable[..., Array]) -> Callable[..., Array]:
    """Keep a result that underflows even float64 above zero, so that its rounding reports it."""

    def guarded(x: Array, *rest: Array) -> Array:
        result = function(x, *rest)
        lost = (result == 0) & (x != 0) & jnp.isfinite(sum(rest, x))
        return jnp.where(lost, jnp.copysign(_FAR_BELOW_FLOAT32, result), result)

    return guarded


def order_key(x: Array) -> Array:
    """Integers that sort as float64 values do, with -0 below +0. It is its own inverse."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def maximum(a: Array, b: Array) -> Array:
    """The greater value, where +0 beats -0 and NaN beats everything."""
    return jnp.where(jnp.isnan(a) | (~jnp.isnan(b) & (order_key(a) > order_key(b))), a, b)


def minimum(a: Array, b: Array) -> Array:
    """The lesser value, where -0 beats +0 and NaN beats everything."""
    return -maximum(-a, -b)


_EXACT: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": _divide,
    "sqrt": jnp.sqrt,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "exp": _never_zero(jnp.exp),
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "log2": lambda x: jnp.log(x) / np.log(2),
    "log10": lambda x: jnp.log(x) / np.log(10),
    "pow": _never_zero(jnp.power),
    "logistic": _never_zero(lax.logistic),
    "tanh": jnp.tanh,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "erf": lax.erf,
    "erfc": _never_zero(lax.erfc),
    "abs": jnp.abs,
    "neg": jnp.negative,
    "relu": lambda x: jnp.where(x <= 0, 0.0, x),
    "max": maximum,
    "min": minimum,
}
NAMES = frozenset(_EXACT)
_SAME_EVERYWHERE = ("add", "sub", "mul", "div", "sqrt", "abs", "neg", "relu", "max", "min")


def execute(
    machine: Machine, name: str, format: Format, *operands: Array, saturate: bool | None = None
) -> Array:
    """One correctly rounded instruction in `format`."""

    def rounded(*operands: Array) -> Array:
        exact = _EXACT[name](*operands)
        if machine.variation and name not in _SAME_EVERYWHERE:
            exact = machine.variation.nudged(exact, format)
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
    exact = _EXACT["rsqrt"](x)
    return machine.finish(jnp.where(jnp.isfinite(x) & (x > 0), estimate, exact), (x,), format)


def _frexp(x: Array) -> tuple[Array, Array]:
    exponent = exponent_of(split_sign(x)[1], FLOAT64) + 1
    return jnp.abs(x) * power_of_two(-exponent), exponent


def compare(machine: Machine, name: str, a: Array, b: Array) -> Array:
    """A comparison instruction. It ignores the overflow mode."""
    if name == "ne" and machine.chip.nan_is_never_unequal:
        return (a < b) | (a > b)
    return getattr(lax, name)(*jnp.broadcast_arrays(a, b))
