"""The policy: from an operator, its dtype and the settings to a `Lowering`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from precision.chips import CHIPS, Chip, Family, find_chip
from precision.chips.accumulators import Accumulator
from precision.chips.facts import fact
from precision.errors import UnsupportedOnChip
from precision.formats import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    HIFLOAT8,
    BlockFormat,
    DataType,
    Format,
    Integer,
)
from precision.modes import (
    Accumulate,
    Bias,
    CubeMathType,
    Execution,
    ImplMode,
    Overflow,
    PrecisionMode,
    Rounding,
    Unit,
)
from precision.operators import TABLE, OperatorRecord, Signature
from precision.policy import kernel_choice
from precision.policy.k_order import k_order
from precision.policy.kernel_choice import Chosen
from precision.policy.kernel_details import details_of, implementation
from precision.policy.lowering import CallTraits, Lowering, Variant
from precision.policy.settings import Settings
from precision.rounding import check_rounding

TENSOR_FORMATS = (FLOAT32, FLOAT16, BFLOAT16)
_LEAST_SPLIT_K = 2048
_BIAS_FACTS = {
    Bias.FIRST: "cube.bias",
    Bias.AFTER_SUM: "gpu.bias",
    Bias.AFTER_NARROWING: "cube.bias_after",
}

# aclnn serves these with another operator's kernel, where their own lacks the dtype.
_EAGER_STAND_INS = {"AvgPool": "AvgPool3D"}
_HF32_MODES = {
    ImplMode.ENABLE_HI_FLOAT_32_EXECUTION: True,
    ImplMode.ENABLE_FLOAT_32_EXECUTION: False,
}


def lower(operator: str, origin: DataType, settings: Settings, traits: CallTraits) -> Lowering:
    """Decide how an operator of the table runs, or raise `UnsupportedOnChip`."""
    row = TABLE[operator]
    settings.hardware.require(origin, operator)
    if row.unit is Unit.CUBE:
        lowering = _lower_cube(row, origin, settings, traits)
    else:
        lowering = _lower_vector(row, origin, settings, traits)
    return _amend(_with_overflow(lowering, settings), traits=traits)


def lower_instruction(
    name: str,
    origin: DataType,
    output: DataType,
    settings: Settings,
    fact_key: str,
    *,
    unit: Unit = Unit.VECTOR,
    rounding: Rounding = Rounding.NEAREST_EVEN,
) -> Lowering:
    """Describe work that no precision mode changes: a cast, or a single instruction."""
    lowering = Lowering(
        operator=name,
        chip=settings.chip,
        unit=unit,
        origin=origin,
        input=origin,
        compute=origin,
        output=output,
        output_rounding=rounding,
        reason="its types are given, so no precision mode applies",
        facts=(fact(fact_key),),
    )
    return _with_overflow(lowering, settings)


def lower_mmad(
    types: tuple[Format, Format],
    operand_format: Format | BlockFormat | None,
    accumulator: Accumulator | None,
    settings: Settings,
) -> Lowering:
    """The bare instruction. With the caller's `accumulator`, the chip need not have the type."""
    chip, (first, second) = settings.hardware, types
    if not (operand_format or first == second or {first, second} == {E4M3, E5M2}):
        raise TypeError(
            f"mmad cannot take {first} with {second}. Cast one, or give operand_format."
        )
    input = operand_format or first
    if accumulator is None:
        for format in [input] if operand_format else types:
            if isinstance(format, Format) and format.dtype:
                chip.require(format, "mmad")
        if input.bits > 16 and not chip.cube_float32:
            raise UnsupportedOnChip(
                f"mmad cannot take {input} on {chip.name}. Use float16, or give an accumulator."
            )
    keys = ("reference.study",) if accumulator else chip.accumulator_facts(input)
    lowering = Lowering(
        operator="Mmad",
        chip=chip.name,
        unit=Unit.CUBE,
        origin=first if first.holds(second) or not operand_format else FLOAT32,
        input=input,
        compute=FLOAT32,
        output=FLOAT32,
        input_rounding=_hf32_rounding(TABLE["MatMul"], chip)
        if input == chip.hf32
        else Rounding.NEAREST_EVEN,
        accumulator=accumulator or chip.accumulator(input),
        reason="it is the bare instruction, so no precision mode applies",
        facts=tuple(map(fact, keys or (chip.operator_table_fact,))),
        second_input=None if operand_format or first == second else second,
    )
    return _with_overflow(lowering, settings)


