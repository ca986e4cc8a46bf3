"""Quantisation: MX block-scaled formats, and Fixpipe, which scales results leaving the Cube."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.cube import fixpipe as fixpipe_unit
from npu_emu.core.cube import product
from npu_emu.core.machine import casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.arguments import ArrayLike, axes_of, check_rank, integer, rounding_or
from npu_emu.dispatch.call import Arrays, Call, Operator, type_of
from npu_emu.dispatch.dispatcher import as_host_array, dispatch, dispatch_exactly
from npu_emu.dispatch.operator_kinds.cube_operator import check_bias
from npu_emu.dispatch.operator_kinds.kernel_operator import KernelOperator
from npu_emu.dispatch.operator_kinds.vector_operator import check_broadcast
from npu_emu.ops.cube.matmul import accumulate
from npu_emu.state.context import Context
from precision.errors import UnsupportedOnChip, choose
from precision.formats import (
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HIFLOAT8,
    INT8,
    INT32,
    MX_FORMATS,
    UINT8,
    BlockFormat,
    DataType,
    codes,
    data_type,
    number_format,
)
from precision.modes import Rounding, Unit
from precision.policy import lower_mx
from precision.rounding import blocks

_MX_BY_NAME = {format.name: format for format in MX_FORMATS}
_MX_K_MULTIPLE = 64


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["codes", "scales"],
    meta_fields=["format", "axis"],
)
@dataclasses.dataclass(frozen=True)
class MXArray:
    """Values in an MX format, as bit patterns. It is a JAX pytree.

    Attributes:
        codes: One uint8 for each element.
        scales: One E8M0 code for each block of 32 along `axis`.
        format: `"mxfp8_e4m3"`, `"mxfp8_e5m2"`, `"mxfp4_e2m1"` or `"mxfp4_e1m2"`.
        axis: The blocked axis, counted from the end.

    >>> ne.MXArray(np.uint8([0b0111]), np.uint8([128]), "mxfp4_e2m1", -1).dequantize().tolist()
    [12.0]
    """

    codes: Array
    scales: Array
    format: str
    axis: int

    def dequantize(self) -> Array:
        """Each element times its scale, as float32."""
        format = _mx_format(self)
        return dispatch(_dequantize, self.codes, self.scales, format=format, axis=self.axis)


def _mx_format(x: MXArray) -> BlockFormat:
    """Check that an MXArray's codes and scales agree, and return its format."""
    if not isinstance(x, MXArray):
        raise TypeError(f"Expected an MXArray from ne.mx_quantize, not {type(x).__name__}.")
    format = choose("MX format", x.format, _MX_BY_NAME)
    shape = list(x.codes.shape)
    shape[x.axis] = math.ceil(shape[x.axis] / format.block)
    if x.scales.shape != tuple(shape) or x.codes.dtype != np.uint8 or x.scales.dtype != np.uint8:
        raise ValueError(
            f"MX codes of the shape {x.codes.shape} need scales of {tuple(shape)}, both uint8."
        )
    return format


def _scaled_values(elements: Array, scales: Array, format: BlockFormat, axis: int) -> Array:
    factors = blocks.spread(codes.decode(scales, E8M0, FLOAT64), format, axis, elements.shape[axis])
    values: Array = codes.decode(elements, format.element, FLOAT64)
    return values * factors


def _dequantized(
    machine: Machine, elements: Array, scales: Array, *, format: BlockFormat, axis: int
) -> Array:
    values = _scaled_values(elements, scales, format, axis)
    return codes.store(machine.convert(values, FLOAT32, saturate=False), FLOAT32)


def _quantized(
    machine: Machine,
    x: Array,
    *,
    format: BlockFormat,
    axis: int,
    rule: blocks.ScaleRule,
    rounding: Rounding,
) -> tuple[Array, Array]:
    x = casts.wide(x)
    scales = blocks.choose_scales(x, format, axis, rule)
    spread = blocks.spread(scales, format, axis, x.shape[axis])
    elements = casts.round_elements(machine, x, spread, format, rounding)
    return codes.encode(elements, format.element), codes.encode(scales, E8M0)


_DEQUANTIZE = KernelOperator("MxDequant", _dequantized, "formats.mx")
_QUANTIZE = KernelOperator("DynamicMxQuant", _quantized, "formats.mx")


def _dequantize(context: Context, *operands: Array, **attributes: object) -> Array:
    return _DEQUANTIZE(context, FLOAT32, *operands, **attributes)


