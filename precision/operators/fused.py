"""The records of torch_npu's fused layers and mixture-of-experts operators."""

from precision.chips import Family
from precision.modes import Unit
from precision.operators.records import Autocast
from precision.operators.shorthands import FROM_310P, FROM_A2, MATMUL, cube, vector

# fmt: off
_GROUPED = {**MATMUL, Family.FIRST_TRAINING: ()}

RECORDS = (
    cube("GroupedMatmul", _GROUPED, is_matmul=True, inferred=True, autocast=Autocast.LOWER),
    vector("MoeTokenPermute", FROM_A2, inferred=True),
    vector("MoeTokenPermuteGrad", FROM_A2, inferred=True),
    vector("MoeTokenUnpermute", FROM_A2, inferred=True),
    vector("MoeGatingTopKSoftmax", FROM_A2, inferred=True),

    vector("GeGluV2", FROM_310P, inferred=True),
    vector("RmsNormGrad", FROM_310P, inferred=True),
    vector("ApplyRotaryPosEmb", FROM_310P, inferred=True),
    vector("RotaryPositionEmbeddingV2", FROM_A2, unit=Unit.CUBE_AND_VECTOR, inferred=True),
    vector("CrossEntropyLossGrad", FROM_A2, inferred=True),
    # `npu_gelu` and `npu_apply_adam_w` also run on chips whose tables lack GeluV2 and ApplyAdamW.
    vector("NpuGelu", inferred=True),
    vector("NpuApplyAdamW", inferred=True),
)
# fmt: on
