"""What a Huawei Ascend NPU will do to your numbers, on a machine that has none.

The public API is `__all__`, here, in `npu_emu.npu`, `npu_emu.testing` and `npu_emu.vector`. Every
other module is internal.
"""

from npu_emu import npu, testing, vector
from npu_emu.accuracy.files.msprobe import msprobe_dump
from npu_emu.accuracy.measures.band import RoundingBand, rounding_band
from npu_emu.accuracy.measures.comparison import Comparison, compare
from npu_emu.accuracy.measures.tuning import Tuning, tune_precision
from npu_emu.accuracy.reports.recording import check_accuracy, record
from npu_emu.accuracy.reports.report import Report
from npu_emu.context.api import get_context, set_context, set_deterministic, set_device
from npu_emu.context.functions import device_context, runtime
from npu_emu.dispatch.observing.range_events import RangeEvents, range_events
from npu_emu.explanation.functions import Explanation, explain
from npu_emu.npu.tensor import Tensor, empty, tensor
from npu_emu.ops.cube.attention import (
    incre_flash_attention,
    prompt_flash_attention,
    scaled_dot_product_attention,
)
from npu_emu.ops.cube.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from npu_emu.ops.cube.matmul import addmm, linear, matmul, mmad
from npu_emu.ops.cube.quantisation import MXArray, fixpipe, mx_matmul, mx_quantize
from npu_emu.ops.vector.activations import (
    elu,
    fast_gelu,
    gelu,
    leaky_relu,
    log_softmax,
    mish,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    swiglu,
    tanh,
)
from npu_emu.ops.vector.arithmetic import (
    abs,
    add,
    add_n,
    bias_add,
    cos,
    div,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    reciprocal,
    rsqrt,
    sin,
    sqrt,
    square,
    sub,
)
from npu_emu.ops.vector.conversions import cast, decode, encode, round_to
from npu_emu.ops.vector.indexing import cat, embedding, index_add, index_select, permute, where
from npu_emu.ops.vector.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l2_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from npu_emu.ops.vector.normalization import (
    add_rms_norm,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from npu_emu.ops.vector.optimizers import adam_step, adamw_step, momentum_step, sgd_step
from npu_emu.ops.vector.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from npu_emu.ops.vector.reductions import amax, amin, cumsum, mean, prod, sort, sum, topk
from npu_emu.ops.vector.sampling import interpolate, roi_align
from npu_emu.state.store import configure, current_settings, node, settings
from npu_emu.transform.api import emulate, runs_as
from npu_emu.version import __version__ as __version__
from precision.chips.accumulators import Accumulator
from precision.chips.facts import facts
from precision.errors import UnsupportedOnChip
from precision.formats import Format
from precision.policy.lowering import Lowering
from precision.policy.settings import Settings

__all__ = [
    "Accumulator",
    "Comparison",
    "Explanation",
    "Format",
    "Lowering",
    "MXArray",
    "RangeEvents",
    "Report",
    "RoundingBand",
    "Settings",
    "Tensor",
    "Tuning",
    "UnsupportedOnChip",
    "abs",
    "adam_step",
    "adamw_step",
    "add",
    "add_n",
    "add_rms_norm",
    "addmm",
    "amax",
    "amin",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bias_add",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cast",
    "cat",
    "check_accuracy",
    "compare",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cross_entropy",
    "cumsum",
    "current_settings",
    "decode",
    "device_context",
    "div",
    "elu",
    "embedding",
    "empty",
    "emulate",
    "encode",
    "erf",
    "exp",
    "explain",
    "expm1",
    "facts",
    "fast_gelu",
    "fixpipe",
    "gelu",
    "get_context",
    "global_avg_pool",
    "group_norm",
    "incre_flash_attention",
    "index_add",
    "index_select",
    "instance_norm",
    "interpolate",
    "l2_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log",
    "log1p",
    "log_softmax",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "minimum",
    "mish",
    "mmad",
    "momentum_step",
    "mse_loss",
    "msprobe_dump",
    "mul",
    "mx_matmul",
    "mx_quantize",
    "neg",
    "nll_loss",
    "node",
    "npu",
    "permute",
    "pow",
    "prod",
    "prompt_flash_attention",
    "range_events",
    "reciprocal",
    "record",
    "relu",
    "relu6",
    "rms_norm",
    "roi_align",
    "round_to",
    "rounding_band",
    "rsqrt",
    "runs_as",
    "runtime",
    "scaled_dot_product_attention",
    "set_context",
    "set_deterministic",
    "set_device",
    "settings",
    "sgd_step",
    "sigmoid",
    "silu",
    "sin",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "sort",
    "sqrt",
    "square",
    "sub",
    "sum",
    "swiglu",
    "tanh",
    "tensor",
    "testing",
    "topk",
    "tune_precision",
    "vector",
    "where",
]
