"""The layers that `npu_grouped_matmul` runs: plain, in int8, or with int8 weights alone."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.call import type_of
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions
from npu_emu.dispatch.operator_kinds.kernel_operator import KernelOperator
from npu_emu.ops.fused.grouped_matmul import BY_DEPTH, BY_ROWS
from npu_emu.ops.fused.groups import for_each_row
from npu_emu.ops.quantised.fixpipe import scaled_accumulator
from npu_emu.ops.quantised.parameters import scale_and_offset
from npu_emu.ops.quantised.product import float32_step
from npu_emu.state.context import Context
from precision.formats import FLOAT32, INT8, DataType, Format
from precision.modes import Rounding


class Experts(NamedTuple):
    """The parameters of all groups, each with one leading entry for every group.

    Attributes:
        weight: `[E, K, N]`.
        bias: `[E, N]`.
        scale: `[E, N]` factors of the int32 sums. For an int8 result, Fixpipe's 64-bit parameters.
        antiquant_scale, antiquant_offset: For int8 weights beside float rows: `[E, N]`, or
            `[E, G, N]` for G equal runs of K.
    """

    weight: Array
    bias: Array | None
    scale: Array | None
    antiquant_scale: Array | None
    antiquant_offset: Array | None


def _scaled(machine: Machine, sums: Array, *factors: Array, target: Format) -> Array:
    value = casts.wide(casts.cast(machine, sums, FLOAT32, Rounding.NEAREST_EVEN))
    for factor in factors:
        value = float32_step(machine)("mul", value, casts.wide(factor))
    return carriers.store(machine.convert(value, target), target)


def _restored(machine: Machine, weight: Array, scale: Array, offset: Array) -> Array:
    step = float32_step(machine)
    value = step("mul", step("add", casts.wide(weight), casts.wide(offset)), casts.wide(scale))
    target = type_of(scale)
    assert isinstance(target, Format)
    return carriers.store(machine.convert(value, target), target)


_DEQUANTISE = KernelOperator("GroupedMatmulDequant", _scaled, "fused.grouped_scales")
_ANTIQUANTISE = KernelOperator("GroupedMatmulAntiquant", _restored, "fused.grouped_scales")


def _float_weight(context: Context, weight: Array, scale: Array, offset: Array | None) -> Array:
    """`(weight + offset) * scale`, in the dtype of `scale`."""
    count, depth, width = weight.shape
    runs = scale.shape[1] if scale.ndim == 3 else 1
    offset = jnp.zeros_like(scale) if offset is None else offset
    pair = (x.reshape(count, runs, 1, width) for x in (scale, offset))
    by_run = weight.reshape(count, runs, depth // runs, width)
    restored: Array = _ANTIQUANTISE(context, type_of(scale), by_run, *pair)
    return restored.reshape(weight.shape)


def _experts(parameters: tuple[Array, ...], lengths: tuple[int, ...]) -> Experts:
    """Cut `parameters` into lists of `lengths`, and stack each list that has an array per group."""
    remaining, is_stacked = iter(parameters), parameters[0].ndim == 3
    weight, *others = (list(itertools.islice(remaining, length)) for length in lengths)

    def stacked(arrays: list[Array]) -> Array:
        return arrays[0] if is_stacked else jnp.stack(arrays)

    return Experts(stacked(weight), *(stacked(arrays) if arrays else None for arrays in others))


def rows_layer(
    context: Context,
    x: Array,
    groups: Array,
    per_token_scale: Array | None,
    *parameters: Array,
    lengths: tuple[int, ...],
    result: DataType,
) -> Array:
    """Apply to each row of `x`, `[..., K]`, the parameters of its group.

    Args:
        context: The call's context.
        x: Float or int8 rows.
        groups: Each row's group.
        per_token_scale: A factor for each row, applied after the experts' `scale`.
        parameters: The fields of `Experts` in turn. Each is one array, one for each group, or none.
        lengths: How many arrays each field has.
        result: The result's type.
    """
    experts, rows = _experts(parameters, lengths), x.reshape(len(groups), x.shape[-1])
    weight = experts.weight
    if experts.antiquant_scale is not None:
        weight = _float_weight(context, weight, experts.antiquant_scale, experts.antiquant_offset)
    is_own_type = type_of(x) in (INT8, result)
    options = CubeOptions(out_type=None if is_own_type else result)
    y = BY_ROWS(context, options, rows, weight, groups, experts.bias)

    if experts.scale is not None and result == INT8:
        by_row = (for_each_row(part, groups) for part in scale_and_offset(experts.scale))
        y = scaled_accumulator(context, y, *by_row, target=result, relu=False)
    elif experts.scale is not None:
        by_token = [] if per_token_scale is None else [per_token_scale[:, None]]
        scale = for_each_row(experts.scale, groups)
        y = _DEQUANTISE(context, result, y, scale, *by_token, target=result)
    return y.reshape(*x.shape[:-1], weight.shape[-1])


def depth_layer(
    context: Context, x: Array, weight: Array, groups: Array, *, count: int, result: DataType
) -> Array:
    """`x @ weight` over each of `count` groups of K, as `[count, M, N]` of the type `result`."""
    options = CubeOptions(out_type=None if type_of(x) == result else result)
    return BY_DEPTH(context, options, x, weight, groups, count)
