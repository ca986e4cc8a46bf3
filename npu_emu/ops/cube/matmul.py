"""Matrix products."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube import product
from npu_emu.core.machine import casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.arguments import ArrayLike, Flags, check_rank, check_shape, real
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, Call, Operator, Partials, is_float, scalar, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import (
    CubeOptions,
    cotangent_operand,
    parse_operand_format,
    with_exact_bias,
)
from npu_emu.dispatch.operator_kinds.kernel_operator import cast_untyped, convert
from npu_emu.dispatch.operator_kinds.vector_operator import BIAS_ADD_GRAD, check_broadcast, fit
from npu_emu.ops.vector.arithmetic import ADD, MUL
from npu_emu.state.context import Context
from precision.chips.accumulators import Accumulator
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, BlockFormat, Format
from precision.formats.codes import format_of
from precision.modes import Rounding
from precision.policy import TENSOR_FORMATS, adds_in_float32, lower_mmad


class Bilinear(Operator):
    """The base of matmul and convolution: a product of two operands, plus an optional bias."""

    linear_in = ({0}, {1}, {2}, {0, 2}, {1, 2})

    def pushforward(self, call: Call, operands: Arrays, tangents: Partials) -> Arrays:
        """The JVP of `a * b + bias`: `da * b + a * db + dbias`, all in the chip's arithmetic."""
        (a, b, *bias), (da, db, *dbias) = operands, tangents
        rest = [jnp.zeros_like(x) if dx is None else dx for x, dx in zip(bias, dbias, strict=True)]
        if db is None:
            pair = (jnp.zeros_like(a), jnp.zeros_like(b)) if da is None else (da, b)
            return call(*pair, *rest)
        (total,) = call(a, db, *rest)
        return [total if da is None else ADD(call.context, call(da, b)[0], total)]


def accumulate(
    call: Call, machine: Machine, multiply: Callable[..., Array], bias: Arrays
) -> Arrays:
    """Round `multiply(start)`, a product summed onto `start`, plus the bias `bias[0]` if given."""
    addend = bias[0] if bias else None
    return [product.with_bias(machine, call.lowering, multiply, addend, *call.result_types)]


def _rounded_operands(call: Call, machine: Machine, a: Array, b: Array) -> tuple[Array, Array]:
    take = functools.partial(product.take_operand, machine, call.lowering)
    return take(a, -1), take(b, -2)


class _MatMul(Bilinear):
    """`a @ b + bias`, for operands of two or more axes."""

    broadcasts = True

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(
        self,
        context: Context,
        options: CubeOptions,
        a: Array,
        b: Array,
        bias: Array | None = None,
        **traits: object,
    ) -> Array:
        call = self.resolved(context, options, a, b, bias, **traits)
        return call(a, b, *([] if bias is None else [bias]))[0]

    def resolved(
        self, context: Context, options: CubeOptions, a: Array, b: Array, bias: Any, **traits: Any
    ) -> Call:
        sizes = (math.prod(a.shape[:-1]), *b.shape[-2:])
        lowering, result = options.lower(context, self.name, a, b, bias, sizes=sizes, **traits)
        return Call(self, context, lowering, (result,), (("options", options),))

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        a, b = _rounded_operands(call, machine, *operands[:2])
        multiply = functools.partial(product.matmul, machine, call.lowering, a, b)
        return accumulate(call, machine, multiply, operands[2:])

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        return with_exact_bias(call, jnp.matmul)

    def pullback(
        self, call: Call, operands: Arrays, results: Arrays, cotangents: Arrays, wanted: Flags
    ) -> Partials:
        context, (a, b, *bias) = call.context, operands
        options = call.options["options"]._replace(out_type=None)
        dy = cotangent_operand(call, cotangents[0])
        gradients: list[Array | None] = [None] * len(operands)
        if wanted[0]:
            gradients[0] = fit(context, self(context, options, dy, b.mT), a)
        if wanted[1]:
            if b.ndim == 2:  # All batches share b, so one product sums over all their rows.
                rows = math.prod(dy.shape[:-1])
                a = jnp.broadcast_to(a, (*dy.shape[:-1], len(b))).reshape(rows, len(b))
                dy = dy.reshape(rows, b.shape[1])
            gradients[1] = fit(context, self(context, options, a.mT, dy, left_transposed=True), b)
        if bias and wanted[2]:
            gradients[2] = fit(context, cotangents[0], bias[0], BIAS_ADD_GRAD)
        return gradients