def _mx_quantize(
    context: Context, x: Array, *, format: BlockFormat, axis: int, **attributes: object
) -> MXArray:
    (axis,) = axes_of(x, axis, "mx_quantize")
    elements, scales = _QUANTIZE(context, UINT8, x, format=format, axis=axis, **attributes)
    return MXArray(elements, scales, format.name, axis)


def mx_quantize(
    x: ArrayLike, format: str, *, axis: int = -1, algorithm: int = 0, rounding: str | None = None
) -> MXArray:
    """Split values into MX elements and scales, on any chip.

    Elements clamp. A block that holds Inf or NaN gets a NaN scale and zero elements.

    Args:
        x: Real values.
        format: `"mxfp8_e4m3"`, `"mxfp8_e5m2"`, `"mxfp4_e2m1"` or `"mxfp4_e1m2"`.
        axis: The axis to cut into blocks of 32: K, for `mx_matmul`.
        algorithm: 0 for the OCP scale, under which a block's largest element may clamp. 1, for FP8
            only, takes the block's largest magnitude over the format's, up to a power of two.
        rounding: How elements are rounded. The default is nearest even.

    >>> ne.mx_quantize([100.0, 7.0, -20.0], "mxfp4_e2m1").dequantize().tolist()
    [96.0, 8.0, -16.0]
    """
    target = choose("MX format", format, _MX_BY_NAME)
    if algorithm not in (0, 1) or (algorithm == 1 and target.bits != 8):
        raise ValueError(
            f"algorithm must be 0, or for an FP8 format 1, not {algorithm!r} with {target}."
        )
    axis, rule, mode = integer(axis, "axis"), ("floor", "ceil")[algorithm], rounding_or(rounding)
    return dispatch_exactly(_mx_quantize, x, format=target, axis=axis, rule=rule, rounding=mode)


class _MxMatMul(Operator):
    name = "MatMulMx"

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        left, right = call.options["formats"]
        a = _scaled_values(operands[0], operands[1], left, -1)
        b = _scaled_values(operands[2], operands[3], right, -2)
        multiply = functools.partial(product.matmul, machine, call.lowering, a, b)
        return accumulate(call, machine, multiply, operands[4:])


_MX_MATMUL = _MxMatMul()


def _mx_matmul(
    context: Context, *operands: Array, formats: tuple[BlockFormat, BlockFormat], out_type: DataType
) -> Array:
    a, _, b, _, bias = operands
    lowering = lower_mx(formats, context.settings, out_type)
    if a.shape[-1] != b.shape[-2] or a.shape[-1] % _MX_K_MULTIPLE:
        raise ValueError(
            f"MatMulMx needs one K that is a multiple of 64, but has {a.shape} by {b.shape}."
        )
    rows, columns = (*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])
    check_broadcast(_MX_MATMUL.name, rows, columns, () if bias is None else bias.shape)
    if bias is not None:
        check_bias(context, lowering, bias)
    call = Call(_MX_MATMUL, context, lowering, (out_type,), (("formats", formats),))
    return call(*(x for x in operands if x is not None))[0]


def mx_matmul(
    a: MXArray, b: MXArray, *, bias: ArrayLike | None = None, out_dtype: object = "float32"
) -> Array:
    """The 950's product `a @ b + bias` of MX operands, rounded once to `out_dtype`.

    Each operand is blocked along K, which is a multiple of 64. For gradients, or to study MX on
    another chip, use `matmul(a, b, operand_format="mxfp8_e4m3")`.

    >>> a = ne.mx_quantize(np.full((1, 64), 3.0), "mxfp4_e2m1", axis=-1)
    >>> b = ne.mx_quantize(np.full((64, 1), 0.5), "mxfp4_e1m2", axis=-2)
    >>> with ne.settings(chip="950"):
    ...     ne.mx_matmul(a, b).tolist()
    [[96.0]]
    """
    formats = (_mx_format(a), _mx_format(b))
    check_rank(a.codes, range(2, 33), "mx_matmul", "[..., M, K]")
    check_rank(b.codes, range(2, 33), "mx_matmul", "[..., K, N]")
    if (a.axis % a.codes.ndim, b.axis % b.codes.ndim) != (a.codes.ndim - 1, b.codes.ndim - 2):
        raise ValueError(
            "mx_matmul needs blocks along K: quantise a with axis=-1 and b with axis=-2."
        )
    operands = (a.codes, a.scales, b.codes, b.scales, bias)
    return dispatch(_mx_matmul, *operands, formats=formats, out_type=data_type(out_dtype))