def lower_to_host(name: str, origin: DataType, settings: Settings) -> Lowering:
    """Describe an operator that the emulator lacks."""
    return Lowering(
        operator=name,
        chip=settings.chip,
        unit=Unit.HOST,
        origin=origin,
        input=origin,
        compute=origin,
        output=origin,
        reason="it is not emulated, so it runs in the host's arithmetic",
        facts=(fact("pytorch.fallback"),),
    )


def lower_mx(formats: Sequence[BlockFormat], settings: Settings, traits: CallTraits) -> Lowering:
    """The product of two operands that are in MX formats already."""
    chip, name, (left, right) = settings.hardware, "MatMulMx", formats
    for format in formats:
        chip.require(format.element, name)
    if left.bits != right.bits:
        raise UnsupportedOnChip(f"{name} cannot mix {left} with {right}. Use FP8 or FP4 for both.")
    lowering = Lowering(
        operator=name,
        chip=chip.name,
        unit=Unit.CUBE,
        origin=left.element,
        input=left,
        compute=FLOAT32,
        output=FLOAT32,
        reason="the Cube takes MX operands as they are",
        facts=(fact("formats.mx"),),
    )
    lowering = _with_out_type(lowering, traits.out_type or FLOAT32, chip)
    return _with_overflow(_with_order(lowering, settings), settings)


def has_float32_kernel(lowering: Lowering) -> bool:
    """Whether an operator of the table could run in float32 on its chip."""
    family = find_chip(lowering.chip)[0].family
    return Signature(FLOAT32, FLOAT32) in TABLE[lowering.operator].kernels[family]


def lower_fused(lowering: Lowering, settings: Settings) -> Lowering:
    """The same operator as one step of a fused kernel."""
    plain = dataclasses.replace(
        settings, precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE, customize_dtypes=None
    )
    wide = lower(lowering.operator, FLOAT32, plain, lowering.traits or CallTraits())
    facts = (fact("modes.fusion"), *wide.facts[1:])
    return dataclasses.replace(wide, reason="it is fused with its neighbours", facts=facts)


def adds_in_float32(settings: Settings) -> bool:
    """Whether aclnn's USE_FP32_ADD is in force."""
    eager = settings.execution is Execution.EAGER
    return eager and settings.cube_math_type is CubeMathType.USE_FP32_ADD


def has_kernel(operator: str, chip: Chip) -> bool:
    """Whether the chip has the operator at all."""
    return bool(TABLE[operator].kernels[chip.family])


def _amend(lowering: Lowering, *fact_keys: str, **changes: Any) -> Lowering:
    facts = tuple(dict.fromkeys((*lowering.facts, *map(fact, fact_keys))))
    return dataclasses.replace(lowering, facts=facts, **changes)


def _start(row: OperatorRecord, origin: Format, settings: Settings, chosen: Chosen) -> Lowering:
    return Lowering(
        operator=row.name,
        chip=settings.chip,
        unit=row.unit,
        origin=origin,
        input=chosen.kernel.input,
        compute=FLOAT32,
        output=chosen.kernel.output,
        reason=chosen.reason,
        facts=tuple(map(fact, chosen.facts)),
    )


def _unlowered(chip: Chip, origin: Format, hf32: bool = False) -> Chosen:
    reason = "a reference profile lowers nothing" + " but float32 operands under the switch" * hf32
    return Chosen(Signature(origin, origin), reason, (chip.operator_table_fact,), hf32)


def _with_overflow(lowering: Lowering, settings: Settings) -> Lowering:
    output, chip = lowering.output, settings.hardware
    if isinstance(output, Integer):
        return _amend(lowering, saturates=True)
    if settings.overflow is Overflow.INF_NAN:
        return lowering
    key = "overflow.rule" if output.bits <= 16 else _FLOAT32_OVERFLOW[chip.family]
    return _amend(lowering, key, saturates=chip.saturates(output))


_FLOAT32_OVERFLOW = {
    Family.FIRST_TRAINING: "overflow.float32_910a",
    Family.FIRST_INFERENCE: "overflow.float32_310p",
    Family.A2: "overflow.float32",
    Family.A5: "overflow.float32",
}