class _MatMulOfTranspose(Operator):
    """`a @ b.T + bias`, as `(b @ a.T).T`: the same bits, with no copy of a large `b`."""

    name = "MatMul"

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        a, b, *bias = operands
        return [MATMUL.compute(call, machine, b, a.T, *(x[:, None] for x in bias))[0].T]

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        return with_exact_bias(call, lambda a, b: a @ b.T)

    @staticmethod
    def suits(call: Call, a: Any, b: Any) -> bool:
        """Whether `a @ b` can run as `(b.T @ a.T).T`, and that is cheaper than copying `b`."""
        # Special kernels, and listeners such as tensor dumps, need `b` in its given orientation.
        if call.lowering.variant or call.context.run.watchers:
            return False
        is_matrix = len(a.shape) == len(b.shape) == 2 and a.dtype == b.dtype
        return is_matrix and 2 * a.shape[0] < min(b.shape)


class _Mmad(Operator):
    """The Cube's multiply-accumulate instruction, `start + a @ b`, for any array `start`."""

    name = "Mmad"
    broadcasts = True

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        (a, b), start = _rounded_operands(call, machine, *operands[:2]), operands[2]
        initial = casts.carrier(start) if is_float(start) else start.astype(jnp.float64)
        return accumulate(
            call, machine, lambda _: product.matmul(machine, call.lowering, a, b, initial), []
        )

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        return with_exact_bias(call, jnp.matmul)


def multiply_accumulate(
    context: Context, a: Array, b: Array, start: Array, *, hf32_rounding: Rounding | None
) -> Array:
    """`start + a @ b` in the type of `start`. Given `hf32_rounding`, float32 is rounded to HF32."""
    chip = context.settings.hardware
    if type_of(a) == FLOAT32 and not chip.cube_float32:
        raise UnsupportedOnChip(f"Mmad cannot take float32 on {chip.name}. Cast to float16.")
    options = CubeOptions(hf32_rounding is not None, type_of(start), None, hf32_rounding)
    call = MATMUL.resolved(context, options, a, b, None)
    # Mmad is a single instruction, so it never splits K among cores as a MatMul kernel may.
    lowering = dataclasses.replace(call.lowering, variant=None, k_order=None)
    return dataclasses.replace(call, operator=_MMAD, lowering=lowering)(a, b, start)[0]


MATMUL, BATCH_MATMUL = _MatMul("MatMul"), _MatMul("BatchMatMul")
MATMUL_OF_TRANSPOSE, _MMAD = _MatMulOfTranspose(), _Mmad()


def _matmul(
    context: Context, a: Array, b: Array, bias: Array | None, *, options: CubeOptions
) -> Array:
    shapes = f"{jnp.shape(a)} by {jnp.shape(b)}"
    if a is None or b is None or a.ndim == 0 or b.ndim == 0:
        raise ValueError(
            f"MatMul cannot multiply {shapes}: each operand needs an axis. Use ne.mul."
        )
    operator = BATCH_MATMUL if b.ndim > 2 else MATMUL
    context, (a, b, bias) = autocast(context, operator.name, a, b, bias)
    a, b = cast_untyped(context, a, b)
    left, right = jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"MatMul cannot multiply {shapes}: K is {left.shape[-1]} and {right.shape[-2]}."
        )
    batch = check_broadcast(f"MatMul of {shapes}", left.shape[:-2], right.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*batch, *a.shape[-2:-1], *columns)
    if bias is not None:
        if check_broadcast("MatMul's bias", bias.shape, shape) != shape:
            raise ValueError(
                f"MatMul's bias of the shape {bias.shape} does not fit a result of {shape}."
            )
        bias = bias[..., None] if b.ndim == 1 else bias
        bias = bias[..., None, :] if a.ndim == 1 and bias.ndim else bias
    return operator(context, options, left, right, bias).reshape(shape)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    allow_hf32: bool | None = None,
    out_dtype: object = None,
    operand_format: object = None,
    rounding: str | None = None,
) -> Array:
    """The matrix product on the Cube, with NumPy's rules for vectors and batches.

    Operands are both float32, float16 or bfloat16, or 8-bit floats, or int8 or int4, as the chip
    allows. Their products are exact, the chip's accumulator adds them, and the sum is rounded once
    to the result's dtype. The backward pass uses the same arguments.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`.
        bias: The accumulator's first value. It broadcasts to the result.
        allow_hf32: Overrides the `matmul_allow_hf32` setting.
        out_dtype: The default is the operands' dtype; for 8-bit and 4-bit ones, the accumulator's.
        operand_format: For studies: round the operands to this format, whatever the chip has.
        rounding: For studies: round the operands in this mode.

    >>> a, b = [[1 + 2**-12]], [[1.0]]
    >>> ne.matmul(a, b).item(), ne.matmul(a, b, allow_hf32=True).item()
    (1.000244140625, 1.00048828125)
    """
    options = CubeOptions.parse(allow_hf32, out_dtype, operand_format, rounding)
    return dispatch(_matmul, a, b, bias, options=options)


def _linear(
    context: Context, x: Array, weight: Array, bias: Array | None, *, options: CubeOptions
) -> Array:
    check_rank(weight, (1, 2), "linear's weight", "[out, in]")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear cannot apply a weight of {weight.shape}, [out, in], to {x.shape}."
        )
    if bias is not None and bias.ndim:
        check_shape(bias, weight.shape[:-1], "linear's bias")
    return _matmul(context, x, weight.T, bias, options=options)


