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
from npu_emu.ops.vector.normalization import RMS_NORM
from npu_emu.torch import private
from npu_emu.torch.execution import overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound
from npu_emu.torch.execution.origins import chip_has
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import tensors_in

Shape = int | Sequence[int]
_REDUCTIONS = ("none", "mean", "sum")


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
    if not chip_has(RMS_NORM.name):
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
