"""Ascend's autocast lists, by operator type. Operators that are on none pass through."""

TO_AUTOCAST_DTYPE = frozenset(
    """MatMul BatchMatMul Conv2D Conv3D Conv2DTranspose Conv3DTranspose
    FlashAttentionScore""".split()  # noqa: SIM905
)
TO_FLOAT32 = frozenset(
    """Exp Expm1 Log Log1p Reciprocal Rsqrt Pow Softplus LayerNorm GroupNorm NLLLoss MseLoss
    SmoothL1Loss SigmoidCrossEntropyWithLogitsV2 CrossEntropyLoss SoftmaxCrossEntropyWithLogits
    ReduceProd ReduceSum Cumsum SoftmaxV2 LogSoftmaxV2""".split()  # noqa: SIM905
)
BANNED = frozenset({"BinaryCrossEntropy"})
