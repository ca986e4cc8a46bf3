"""The records of the attention operators."""

from precision.chips.kernels import BF16, FP16
from precision.operators.records import Autocast, per_family
from precision.operators.shorthands import FROM_A2, attention

_INFERENCE = per_family(on_910a=(), on_310p=(FP16,), on_a2=(FP16, BF16))

# fmt: off
RECORDS = (
    attention("FlashAttentionScore", FROM_A2, autocast=Autocast.LOWER,
               pytorch=("scaled_dot_product_attention",)),
    attention("FlashAttentionScoreGrad", FROM_A2),
    attention("PromptFlashAttention", _INFERENCE),
    attention("IncreFlashAttention", _INFERENCE),
)
# fmt: on
