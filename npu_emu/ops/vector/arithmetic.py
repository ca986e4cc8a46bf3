"""Element-wise arithmetic and elementary functions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.dispatch.arguments import ArrayLike, axes_of, check_shape, integer
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import (
    BIAS_ADD_GRAD,
    Formula,
    VectorOperator,
    as_kernel,
    fit,
)
from npu_emu.ops.vector.numbers import dispatch_by_rules, divisor_rule
from npu_emu.state.context import Context
from precision.adapter.numbers import ADDEND, DIVIDEND, EXPONENT, FACTOR
from precision.policy.lowering import Variant

elementwise = functools.partial(VectorOperator, broadcasts=True, pointwise=True)
Lazy = Sequence[Callable[[], Array] | None]  # Per operand, a function that gives its gradient.
_EITHER_OR_BOTH = ({0}, {1}, {0, 1})  # An addition is linear in operand 0, in 1, and in both.


def unary(name: str, formula: Formula, gradient: Formula, **fields: Any) -> VectorOperator:
    """An element-wise operator whose backward kernel is `gradient(dy, y, x)`."""
    return elementwise(
        name, formula, gradient=lambda *args, **options: (gradient(*args, **options),), **fields
    )


# As in PyTorch, these backward passes are separate operators, each rounding its own result.
def _add_backward(context: Context, dy: Array, y: Array, *terms: Array) -> Lazy:
    return [lambda: dy] * len(terms)


def _sub_backward(context: Context, dy: Array, y: Array, a: Array, b: Array) -> Lazy:
    return lambda: dy, lambda: NEG(context, dy)


def _mul_backward(context: Context, dy: Array, y: Array, a: Array, b: Array) -> Lazy:
    return lambda: MUL(context, dy, b), lambda: MUL(context, dy, a)


def _div_backward(context: Context, dy: Array, y: Array, a: Array, b: Array) -> Lazy:
    div = functools.partial(DIV, context)
    return lambda: div(dy, b), lambda: MUL(context, NEG(context, dy), div(div(a, b), b))


def _bias_add_backward(context: Context, dy: Array, y: Array, x: Array, bias: Array) -> Lazy:
    return lambda: dy, lambda: fit(context, dy, bias, BIAS_ADD_GRAD)


def _to_greater(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The gradients of `maximum(a, b)`: `dy` goes to the greater operand, or half to each."""
    # JAX would multiply by a 0/1 mask, so an infinite dy would give the lesser operand NaN, not 0.
    share = dy * jnp.where(a == b, 0.5, 1.0)
    return jnp.where(a < b, 0.0, share), jnp.where(a > b, 0.0, share)


def _pow_gradient(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array]:
    # Each `where` keeps a 0 * Inf out of a derivative that is 0.
    by_base = b * a ** jnp.where(b == 0, 1.0, b - 1)
    by_exponent = y * jnp.log(jnp.where((a == 0) & (b >= 0), 1.0, a))
    return dy * by_base, dy * by_exponent


