"""PyTorch's losses."""

from collections.abc import Sequence
from typing import Any

import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.vector.loss_steps import class_axis
from npu_emu.ops.vector.losses import class_loss
from npu_emu.state.store import current_context
from npu_emu.torch import private
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound
from npu_emu.torch.kernels.composites.checks import are_vectors, check_dtypes
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter import norms
from precision.policy.kernel_choice import eager_choice

_REDUCTIONS = ("none", "mean", "sum")


def _paired_loss(
    loss: Function, reduction: int, x: Tensor, y: Tensor, *weights: Tensor | None, **options: float
) -> Tensor:
    shapes = (weight.shape for weight in tensors_in(weights))
    if y.shape != x.shape or torch.broadcast_shapes(x.shape, *shapes) != x.shape:
        return NotImplemented
    if not (x.is_floating_point() or y.is_floating_point()):
        return NotImplemented
    function = bound(loss, reduction=_REDUCTIONS[reduction], **options)
    return differentiable(function, x, y, *weights)[0]


def class_loss_of_arrays(reduction: int, ignored: int, **options: object) -> Function:
    """A class loss as a function of `(scores, target, weight)`. `reduction` is PyTorch's code."""
    return bound(class_loss, reduction=_REDUCTIONS[reduction], ignore_index=ignored, **options)


def _class_loss(
    x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int, **options: object
) -> Tensor:
    if x.dim() == 1 and y.shape == (1,) and not y.is_floating_point():
        y = y[0]  # An unbatched sample's label may still have shape (1,).
    rule = None if options.get("smoothing") else overflow_tracking.cross_entropy(x, y)
    function = class_loss_of_arrays(reduction, ignored, **options)
    return differentiable(function, x, y, weight, rule=rule)[0]


def _autocast_to_float32(*operands: Any) -> Sequence[Any]:
    """`operands`, with their floating-point tensors widened if autocast is on."""
    if not current_context().run.autocast_enabled:
        return operands
    return [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in operands]


@instead_of(private.nn.cross_entropy_loss)
def _cross_entropy(
    x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    if not (x.dim() and are_vectors(weight) and 0 <= smoothing <= 1):
        return NotImplemented
    if not eager_choice(norms.CROSS_ENTROPY_IN_STEPS, origins.settings_here()):
        x, y, weight = _autocast_to_float32(x, y, weight)
        return _class_loss(x, y, weight, reduction, ignored, logits=True, smoothing=smoothing)
    if smoothing or y.is_floating_point() or not x.is_floating_point():
        return NotImplemented
    # These are PyTorch's own two steps. Here the second can also tell which overflows it ignores.
    log_p, weight = _autocast_to_float32(torch.log_softmax(x, class_axis(x.dim())), weight)
    return _nll_loss(log_p, y, weight, reduction, ignored)


@instead_of(private.nn.nll_loss_nd)
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    if not are_vectors(weight):
        return NotImplemented
    check_dtypes("nll_loss", norms.CLASS_WEIGHTS, x, weight)
    return _class_loss(x, target, weight, reduction, ignored, logits=False)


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
