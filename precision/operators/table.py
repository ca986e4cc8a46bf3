"""One record for each operator type. `OperatorRecord` explains the fields and their defaults."""

import functools

from precision.chips.kernels import BF16, BF16_TO_FP32, FP16, FP16_TO_FP32, FP32
from precision.modes import MixList, Unit
from precision.operators.records import Autocast, OperatorRecord, per_family

# fmt: off
# The dtypes of an operator's kernels, by chip family. The default is `records.ALL_FLOATS`.
_MATMUL = per_family(on_910a=(FP16, FP16_TO_FP32), on_310p=(FP16, FP16_TO_FP32),
                     on_a2=(FP16, BF16, FP32, FP16_TO_FP32, BF16_TO_FP32))
_CONVOLUTION = per_family(on_910a=(FP16, FP16_TO_FP32), on_310p=(FP16, FP16_TO_FP32),
                          on_a2=(FP16, BF16, FP32))
_FILTER_GRADIENT = per_family(on_910a=(FP16_TO_FP32,), on_310p=(FP16_TO_FP32,),
                              on_a2=(FP16_TO_FP32, BF16_TO_FP32, FP32))
_BIAS_GRADIENT = per_family(on_910a=(FP16_TO_FP32, FP32), on_310p=(FP16_TO_FP32, FP32),
                            on_a2=(FP16_TO_FP32, BF16_TO_FP32, FP32))
_FROM_A2 = per_family(on_910a=(), on_310p=(), on_a2=(FP16, BF16, FP32))
_16_BITS_FROM_A2 = per_family(on_910a=(), on_310p=(), on_a2=(FP16, BF16))
_FROM_310P = per_family(on_910a=(), on_310p=(FP16, FP32), on_a2=(FP16, BF16, FP32))
_NO_BFLOAT16 = per_family(on_910a=(FP16, FP32), on_310p=(FP16, FP32), on_a2=(FP16, FP32))
_MAX_POOL = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16, FP32))
_FLOAT16_ONLY = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16,))
_FLOAT16_BEFORE_A2 = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16, BF16, FP32))
_RESIZE = per_family(on_910a=(FP16, FP32, FP16_TO_FP32), on_310p=(FP16, FP32, FP16_TO_FP32),
                     on_a2=(FP16, FP32, FP16_TO_FP32))
_NLL_LOSS = per_family(on_910a=(FP32,), on_310p=(), on_a2=(BF16, FP32))
_FLOAT32_ONLY = per_family(on_910a=(FP32,), on_310p=(FP32,), on_a2=(FP32,))

# Each family's mixed-precision list (white, black or grey). Vector operators default to grey.
_WHITE = per_family(on_910a=MixList.WHITE, on_310p=MixList.WHITE, on_a2=MixList.WHITE)
_MOSTLY_WHITE = per_family(on_910a=MixList.BLACK, on_310p=MixList.WHITE, on_a2=MixList.WHITE)
_MOSTLY_BLACK = per_family(on_910a=MixList.BLACK, on_310p=MixList.GREY, on_a2=MixList.BLACK)
_WHITE_FROM_A2 = per_family(on_910a=MixList.GREY, on_310p=MixList.GREY, on_a2=MixList.WHITE)

_vector = OperatorRecord
_cube = functools.partial(OperatorRecord, unit=Unit.CUBE, lists=_WHITE)
_attention = functools.partial(OperatorRecord, unit=Unit.CUBE_AND_VECTOR, lists=_WHITE_FROM_A2)

