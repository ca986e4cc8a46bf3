"""Functions that the chip runs as one operator, but PyTorch would take apart before its dispatcher.

Each takes the arguments of the function that it stands for. For a case that it lacks, it returns
`NotImplemented`, and PyTorch takes the function apart after all.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import npu_emu as ne
from npu_emu.ops.cube.attention import TRAINING, Attention, default_scale
from npu_emu.ops.vector.normalization import RMS_NORM
from npu_emu.state.store import current_settings
from npu_emu.torch import private
from npu_emu.torch.execution import origins, overflow_tracking, sites
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound
from npu_emu.torch.kernels.attention import attention
from npu_emu.torch.kernels.registry import Function
from npu_emu.torch.tensors.tensor import tensors_in
from precision.policy import has_kernel

WHOLE: dict[Any, Callable[..., Any]] = {}
_REDUCTIONS = ("none", "mean", "sum")


def _instead_of(original: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        WHOLE[original] = function
        return function

    return register


def _chip_has(operator: Any) -> bool:
    in_backward = origins.in_backward()
    settings = sites.context_for(origins.here()).settings if in_backward else current_settings()
    return has_kernel(operator.name, settings.hardware)


@_instead_of(private.nn.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if bias is None or weight.dim() != 2 or bias.dim() != 1:
        return NotImplemented
    # PyTorch keeps the bias in the product only for some layouts of the input.
    rows = torch.addmm(bias, input.reshape(-1, input.shape[-1]), weight.t())
    return private.unsafe_view(rows, (*input.shape[:-1], len(weight)))


@_instead_of(torch.dropout)
def _dropout(input: Any, p: float, train: bool) -> Any:
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else NotImplemented


def _by_rows(norm: Callable[..., Any], x: Any, *affine: Any, eps: float) -> Any:
    return norm(x, x.shape[-1], *affine, eps=eps)


def _trailing_norm(norm: Callable[..., Any], x: Any, shape: Any, eps: float, *affine: Any) -> Any:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if {x.shape[-len(shape) :], *(t.shape for t in tensors_in(affine))} != {shape}:
        return NotImplemented
    function = bound(_by_rows, norm, eps=eps)
    rows = x.reshape(-1, math.prod(shape))
    affine = tuple(t if t is None else t.flatten() for t in affine)
    (y,) = differentiable(function, rows, *affine, fuses=True)
    return private.unsafe_view(y, x.shape)


@_instead_of(torch.layer_norm)
def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _trailing_norm(ne.layer_norm, input, normalized_shape, eps, weight, bias)


@_instead_of(torch.rms_norm)
def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if not _chip_has(RMS_NORM):
        return NotImplemented
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _trailing_norm(ne.rms_norm, input, normalized_shape, eps, weight)


def _in_groups(groups: int | None, x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    if groups is None:
        return ne.instance_norm(x, weight=weight, bias=bias, eps=eps)
    return ne.group_norm(x, groups, weight, bias, eps)


@_instead_of(torch.group_norm)
def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return differentiable(bound(_in_groups, num_groups, eps=eps), input, weight, bias)[0]


def _are_vectors(*parameters: Any) -> bool:
    """PyTorch takes parameters of any shape that has one value for each channel."""
    return all(x.dim() == 1 for x in tensors_in(parameters))


@_instead_of(torch.instance_norm)
def _instance_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, __: Any
) -> Any:
    if not own or mean is not None or variance is not None:
        return NotImplemented
    if x.dim() < 3 or not _are_vectors(weight, bias):
        return NotImplemented
    return differentiable(bound(_in_groups, None, eps=eps), x, weight, bias)[0]


@_instead_of(torch.batch_norm)
def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: Any,
) -> Any:
    is_single = training and x.dim() > 1 and x.numel() == x.shape[1]
    is_paired = (mean is None) == (variance is None)
    if is_single or not (is_paired and _are_vectors(weight, bias, mean, variance)):
        return NotImplemented
    updates = training and mean is not None
    function = bound(
        ne.batch_norm, training=training, momentum=momentum, eps=eps, return_stats=updates
    )
    # Autograd saves the operands, which must then stay as they are.
    running = [t.clone() if updates else t for t in (mean, variance)]
    y, *statistics = differentiable(function, x, *running, weight, bias)
    for old, new in zip((mean, variance), statistics, strict=False):
        old.data.copy_(new)
    return y


@_instead_of(torch.nn.functional.local_response_norm)
def _local_response_norm(input: Any, size: int, **constants: float) -> Any:
    return differentiable(bound(ne.local_response_norm, size=size, **constants), input)[0]


def _loss(function: Callable[..., Any], reduction: int, *operands: Any, **options: Any) -> Any:
    loss = bound(function, reduction=_REDUCTIONS[reduction], **options)
    by_class = function in (ne.cross_entropy, ne.nll_loss) and not options.get("label_smoothing")
    rule = overflow_tracking.cross_entropy(*operands[:2]) if by_class else None
    return differentiable(loss, *operands, rule=rule)[0]


def _paired_loss(
    function: Callable[..., Any], reduction: int, x: Any, target: Any, *weights: Any, **options: Any
) -> Any:
    shapes = (weight.shape for weight in tensors_in(weights))
    if target.shape != x.shape or torch.broadcast_shapes(x.shape, *shapes) != x.shape:
        return NotImplemented
    if not (x.is_floating_point() or target.is_floating_point()):
        return NotImplemented
    return _loss(function, reduction, x, target, *weights, **options)


def _class_loss(
    function: Callable[..., Any], reduction: int, x: Any, target: Any, weight: Any, **options: Any
) -> Any:
    if x.dim() == 1 and target.shape == (1,) and not target.is_floating_point():
        target = target[0]  # For a sample without a batch axis, the label may have one.
    if not _are_vectors(weight) or options.get("label_smoothing", 0) < 0:
        return NotImplemented
    return _loss(function, reduction, x, target, weight, **options)


@_instead_of(private.nn.cross_entropy_loss)
def _cross_entropy(x: Any, y: Any, weight: Any, reduction: int, ignored: int, smooth: float) -> Any:
    options = {"ignore_index": ignored, "label_smoothing": smooth}
    return _class_loss(ne.cross_entropy, reduction, x, y, weight, **options)


@_instead_of(private.nn.nll_loss_nd)
def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    return _class_loss(ne.nll_loss, reduction, x, target, weight, ignore_index=ignored)


@_instead_of(private.nn.mse_loss)
def _mse_loss(x: Any, target: Any, reduction: int) -> Any:
    return _paired_loss(ne.mse_loss, reduction, x, target)


@_instead_of(private.nn.smooth_l1_loss)
def _smooth_l1_loss(x: Any, target: Any, reduction: int, beta: float) -> Any:
    return _paired_loss(ne.smooth_l1_loss, reduction, x, target, beta=beta)


@_instead_of(private.nn.binary_cross_entropy)
def _binary_cross_entropy(x: Any, target: Any, weight: Any, reduction: int) -> Any:
    return _paired_loss(ne.binary_cross_entropy, reduction, x, target, weight)


def _of_logits(x: Any, target: Any, weight: Any, positive: Any, *, reduction: str) -> Any:
    return ne.binary_cross_entropy_with_logits(
        x, target, weight, reduction=reduction, pos_weight=positive
    )


@_instead_of(torch.binary_cross_entropy_with_logits)
def _with_logits(x: Any, target: Any, weight: Any, positive: Any, reduction: int) -> Any:
    return _paired_loss(_of_logits, reduction, x, target, weight, positive)


@_instead_of(private.nn.scaled_dot_product_attention)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    if not _chip_has(TRAINING):
        if is_boolean:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        return private.attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    has_one_group_size = not enable_gqa or key.shape[-3:-2] == value.shape[-3:-2]
    if not (0 <= dropout_p <= 1 and has_one_group_size):
        return NotImplemented
    visible, additive = (attn_mask, None) if is_boolean else (None, attn_mask)
    if is_causal:
        earlier = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device="cpu")
        earlier.tril_()
        visible = earlier if visible is None else visible & earlier.to(visible.device)
    how = Attention(default_scale(query) if scale is None else scale, dropout=dropout_p)
    return attention(query, key, value, additive, visible, how, enable_gqa)[0]