def _erf_slope(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * jnp.exp(-x * x)


# Newer JAX's erf and erfc derivatives split a float64's bits, which an emulated operator cannot do.
_erf, erfc = jax.custom_jvp(lax.erf), jax.custom_jvp(lax.erfc)
_erf.defjvps(lambda dx, y, x: dx * _erf_slope(x))
erfc.defjvps(lambda dx, y, x: -dx * _erf_slope(x))

ADD = elementwise("Add", jnp.add, backward=_add_backward, linear_in=_EITHER_OR_BOTH)
SUB = elementwise("Sub", jnp.subtract, backward=_sub_backward, linear_in=_EITHER_OR_BOTH)
MUL = elementwise("Mul", jnp.multiply, backward=_mul_backward, linear_in=({0}, {1}))
DIV = elementwise(
    "RealDiv",
    jnp.divide,
    backward=_div_backward,
    linear_in=({0},),
    kernels={Variant.TIMES_RECIPROCAL: as_kernel(lambda a, b: a * (1 / b))},
)
NEG: VectorOperator = elementwise(
    "Neg", jnp.negative, backward=lambda c, dy, y, x: [lambda: NEG(c, dy)], linear_in=({0},)
)
EXP = elementwise("Exp", jnp.exp, backward=lambda c, dy, y, x: [lambda: MUL(c, dy, y)])
LOG = elementwise("Log", jnp.log, backward=lambda c, dy, y, x: [lambda: DIV(c, dy, x)])
ADD_N = elementwise(
    "AddN", lambda *terms: functools.reduce(operator.add, terms), backward=_add_backward
)
BIAS_ADD = elementwise("BiasAdd", jnp.add, backward=_bias_add_backward, linear_in=_EITHER_OR_BOTH)
MAXIMUM = elementwise("Maximum", jnp.maximum, gradient=lambda dy, y, a, b: _to_greater(dy, a, b))
MINIMUM = elementwise("Minimum", jnp.minimum, gradient=lambda dy, y, a, b: _to_greater(dy, -a, -b))
POW = elementwise("Pow", jnp.power, gradient=_pow_gradient)

ABS = unary("Abs", jnp.abs, lambda dy, y, x: dy * jnp.sign(x))
SQUARE = unary("Square", lambda x: x * x, lambda dy, y, x: dy * (2 * x))
RECIPROCAL = unary("Reciprocal", lambda x: 1 / x, lambda dy, y, x: -dy * (y * y))
SQRT = unary("Sqrt", jnp.sqrt, lambda dy, y, x: dy / (2 * y))
RSQRT = unary(
    "Rsqrt",
    lax.rsqrt,
    lambda dy, y, x: -0.5 * dy * y * y * y,
    kernels={Variant.ROOT_THEN_DIVIDE: as_kernel(lambda x: 1 / jnp.sqrt(x))},
)
EXPM1 = unary("Expm1", jnp.expm1, lambda dy, y, x: dy * (y + 1))
LOG1P = unary("Log1p", jnp.log1p, lambda dy, y, x: dy / (x + 1))
SIN = unary("Sin", jnp.sin, lambda dy, y, x: dy * jnp.cos(x))
COS = unary("Cos", jnp.cos, lambda dy, y, x: -dy * jnp.sin(x))
ERF = unary("Erf", _erf, lambda dy, y, x: dy * _erf_slope(x))


def add_n(inputs: Sequence[ArrayLike]) -> Array:
    """AddN: the sum of the arrays `inputs`, from left to right in float32, rounded once.

    >>> ne.add_n(np.float16([[2048], [1], [1]])).tolist()
    [2050.0]
    """
    if len(inputs) == 0:
        raise ValueError("add_n needs at least one array.")
    return dispatch(ADD_N, *inputs)


def _bias_add(context: Context, x: Array, bias: Array, *, axis: int) -> Array:
    (axis,) = axes_of(x, axis, "bias_add")
    check_shape(bias, (x.shape[axis],), "bias_add's bias")
    return BIAS_ADD(context, x, jnp.expand_dims(bias, range(1, -axis)))


def bias_add(input: ArrayLike, bias: ArrayLike, axis: int = -1) -> Array:
    """BiasAdd: add the vector `bias` along `axis` of `input`. Its gradient is summed in float32.

    >>> ne.bias_add([[1.0, 2.0]], [0.5, 0.25]).tolist()
    [[1.5, 2.25]]
    """
    return dispatch(_bias_add, input, bias, axis=integer(axis, "axis"))


def add(input: ArrayLike, other: ArrayLike) -> Array:
    """Add: `input + other`, computed in float32 and rounded once to their dtype.

    A Python number does not decide the dtype. In eager execution it is first rounded to that
    dtype, but on the 950 only if that moves it by at most 1.2e-7.

    >>> ne.add(np.float16([2048, 65504]), 1).tolist(), ne.add(np.float16([1]), 2049).tolist()
    ([2048.0, 65504.0], [2048.0])
    """
    return dispatch_by_rules(ADD, (ADDEND, ADDEND), input, other)


def sub(input: ArrayLike, other: ArrayLike) -> Array:
    """Sub: `input - other`, computed in float32 and rounded once to their dtype.

    A Python number is treated as in `add`.

    >>> ne.sub([3.0], 1).tolist()
    [2.0]
    """
    return dispatch_by_rules(SUB, (ADDEND, ADDEND), input, other)


def mul(input: ArrayLike, other: ArrayLike) -> Array:
    """Mul: `input * other`, computed in float32 and rounded once to their dtype.

    In eager execution, chips before the 950 first round a Python number beside float16.

    >>> ne.mul(np.float16([2, 300]), 300).tolist(), ne.mul(np.float16([0.25]), 65536).tolist()
    ([600.0, inf], [inf])
    """
    return dispatch_by_rules(MUL, (FACTOR, FACTOR), input, other)


def div(input: ArrayLike, other: ArrayLike) -> Array:
    """RealDiv: `input / other`, computed in float32 and rounded once to their dtype.

    In eager execution, chips before the 950 first round a Python number beside float16, and an
    int divisor beside bfloat16. The 950 multiplies by a Python float's reciprocal.

    >>> ne.div([1.0, 1.0], [4.0, 0.0]).tolist(), ne.div(np.float16([35000]), 70000).tolist()
    ([0.25, inf], [0.0])
    """
    return dispatch_by_rules(DIV, (DIVIDEND, divisor_rule(other)), input, other)


def pow(input: ArrayLike, exponent: ArrayLike) -> Array:
    """Pow: `input ** exponent`, computed in float32 and rounded once to their dtype.

    In eager execution, an `exponent` that is a Python number is first rounded to that dtype.

    >>> ne.pow([2.0, 9.0], [3.0, 0.5]).tolist()
    [8.0, 3.0]
    """
    return dispatch_by_rules(POW, (None, EXPONENT), input, exponent)


def maximum(input: ArrayLike, other: ArrayLike) -> Array:
    """Maximum: the greater of `input` and `other`, or NaN if either is NaN.

    >>> ne.maximum([1.0, 3.0], 2).tolist()
    [2.0, 3.0]
    """
    return dispatch(MAXIMUM, input, other)


def minimum(input: ArrayLike, other: ArrayLike) -> Array:
    """Minimum: the lesser of `input` and `other`, or NaN if either is NaN.

    >>> ne.minimum([1.0, 3.0], 2).tolist()
    [1.0, 2.0]
    """
    return dispatch(MINIMUM, input, other)


def neg(input: ArrayLike) -> Array:
    """Neg: `-input`, which needs no rounding.

    >>> ne.neg([0.0, 2.0]).tolist()
    [-0.0, -2.0]
    """
    return dispatch(NEG, input)


def abs(input: ArrayLike) -> Array:
    """Abs: the magnitude of `input`, which needs no rounding.

    >>> ne.abs([-2.0]).tolist()
    [2.0]
    """
    return dispatch(ABS, input)


def square(input: ArrayLike) -> Array:
    """Square: `input * input`, computed in float32 and rounded once to its dtype.

    >>> ne.square(np.float16([3, 256])).tolist()
    [9.0, inf]
    """
    return dispatch(SQUARE, input)


def reciprocal(input: ArrayLike) -> Array:
    """Reciprocal: `1 / input` as a float32 division. `ne.vector.reciprocal` is the 8-bit estimate.

    >>> ne.reciprocal([4.0]).tolist()
    [0.25]
    """
    return dispatch(RECIPROCAL, input)


def sqrt(input: ArrayLike) -> Array:
    """Sqrt: the square root of `input`, computed in float32 and rounded once to its dtype.

    >>> ne.sqrt([9.0]).tolist()
    [3.0]
    """
    return dispatch(SQRT, input)


def rsqrt(input: ArrayLike) -> Array:
    """Rsqrt: `1 / sqrt(input)` in float32. `ne.vector.rsqrt` is the 8-bit estimate.

    >>> ne.rsqrt([4.0]).tolist()
    [0.5]
    """
    return dispatch(RSQRT, input)


def exp(input: ArrayLike) -> Array:
    """Exp: `e ** input` in float32, rounded once to its dtype. float16 overflows from 11.09.

    >>> ne.exp(np.float16([11, 12])).tolist()
    [59872.0, inf]
    """
    return dispatch(EXP, input)


def expm1(input: ArrayLike) -> Array:
    """Expm1: `exp(input) - 1`, accurate near 0, in float32 and rounded once to its dtype.

    >>> ne.expm1([2.0**-30]).tolist()
    [9.313225746154785e-10]
    """
    return dispatch(EXPM1, input)


def log(input: ArrayLike) -> Array:
    """Log: the natural logarithm of `input`, rounded to its dtype.

    >>> ne.log([1.0, 0.0]).tolist()
    [0.0, -inf]
    """
    return dispatch(LOG, input)


def log1p(input: ArrayLike) -> Array:
    """Log1p: `log(1 + input)`, accurate near 0, in float32 and rounded once to its dtype.

    >>> ne.log1p([2.0**-30]).tolist()
    [9.313225746154785e-10]
    """
    return dispatch(LOG1P, input)


def sin(input: ArrayLike) -> Array:
    """Sin: the sine of `input` in radians, computed in float32 and rounded once to its dtype.

    >>> ne.sin(np.float16([1])).tolist()
    [0.84130859375]
    """
    return dispatch(SIN, input)


def cos(input: ArrayLike) -> Array:
    """Cos: the cosine of `input` in radians, computed in float32 and rounded once to its dtype.

    >>> ne.cos([0.0]).tolist()
    [1.0]
    """
    return dispatch(COS, input)


def erf(input: ArrayLike) -> Array:
    """Erf: the error function of `input`, computed in float32 and rounded once to its dtype.

    >>> ne.erf([0.0, 9.0]).tolist()
    [0.0, 1.0]
    """
    return dispatch(ERF, input)