RECORDS = (
    _cube("MatMul", _MATMUL, is_matmul=True, inferred=True, versions=("MatMulV2",),
          autocast=Autocast.LOWER, pytorch=("addmm", "addmv", "matmul", "mm", "mv", "linear")),
    _cube("BatchMatMul", _MATMUL, is_matmul=True, inferred=True, versions=("BatchMatMulV2",),
          autocast=Autocast.LOWER, pytorch=("addbmm", "baddbmm", "bmm")),
    _cube("Conv2D", _CONVOLUTION, bypasses_aclnn=True, inferred=True, autocast=Autocast.LOWER,
          pytorch=("_convolution", "convolution", "conv1d", "conv2d")),
    _cube("DepthwiseConv2D", _CONVOLUTION, bypasses_aclnn=True, inferred=True, runs_as="Conv2D"),
    _cube("Conv3D", _CONVOLUTION, autocast=Autocast.LOWER, pytorch=("conv3d",)),
    _cube("Conv3DBackpropInput", _CONVOLUTION),
    _cube("Conv2DBackpropInput", _CONVOLUTION),
    _cube("Conv2DTranspose", _CONVOLUTION, versions=("Deconvolution",), autocast=Autocast.LOWER,
          pytorch=("conv_transpose1d", "conv_transpose2d")),
    _cube("Conv3DTranspose", _CONVOLUTION, inferred=True, autocast=Autocast.LOWER,
          pytorch=("conv_transpose3d",)),
    _cube("Conv2DBackpropFilter", _FILTER_GRADIENT),
    _cube("Conv3DBackpropFilter", _FILTER_GRADIENT, lists=_MOSTLY_WHITE),

    _vector("Add", inferred=True),
    _vector("Sub"),
    _vector("Mul", inferred=True),
    _vector("AddN"),
    _vector("BiasAdd", inferred=True),
    _vector("RealDiv", inferred=True),
    _vector("Div", runs_as="RealDiv"),
    _vector("Reciprocal", inferred=True, autocast=Autocast.FLOAT32, pytorch=("reciprocal",)),
    _vector("Neg"),
    _vector("Abs"),
    _vector("Maximum"),
    _vector("Minimum"),
    _vector("Relu"),
    _vector("Relu6"),
    _vector("ReluGrad"),
    _vector("ReduceMax"),
    _vector("ReduceMin"),
    _vector("ReduceMean"),
    _vector("ReduceSumD", runs_as="ReduceSum"),
    _vector("Cumsum", autocast=Autocast.FLOAT32_BY_DEFAULT, pytorch=("cumsum",)),
    _vector("Square"),
    _vector("LeakyRelu"),
    _vector("Elu"),
    _vector("Softplus", autocast=Autocast.FLOAT32, pytorch=("softplus",)),
    _vector("Mish"),
    _vector("Sin"),
    _vector("Cos", inferred=True),
    _vector("Exp", autocast=Autocast.FLOAT32, pytorch=("exp",)),
    _vector("Log", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32, pytorch=("log",)),
    _vector("Log1p", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32, pytorch=("log1p",)),
    _vector("Expm1", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32, pytorch=("expm1",)),
    _vector("Pow", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32, pytorch=("pow",)),
    _vector("Sqrt"),
    _vector("Rsqrt", autocast=Autocast.FLOAT32, pytorch=("rsqrt",)),
    _vector("Tanh", fast_only_by_name=True),
    _vector("Sigmoid", fast_only_by_name=True),
    _vector("Erf"),
    _vector("Swish"),
    _vector("Gelu", fast_only_by_name=True),
    _vector("FastGelu"),
    _vector("TanhGrad"),
    _vector("SigmoidGrad"),
    _vector("GeluGrad"),
    _vector("SoftmaxV2", inferred=True, versions=("Softmax",), autocast=Autocast.FLOAT32_BY_DEFAULT,
            pytorch=("softmax",)),
    _vector("GeluV2", _FROM_A2),
    _vector("CrossEntropyLoss", _FROM_A2, autocast=Autocast.FLOAT32,
            pytorch=("cross_entropy_loss",)),
    _vector("ApplyAdamW", _FROM_A2, runs_as="ApplyAdamWV2"),
    _vector("SwiGlu", _FROM_310P, lists=_WHITE_FROM_A2),
    _vector("RmsNorm", _FROM_310P, lists=_WHITE_FROM_A2),
    _vector("AddRmsNorm", _FROM_310P, lists=_WHITE_FROM_A2),
    _vector("LogSoftmaxV2", lists=_MOSTLY_BLACK, versions=("LogSoftmax",),
            autocast=Autocast.FLOAT32_BY_DEFAULT, pytorch=("log_softmax",)),
    _vector("SoftmaxGrad", lists=_MOSTLY_BLACK, inferred=True),
    _vector("LogSoftmaxGrad", lists=_MOSTLY_BLACK),
    _vector("LayerNorm", inferred=True, versions=("LayerNormV3", "LayerNormV4"),
            autocast=Autocast.FLOAT32, pytorch=("layer_norm", "native_layer_norm")),
    _vector("GroupNorm", inferred=True, versions=("GroupNormV2",), autocast=Autocast.FLOAT32,
            pytorch=("group_norm",)),
    _vector("BNInfer"),
    _vector("BNTrainingReduce", inferred=True, runs_as="BatchNormV3 or BatchNorm"),
    _vector("BNTrainingUpdate", inferred=True),
    _vector("BatchNorm", _NO_BFLOAT16),
    _vector("InstanceNorm", _NO_BFLOAT16),
    _vector("LRN", _NO_BFLOAT16),
    _vector("ROIAlign", _NO_BFLOAT16),
    _vector("ScatterAdd", _NO_BFLOAT16, autocast=Autocast.PROMOTE, pytorch=("scatter_add",)),
    _vector("BatchNormV3", _FROM_A2, lists=_WHITE_FROM_A2),
    _vector("ApplyAdamWV2", _FROM_A2, lists=_WHITE_FROM_A2),
    _vector("ReduceSum", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32_BY_DEFAULT,
            pytorch=("sum",)),
    _vector("ReduceProd", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32_BY_DEFAULT,
            pytorch=("prod",)),
    _vector("ReduceMeanD", lists=_MOSTLY_BLACK, runs_as="ReduceMean"),
    _vector("BiasAddGrad", _BIAS_GRADIENT, lists=_MOSTLY_BLACK),
    _vector("MaxPool", _MAX_POOL, lists=_WHITE_FROM_A2,
            versions=("MaxPoolV3", "MaxPoolWithArgmaxV1")),
    _vector("AvgPool", _FLOAT16_ONLY, versions=("AvgPoolV2",), eager_stand_in="AvgPool3D"),
    _vector("AvgPool3D", _FLOAT16_BEFORE_A2),
    _vector("Pooling", _FLOAT16_BEFORE_A2, inferred=True),
    _vector("Sort", _FLOAT16_BEFORE_A2, inferred=True),
    _vector("TopK", _FLOAT16_BEFORE_A2, versions=("TopKV2",)),
    _vector("ResizeBilinearV2", _RESIZE),
    _vector("SoftmaxCrossEntropyWithLogits", autocast=Autocast.FLOAT32),
    _vector("NLLLoss", _NLL_LOSS, lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32,
            pytorch=("nll_loss", "nll_loss2d", "nll_loss_nd")),
    _vector("MseLoss", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32, pytorch=("mse_loss",)),
    _vector("SmoothL1Loss", lists=_MOSTLY_BLACK, autocast=Autocast.FLOAT32,
            pytorch=("smooth_l1_loss",)),
    _vector("BinaryCrossEntropy", lists=_MOSTLY_BLACK, inferred=True, autocast=Autocast.BANNED,
            pytorch=("binary_cross_entropy",)),
    _vector("L2Loss", lists=_MOSTLY_BLACK, inferred=True),
    _vector("SigmoidCrossEntropyWithLogitsV2", lists=_MOSTLY_BLACK, inferred=True,
            autocast=Autocast.FLOAT32, pytorch=("binary_cross_entropy_with_logits",)),
    _vector("ApplyAdamD", lists=_MOSTLY_BLACK),
    _vector("SGD", lists=_MOSTLY_BLACK),
    _vector("ApplyMomentumD", lists=_MOSTLY_BLACK, inferred=True),
    _vector("ApplyAdam", _FLOAT32_ONLY, runs_as="ApplyAdamD"),
    _vector("EmbeddingDenseGrad", _FLOAT32_ONLY),
    _vector("GatherV2"),
    _vector("Transpose"),
    _vector("Select", inferred=True),
    _vector("ConcatD", inferred=True),

    # Only whole JAX or PyTorch programs use the operators below. No known vendor table lists them.
    _vector("Cast", inferred=True),
    _vector("Less", inferred=True),
    _vector("LessEqual", inferred=True),
    _vector("Greater", inferred=True),
    _vector("GreaterEqual", inferred=True),
    _vector("Equal", inferred=True),
    _vector("NotEqual", inferred=True),
    _vector("ArgMaxV2", inferred=True),
    _vector("ArgMin", inferred=True),
    _vector("Floor", inferred=True),
    _vector("Ceil", inferred=True),
    _vector("Round", inferred=True),
    _vector("Sign", inferred=True),
    _vector("Mod", inferred=True),
    _vector("Tan", inferred=True),
    _vector("Asin", inferred=True),
    _vector("Acos", inferred=True),
    _vector("Atan", inferred=True),
    _vector("Atan2", inferred=True, autocast=Autocast.PROMOTE, pytorch=("atan2",)),
    _vector("Sinh", inferred=True),
    _vector("Cosh", inferred=True),
    _vector("Asinh", inferred=True),
    _vector("Acosh", inferred=True),
    _vector("Atanh", inferred=True),
    _vector("Erfc", inferred=True),
    _vector("Cummax", inferred=True),
    _vector("Cummin", inferred=True),
    _vector("Cumprod", inferred=True),
    _vector("ScatterMax", inferred=True),
    _vector("ScatterMin", inferred=True),
    _vector("Erfinv", inferred=True),
    _vector("Log2", inferred=True),
    _vector("Log10", inferred=True),
    _vector("Trunc", inferred=True),
    _vector("FloorMod", inferred=True),
    _vector("Axpy", inferred=True),
    _vector("Addcmul", inferred=True, autocast=Autocast.PROMOTE, pytorch=("addcmul",)),
    _vector("Addcdiv", inferred=True, autocast=Autocast.PROMOTE, pytorch=("addcdiv",)),
    _vector("Lerp", inferred=True),
    _vector("RotaryMul", inferred=True),

    _attention("FlashAttentionScore", _FROM_A2, autocast=Autocast.LOWER,
               pytorch=("scaled_dot_product_attention",)),
    _attention("FlashAttentionScoreGrad", _FROM_A2),
    _attention("PromptFlashAttention", _16_BITS_FROM_A2),
    _attention("IncreFlashAttention", _16_BITS_FROM_A2),
)

