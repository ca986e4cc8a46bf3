"""Which of an operator's kernels runs: the precision modes, and aclnn's `cubeMathType`."""

from typing import NamedTuple, NoReturn

from precision.chips import CHIPS
from precision.errors import UnsupportedOnChip
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, Format
from precision.modes import CubeMathType, MixList, PrecisionMode, Unit
from precision.operators import LETTERS, OperatorRecord, Signature
from precision.policy.config_files import CustomDtypes
from precision.policy.settings import Settings

Mode = PrecisionMode


class Chosen(NamedTuple):
    """A kernel, and the reason for it with the keys of its facts."""

    kernel: Signature
    reason: str
    facts: tuple[str, ...]
    hf32: bool = False


# The kernels to try, in order, for float32 | float16 | bfloat16 operands.
_KEEP = "f | h f | b f"
_TO_FP16 = "h f | h f | h f"
_KEEP_OR_FP16 = "f h | h f | b f h"
_TO_HIF8 = "8 h f | 8 h f | 8 b f"

# For Cube operators, then for the rest.
_BY_UNIT = {
    Mode.MUST_KEEP_ORIGIN_DTYPE: (_KEEP, _KEEP),
    Mode.ALLOW_FP32_TO_FP16: ("h f | h f | b f h", _KEEP_OR_FP16),
    Mode.ALLOW_FP32_TO_BF16: ("f b | h f | b f",) * 2,
    Mode.ALLOW_FP32_TO_LOWPRECISION: ("f h b | h f | b f h",) * 2,
    Mode.FORCE_FP16: (_TO_FP16, _TO_FP16),
    Mode.FORCE_FP32: ("h>f f h | h>f f h | h>f f h", "f h | f h | f h"),
    Mode.FORCE_LOWERPRECISION: ("h b f | h f | b h f",) * 2,
    Mode.CUBE_HIF8: (_TO_HIF8, _KEEP),
}
# For white operators, then the mode that a grey one with no producer follows.
_MIXED = {
    Mode.ALLOW_MIX_PRECISION: ("h f | h f | h b f", Mode.ALLOW_FP32_TO_FP16),
    Mode.ALLOW_MIX_PRECISION_BF16: ("b f | h f | b f", Mode.ALLOW_FP32_TO_BF16),
    Mode.MIXED_HIF8: (_TO_HIF8, Mode.ALLOW_FP32_TO_FP16),
}
# For a grey operator, by its producer's format.
_FOLLOWING = {FLOAT32: "f h b", FLOAT16: "h f", BFLOAT16: "b f h"}
_UNDOCUMENTED = (Mode.ALLOW_FP32_TO_LOWPRECISION, Mode.FORCE_LOWERPRECISION)


def by_precision_mode(
    row: OperatorRecord, origin: Format, settings: Settings, producer: Format | None = None
) -> Chosen:
    """The graph compiler's choice. Eager vector operators follow it too."""
    mode = settings.precision_mode
    if settings.customize_dtypes and (
        custom := settings.customize_dtypes.find(row.name, settings.node)
    ):
        return _customized(row, origin, settings, custom)

    column = row.unit is not Unit.CUBE
    colour = mix_list(row, settings)
    kept = settings.keep_dtype and settings.keep_dtype.find(row.name, settings.node)
    if kept and mode is not Mode.MUST_KEEP_ORIGIN_DTYPE:
        order, reason, key = _KEEP_OR_FP16, "keep_dtype names it", "modes.keep_dtype"
    elif mode in _MIXED:
        white, grey_mode = _MIXED[mode]
        order = {MixList.WHITE: white, MixList.BLACK: _KEEP}.get(
            colour, _BY_UNIT[grey_mode][column]
        )
        reason, key = f"{mode} has it on the {colour} list", "modes.lists"
        if colour is MixList.GREY and producer in _FOLLOWING:
            order = "|".join([_FOLLOWING[producer]] * 3)
            reason, key = f"{reason}, and its producer gives {producer}", "modes.grey"
    else:
        order, reason = _BY_UNIT[mode][column], f"the precision mode is {mode}"
        key = "modes.undocumented" if mode in _UNDOCUMENTED else "modes.choice"
        if mode is Mode.FORCE_FP32 and colour is MixList.BLACK and column:
            order = "f | f | f"

    kernels = row.kernels[settings.hardware.family]
    for candidate in order.split("|")[(FLOAT32, FLOAT16, BFLOAT16).index(origin)].split():
        if kernel := _match(candidate, kernels):
            if kernel.input == HIFLOAT8:
                kernel = Signature(HIFLOAT8, origin)
            if all(origin != offered.input for offered in kernels):
                reason = f"it has no {origin} kernel, and {reason}"
            return Chosen(kernel, reason, (key, row.table_fact(settings.hardware)))
    advice = "Cast the operands, or set precision_mode='allow_fp32_to_fp16'."
    _refuse(row, origin, settings, reason, advice)


