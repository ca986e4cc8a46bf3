"""Which of an operator's kernels runs: the precision modes, and aclnn's `cubeMathType`."""

from typing import NamedTuple, NoReturn, TypeVar

from precision.adapter import Rule
from precision.chips import CHIPS, Chip
from precision.chips.kernels import BF16, FP16, FP16_TO_FP32, FP32, HIF8_TO_FP32, Signature
from precision.errors import UnsupportedOnChip
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, Format
from precision.modes import CubeMathType, Execution, MixList, Unit
from precision.modes import PrecisionMode as Mode
from precision.operators import OperatorRecord
from precision.policy.config_files import CustomDtypes
from precision.policy.settings import Settings

T = TypeVar("T")


class Chosen(NamedTuple):
    """The kernel chosen for an operator, why, and the `facts.toml` keys of the evidence."""

    kernel: Signature
    reason: str
    facts: tuple[str, ...]
    hf32: bool = False  # Whether its float32 operands are rounded to HF32.


class Preference(NamedTuple):
    """The kernels to try, best first, for operands of each format."""

    float32: tuple[Signature, ...] = (FP32,)
    float16: tuple[Signature, ...] = (FP16, FP32)
    bfloat16: tuple[Signature, ...] = (BF16, FP32)

    def given(self, origin: Format) -> tuple[Signature, ...]:
        """The kernels to try for operands of format `origin`."""
        return {FLOAT32: self.float32, FLOAT16: self.float16, BFLOAT16: self.bfloat16}[origin]


def _for_any_format(*kernels: Signature) -> Preference:
    return Preference(float32=kernels, float16=kernels, bfloat16=kernels)


_KEEP = Preference()
_KEEP_OR_FP16 = Preference(float32=(FP32, FP16), bfloat16=(BF16, FP32, FP16))
_TO_HIF8 = _for_any_format(HIF8_TO_FP32, FP16, FP32)._replace(bfloat16=(HIF8_TO_FP32, BF16, FP32))

_OFF_CUBE = {
    Mode.MUST_KEEP_ORIGIN_DTYPE: _KEEP,
    Mode.ALLOW_FP32_TO_FP16: _KEEP_OR_FP16,
    Mode.ALLOW_FP32_TO_BF16: Preference(float32=(FP32, BF16)),
    Mode.ALLOW_FP32_TO_LOWPRECISION: _KEEP_OR_FP16._replace(float32=(FP32, FP16, BF16)),
    Mode.FORCE_FP16: _for_any_format(FP16, FP32),
    Mode.FORCE_FP32: _for_any_format(FP32, FP16),
    Mode.FORCE_LOWERPRECISION: Preference(float32=(FP16, BF16, FP32), bfloat16=(BF16, FP16, FP32)),
    Mode.CUBE_HIF8: _KEEP,
}
_ON_CUBE = _OFF_CUBE | {
    Mode.ALLOW_FP32_TO_FP16: Preference(float32=(FP16, FP32), bfloat16=(BF16, FP32, FP16)),
    Mode.FORCE_FP32: _for_any_format(FP16_TO_FP32, FP32, FP16),
    Mode.CUBE_HIF8: _TO_HIF8,
}

# Mixed precision: kernel dtypes that a white-list operator tries. Black-list ones keep their dtype.
_WHITE = {
    Mode.ALLOW_MIX_PRECISION: Preference(float32=(FP16, FP32), bfloat16=(FP16, BF16, FP32)),
    Mode.ALLOW_MIX_PRECISION_BF16: Preference(float32=(BF16, FP32)),
    Mode.MIXED_HIF8: _TO_HIF8,
}
# Mixed precision: kernel dtypes that a grey-list operator tries, by its first operand's format.
_GREY_BY_PRODUCER = {
    FLOAT32: _for_any_format(FP32, FP16, BF16),
    FLOAT16: _for_any_format(FP16, FP32),
    BFLOAT16: _for_any_format(BF16, FP32, FP16),
}
# For each mixed-precision mode, the mode of a grey-list operator that no other operator feeds.
_GREY_ALONE = {
    Mode.ALLOW_MIX_PRECISION: Mode.ALLOW_FP32_TO_FP16,
    Mode.ALLOW_MIX_PRECISION_BF16: Mode.ALLOW_FP32_TO_BF16,
    Mode.MIXED_HIF8: Mode.ALLOW_FP32_TO_FP16,
}
_DOWN_PRECISION = CubeMathType.ALLOW_FP32_DOWN_PRECISION
_UNDOCUMENTED = (Mode.ALLOW_FP32_TO_LOWPRECISION, Mode.FORCE_LOWERPRECISION)