def linear(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    allow_hf32: bool | None = None,
    out_dtype: object = None,
    operand_format: object = None,
    rounding: str | None = None,
) -> Array:
    """`input @ weight.T + bias`, as one `matmul`.

    `allow_hf32`, `out_dtype`, `operand_format` and `rounding` are as in `matmul`.

    >>> ne.linear([1.0, 2.0], [[3.0, 4.0]], [0.5]).tolist()
    [11.5]
    """
    options = CubeOptions.parse(allow_hf32, out_dtype, operand_format, rounding)
    return dispatch(_linear, input, weight, bias, options=options)


def _addmm(
    context: Context, addend: Array, a: Array, b: Array, *, beta: float, alpha: float
) -> Array:
    if (beta, alpha) == (1, 1) and a.ndim == b.ndim == 2 and addend.shape == (1, b.shape[1]):
        addend = addend[0]
    if (beta, alpha) == (1, 1) and addend.ndim == 1:
        return _matmul(context, a, b, addend, options=CubeOptions())

    context, (addend, a, b) = autocast(context, MATMUL.name, addend, a, b)
    a, b = cast_untyped(context, a, b)

    def scaled(x: Array, factor: float) -> Array:
        return x if factor == 1 else MUL(context, x, scalar(factor))

    widen = adds_in_float32(context.settings) and type_of(a) in TENSOR_FORMATS
    options = CubeOptions(out_type=FLOAT32 if widen else None)
    total = scaled(_matmul(context, a, b, None, options=options), alpha)
    if beta != 0:
        total = ADD(context, total, scaled(convert(context, addend, type_of(total)), beta))
    return convert(context, total, type_of(a)) if widen else total


def addmm(
    input: ArrayLike, mat1: ArrayLike, mat2: ArrayLike, *, beta: float = 1, alpha: float = 1
) -> Array:
    """`beta * input + alpha * (mat1 @ mat2)`.

    An unscaled `input` of one row, `[N]` or `[1, N]`, is the Cube's bias. Any other is added after
    the product is rounded to its dtype, unless `cube_math_type` is `USE_FP32_ADD`.

    >>> ne.addmm([[1.0]], [[2.0]], [[3.0]], alpha=2).tolist()
    [[13.0]]
    """
    return dispatch(_addmm, input, mat1, mat2, beta=real(beta, "beta"), alpha=real(alpha, "alpha"))


def _mmad(
    context: Context,
    a: Array,
    b: Array,
    c: Array | None,
    *,
    operand_format: Format | BlockFormat | None,
    accumulator: Accumulator | None,
) -> Array:
    if a is None or b is None or min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"mmad takes [..., M, K] and [..., K, N], not {jnp.shape(a)} and {jnp.shape(b)}."
        )
    c = jnp.zeros((), jnp.float32) if c is None else c
    if not all(map(is_float, (a, b, c))):
        raise TypeError("mmad takes floating-point arrays. For integers, use matmul.")
    batch = check_broadcast("mmad", a.shape[:-2], b.shape[:-2], c.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if check_broadcast("mmad's c", c.shape, shape) != shape:
        raise ValueError(f"mmad's c of the shape {c.shape} does not fit a result of {shape}.")
    a, b = (a, b) if operand_format else cast_untyped(context, a, b)
    formats = (format_of(a), format_of(b))
    lowering = lower_mmad(formats, operand_format, accumulator, context.settings)
    return Call(_MMAD, context, lowering, (FLOAT32,))(a, b, c)[0]


def mmad(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    operand_format: object = None,
    accumulator: Accumulator | None = None,
) -> Array:
    """The matrix unit's bare instruction: `c + a @ b` in float32, summed over K in order.

    No precision mode, HF32 switch, autocast or `accumulate` setting reaches it, and it has no
    derivative. Leading axes broadcast.

    Args:
        a: `[..., M, K]`, of floating-point numbers.
        b: `[..., K, N]`.
        c: The accumulator's first value, which is 0 by default. It broadcasts to the result.
        operand_format: What the operands are rounded to, such as `"tf32"`. By default they keep
            their dtype.
        accumulator: How the products are added. By default it is the chip's for that format.

    >>> a, b = np.float16([[2**-12, 2**-13]]), np.float16([[2**-12], [2**-12]])
    >>> for chip in "910B", "A100":
    ...     with ne.settings(chip=chip):
    ...         print(ne.mmad(a, b, 1.0).item())
    1.0000001192092896
    1.0
    """
    if not isinstance(accumulator, Accumulator | None):
        raise TypeError(f"accumulator takes an ne.Accumulator, not {accumulator!r}.")
    format = parse_operand_format(operand_format)
    return dispatch(_mmad, a, b, c, operand_format=format, accumulator=accumulator)