_FIXPIPE = KernelOperator("Fixpipe", fixpipe_unit.fixpipe, "cube.fixpipe", unit=Unit.CUBE)


def scaled_accumulator(
    context: Context, x: Array, *scale_and_offset: Array, target: DataType, relu: bool
) -> Array:
    """Convert the sums `x` to `target` as Fixpipe does. The caller checks that the chip can."""
    options = {"target": target, "relu": relu, "rounding": Rounding.NEAREST_EVEN}
    return _FIXPIPE(context, target, x, *scale_and_offset, **options)


def _fixpipe(
    context: Context,
    x: Array,
    scale: Array | None,
    offset: Array | None,
    *,
    target: DataType,
    **options: Any,
) -> Array:
    chip, source = context.settings.hardware, type_of(x)
    if not chip.fixpipe_outputs:
        raise UnsupportedOnChip(
            f"{chip.name} has no Fixpipe. Use ne.cast, or set chip to 910B, A3 or 950."
        )
    if source not in (FLOAT32, INT32):
        raise TypeError(
            f"Fixpipe takes a float32 or int32 accumulator, not {source}. Give matmul an out_dtype."
        )
    quantised = (INT8, UINT8)
    from_float = [t for t in chip.fixpipe_outputs if t != INT32]
    targets = (INT32, FLOAT16, *quantised) if source == INT32 else from_float
    if target not in targets:
        raise UnsupportedOnChip(
            f"Fixpipe on {chip.name} cannot take {source} to {target}, "
            f"only to {', '.join(map(str, targets))}."
        )
    if (scale is not None and target == INT32) or (offset is not None and target not in quantised):
        raise ValueError(
            "Fixpipe takes an offset only for int8 and uint8 results, and no scale for int32 ones."
        )
    modes = (
        (Rounding.NEAREST_AWAY, Rounding.HYBRID) if target == HIFLOAT8 else (Rounding.NEAREST_EVEN,)
    )
    options["rounding"] = options["rounding"] or modes[0]
    if options["rounding"] not in modes:
        raise UnsupportedOnChip(f"Fixpipe rounds to {target} with {' or '.join(modes)} only.")

    scale = jnp.float32(1) if scale is None and offset is not None else scale
    given = [part for part in (scale, offset) if part is not None]
    if any(part.shape not in ((), (1,), x.shape[-1:]) for part in given):
        raise ValueError(
            f"Fixpipe takes one scale and offset, or one for each column of {x.shape}."
        )
    return _FIXPIPE(context, target, x, *given, target=target, **options)


def check_offset(offset: np.ndarray) -> None:
    """Refuse a quantisation offset that does not fit Fixpipe's signed 9-bit field."""
    least, most = fixpipe_unit.OFFSET.min, fixpipe_unit.OFFSET.max
    if offset.dtype.kind not in "iu" or np.any((offset < least) | (offset > most)):
        raise ValueError("Fixpipe's offset is a 9-bit integer, from -256 to 255.")


def fixpipe(
    accumulator: ArrayLike,
    dtype: object,
    *,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    relu: bool = False,
    rounding: str | None = None,
) -> Array:
    """Narrow or quantise a float32 or int32 accumulator, as it leaves the Cube of 910B and later.

    Args:
        accumulator: From `matmul` or a convolution.
        dtype: float16, bfloat16, int8 or uint8. The 950 adds E4M3, and `"hifloat8"`, whose values
            come back as float32.
        scale: One factor, or one for each column. Only its top 10 fraction bits are read.
        offset: For 8-bit integers: added after rounding. From -256 to 255.
        relu: Clears negative values first.
        rounding: For HiFloat8: `"nearest_away"` (the default) or `"hybrid"`.

    >>> ne.fixpipe(np.int32([1000, -1000, 10**6]), "int8", scale=0.1, offset=3).tolist()
    [103, -97, 127]
    """
    is_hifloat8 = isinstance(dtype, str) and dtype.lower() in ("hifloat8", "hif8")
    target = number_format(dtype) if is_hifloat8 else data_type(dtype)
    if offset is not None and not isinstance(offset, jax.core.Tracer):
        check_offset(offset := as_host_array(offset))
    elif offset is not None:
        offset = jnp.asarray(offset, jnp.int32)
    mode = None if rounding is None else Rounding.parse(rounding)
    return dispatch(
        _fixpipe, accumulator, scale, offset, target=target, relu=bool(relu), rounding=mode
    )
