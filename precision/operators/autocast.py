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

# The same lists as torch_npu has them, by PyTorch's names. They reach operators that `ne` lacks.
PYTORCH = {
    "autocast dtype": """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linear
    addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention""",
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
    softplus layer_norm native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d nll_loss_nd cross_entropy_loss
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp""",
    "float32 unless told": """prod softmax log_softmax cumprod cumsum linalg_vector_norm
    linalg_matrix_norm sum norm""",
    "widest": """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot
    scatter_add""",
    "banned": "binary_cross_entropy",
}
