"""The types and options that torch_npu's quantised operators take on each chip.

The CPU and GPU profiles, which have no such operators of their own, take what the 950 does.
"""

from typing import NamedTuple, TypeVar

from precision.adapter import Rule
from precision.chips import Family
from precision.formats import (
    BFLOAT16,
    E2M1,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    HIFLOAT8,
    INT4,
    INT8,
    INT32,
    DataType,
)

T = TypeVar("T")

LONGEST_AXIS = 65535  # Of a quantised product's operands.
MOST_EXPERTS = 1024  # The rows of DynamicQuant's smoothing factors.
PRODUCT_RANKS, MX_RANKS = range(2, 7), range(1, 8)  # Of QuantBatchMatmulV3 and DynamicMxQuant.
MX_BLOCKS = range(32, 1024 + 1, 32)
GROUP_MULTIPLE = 32  # The rows of a weight that share a scale are a multiple of this.
_FLOAT8 = (E4M3, E5M2, HIFLOAT8)


class Quantising(NamedTuple):
    """What DynamicQuant can give, and the values of its `quant_mode`."""

    results: tuple[DataType, ...]
    modes: tuple[str, ...] = ("pertoken",)


class Products(NamedTuple):
    """What QuantBatchMatmulV3 takes.

    Attributes:
        operands: The types of its operands. With none, the chip lacks the operator.
        results: The types of its result, for integer operands.
        packed_scale_results: The types of its result, for integer operands and an int64 scale.
        scales_tokens: Whether it takes a scale for each row.
    """

    operands: tuple[DataType, ...] = ()
    results: tuple[DataType, ...] = (INT8, FLOAT16, BFLOAT16, INT32)
    packed_scale_results: tuple[DataType, ...] = (INT8, FLOAT16)
    scales_tokens: bool = True


class WeightOnlyProducts(NamedTuple):
    """The weights that WeightQuantBatchMatmulV2 takes, and whether it can give int8."""

    weights: tuple[DataType, ...] = ()
    quantises_result: bool = True


def _rule(fact: str, *, on_910a: T, on_310p: T, on_a2: T, on_950: T) -> Rule[T]:
    others = {Family.FIRST_TRAINING: on_910a, Family.FIRST_INFERENCE: on_310p, Family.A5: on_950}
    return Rule(fact, ascend=on_a2, pytorch=on_950, families=others)


QUANTISING = _rule(
    "quantised.dynamic",
    on_910a=Quantising((INT8,)),
    on_310p=Quantising((INT8,)),
    on_a2=Quantising((INT8, INT4)),
    on_950=Quantising((INT8, INT4, *_FLOAT8), ("pertoken", "perchannel", "pertensor")),
)
PRODUCTS = _rule(
    "quantised.matmul",
    on_910a=Products(),
    on_310p=Products((INT8,), (INT8, FLOAT16), scales_tokens=False),
    on_a2=Products((INT8, INT4)),
    on_950=Products((INT8, INT4, *_FLOAT8, E2M1), packed_scale_results=(INT8, FLOAT16, BFLOAT16)),
)
RESULTS_OF_FLOAT_PRODUCTS = (FLOAT16, BFLOAT16, FLOAT32)
WEIGHT_ONLY_PRODUCTS = _rule(
    "quantised.weight_only",
    on_910a=WeightOnlyProducts(),
    on_310p=WeightOnlyProducts((INT8,), quantises_result=False),
    on_a2=WeightOnlyProducts((INT8, INT4)),
    on_950=WeightOnlyProducts((INT8, INT4, *_FLOAT8)),
)
