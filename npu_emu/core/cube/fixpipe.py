"""Fixpipe: the narrowing and quantisation of an accumulator on its way out of the Cube."""

import jax.numpy as jnp
from jax import Array

from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.machine import Machine
from npu_emu.core.vector import arithmetic
from precision.formats import FLOAT32, FLOAT64, TF32, DataType, Integer
from precision.modes import Rounding
from precision.rounding import integers, round_float

OFFSET = Integer(9)  # The type of Fixpipe's offset, and of the value that the offset is added to.


def fixpipe(
    machine: Machine,
    accumulator: Array,
    scale: Array | None = None,
    offset: Array | None = None,
    *,
    target: DataType,
    rounding: Rounding,
    relu: bool,
) -> Array:
    """Narrow an accumulator: apply ReLU, scale, round, and for integers add `offset` and clamp."""
    if target.dtype == accumulator.dtype == jnp.int32:
        return jnp.maximum(accumulator, 0) if relu else accumulator

    x = carriers.load(casts.cast(machine, accumulator, FLOAT32, Rounding.NEAREST_EVEN), FLOAT64)
    if relu:
        x = jnp.where(x < 0, 0.0, x)
    if scale is not None:
        # Fixpipe's scale register keeps the top 19 bits of a float32: TF32's layout, truncated.
        scale = round_float(carriers.load(scale, FLOAT64), TF32, Rounding.TRUNC).value
        x = arithmetic.execute(machine, "mul", FLOAT32, x, scale)

    if not isinstance(target, Integer):
        value = machine.convert(x, target, rounding)
        return carriers.store(value, target if target.dtype else FLOAT32)
    integer, clipped = integers.from_float64(x, Integer(32), rounding, wrap=False)
    narrowed = jnp.clip(integer, OFFSET.min, OFFSET.max)
    shifted = narrowed if offset is None else narrowed + offset
    value, clamped = integers.resize(shifted, target, wrap=False)
    machine.note(overflow=clipped | clamped | (narrowed != integer), invalid=jnp.isnan(x))
    return value