def _lower_vector(
    row: OperatorRecord, origin: DataType, settings: Settings, traits: CallTraits
) -> Lowering:
    chip = settings.hardware
    if not isinstance(origin, Format) or origin not in TENSOR_FORMATS:
        raise UnsupportedOnChip(
            f"{row.name} on {chip.name} is emulated for float32, float16 and bfloat16, "
            f"not {origin}. Convert the operands with cast."
        )
    if chip.is_reference:
        chosen = _unlowered(chip, origin)
    elif stand_in := _eager_stand_in(row, origin, settings):
        chosen = kernel_choice.by_precision_mode(stand_in, origin, settings)
        chosen = chosen._replace(facts=(*chosen.facts, "eager.avg_pool"))
    else:
        chosen = kernel_choice.by_precision_mode(row, origin, settings, traits.producer)

    lowering = _start(row, origin, settings, chosen)
    for detail in details_of(row.name, chosen.kernel.input, settings, traits):
        lowering = _amend(
            lowering,
            detail.fact,
            variant=detail.variant or lowering.variant,
            compute=detail.compute or lowering.compute,
            output_rounding=detail.rounding or lowering.output_rounding,
        )
    if lowering.variant is Variant.CUBE_SCAN:
        lowering = _amend(lowering, unit=Unit.CUBE)
    if lowering.unit is not Unit.VECTOR:
        lowering = _with_order(lowering, settings)
    if lowering.unit is Unit.CUBE or chip.is_reference:
        return lowering
    flushes = ["vector.flush"] if chip.flushing_instructions else []
    return _amend(lowering, "kernels.steps", *flushes)


def _eager_stand_in(
    row: OperatorRecord, origin: Format, settings: Settings
) -> OperatorRecord | None:
    own_kernels = row.kernels[settings.hardware.family]
    if settings.execution is Execution.GRAPH or Signature(origin, origin) in own_kernels:
        return None
    return TABLE.get(_EAGER_STAND_INS.get(row.name, ""))


def _lower_cube(
    row: OperatorRecord, origin: DataType, settings: Settings, traits: CallTraits
) -> Lowering:
    chip = settings.hardware
    second = traits.second_type or origin
    chip.require(second, row.name)
    if isinstance(origin, Format) and origin in TENSOR_FORMATS and second == origin:
        lowering = _lower_float_cube(row, origin, settings, traits)
    else:
        lowering = _lower_quantised_cube(row, origin, second, settings)

    if traits.out_type is not None:
        lowering = _with_out_type(lowering, traits.out_type, chip)
    if traits.operand_format is not None or traits.rounding is not None:
        lowering = _for_study(row, lowering, chip, traits)
    if traits.has_bias:
        lowering = _amend(lowering, _BIAS_FACTS[chip.cube_bias])
    if lowering.unit is Unit.VECTOR:
        return lowering
    lowering = _with_order(lowering, settings)
    if not (row.is_matmul and lowering.compute == FLOAT32):
        return lowering
    order = k_order(lowering, settings, traits)
    may_differ = order and (order.may_split or order.may_shuffle)
    return _amend(
        lowering, *["cube.k_order", "cube.k_order_shapes"] * bool(may_differ), k_order=order
    )


def _lower_float_cube(
    row: OperatorRecord, origin: Format, settings: Settings, traits: CallTraits
) -> Lowering:
    chip = settings.hardware
    allow_hf32 = _allows_hf32(row, settings, traits)
    if chip.is_reference:
        chosen = _unlowered(
            chip, origin, allow_hf32 and origin == FLOAT32 and chip.hf32 is not None
        )
    elif settings.execution is Execution.EAGER:
        chosen = kernel_choice.by_cube_math_type(row, origin, settings, allow_hf32)
    else:
        chosen = kernel_choice.by_precision_mode(row, origin, settings, traits.producer)
        if allow_hf32 and chosen.kernel.input == FLOAT32:
            chosen = chosen._replace(reason=f"{chosen.reason}, and HF32 is allowed", hf32=True)

    lowering = _start(row, origin, settings, chosen)
    if chosen.hf32:
        lowering = _amend(lowering, input=chip.hf32, input_rounding=_hf32_rounding(row, chip))
        if not chip.is_reference:
            ties = "hf32.matmul_ties" if row.is_matmul else "hf32.conv_ties"
            lowering = _amend(lowering, "hf32.width", ties)
    elif lowering.input == HIFLOAT8:
        lowering = _amend(lowering, "modes.hif8", input_rounding=Rounding.NEAREST_AWAY)
    elif lowering.input == FLOAT32 and (variant := _careful_variant(row, settings, traits)):
        unit = Unit.VECTOR if variant is Variant.VECTOR_PRODUCTS else Unit.CUBE
        keys = ("eager.fp32_add", "eager.fp32_add_order", "eager.fp32_add_details")
        lowering = _amend(lowering, *keys, variant=variant, unit=unit)
    return lowering


def _hf32_rounding(row: OperatorRecord, chip: Chip) -> Rounding:
    ties_away = row.is_matmul and not chip.is_reference
    return Rounding.NEAREST_AWAY if ties_away else Rounding.NEAREST_EVEN


