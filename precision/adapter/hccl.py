"""What the "hccl" backend reduces, by the names of dtypes."""

from precision.adapter import Rule
from precision.chips import Family

_EVERYWHERE = frozenset({"int8", "int32", "int64", "float16", "float32"})
_NEWER = frozenset({"int16", "bfloat16"})
_WIDE = frozenset({"float64", "uint64"})
# all_reduce and reduce take these through int32, but reduce_scatter does not take them.
THROUGH_INT32 = frozenset({"bool", "uint8"})
LACK_PRODUCT = _NEWER

REDUCIBLE = Rule(
    "hccl.reducible",
    ascend=_EVERYWHERE | _NEWER,
    pytorch=_EVERYWHERE | _NEWER | _WIDE,
    families={
        Family.FIRST_TRAINING: _EVERYWHERE,
        Family.A5: _EVERYWHERE | _NEWER | _WIDE,
    },
)
AVERAGES_INTEGERS = Rule("hccl.reductions", ascend=False, pytorch=True, families={Family.A5: True})
# Whether the backend has a gather of its own in torch_npu's compatible mode.
GATHERS_IF_COMPATIBLE = Rule(
    "hccl.gather", ascend=False, pytorch=True, families={Family.A2: True, Family.A5: False}
)
SCATTERED_INNER_SIZES = range(256, 65535)  # K of the matmuls with an all-gather or a scatter.