def by_cube_math_type(
    row: OperatorRecord, origin: Format, settings: Settings, allow_hf32: bool
) -> Chosen:
    """aclnn's choice for a Cube operator."""
    chip = settings.hardware
    allow_fp16 = settings.precision_mode is Mode.ALLOW_FP32_TO_FP16
    if row.is_matmul and settings.cube_math_type is not None:
        math_type, cause = settings.cube_math_type, "cube_math_type is"
    else:
        math_type = CubeMathType([[0, 2], [3, 1]][allow_hf32][allow_fp16])
        cause = f"allow_hf32={allow_hf32} under {settings.precision_mode} gives cubeMathType"
    reason = f"{cause} {math_type.value} ({math_type.name})"
    facts = ("eager.cube_math_type", "eager.switches")

    may_use_hf32 = math_type in (CubeMathType.ALLOW_FP32_DOWN_PRECISION, CubeMathType.USE_HF32)
    hf32 = may_use_hf32 and origin == FLOAT32 and chip.hf32 is not None
    if math_type is CubeMathType.USE_FP16:
        lowered = origin == FLOAT32 or (origin == BFLOAT16 and not row.is_matmul)
    else:
        lowered = origin == FLOAT32 and not chip.cube_float32
        if lowered and math_type is not CubeMathType.ALLOW_FP32_DOWN_PRECISION:
            advice = (
                "Set precision_mode='allow_fp32_to_fp16' with no cube_math_type, or use float16."
            )
            _refuse(row, origin, settings, reason, advice)

    # Conv2D keeps its result only while it bypasses aclnn, as it does by default on these chips.
    bypasses = settings.jit_compile or settings.allow_internal_format
    keeps_float32 = row.is_matmul or (bypasses and row.name in ("Conv2D", "DepthwiseConv2D"))
    if lowered and keeps_float32 and not chip.cube_float32:
        return Chosen(Signature(FLOAT16, FLOAT32), reason, (*facts, "eager.float32_result"))
    operand = FLOAT16 if lowered else origin
    kernel = _match(next(k for k, v in LETTERS.items() if v == operand), row.kernels[chip.family])
    assert kernel is not None
    return Chosen(kernel, reason, facts, hf32)


def mixes_precision(settings: Settings) -> bool:
    """Whether the precision mode goes by the white, black and grey lists."""
    return settings.precision_mode in _MIXED


def mix_list(row: OperatorRecord, settings: Settings) -> MixList:
    """The list that an operator is on, after `modify_mixlist`."""
    built_in = row.lists[settings.hardware.family]
    change = settings.modify_mixlist and settings.modify_mixlist.for_type(row.name)
    return change.apply(built_in) if change else built_in


def _match(candidate: str, kernels: tuple[Signature, ...]) -> Signature | None:
    """The kernel for a table entry. A bare letter settles for a float32 result if it must."""
    exact = Signature(LETTERS[candidate[0]], LETTERS[candidate[-1]])
    return next((k for k in (exact, Signature(exact.input, FLOAT32)) if k in kernels), None)


def _customized(
    row: OperatorRecord, origin: Format, settings: Settings, custom: CustomDtypes
) -> Chosen:
    inputs, outputs = ([t for t in types if isinstance(t, Format)] for types in custom)
    operand = inputs[0] if inputs else origin
    kernel = Signature(operand, outputs[0] if outputs else operand)
    # After the two operands come biases and scales, which may have the result's type.
    consistent = set(inputs[:2]) <= {operand} and set(inputs + outputs) <= set(kernel)
    if (
        not (inputs or outputs)
        or not consistent
        or kernel not in row.kernels[settings.hardware.family]
    ):
        asked = " > ".join(", ".join(map(str, types or [origin])) for types in custom)
        raise UnsupportedOnChip(
            f"customize_dtypes asks for {row.name} as {asked}, but its kernels on {settings.chip} "
            f"are {', '.join(map(str, row.kernels[settings.hardware.family])) or 'none'}."
        )
    facts = ("modes.customize_dtypes", row.table_fact(settings.hardware))
    return Chosen(kernel, "customize_dtypes names it", facts)


def _refuse(
    row: OperatorRecord, origin: Format, settings: Settings, reason: str, advice: str
) -> NoReturn:
    chip = settings.hardware
    kernels = row.kernels[chip.family]
    if not kernels:
        others = ", ".join(other.name for other in CHIPS if row.kernels[other.family])
        raise UnsupportedOnChip(
            f"{chip.name} has no {row.name} operator, for {origin} or any other dtype. "
            f"Set chip to one of {others}."
        )
    raise UnsupportedOnChip(
        f"{row.name} cannot take {origin} on {chip.name}: {reason}, and its AI Core kernels are "
        f"{', '.join(map(str, kernels))}. {advice}"
    )
