"""Fixpipe as an operator: it narrows or quantises sums as they leave the Cube."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.cube import fixpipe as fixpipe_unit
from npu_emu.dispatch.arguments import ArrayLike
from npu_emu.dispatch.call import type_of
from npu_emu.dispatch.dispatcher import as_host_array, dispatch
from npu_emu.dispatch.operator_kinds.kernel_operator import KernelOperator
from npu_emu.state.context import Context
from precision.errors import UnsupportedOnChip
from precision.formats import (
    FLOAT16,
    FLOAT32,
    HIFLOAT8,
    INT8,
    INT32,
    UINT8,
    DataType,
    data_type,
    number_format,
)
from precision.modes import Rounding, Unit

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