def by_precision_mode(
    row: OperatorRecord, origin: Format, settings: Settings, producer: Format | None = None
) -> Chosen:
    """The kernel that the graph compiler chooses, which eager vector operators also get.

    `origin` is the operands' format. `producer` is the format in which a graph's previous
    operator really gives the first operand.
    """
    mode = settings.precision_mode
    if settings.customize_dtypes and (
        custom := settings.customize_dtypes.find(row.name, settings.node)
    ):
        return _customized(row, origin, settings, custom)

    by_mode = _ON_CUBE if row.unit is Unit.CUBE else _OFF_CUBE
    colour = mix_list(row, settings)
    kept = settings.keep_dtype and settings.keep_dtype.find(row.name, settings.node)
    if kept and mode is not Mode.MUST_KEEP_ORIGIN_DTYPE:
        preference, reason, key = _KEEP_OR_FP16, "keep_dtype names it", "modes.keep_dtype"
    elif mixes_precision(settings):
        reason, key = f"{mode} has it on the {colour} list", "modes.lists"
        if colour is not MixList.GREY:
            preference = _WHITE[mode] if colour is MixList.WHITE else _KEEP
        elif producer in _GREY_BY_PRODUCER:
            preference = _GREY_BY_PRODUCER[producer]
            reason, key = f"{reason}, and its producer gives {producer}", "modes.grey"
        else:
            preference = by_mode[_GREY_ALONE[mode]]
    else:
        preference, reason = by_mode[mode], f"the precision mode is {mode}"
        key = "modes.undocumented" if mode in _UNDOCUMENTED else "modes.choice"
        if mode is Mode.FORCE_FP32 and colour is MixList.BLACK and row.unit is not Unit.CUBE:
            preference = _for_any_format(FP32)

    kernels = row.kernels[settings.hardware.family]
    for wanted in preference.given(origin):
        if kernel := _match(wanted, kernels):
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
    """The kernel that aclnn, the eager operator library, chooses for a Cube operator."""
    chip = settings.hardware
    if not row.kernels[chip.family]:
        _refuse(row, origin, settings, "", "")
    allow_fp16 = settings.precision_mode is Mode.ALLOW_FP32_TO_FP16
    if row.is_matmul and settings.cube_math_type is not None:
        math_type, cause = settings.cube_math_type, "cube_math_type is"
    else:
        math_type = CubeMathType.USE_FP16 if allow_fp16 else CubeMathType.KEEP_DTYPE
        if allow_hf32:
            math_type = _DOWN_PRECISION if allow_fp16 else CubeMathType.USE_HF32
        cause = f"allow_hf32={allow_hf32} under {settings.precision_mode} gives cubeMathType"
    reason = f"{cause} {math_type.value} ({math_type.name})"
    facts = ("eager.cube_math_type", "eager.switches")

    may_use_hf32 = math_type in (_DOWN_PRECISION, CubeMathType.USE_HF32)
    hf32 = may_use_hf32 and origin == FLOAT32 and chip.hf32 is not None
    if math_type is CubeMathType.USE_FP16:
        lowered = origin == FLOAT32 or (origin == BFLOAT16 and not row.is_matmul)
    else:
        lowered = origin == FLOAT32 and not chip.cube_float32
        if lowered and math_type is not _DOWN_PRECISION:
            advice = (
                "Set precision_mode='allow_fp32_to_fp16' with no cube_math_type, or use float16."
            )
            _refuse(row, origin, settings, reason, advice)

    # With no float32 Cube, Conv2D outputs float32 only on the default path, which bypasses aclnn.
    bypasses = settings.jit_compile or settings.allow_internal_format
    keeps_float32 = row.is_matmul or (bypasses and row.bypasses_aclnn)
    if lowered and keeps_float32 and not chip.cube_float32:
        return Chosen(FP16_TO_FP32, reason, (*facts, "eager.float32_result"))
    operand = FLOAT16 if lowered else origin
    kernel = _match(Signature(operand, operand), row.kernels[chip.family])
    assert kernel is not None
    return Chosen(kernel, reason, facts, hf32)


def eager_choice(rule: Rule[T], settings: Settings) -> T:
    """What `rule` chooses under `settings`. A graph bypasses aclnn, so it gets `rule.pytorch`."""
    return rule.on(settings.hardware) if settings.execution is Execution.EAGER else rule.pytorch


def for_reference(chip: Chip, origin: Format, hf32: bool = False) -> Chosen:
    """An emulated CPU or GPU's kernel: in the operands' format `origin`, or TF32 if `hf32`."""
    reason = "a reference profile lowers nothing"
    if hf32:
        reason += " but float32 operands under the switch"
    return Chosen(Signature(origin, origin), reason, (chip.operator_table_fact,), hf32)


def mixes_precision(settings: Settings) -> bool:
    """Whether the precision mode goes by the white, black and grey lists."""
    return settings.precision_mode in _WHITE


def mix_list(row: OperatorRecord, settings: Settings) -> MixList:
    """The mixed-precision list that an operator is on, after the user's `modify_mixlist`."""
    built_in = row.lists[settings.hardware.family]
    change = settings.modify_mixlist and settings.modify_mixlist.for_type(row.name)
    return change.apply(built_in) if change else built_in


def _match(wanted: Signature, kernels: tuple[Signature, ...]) -> Signature | None:
    """`wanted` if in `kernels`, else the one with that input format and float32 output, or None."""
    return next((k for k in (wanted, Signature(wanted.input, FLOAT32)) if k in kernels), None)


def _customized(
    row: OperatorRecord, origin: Format, settings: Settings, custom: CustomDtypes
) -> Chosen:
    inputs, outputs = ([t for t in types if isinstance(t, Format)] for types in custom)
    operand = inputs[0] if inputs else origin
    kernel = Signature(operand, outputs[0] if outputs else operand)
    # `inputs[2:]` are biases and scales, which may have the result's dtype and not the operands'.
    consistent = set(inputs[:2]) <= {operand} and set(inputs + outputs) <= set(kernel)
    kernels = row.kernels[settings.hardware.family]
    if not ((inputs or outputs) and consistent and kernel in kernels):
        asked = " > ".join(", ".join(map(str, types or [origin])) for types in custom)
        raise UnsupportedOnChip(
            f"customize_dtypes asks for {row.name} as {asked}, but its kernels on {settings.chip} "
            f"are {', '.join(map(str, kernels)) or 'none'}."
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