# The entries of torch_npu's autocast lists that no record above names. They apply to PyTorch alone:
# `ne` has no such function, and a JAX program's Acos, Tan and so on are not autocast.
PYTORCH_ONLY_AUTOCAST = {
    Autocast.LOWER: (
        "conv_tbc", "prelu", "addr", "einsum", "chain_matmul", "linalg_multi_dot", "lstm_cell",
        "gru_cell", "rnn_tanh_cell", "rnn_relu_cell",
    ),
    Autocast.FLOAT32: (
        "acos", "asin", "cosh", "erfinv", "log10", "log2", "sinh", "tan", "frobenius_norm",
        "nuclear_norm", "cosine_similarity", "poisson_nll_loss", "cosine_embedding_loss",
        "hinge_embedding_loss", "kl_div", "l1_loss", "huber_loss", "margin_ranking_loss",
        "multilabel_margin_loss", "soft_margin_loss", "triplet_margin_loss", "multi_margin_loss",
        "dist", "pdist", "cdist", "renorm", "logsumexp",
    ),
    Autocast.FLOAT32_BY_DEFAULT: (
        "cumprod", "linalg_vector_norm", "linalg_matrix_norm", "norm",
    ),
    Autocast.PROMOTE: (
        "bilinear", "cross", "dot", "grid_sampler", "index_put", "tensordot",
    ),
}
# fmt: on
