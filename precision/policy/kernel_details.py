"""What happens inside a kernel, where that is not "widen to float32, compute, round once"."""

import dataclasses

from precision.chips import Family
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from precision.modes import ImplMode, Rounding
from precision.policy.lowering import CallTraits, Variant
from precision.policy.settings import Settings

_AWAY = Rounding.NEAREST_AWAY
_OLD = (Family.FIRST_TRAINING, Family.FIRST_INFERENCE, Family.A2)
_ASCEND = (*_OLD, Family.A5)
_FAST = ImplMode.HIGH_PERFORMANCE

# Plain high_performance covers a fixed list of operators, and these are not on it.
_FAST_ONLY_BY_NAME = ("Gelu", "Sigmoid", "Tanh")


@dataclasses.dataclass(frozen=True)
class Detail:
    """One habit of some kernels: when it applies, and what it changes."""

    fact: str
    operators: str
    families: tuple[Family, ...]
    _: dataclasses.KW_ONLY
    inputs: tuple[Format, ...] = (FLOAT16, BFLOAT16, FLOAT32)
    mode: ImplMode | None = None
    least_sizes: tuple[int, ...] | None = None
    fractal: bool = False
    backward: bool = False  # Other details are a forward kernel's, and do not reach derivatives.

    variant: Variant | None = None
    compute: Format | None = None
    rounding: Rounding | None = None


def _in_float16(
    fact: str, operators: str, families: tuple[Family, ...], mode: ImplMode | None = None
) -> Detail:
    return Detail(fact, operators, families, inputs=(FLOAT16,), mode=mode, compute=FLOAT16)


def _ties_away(fact: str, operators: str, *inputs: Format) -> Detail:
    return Detail(fact, operators, (Family.A2,), inputs=inputs, rounding=_AWAY)


_INFERENCE_ATTENTION = "PromptFlashAttention IncreFlashAttention"

# fmt: off
DETAILS = (
    _ties_away("kernels.norm_ties", "LayerNorm BatchNormV3", BFLOAT16),
    _ties_away("kernels.adamw_ties", "ApplyAdamWV2", BFLOAT16),
    Detail("kernels.attention", "FlashAttentionScore", (Family.A2,), rounding=_AWAY),
    Detail("kernels.attention_ties", "FlashAttentionScoreGrad", (Family.A2,), backward=True,
           rounding=_AWAY),
    Detail("kernels.attention_kin", "FlashAttentionScore", (Family.A5,), rounding=_AWAY),
    Detail("kernels.attention_kin", _INFERENCE_ATTENTION, _ASCEND, rounding=_AWAY),
    Detail("kernels.attention_fast", _INFERENCE_ATTENTION, _ASCEND, inputs=(FLOAT16,), mode=_FAST,
           variant=Variant.FLOAT16_SCORES),

    Detail("kernels.softmax_shift", "SoftmaxV2 LogSoftmaxV2", _OLD, inputs=(FLOAT16,),
           variant=Variant.FLOAT16_SHIFT),
    Detail("kernels.softmax_fast", "SoftmaxV2", _OLD, inputs=(FLOAT16,), mode=_FAST, fractal=True,
           variant=Variant.ESTIMATED_RECIPROCAL),
    Detail("kernels.log_softmax_fast", "LogSoftmaxV2", _OLD, inputs=(FLOAT32,), mode=_FAST,
           variant=Variant.FLOAT16_MAXIMUM),

    Detail("kernels.gelu", "Gelu", _ASCEND),
    Detail("kernels.gelu_fast", "Gelu", _ASCEND, mode=_FAST, variant=Variant.POLYNOMIAL),
    _in_float16("kernels.gelu_fast", "Gelu", _ASCEND, _FAST),
    Detail("kernels.sigmoid_steps", "Sigmoid", (Family.FIRST_TRAINING,), inputs=(FLOAT16,),
           variant=Variant.STEPWISE, compute=FLOAT16),
    Detail("kernels.sigmoid_steps", "Sigmoid", (Family.A2,), inputs=(FLOAT16,), mode=_FAST,
           variant=Variant.STEPWISE, compute=FLOAT16),
    Detail("kernels.sigmoid_fast", "Sigmoid", (Family.FIRST_INFERENCE,), mode=_FAST,
           variant=Variant.POLYNOMIAL),
    _in_float16("kernels.sigmoid_fast", "Sigmoid", (Family.FIRST_INFERENCE,), _FAST),
    Detail("kernels.tanh_fast", "Tanh", (Family.A2,), mode=_FAST,
           variant=Variant.EXPONENTIAL_RATIO),

    _in_float16("kernels.native", "Log", _OLD),
    _in_float16("kernels.native", "Exp RealDiv", _OLD, _FAST),
    _in_float16("kernels.layer_norm_fp16", "LayerNorm", _ASCEND, ImplMode.KEEP_FP16),
    Detail("kernels.layer_norm", "LayerNorm", (Family.A2,), variant=Variant.TWO_PASSES),
    Detail("kernels.layer_norm", "RmsNorm AddRmsNorm", (Family.A2,)),

    Detail("kernels.rsqrt", "Rsqrt", (Family.A5,), variant=Variant.ROOT_THEN_DIVIDE),
    Detail("kernels.mean", "ReduceMean", (Family.A5,), variant=Variant.TIMES_RECIPROCAL),
    Detail("kernels.cumsum_tree", "Cumsum", (Family.A5,), variant=Variant.TREE_SCAN),
    Detail("kernels.cumsum_cube", "Cumsum", (Family.A2,), least_sizes=(12800, 512),
           variant=Variant.CUBE_SCAN),
)
# fmt: on


def implementation(operator: str, settings: Settings, node: str | None) -> ImplMode:
    """The implementation mode that reaches one operator."""
    listed = settings.optypelist_for_implmode
    if settings.op_precision_mode is not None:  # A file switches the other two options off.
        mode = settings.op_precision_mode.find(operator, node) or ImplMode.HIGH_PRECISION
    elif listed:
        mode = settings.impl_mode if operator in listed else ImplMode.HIGH_PRECISION
    elif settings.impl_mode is _FAST and operator in _FAST_ONLY_BY_NAME:
        mode = ImplMode.HIGH_PRECISION
    else:
        mode = settings.impl_mode
    return ImplMode(mode.removesuffix("_for_all"))


def details_of(
    operator: str, input: Format, settings: Settings, traits: CallTraits
) -> list[Detail]:
    """The details that apply to one call."""
    mode = traits.impl_mode or implementation(operator, settings, settings.node)

    def large_enough(least: tuple[int, ...]) -> bool:
        return traits.sizes is not None and all(
            a >= b for a, b in zip(traits.sizes, least, strict=True)
        )

    return [
        detail
        for detail in DETAILS
        if (detail.backward or not traits.derivative)
        and operator in detail.operators.split()
        and settings.hardware.family in detail.families
        and input in detail.inputs
        and detail.mode in (None, mode)
        and (traits.fractal_operand or not detail.fractal)
        and (detail.least_sizes is None or large_enough(detail.least_sizes))
    ]
