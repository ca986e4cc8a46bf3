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
from npu_emu.core.vector import arithmetic
from npu_emu.dispatch.arguments import ArrayLike, Flags
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, Call, Operator, Partials, is_float, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import (
    CubeOptions,
    are_mixed_floats,
    cotangent_operand,
    with_exact_bias,
)
from npu_emu.dispatch.operator_kinds.kernel_operator import cast_untyped, convert
from npu_emu.dispatch.operator_kinds.vector_operator import (
    BIAS_ADD_GRAD,
    VectorOperator,
    check_broadcast,
    fit,
)
from npu_emu.ops.vector.arithmetic import ADD, MUL, Lazy
from npu_emu.state.context import Context
from precision.adapter.products import HAS_DOT_KERNEL, OUTER_PRODUCTS, PROMOTES_TWO_DTYPES
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32
from precision.modes import Rounding, Unit
from precision.policy import TENSOR_FORMATS
from precision.policy.kernel_choice import eager_choice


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


def rounded_operands(call: Call, machine: Machine, a: Array, b: Array) -> tuple[Array, Array]:
    """The operands of `a @ b`, rounded to the formats in which `call`'s Cube kernel takes them."""
    take = functools.partial(product.take_operand, machine, call.lowering)
    return take(a, -1), take(b, -2)


class _MatMul(Bilinear):
    """`a @ b + bias`, for operands of two or more axes.

    Args:
        name: The operator type.
        through_library: Whether the call passes through aclnn, the vendor's operator library. In
            eager execution that takes operands of two float dtypes, and multiplies if K is 1.
    """

    broadcasts = True

    def __init__(self, name: str, *, through_library: bool = False) -> None:
        self.name, self.through_library = name, through_library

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
        traits["sizes"] = self._sizes(context, a, b)
        lower = options.lower
        if self._promotes(context, a, b):
            lower = options.lower_promoted
        lowering, result = lower(context, self.name, a, b, bias, **traits)
        return Call(self, context, lowering, (result,), (("options", options),))

    def _promotes(self, context: Context, a: Array, b: Array) -> bool:
        promotes = self.through_library and eager_choice(PROMOTES_TWO_DTYPES, context.settings)
        return promotes and are_mixed_floats(a, b)

    def _sizes(self, context: Context, a: Array, b: Array) -> tuple[int, ...] | None:
        """(M, K, N) for the policy, or None if K is 1 but the product must stay on the Cube."""
        if b.shape[-2] == 1:
            limits = eager_choice(OUTER_PRODUCTS[self.name], context.settings)
            batches = max(math.prod(x.shape[:-2]) for x in (a, b))
            if not (self.through_library and limits and batches <= limits.most_batches):
                return None
        return (math.prod(a.shape[:-1]), *b.shape[-2:])

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        a, b, *bias = operands
        if are_mixed_floats(a, b):
            a, b = casts.carrier(a), casts.carrier(b)
        a, b = rounded_operands(call, machine, a, b)
        if call.lowering.unit is Unit.VECTOR and a.shape[-1] == 1:
            outer = arithmetic.execute(machine, "mul", FLOAT32, casts.wide(a), casts.wide(b))
            return accumulate(call, machine, lambda _: outer, bias)
        multiply = functools.partial(product.matmul, machine, call.lowering, a, b)
        return accumulate(call, machine, multiply, bias)

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        return with_exact_bias(call, jnp.matmul)

    def pullback(
        self, call: Call, operands: Arrays, results: Arrays, cotangents: Arrays, wanted: Flags
    ) -> Partials:
        context, (a, b, *bias) = call.context, operands
        options = call.options["options"]._replace(out_type=None)
        if are_mixed_floats(a, b):
            dy = convert(context, cotangents[0], type_of(a))
        else:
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
        (a, b), start = rounded_operands(call, machine, *operands[:2]), operands[2]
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
    return dataclasses.replace(call, operator=MMAD, lowering=lowering)(a, b, start)[0]


MATMUL, BATCH_MATMUL = _MatMul("MatMul"), _MatMul("BatchMatMul")
LIBRARY_MATMUL = _MatMul("MatMul", through_library=True)
LIBRARY_BATCH_MATMUL = _MatMul("BatchMatMul", through_library=True)
MATMUL_OF_TRANSPOSE, MMAD = _MatMulOfTranspose(), _Mmad()


def _dot_backward(context: Context, dy: Array, y: Array, a: Array, b: Array) -> Lazy:
    return lambda: MUL(context, dy[..., None], b), lambda: MUL(context, dy[..., None], a)


DOT = VectorOperator(
    "Dot",
    lambda a, b: jnp.sum(a * b, -1),
    backward=_dot_backward,
    broadcasts=True,
    linear_in=({0}, {1}),
)


def _suits_dot(context: Context, a: Array, b: Array) -> bool:
    """Whether `a` and `b` are two vectors that the Dot kernel takes."""
    are_vectors = all(x.ndim == 1 and x.size and is_float(x) for x in (a, b))
    has_kernel = are_vectors and eager_choice(HAS_DOT_KERNEL, context.settings)
    return has_kernel and {type_of(a), type_of(b)} <= set(TENSOR_FORMATS)


def _matmul(
    context: Context, a: Array, b: Array, bias: Array | None, *, options: CubeOptions
) -> Array:
    shapes = f"{jnp.shape(a)} by {jnp.shape(b)}"
    if a is None or b is None or a.ndim == 0 or b.ndim == 0:
        raise ValueError(
            f"MatMul cannot multiply {shapes}: each operand needs an axis. Use ne.mul."
        )
    operator = LIBRARY_BATCH_MATMUL if b.ndim > 2 else LIBRARY_MATMUL
    context, (a, b, bias) = autocast(context, operator.name, a, b, bias)
    a, b = cast_untyped(context, a, b)
    left, right = jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"MatMul cannot multiply {shapes}: K is {left.shape[-1]} and {right.shape[-2]}."
        )
    if bias is None and options == CubeOptions() and _suits_dot(context, a, b):
        return DOT.apply(context, (a, b), {}, [type_of(a)])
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


def product_of(
    context: Context,
    a: Array,
    b: Array,
    bias: Array | None = None,
    options: CubeOptions | None = None,
) -> Array:
    """What `matmul` runs, for use inside a function that is given to `dispatch`."""
    return _matmul(context, a, b, bias, options=options or CubeOptions())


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

    Operands are float32, float16 or bfloat16, or 8-bit floats, or int8 or int4, as the chip allows.
    Their products are exact, the chip's accumulator adds them, and the sum is rounded once to the
    result's dtype. The backward pass uses the same arguments.

    In eager execution, operands of two float dtypes are multiplied as float32, and the result has
    `a`'s dtype. Two kinds of product run on the vector unit, where HF32 does not apply: most with
    K = 1 and no bias, and that of two vectors, if no keyword is given.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`.
        bias: The accumulator's first value. It broadcasts to the result.
        allow_hf32: Overrides the `matmul_allow_hf32` setting.
        out_dtype: The default is the operands' dtype; for 8-bit and 4-bit ones, the accumulator's.
        operand_format: For studies: round the operands to this format, whatever the chip has.
        rounding: For studies: round the operands in this mode.

    >>> a, b = [[1 + 2**-12, 0.0]], [[1.0], [1.0]]
    >>> ne.matmul(a, b).item(), ne.matmul(a, b, allow_hf32=True).item()
    (1.000244140625, 1.00048828125)
    """
    options = CubeOptions.parse(allow_hf32, out_dtype, operand_format, rounding)
    return dispatch(_matmul, a, b, bias, options=options)
