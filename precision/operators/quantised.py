"""The records of torch_npu's quantising operators and quantised products.

These list floating-point kernels. `adapter/quantised.py` has the types that are quantised to, and
those of QuantBatchMatmulV3, which has no float32 or 16-bit operands.
"""

from precision.chips.kernels import BF16, FP16, FP32, Family
from precision.modes import Unit
from precision.operators.records import OperatorRecord, per_family

_HALVES = (FP16, BF16)

RECORDS: tuple[OperatorRecord, ...] = (
    OperatorRecord(
        "DynamicQuant",
        {**per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=_HALVES), Family.A5: _HALVES},
        inferred=True,
    ),
    OperatorRecord(
        "DynamicMxQuant",
        {**per_family(on_910a=(), on_310p=(), on_a2=()), Family.A5: (*_HALVES, FP32)},
        inferred=True,
    ),
    OperatorRecord(
        "WeightQuantBatchMatmulV2",
        {**per_family(on_910a=(), on_310p=(FP16,), on_a2=_HALVES), Family.A5: _HALVES},
        unit=Unit.CUBE_AND_VECTOR,
        inferred=True,
    ),
)
