"""Operators that only whole programs use, so that `ne` has no function for them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.core.vector import arithmetic
from npu_emu.dispatch.operator_kinds.vector_operator import Formula, VectorOperator
from npu_emu.ops.vector.arithmetic import elementwise, erfc

# The keys of these three are the names of JAX's primitives.
COMPARISONS = {
    name: elementwise(kind, formula, moves_data=True)
    for name, kind, formula in (
        ("lt", "Less", jnp.less),
        ("le", "LessEqual", jnp.less_equal),
        ("gt", "Greater", jnp.greater),
        ("ge", "GreaterEqual", jnp.greater_equal),
        ("eq", "Equal", jnp.equal),
        ("ne", "NotEqual", jnp.not_equal),
    )
}
FUNCTIONS = {
    **{
        name: elementwise(name.capitalize(), getattr(lax, name))
        for name in "tan asin acos atan sinh cosh asinh acosh atanh floor ceil sign".split()  # noqa: SIM905
    },
    "erfc": elementwise("Erfc", erfc),
    "erf_inv": elementwise("Erfinv", lax.erf_inv),
    "atan2": elementwise("Atan2", jnp.arctan2),
    "rem": elementwise("Mod", jnp.fmod),
}
SCANS = {
    name: VectorOperator(
        name.capitalize(), lambda x, *, axis, scan=scan: scan(x, x.ndim + axis), moves_data=exact
    )
    for name, scan, exact in (
        ("cumprod", lax.cumprod, False),
        ("cummax", lax.cummax, True),
        ("cummin", lax.cummin, True),
    )
}
ROUND = elementwise("Round", lambda x, *, method: lax.round(x, method))


def _logarithm(name: str, formula: Formula) -> VectorOperator:
    def instruction(kernel: FormulaRunner, x: Array) -> Array:
        return arithmetic.execute(kernel.machine, name.lower(), kernel.format, x)

    return elementwise(name, formula, kernels={None: instruction})


def _floor_mod(a: Array, b: Array) -> Array:
    rest = jnp.fmod(a, b)
    return rest + jnp.where((rest != 0) & ((rest < 0) != (b < 0)), b, -0.0)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    near = jnp.abs(weight) < 0.5  # Starting from the nearer end keeps both ends exact.
    return jnp.where(near, start, end) + jnp.where(near, weight, weight - 1) * (end - start)


def _rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Any:
    pairs = x.reshape(*x.shape[:-1], *((-1, 2) if interleaved else (2, -1)))
    axis = -1 if interleaved else -2
    first, second = jnp.split(pairs, 2, axis)
    return x * cos + jnp.concatenate([-second, first], axis).reshape(x.shape) * sin


LOG2, LOG10 = _logarithm("Log2", jnp.log2), _logarithm("Log10", jnp.log10)
TRUNC = elementwise("Trunc", lambda x: jnp.where(x < 0, jnp.ceil(x), jnp.floor(x)))
FLOOR_MOD = elementwise("FloorMod", _floor_mod)
AXPY = elementwise("Axpy", lambda a, b, alpha: a + alpha * b)
ADDCMUL = elementwise("Addcmul", lambda a, b, c, value: a + value * b * c)
ADDCDIV = elementwise("Addcdiv", lambda a, b, c, value: a + value * b / c)
LERP = elementwise("Lerp", _lerp)
ROTARY = VectorOperator("RotaryMul", _rotary, broadcasts=True)
