"""DynamicQuant and DynamicMxQuant, which choose their scales from the values that they quantise."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.events import Events
from npu_emu.core.machine.machine import Machine
from npu_emu.core.vector import arithmetic, reductions
from npu_emu.dispatch.arguments import axes_of
from npu_emu.dispatch.call import Arrays, Call, Operator, type_of
from npu_emu.ops.quantised import storage
from npu_emu.ops.quantised.checks import Checks
from npu_emu.state.context import Context
from precision.adapter.quantised import MOST_EXPERTS, MX_BLOCKS, MX_RANKS, QUANTISING
from precision.formats import (
    E2M1,
    E8M0,
    FLOAT32,
    HIFLOAT8,
    INT32,
    MX_FORMATS,
    BlockFormat,
    DataType,
    Integer,
    codes,
)
from precision.modes import Rounding
from precision.policy.quantised import lower_from_floats
from precision.rounding import blocks, integers

_MX_BY_ELEMENT: dict[DataType, BlockFormat] = {format.element: format for format in MX_FORMATS}
_MX_ROUNDINGS = {
    "rint": Rounding.NEAREST_EVEN,
    "floor": Rounding.FLOOR,
    "round": Rounding.NEAREST_AWAY,
}


def _unwatched(machine: Machine) -> Machine:
    """`machine` without range events, for a rounding that is meant to clamp and to give zeros."""
    return machine.with_events(Events.none_yet(False, False))


class _DynamicQuant(Operator):
    """Operands: `x`, the value that each maximum becomes, and any factors that smooth `x`."""

    name = "DynamicQuant"

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        x, largest, *factors = map(casts.wide, operands)
        target, rounding = call.lowering.output, call.lowering.output_rounding
        if factors:
            x = arithmetic.execute(machine, "mul", FLOAT32, x, *factors)
        axes = call.options["axes"]
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        maxima = reductions.extreme("max", jnp.abs(x), axes).reshape(shape)
        scales = arithmetic.execute(machine, "div", FLOAT32, maxima, largest)
        quotients = arithmetic.execute(
            machine, "div", FLOAT32, x, jnp.where(scales == 0, 1, scales)
        )
        if isinstance(target, Integer):
            values = integers.from_float64(quotients, target, rounding, wrap=False)[0]
        else:
            values = _unwatched(machine).convert(quotients, target, rounding, saturate=True)
        scales = jnp.squeeze(scales, axes)
        return storage.stored(values, target), carriers.store(jnp.atleast_1d(scales), FLOAT32)


_DYNAMIC_QUANT = _DynamicQuant()


def _smoothing(checks: Checks, x: Array, factors: Array, ends: Array | None, mode: str) -> Array:
    """`factors` in a shape that broadcasts to `x`. Row `i` of them ends at `x`'s row `ends[i]`."""
    if ends is None:
        by_row = mode == "perchannel"
        checks.tensor("smooth_scales", factors, [type_of(x)], [(x.shape[-2 if by_row else -1],)])
        return factors[:, None] if by_row else factors
    checks.one_of("quant_mode, with group_index,", mode, ["pertoken"])
    checks.require(0 < ends.size <= MOST_EXPERTS, f"give 1 to {MOST_EXPERTS} groups.")
    checks.tensor("group_index", ends, [INT32], [(ends.size,)])
    checks.tensor("smooth_scales", factors, [type_of(x)], [(ends.size, x.shape[-1])])
    groups = (jnp.arange(math.prod(x.shape[:-1]))[:, None] >= ends[None]).sum(axis=1)
    return factors[groups].reshape(x.shape)


def dynamic_quant(
    context: Context,
    x: Array,
    smooth_scales: Array | None,
    group_index: Array | None,
    largest: Array | None,
    *,
    target: DataType,
    mode: str,
) -> Arrays:
    """Check the arguments of `npu_dynamic_quant`, and run it. `largest` is its `dst_type_max`."""
    settings = context.settings
    checks, takes = Checks("npu_dynamic_quant", settings.chip), QUANTISING.on(settings.hardware)
    checks.one_of("dst_type", target, takes.results)
    checks.one_of("quant_mode", mode, takes.modes)
    checks.require(x.ndim >= 2, f"input needs two axes or more, not {x.shape}. Use unsqueeze(0).")
    checks.require(largest is None or target == HIFLOAT8, "only hifloat8 takes dst_type_max.")
    storage.check_packable(checks, x, target)
    facts = (QUANTISING.fact, "quantised.dynamic_rounding", *storage.facts(target))
    rounding = Rounding.NEAREST_AWAY if target == HIFLOAT8 else Rounding.NEAREST_EVEN
    name = _DYNAMIC_QUANT.name
    lowering = lower_from_floats(name, type_of(x), target, settings, *facts, rounding=rounding)

    operands = [x, jnp.float32(target.max) if largest is None else largest]
    if smooth_scales is not None:
        operands.append(_smoothing(checks, x, smooth_scales, group_index, mode))
    else:
        checks.require(group_index is None, "group_index needs smooth_scales.")
    all_axes = tuple(range(x.ndim))
    axes = {"pertoken": all_axes[-1:], "perchannel": all_axes[-2:-1], "pertensor": all_axes}[mode]
    checks.require(all(x.shape[axis] for axis in axes), f"{x.shape} has no values to scale by.")
    return Call(_DYNAMIC_QUANT, context, lowering, (target, FLOAT32), (("axes", axes),))(*operands)


