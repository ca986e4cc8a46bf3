"""The operator table: which kernels each chip has, and each operator's mix list.

In a cell, `h` is float16, `b` bfloat16, `f` float32 and `8` HiFloat8. `h>f` takes float16 and gives
float32. The three letters under "list" are white, black or grey on 910A, 310P and later chips.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from precision.chips import Chip, Family
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, Format
from precision.modes import MixList, Unit

LETTERS = {"h": FLOAT16, "b": BFLOAT16, "f": FLOAT32, "8": HIFLOAT8}


class Signature(NamedTuple):
    """The formats that one kernel takes and gives."""

    input: Format
    output: Format

    def __str__(self) -> str:
        return str(self.input) if self.input == self.output else f"{self.input}>{self.output}"


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorRecord:
    """One operator type."""

    name: str
    unit: Unit
    kernels: Mapping[Family, tuple[Signature, ...]]
    lists: Mapping[Family, MixList]

    def table_fact(self, chip: Chip) -> str:
        """The key of the fact that backs this row on a chip."""
        inferred = self.name in (_INFERRED + _OF_PROGRAMS).split()
        return "table.inferred" if inferred else chip.operator_table_fact

    @property
    def is_matmul(self) -> bool:
        """Whether the matmul switches govern it. The other Cube operators are convolutions."""
        return self.name.endswith("MatMul")


# operators | 910A | 310P | A2 and A3 | list
_CUBE = """
MatMul BatchMatMul                                  | h h>f | h h>f | h b f h>f b>f | WWW
Conv2D DepthwiseConv2D Conv3D Conv3DBackpropInput   | h h>f | h h>f | h b f         | WWW
Conv2DBackpropInput Conv2DTranspose Conv3DTranspose | h h>f | h h>f | h b f         | WWW
Conv2DBackpropFilter                                | h>f   | h>f   | h>f b>f f     | WWW
Conv3DBackpropFilter                                | h>f   | h>f   | h>f b>f f     | BWW
"""
_VECTOR = """
Add Sub Mul AddN BiasAdd RealDiv Div Reciprocal     | h f     | h f     | h b f     | GGG
Neg Abs Maximum Minimum Relu Relu6 ReluGrad         | h f     | h f     | h b f     | GGG
ReduceMax ReduceMin ReduceMean ReduceSumD Cumsum    | h f     | h f     | h b f     | GGG
Square LeakyRelu Elu Softplus Mish Sin Cos Exp      | h f     | h f     | h b f     | GGG
Log Log1p Expm1 Pow                                 | h f     | h f     | h b f     | BGB
Sqrt Rsqrt Tanh Sigmoid Erf Swish Gelu FastGelu     | h f     | h f     | h b f     | GGG
TanhGrad SigmoidGrad GeluGrad SoftmaxV2             | h f     | h f     | h b f     | GGG
GeluV2 CrossEntropyLoss ApplyAdamW                  |         |         | h b f     | GGG
SwiGlu RmsNorm AddRmsNorm                           |         | h f     | h b f     | GGW
LogSoftmaxV2 SoftmaxGrad LogSoftmaxGrad             | h f     | h f     | h b f     | BGB
LayerNorm GroupNorm                                 | h f     | h f     | h b f     | GGG
BNInfer BNTrainingReduce BNTrainingUpdate           | h f     | h f     | h b f     | GGG
BatchNorm InstanceNorm LRN ROIAlign ScatterAdd      | h f     | h f     | h f       | GGG
BatchNormV3 ApplyAdamWV2                            |         |         | h b f     | GGW
ReduceSum ReduceProd ReduceMeanD                    | h f     | h f     | h b f     | BGB
BiasAddGrad                                         | h>f f   | h>f f   | h>f b>f f | BGB
MaxPool                                             | h       | h       | h f       | GGW
AvgPool                                             | h       | h       | h         | GGG
AvgPool3D Pooling Sort TopK                         | h       | h       | h b f     | GGG
ResizeBilinearV2                                    | h f h>f | h f h>f | h f h>f   | GGG
SoftmaxCrossEntropyWithLogits                       | h f     | h f     | h b f     | GGG
NLLLoss                                             | f       |         | b f       | BGB
MseLoss SmoothL1Loss BinaryCrossEntropy L2Loss      | h f     | h f     | h b f     | BGB
SigmoidCrossEntropyWithLogitsV2                     | h f     | h f     | h b f     | BGB
ApplyAdamD SGD ApplyMomentumD                       | h f     | h f     | h b f     | BGB
ApplyAdam EmbeddingDenseGrad                        | f       | f       | f         | GGG
GatherV2 Transpose Select ConcatD                   | h f     | h f     | h b f     | GGG
"""
# Only whole programs use these. We have read no table that lists them, so every cell is inferred.
_OF_PROGRAMS = """
Cast Less LessEqual Greater GreaterEqual Equal      | h f     | h f     | h b f     | GGG
NotEqual ArgMaxV2 ArgMin Floor Ceil Round Sign Mod  | h f     | h f     | h b f     | GGG
Tan Asin Acos Atan Atan2 Sinh Cosh Asinh Acosh      | h f     | h f     | h b f     | GGG
Atanh Erfc Cummax Cummin Cumprod                    | h f     | h f     | h b f     | GGG
ScatterMax ScatterMin Erfinv Log2 Log10 Trunc       | h f     | h f     | h b f     | GGG
FloorMod Axpy Addcmul Addcdiv Lerp RotaryMul        | h f     | h f     | h b f     | GGG
"""
_ATTENTION = """
FlashAttentionScore FlashAttentionScoreGrad         |         |         | h b f     | GGW
PromptFlashAttention IncreFlashAttention            |         |         | h b       | GGW
"""

# The vendor's table leaves these operators' dtypes to their kernels, so their cells are inferred.
_INFERRED = """
MatMul BatchMatMul Conv2D DepthwiseConv2D Add Mul BiasAdd RealDiv Reciprocal Cos SoftmaxV2
SoftmaxGrad LayerNorm BNTrainingReduce BNTrainingUpdate GroupNorm Pooling Sort BinaryCrossEntropy
SigmoidCrossEntropyWithLogitsV2 L2Loss ApplyMomentumD Select ConcatD Conv3DTranspose
"""

# Types that other frameworks emit, and the one that the same work runs as here.
OTHER_FRONT_ENDS = {
    "DepthwiseConv2D": "Conv2D",
    "Div": "RealDiv",
    "ReduceSumD": "ReduceSum",
    "ReduceMeanD": "ReduceMean",
    "BNTrainingReduce": "BatchNormV3 or BatchNorm",
    "ApplyAdam": "ApplyAdamD",
    "ApplyAdamW": "ApplyAdamWV2",
}

# Other versions of an operator, which share its row.
_VERSIONS = {
    "MatMulV2": "MatMul",
    "BatchMatMulV2": "BatchMatMul",
    "Deconvolution": "Conv2DTranspose",
    "LayerNormV3": "LayerNorm",
    "LayerNormV4": "LayerNorm",
    "GroupNormV2": "GroupNorm",
    "MaxPoolV3": "MaxPool",
    "MaxPoolWithArgmaxV1": "MaxPool",
    "AvgPoolV2": "AvgPool",
    "TopKV2": "TopK",
    "Softmax": "SoftmaxV2",
    "LogSoftmax": "LogSoftmaxV2",
}


def _signatures(cell: str) -> tuple[Signature, ...]:
    return tuple(Signature(LETTERS[kernel[0]], LETTERS[kernel[-1]]) for kernel in cell.split())


def _rows(table: str, unit: Unit) -> dict[str, OperatorRecord]:
    rows: dict[str, OperatorRecord] = {}
    for line in table.strip().splitlines():
        names, training, inference, a2, letters = line.split("|")
        # The 950 takes all three types everywhere. An operator that always widens still does.
        a5 = a2 if "h" in a2 and "h" not in a2.split() else f"{a2} h b f"
        cells = (training, inference, a2, a5 + (" 8>f" if unit is Unit.CUBE else ""), "h b f")
        colours = [
            {"W": MixList.WHITE, "B": MixList.BLACK, "G": MixList.GREY}[c] for c in letters.strip()
        ]
        kernels = {
            family: tuple(dict.fromkeys(_signatures(cell)))
            for family, cell in zip(Family, cells, strict=True)
        }
        lists = dict(zip(Family, [*colours, colours[-1], colours[-1]], strict=True))
        rows |= {name: OperatorRecord(name, unit, kernels, lists) for name in names.split()}
    return rows


TABLE = {
    **_rows(_CUBE, Unit.CUBE),
    **_rows(_VECTOR, Unit.VECTOR),
    **_rows(_OF_PROGRAMS, Unit.VECTOR),
    **_rows(_ATTENTION, Unit.CUBE_AND_VECTOR),
}
SPELLINGS = TABLE | {version: TABLE[name] for version, name in _VERSIONS.items()}
