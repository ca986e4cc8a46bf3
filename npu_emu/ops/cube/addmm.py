"""`addmm` and `linear`: a matrix product with an addend, which may become the Cube's bias."""

from jax import Array

from npu_emu.dispatch.arguments import ArrayLike, check_rank, check_shape, real
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import is_float, scalar, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions, are_mixed_floats
from npu_emu.dispatch.operator_kinds.kernel_operator import cast_untyped, convert
from npu_emu.ops.cube.matmul import MATMUL, product_of
from npu_emu.ops.vector.arithmetic import ADD, MUL
from npu_emu.ops.vector.elementary import AXPY
from npu_emu.state.context import Context
from precision.adapter import products as rules
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT16, FLOAT32
from precision.policy import TENSOR_FORMATS
from precision.policy.cube import adds_in_float32, keeps_product_wide
from precision.policy.kernel_choice import eager_choice
from precision.policy.numbers import rules_apply


def _linear(
    context: Context, x: Array, weight: Array, bias: Array | None, *, options: CubeOptions
) -> Array:
    check_rank(weight, (1, 2), "linear's weight", "[out, in]")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear cannot apply a weight of {weight.shape}, [out, in], to {x.shape}."
        )
    if bias is None:
        return product_of(context, x, weight.T, None, options)
    if bias.ndim:
        check_shape(bias, weight.shape[:-1], "linear's bias")
    context, (bias, x, weight) = _addmm_operands(context, "linear", bias, x, weight)
    is_addmm = options == CubeOptions() and weight.ndim == 2
    if is_addmm and _is_too_deep_for_bias(context, x, weight.T):
        return _added_afterwards(context, bias, x, weight.T, 1, 1)
    return product_of(context, x, weight.T, bias, options)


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
    """`input @ weight.T + bias`, as one `matmul`, or with a bias as `addmm`.

    `allow_hf32`, `out_dtype`, `operand_format` and `rounding` are as in `matmul`. With any of them,
    `bias` is the accumulator's first value on every chip.

    >>> ne.linear([1.0, 2.0], [[3.0, 4.0]], [0.5]).tolist()
    [11.5]
    """
    options = CubeOptions.parse(allow_hf32, out_dtype, operand_format, rounding)
    return dispatch(_linear, input, weight, bias, options=options)


def _addmm_operands(
    context: Context, function: str, addend: Array, a: Array, b: Array
) -> tuple[Context, tuple[Array, Array, Array]]:
    """Apply autocast to the operands of `addend + a @ b`. Raise unless `a` and `b` then agree."""
    context, (addend, a, b) = autocast(context, MATMUL.name, addend, a, b)
    a, b = cast_untyped(context, a, b)
    if are_mixed_floats(a, b):
        raise UnsupportedOnChip(
            f"{function} with an addend cannot take {a.dtype} with {b.dtype} on "
            f"{context.settings.chip}. Cast both operands to one dtype."
        )
    return context, (addend, a, b)


def _is_too_deep_for_bias(context: Context, a: Array, b: Array) -> bool:
    """Whether K is so long beside M and N that the library gives `a @ b` no bias."""
    if a.dtype != FLOAT16.dtype or not a.size:
        return False
    depth, (k, n) = eager_choice(rules.FLOAT16_BIAS_DEPTH, context.settings), b.shape
    return k >= depth * max(a.size // k, n)


def _is_bias(context: Context, addend: Array, a: Array, b: Array) -> bool:
    """Whether an unscaled `addend` of `a @ b` becomes the Cube's bias."""
    is_row = a.ndim == b.ndim == 2 and addend.shape in (b.shape[1:], (1, b.shape[1]))
    is_quantised = not is_float(a) or type_of(a) not in TENSOR_FORMATS
    if is_quantised or not rules_apply(context.settings):
        return is_row or addend.ndim == 1
    return is_row and not _is_too_deep_for_bias(context, a, b)


def _added_afterwards(
    context: Context, addend: Array, a: Array, b: Array, beta: float, alpha: float
) -> Array:
    """`beta * addend + alpha * (a @ b)`, with the sum on the vector unit."""

    def scaled(x: Array, factor: float) -> Array:
        return x if factor == 1 else MUL(context, x, scalar(factor))

    settings, is_tensor = context.settings, type_of(a) in TENSOR_FORMATS
    all_in_float32 = is_tensor and adds_in_float32(settings)
    is_wide = all_in_float32 or (beta != 0 and keeps_product_wide(type_of(a), settings))
    product = product_of(context, a, b, None, CubeOptions(out_type=FLOAT32 if is_wide else None))
    result = type_of(a) if is_wide else type_of(product)
    if beta == 0:
        return convert(context, scaled(product, alpha), result)

    addend = scaled(convert(context, addend, FLOAT32 if all_in_float32 else result), beta)
    if alpha != 1 and eager_choice(rules.ADDS_BY_AXPY, settings):
        return convert(context, AXPY(context, addend, product, scalar(alpha)), result)
    return convert(context, ADD(context, scaled(product, alpha), addend), result)


def _addmm(
    context: Context, addend: Array, a: Array, b: Array, *, beta: float, alpha: float
) -> Array:
    if any(x is None for x in (addend, a, b)):
        raise TypeError("addmm got None where it needs an array.")
    context, (addend, a, b) = _addmm_operands(context, "addmm", addend, a, b)
    if (beta, alpha) == (1, 1) and _is_bias(context, addend, a, b):
        return product_of(context, a, b, addend.ravel())
    return _added_afterwards(context, addend, a, b, beta, alpha)


def addmm(
    input: ArrayLike, mat1: ArrayLike, mat2: ArrayLike, *, beta: float = 1, alpha: float = 1
) -> Array:
    """`beta * input + alpha * (mat1 @ mat2)`, for matrices or for batches of them.

    For two matrices, an unscaled `input` of one row, `[N]` or `[1, N]`, is the Cube's bias. On 910A
    and 310P that is not so for float16 with K of at least `8 * max(M, N)`.

    Any other `input` is multiplied by `beta`, rounded to its dtype, and added on the vector unit.
    In eager execution, 910B and A3 keep a 16-bit product in float32 until then, and the other chips
    round it first. If `cube_math_type` is `USE_FP32_ADD`, every step is in float32.

    >>> ones, row = np.ones((2, 1), np.float16), np.float16([[2048, 1]] * 2)
    >>> for chip in "910B", "950":
    ...     with ne.settings(chip=chip):
    ...         print(ne.addmm(ones, row, ones)[0].item())
    2050.0
    2048.0
    """
    return dispatch(_addmm, input, mat1, mat2, beta=real(beta, "beta"), alpha=real(alpha, "alpha"))