def _allows_hf32(row: OperatorRecord, settings: Settings, traits: CallTraits) -> bool:
    """A node's rule beats a switch that was set, which beats a type's rule, then the default."""
    switch = "matmul_allow_hf32" if row.is_matmul else "conv_allow_hf32"
    rules = settings.op_precision_mode
    named = rules.for_name(settings.node) if rules else None
    if named in _HF32_MODES:
        return _HF32_MODES[named]
    if traits.allow_hf32 is not None:
        return traits.allow_hf32
    by_type = implementation(row.name, settings, None)
    if by_type in _HF32_MODES and switch not in settings.hf32_switches_set:
        return _HF32_MODES[by_type]
    return bool(getattr(settings, switch))


def _careful_variant(row: OperatorRecord, settings: Settings, traits: CallTraits) -> Variant | None:
    if (
        not adds_in_float32(settings)
        or row.name != "MatMul"
        or not traits.sizes
        or traits.operand_format
    ):
        return None
    m, k, n = traits.sizes
    match settings.hardware.careful_float32:
        case "split_k" if k >= _LEAST_SPLIT_K:
            return Variant.SPLIT_K
        case "vector" if m == 1 or n == 1 or traits.left_transposed:
            return Variant.VECTOR_PRODUCTS
    return None


def _lower_quantised_cube(
    row: OperatorRecord, first: DataType, second: DataType, settings: Settings
) -> Lowering:
    chip = settings.hardware
    accumulator: DataType
    if {first, second} <= {E4M3, E5M2}:
        accumulator = FLOAT32
    elif (first, second) in chip.cube_integers:
        accumulator = chip.cube_integers[first, second]
    elif others := [other.name for other in CHIPS if (first, second) in other.cube_integers]:
        raise UnsupportedOnChip(
            f"{row.name} cannot take {first} with {second} on {chip.name}. "
            f"Set chip to one of {', '.join(others)}."
        )
    else:
        pairs = ", ".join(f"{a} with {b}" for a, b in chip.cube_integers)
        raise UnsupportedOnChip(
            f"{row.name} cannot take {first} with {second} on {chip.name}. Cast both operands to "
            f"one of float32, float16 and bfloat16, or give it 8-bit floats or {pairs}."
        )
    return Lowering(
        operator=row.name,
        chip=chip.name,
        unit=Unit.CUBE,
        origin=first,
        input=first,
        second_input=None if first == second else second,
        compute=accumulator,
        output=accumulator,
        reason=f"the Cube takes {first} with {second} as they are",
        facts=(fact("cube.types"),),
    )


def _with_out_type(lowering: Lowering, out_type: DataType, chip: Chip) -> Lowering:
    chip.require(out_type, lowering.operator)
    if isinstance(lowering.compute, Integer):
        allowed: tuple[DataType, ...] = (lowering.compute,)
    else:
        allowed = (*TENSOR_FORMATS, *({E4M3} & set(chip.fixpipe_outputs)))
    if out_type not in allowed:
        raise UnsupportedOnChip(
            f"{lowering.operator} on {chip.name} cannot give {out_type} from {lowering.origin}. "
            f"Set out_dtype to {' or '.join(map(str, allowed))}; fixpipe quantises such a result."
        )
    # A result that the precision mode narrows stays narrowed, and is cast afterwards.
    if lowering.output in (lowering.origin, lowering.compute):
        return _amend(lowering, output=out_type)
    return lowering


def _for_study(row: OperatorRecord, lowering: Lowering, chip: Chip, traits: CallTraits) -> Lowering:
    if isinstance(lowering.origin, Integer):
        raise ValueError(f"operand_format and rounding are for floats, not {lowering.origin}.")
    if traits.operand_format is not None:
        native = traits.operand_format == chip.hf32
        rounding = _hf32_rounding(row, chip) if native else Rounding.NEAREST_EVEN
        reason, facts = "the call gives operand_format", [fact("reference.study")]
        if lowering.output not in (lowering.origin, FLOAT32, traits.out_type):
            reason += f", and the result is narrowed because {lowering.reason}"
            facts += lowering.facts
        lowering = dataclasses.replace(
            lowering,
            input=traits.operand_format,
            second_input=None,
            input_rounding=rounding,
            reason=reason,
            facts=tuple(facts),
        )
    rounding = traits.rounding or lowering.input_rounding
    check_rounding(rounding, lowering.input)
    return _amend(lowering, input_rounding=rounding)


def _with_order(lowering: Lowering, settings: Settings) -> Lowering:
    # An integer accumulator clamps as it goes, which no host GEMM does.
    if settings.accumulate is Accumulate.HOST and not isinstance(lowering.compute, Integer):
        return _amend(lowering, "reference.host_order")
    chip = settings.hardware
    keys = chip.accumulator_facts(lowering.input)
    return _amend(lowering, *keys, accumulator=chip.accumulator(lowering.input))
