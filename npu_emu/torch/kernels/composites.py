"""Functions that the chip runs as one operator, but PyTorch would take apart before its dispatcher.

Each `@instead_of` function takes the arguments of the one that it replaces. For a case that it
lacks, it returns `NotImplemented`, and PyTorch takes the original apart after all.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.cube.attention import TRAINING, Attention, attend, default_scale
from npu_emu.ops.vector.normalization import RMS_NORM
from npu_emu.state.store import current_settings
from npu_emu.torch import private
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import tensors_in
from precision.policy import has_kernel

Shape = int | Sequence[int]
_REDUCTIONS = ("none", "mean", "sum")


def _chip_has(operator: str) -> bool:
    settings = origins.here().settings if origins.in_backward() else current_settings()
    return has_kernel(operator, settings.hardware)


@instead_of(private.nn.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or weight.dim() != 2 or bias.dim() != 1:
        return NotImplemented
    # PyTorch fuses the bias into the matmul only for some input layouts; `addmm` always does.
    rows = torch.addmm(bias, input.reshape(-1, input.shape[-1]), weight.t())
    return private.unsafe_view(rows, (*input.shape[:-1], len(weight)))


@instead_of(torch.dropout)
def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else NotImplemented


def _by_rows(norm: Function, x: Array, *affine: object, eps: float) -> Array:
    return norm(x, x.shape[-1], *affine, eps=eps)


def _trailing_norm(
    norm: Function, x: Tensor, shape: Shape, eps: float, *affine: Tensor | None
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if {x.shape[-len(shape) :], *(t.shape for t in tensors_in(affine))} != {shape}:
        return NotImplemented
    function = bound(_by_rows, norm, eps=eps)
    rows = x.reshape(-1, math.prod(shape))
    affine = tuple(t if t is None else t.flatten() for t in affine)
    (y,) = differentiable(function, rows, *affine, fuses=True)
    return private.unsafe_view(y, x.shape)


@instead_of(torch.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _trailing_norm(ne.layer_norm, input, normalized_shape, eps, weight, bias)


@instead_of(torch.rms_norm)
def _rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if not _chip_has(RMS_NORM.name):
        return NotImplemented
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _trailing_norm(ne.rms_norm, input, normalized_shape, eps, weight)


def _in_groups(groups: int | None, x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    if groups is None:
        return ne.instance_norm(x, weight=weight, bias=bias, eps=eps)
    return ne.group_norm(x, groups, weight, bias, eps)


@instead_of(torch.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    return differentiable(bound(_in_groups, num_groups, eps=eps), input, weight, bias)[0]


def _are_vectors(*parameters: object) -> bool:
    """Whether all the weights and biases are 1-D. PyTorch takes any shape of the right size."""
    return all(x.dim() == 1 for x in tensors_in(parameters))


@instead_of(torch.instance_norm)
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    _: object,
    eps: float,
    __: object,
) -> Tensor:
    if not use_input_stats or mean is not None or variance is not None:
        return NotImplemented
    if x.dim() < 3 or not _are_vectors(weight, bias):
        return NotImplemented
    return differentiable(bound(_in_groups, None, eps=eps), x, weight, bias)[0]


@instead_of(torch.batch_norm)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: object,
) -> Tensor:
    is_single = training and x.dim() > 1 and x.numel() == x.shape[1]
    is_paired = (mean is None) == (variance is None)
    if is_single or not (is_paired and _are_vectors(weight, bias, mean, variance)):
        return NotImplemented
    updates = training and mean is not None
    function = bound(
        ne.batch_norm, training=training, momentum=momentum, eps=eps, return_stats=updates
    )
    # Copy the running statistics: autograd saves the operands, and the originals are updated below.
    running = [t.clone() if updates else t for t in (mean, variance)]
    y, *statistics = differentiable(function, x, *running, weight, bias)
    for old, new in zip((mean, variance), statistics, strict=False):
        old.data.copy_(new)
    return y


@instead_of(torch.nn.functional.local_response_norm)
def _local_response_norm(input: Tensor, size: int, **constants: float) -> Tensor:
    return differentiable(bound(ne.local_response_norm, size=size, **constants), input)[0]


def _loss(function: Function, reduction: int, *operands: Any, **options: float) -> Tensor:
    loss = bound(function, reduction=_REDUCTIONS[reduction], **options)
    by_class = function in (ne.cross_entropy, ne.nll_loss) and not options.get("label_smoothing")
    rule = overflow_tracking.cross_entropy(*operands[:2]) if by_class else None
    return differentiable(loss, *operands, rule=rule)[0]


def _paired_loss(
    loss: Function, reduction: int, x: Tensor, y: Tensor, *weights: Tensor | None, **options: float
) -> Tensor:
    shapes = (weight.shape for weight in tensors_in(weights))
    if y.shape != x.shape or torch.broadcast_shapes(x.shape, *shapes) != x.shape:
        return NotImplemented
    if not (x.is_floating_point() or y.is_floating_point()):
        return NotImplemented
    return _loss(loss, reduction, x, y, *weights, **options)


def _class_loss(
    loss: Function, reduction: int, x: Tensor, y: Tensor, weight: Tensor | None, **options: float
) -> Tensor:
    if x.dim() == 1 and y.shape == (1,) and not y.is_floating_point():
        y = y[0]  # An unbatched sample's label may still have shape (1,).
    if not _are_vectors(weight) or options.get("label_smoothing", 0) < 0:
        return NotImplemented
    return _loss(loss, reduction, x, y, weight, **options)


@instead_of(private.nn.cross_entropy_loss)
def _cross_entropy(
    x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int, smooth: float
) -> Tensor:
    options = {"ignore_index": ignored, "label_smoothing": smooth}
    return _class_loss(ne.cross_entropy, reduction, x, y, weight, **options)


@instead_of(private.nn.nll_loss_nd)
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    return _class_loss(ne.nll_loss, reduction, x, target, weight, ignore_index=ignored)


@instead_of(private.nn.mse_loss)
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _paired_loss(ne.mse_loss, reduction, x, target)


@instead_of(private.nn.smooth_l1_loss)
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _paired_loss(ne.smooth_l1_loss, reduction, x, target, beta=beta)


@instead_of(private.nn.binary_cross_entropy)
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    return _paired_loss(ne.binary_cross_entropy, reduction, x, target, weight)


def _of_logits(x: Array, target: Array, weight: Array, positive: Array, *, reduction: str) -> Array:
    return ne.binary_cross_entropy_with_logits(
        x, target, weight, reduction=reduction, pos_weight=positive
    )


@instead_of(torch.binary_cross_entropy_with_logits)
def _with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    return _paired_loss(_of_logits, reduction, x, target, weight, positive)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    additive: Tensor | None,
    visible: Tensor | None,
    how: Attention,
    grouped: bool,
) -> tuple[Tensor, ...]:
    """Run attention as one kernel. `additive` is added to the scores; `visible` masks keys."""
    lengths = (q.shape[-2], k.shape[-2])
    kept = None
    with origins.running(origins.of_operands([q, k, v])), on_host():
        # The mask of visible keys may be a CPU tensor.
        visible = torch.ones(1, 1, dtype=torch.bool) if visible is None else visible
        visible = visible.expand(*visible.shape[:-2], *lengths)
        if how.dropout:
            kept = survivors((*q.shape[:-1], lengths[1]), how.dropout)
    function = dispatched(attend, how=how, causal=False, grouped=grouped)
    operands = (q, k, v, additive, visible, kept)
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"There are {k.shape[-2]} keys, but {v.shape[-2]} values.")
    return differentiable(function, *operands, rule=overflow_tracking.attention(additive, visible))


@instead_of(private.nn.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    if not _chip_has(TRAINING.name):
        if attn_mask is not None and is_boolean:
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