class _DynamicMxQuant(Operator):
    """Operands: `x`, and optionally the least value that a block's maximum is taken to have."""

    name = "DynamicMxQuant"

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        x, *least = map(casts.wide, operands)
        format, axis, rule = (call.options[name] for name in ("format", "axis", "rule"))
        sizes = jnp.maximum(jnp.abs(x), *least) if least else x
        scales = blocks.choose_scales(sizes, format, axis, rule)
        spread = blocks.spread(scales, format, axis, x.shape[axis])
        rounding = call.lowering.output_rounding
        elements = casts.round_elements(_unwatched(machine), x, spread, format, rounding)
        return storage.stored(elements, format.element), _in_pairs(codes.encode(scales, E8M0), axis)


_DYNAMIC_MX_QUANT = _DynamicMxQuant()


def _in_pairs(scales: Array, axis: int) -> Array:
    """Halve `axis`, padded with 0 to an even length, and put its pairs along a new last axis."""
    padding = [(0, size % 2 if i == axis else 0) for i, size in enumerate(scales.shape)]
    even = jnp.moveaxis(jnp.pad(scales, padding), axis, -1)
    return jnp.moveaxis(even.reshape(*even.shape[:-1], even.shape[-1] // 2, 2), -2, axis)


def dynamic_mx_quant(
    context: Context,
    x: Array,
    least_maximum: Array | None,
    *,
    target: DataType,
    axis: int,
    round_mode: str,
    block_size: int,
    scale_alg: int,
    has_own_maximum: bool,
) -> Arrays:
    """Check the arguments of `npu_dynamic_mx_quant`, and run it.

    `least_maximum` is its `max_low_bound`, and `has_own_maximum` whether it has a `dst_type_max`.
    """
    checks = Checks("npu_dynamic_mx_quant", context.settings.chip)
    checks.one_of("dst_type", target, _MX_BY_ELEMENT)
    is_fp8 = target.bits == 8
    checks.one_of(f"round_mode for {target}", round_mode, ["rint"] if is_fp8 else _MX_ROUNDINGS)
    facts = ("quantised.mx", "formats.mx", *storage.facts(target))
    name, rounding = _DYNAMIC_MX_QUANT.name, _MX_ROUNDINGS[round_mode]
    lowering = lower_from_floats(
        name, type_of(x), target, context.settings, *facts, rounding=rounding
    )

    if target == E2M1 and (scale_alg == 2 or has_own_maximum):
        raise checks.not_emulated("scale_alg=2 or dst_type_max", "Leave both at 0.")
    checks.one_of(f"scale_alg for {target}", scale_alg, (0, 1) if is_fp8 else (0,))
    checks.require(not has_own_maximum, f"dst_type_max must be 0 for {target}.")
    checks.require(least_maximum is None or scale_alg == 1, "max_low_bound needs scale_alg=1.")
    rule = f"block_size must be a multiple of 32 up to {MX_BLOCKS[-1]}, not {block_size}."
    checks.require(block_size in MX_BLOCKS, rule)
    if type_of(x) == FLOAT32:
        checks.one_of("block_size for float32", block_size, MX_BLOCKS[:1])
    checks.one_of("the rank of input", x.ndim, MX_RANKS)
    storage.check_packable(checks, x, target)

    options = {
        "format": dataclasses.replace(_MX_BY_ELEMENT[target], block=block_size),
        "axis": axes_of(x, axis, checks.operator)[0] % x.ndim,
        "rule": ("floor", "ceil")[scale_alg],
    }
    call = Call(_DYNAMIC_MX_QUANT, context, lowering, (target, E8M0), tuple(options.items()))
    return call(x, *([] if least_maximum is None else [least_maximum]))
