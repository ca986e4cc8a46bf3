"""TransQuantParamV2: a scale and an offset in the 64 bits that Fixpipe reads.

Operators take no 64-bit arrays, so each parameter is two int32 along a last axis, low half first.
"""

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube.fixpipe import OFFSET
from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.machine import Machine
from npu_emu.core.machine.step import AnyArray
from npu_emu.dispatch.operator_kinds.kernel_operator import KernelOperator
from npu_emu.ops.quantised.checks import Checks
from npu_emu.state.context import Context
from precision.adapter.quantised import PRODUCTS
from precision.formats import FLOAT32, INT64, TF32
from precision.modes import Rounding
from precision.rounding import round_float

# Bits 37 to 45 of a parameter hold its offset, and bit 46 asks for a signed result.
_OFFSET_SHIFT, _SIGNED_RESULT = 37 - 32, 1 << (46 - 32)  # Counted within the high half.
_OFFSET_MASK = (1 << OFFSET.bits) - 1


def whole_offsets(offsets: AnyArray) -> AnyArray:
    """Floating-point `offsets` as the int32 values that a parameter can hold."""
    return offsets.round().clip(OFFSET.min, OFFSET.max).astype("int32")


def offsets_in(high_halves: AnyArray) -> AnyArray:
    """The offsets of the parameters whose top 32 bits are `high_halves`."""
    return (((high_halves >> _OFFSET_SHIFT) - OFFSET.min) & _OFFSET_MASK) + OFFSET.min


def _pack(
    machine: Machine, scale: Array, offset: Array | None = None, *, rounding: Rounding
) -> Array:
    short = carriers.store(round_float(casts.wide(scale), TF32, rounding).value, FLOAT32)
    high = jnp.int32(_SIGNED_RESULT)
    if offset is not None:
        high |= (whole_offsets(casts.wide(offset)) & _OFFSET_MASK) << _OFFSET_SHIFT
    return jnp.stack(jnp.broadcast_arrays(lax.bitcast_convert_type(short, jnp.int32), high), -1)


_PACK = KernelOperator("TransQuantParamV2", _pack, "quantised.parameters")


def pack_parameters(
    context: Context, scale: Array, offset: Array | None, rounding: Rounding = Rounding.TRUNC
) -> Array:
    """The 64-bit parameters for a float32 `scale`, cut by `rounding`, and a float32 `offset`."""
    return _PACK(context, INT64, scale, *([] if offset is None else [offset]), rounding=rounding)


def scale_and_offset(parameters: Array) -> tuple[Array, Array]:
    """The float32 scales and int32 offsets in 64-bit `parameters`."""
    dropped = FLOAT32.fraction_bits - TF32.fraction_bits
    scale = lax.bitcast_convert_type(parameters[..., 0] & -(1 << dropped), jnp.float32)
    return scale, offsets_in(parameters[..., 1])


def trans_quant_param(
    context: Context, scale: Array, offset: Array | None, *, round_mode: int
) -> Array:
    """Check the arguments of `npu_trans_quant_param`, and run it."""
    checks = Checks("npu_trans_quant_param", context.settings.chip)
    checks.require(PRODUCTS.on(context.settings.hardware).operands, "use 310P or a later chip.")
    checks.one_of("round_mode", round_mode, (0, 1))
    checks.one_of("the rank of scale", scale.ndim, (1, 2))
    checks.require(scale.size, "scale must not be empty.")
    checks.tensor("scale", scale, [FLOAT32], [scale.shape])
    if offset is not None:
        columns = offset.size if scale.shape == (1,) else scale.shape[-1]
        checks.tensor("scale, beside an offset,", scale, [FLOAT32], row_shapes(columns))
        checks.tensor("offset", offset, [FLOAT32], row_shapes(columns))
        offset = offset.ravel()
    rounding = Rounding.NEAREST_EVEN if round_mode else Rounding.TRUNC
    return pack_parameters(context, scale, offset, rounding)


def row_shapes(columns: int) -> list[tuple[int, ...]]:
    """The shapes of a tensor with one value for all of a matrix's `columns`, or one for each."""
    return [(1,), (columns,), (1, columns), (1, 1)]
