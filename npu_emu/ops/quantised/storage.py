"""How tensors hold types that have no dtype: int4 in int32, and HiFloat8 and FP4 in bytes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine import carriers
from npu_emu.ops.quantised.checks import Checks
from npu_emu.state.context import Context
from precision.adapter.quantised import WEIGHT_ONLY_PRODUCTS
from precision.formats import FLOAT32, INT4, INT32, DataType, Integer, codes

_NIBBLE = 4


class Stored(NamedTuple):
    """The `type` of a tensor's elements, and the `axis` along which 4-bit ones share a word."""

    type: DataType
    axis: int = -1


def elements_per_word(type: DataType) -> int:
    """How many values of `type` share one element of a tensor."""
    return 8 if type == INT4 else 2 if type.bits == _NIBBLE else 1


def packed(nibbles: Array, type: DataType) -> Array:
    """Join int4 values or FP4 bit patterns along the last axis, the first in the lowest bits."""
    count, word = elements_per_word(type), jnp.int32 if type == INT4 else jnp.uint8
    *rows, width = nibbles.shape
    runs = (nibbles.astype(word) & 0xF).reshape(*rows, width // count, count)
    return sum((runs[..., i] << (_NIBBLE * i) for i in range(1, count)), runs[..., 0])


def stored(values: Array, type: DataType) -> Array:
    """The tensor that holds `values`, which `type` can hold exactly."""
    if isinstance(type, Integer):
        return packed(values, type) if type == INT4 else values.astype(type.dtype)
    if type.bits == _NIBBLE:
        return packed(codes.encode(values, type), type)
    return carriers.store(values, type) if type.dtype else codes.encode(values, type)


def unpacked(x: Array, form: Stored) -> Array:
    """The values that the tensor `x` holds, in a dtype that can hold them exactly."""
    type, axis = form
    words = x if type == INT4 else lax.bitcast_convert_type(x, jnp.uint8)
    if type.bits == _NIBBLE:
        nibbles = [(words >> (_NIBBLE * i)) & 0xF for i in range(elements_per_word(type))]
        shape = list(x.shape)
        shape[axis] *= len(nibbles)
        words = jnp.stack(nibbles, axis).reshape(shape)
    if type == INT4:
        return jnp.where(words > INT4.max, words - (1 << _NIBBLE), words).astype(jnp.int8)
    if isinstance(type, Integer) or (type.dtype and type.bits != _NIBBLE):
        return lax.bitcast_convert_type(words, np.dtype(type.dtype))
    return codes.decode(words, type, FLOAT32)


def facts(type: DataType) -> tuple[str, ...]:
    """The keys of the facts about how a tensor holds values of `type`."""
    return ("quantised.packing",) if type.bits == _NIBBLE else ()


def check_packable(checks: Checks, x: Array, type: DataType) -> None:
    """Raise unless values of `type` along `x`'s last axis fill whole elements of a tensor."""
    count = elements_per_word(type)
    rule = f"{type} needs a last axis that is a multiple of {count}, not {x.shape}. Pad it."
    checks.require(x.shape[-1] % count == 0, rule)


def pack_weight(context: Context, weight: Array) -> Array:
    """Check the argument of `npu_convert_weight_to_int4pack`, and pack it."""
    checks = Checks("npu_convert_weight_to_int4pack", context.settings.chip)
    weights = WEIGHT_ONLY_PRODUCTS.on(context.settings.hardware).weights
    checks.require(INT4 in weights, "the chip takes no int4 weights. Use 910B or a later chip.")
    checks.one_of("the rank of weight", weight.ndim, [2])
    checks.tensor("weight", weight, [INT32], [weight.shape])
    check_packable(checks, weight, INT4)
    return packed(weight, INT4)
