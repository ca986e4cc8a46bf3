"""How torch_npu and aclnn run matrix products and `scaled_dot_product_attention`.

These rules are for eager execution. A graph takes each rule's `pytorch` choice.
"""

import math
from typing import NamedTuple

from precision.adapter import Rule
from precision.chips import Family
from precision.formats import BFLOAT16, DataType

_FIRST_GENERATION = (Family.FIRST_TRAINING, Family.FIRST_INFERENCE)


class OuterProducts(NamedTuple):
    """The sizes at which a matmul with K = 1 and no bias runs as a multiply on the vector unit.

    Attributes:
        most_bfloat16_columns: The largest N in bfloat16. Other dtypes have no limit.
        fewest_bfloat16_results: The smallest M * N in bfloat16.
        most_batches: The largest number of matrices in a batch.
    """

    most_bfloat16_columns: float = math.inf
    fewest_bfloat16_results: int = 0
    most_batches: float = math.inf

    def take(self, type: DataType, m: int, n: int) -> bool:
        """Whether an `[m, 1]` by `[1, n]` product of `type` is within the limits."""
        fits = n <= self.most_bfloat16_columns and m * n >= self.fewest_bfloat16_results
        return type != BFLOAT16 or fits


class AttentionLimits(NamedTuple):
    """What `scaled_dot_product_attention` demands of a call before it uses the fused kernel.

    Attributes:
        rank: How many axes the query, key and value must each have.
        most_heads: The largest number of heads.
        most_features: The largest size of a head.
        most_compatible_features: The same, under `TORCH_NPU_USE_COMPATIBLE_IMPL=1`.
        float32_multiple: In float32, the size of a head must be a multiple of this.
    """

    rank: int
    most_heads: int
    most_features: int
    most_compatible_features: int
    float32_multiple: int


PROMOTES_TWO_DTYPES = Rule("products.two_dtypes", ascend=True, pytorch=False)
HAS_DOT_KERNEL = Rule("products.dot", ascend=True, pytorch=False)

# By operator type. None: K = 1 is a matmul like any other.
OUTER_PRODUCTS: dict[str, Rule[OuterProducts | None]] = {
    "MatMul": Rule(
        "products.outer",
        ascend=OuterProducts(most_bfloat16_columns=4000, fewest_bfloat16_results=10_000),
        pytorch=None,
        families={
            **dict.fromkeys(_FIRST_GENERATION),
            Family.A5: OuterProducts(most_bfloat16_columns=0),
        },
    ),
    "BatchMatMul": Rule(
        "products.batched_outer",
        ascend=OuterProducts(most_bfloat16_columns=4000),
        pytorch=None,
        families={**dict.fromkeys(_FIRST_GENERATION), Family.A5: OuterProducts(most_batches=32)},
    ),
}

# A float16 addmm takes its row as the Cube's bias only while K / max(M, N) is less than this.
FLOAT16_BIAS_DEPTH = Rule(
    "products.row_bias",
    ascend=math.inf,
    pytorch=math.inf,
    families=dict.fromkeys(_FIRST_GENERATION, 8),
)
# Whether addmm's `alpha * product + addend` is one Axpy, rather than a Mul and an Add.
ADDS_BY_AXPY = Rule("products.addend", ascend=True, pytorch=False)
# Whether addmm and baddbmm keep a product of 16-bit operands in float32 until they have added.
KEEPS_PRODUCT_WIDE = Rule(
    "products.wide_product",
    ascend=True,
    pytorch=False,
    families=dict.fromkeys((*_FIRST_GENERATION, Family.A5), False),
)

# None: every call is fused, on a chip that has the kernel.
FUSED_ATTENTION: Rule[AttentionLimits | None] = Rule(
    "products.attention",
    ascend=AttentionLimits(
        rank=4, most_heads=2048, most_features=512, most_compatible_features=256, float32_multiple=4
    ),
    pytorch=None,
)
CHECKS_ATTENTION_MASK = Rule("products.attention_mask", ascend=True, pytorch=False)
# Whether a fused kernel gives the mean of the values, not zeros, to a query that sees no key.
AVERAGES_HIDDEN_ROWS = Rule("attention.hidden_rows", ascend=True, pytorch=False)
