"""The records of the attention operators."""

from precision.operators.records import Autocast
from precision.operators.shorthands import FROM_A2, HALVES_FROM_A2, attention

# fmt: off
RECORDS = (
    attention("FlashAttentionScore", FROM_A2, autocast=Autocast.LOWER,
               pytorch=("scaled_dot_product_attention",)),
    attention("FlashAttentionScoreGrad", FROM_A2),
    attention("PromptFlashAttention", HALVES_FROM_A2),
    attention("IncreFlashAttention", HALVES_FROM_A2),
)
# fmt: on
