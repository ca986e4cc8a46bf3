"""Functions that the chip runs as one operator, but PyTorch would take apart before its dispatcher.

Each `@instead_of` function takes the arguments of the one that it replaces. For a case that it
lacks, it returns `NotImplemented`, and PyTorch takes the original apart after all.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.dispatch.arguments import integer, real
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.vector.eager_rules import check_parameters
from npu_emu.ops.vector.loss_steps import class_axis
from npu_emu.ops.vector.losses import class_loss
from npu_emu.ops.vector.normalization import RMS_NORM, normalise_groups, normalise_layer
from npu_emu.state.store import current_context
from npu_emu.torch import private
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter import Rule, norms
from precision.policy.kernel_choice import by_adapter

T = TypeVar("T")
Shape = int | Sequence[int]
_REDUCTIONS = ("none", "mean", "sum")


def _choice(rule: Rule[T]) -> T:
    """What `rule` chooses for a call made now. A backward pass has its forward call's settings."""
    in_backward = origins.in_backward()
    return by_adapter(rule, origins.here().settings if in_backward else current_context().settings)


def _check(name: str, rule: Rule[norms.Parameters], x: Tensor, *parameters: Tensor | None) -> None:
    check_parameters(name, rule, x, parameters, lambda: origins.here(x.get_device()).context())


def _layer_norm_of_rows(x: Array, *affine: Array | None, eps: float) -> Array:
    return dispatch(normalise_layer, x, *affine, shape=x.shape[-1:], eps=eps, saves=False)


def _rms_norm_of_rows(x: Array, weight: Array | None, *, eps: float) -> Array:
    return ne.rms_norm(x, x.shape[-1], weight, eps)


def _trailing_norm(
    of_rows: Function, x: Tensor, shape: Shape, eps: float, *affine: Tensor | None
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if {x.shape[-len(shape) :], *(t.shape for t in tensors_in(affine))} != {shape}:
        return NotImplemented
    rows = x.reshape(-1, math.prod(shape))
    affine = tuple(t if t is None else t.flatten() for t in affine)
    (y,) = differentiable(bound(of_rows, eps=real(eps, "eps")), rows, *affine, fuses=True)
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
    _check("layer_norm", norms.LAYER_NORM_PARAMETERS, input, weight, bias)
    return _trailing_norm(_layer_norm_of_rows, input, normalized_shape, eps, weight, bias)


@instead_of(torch.rms_norm)
def _rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if _choice(norms.RMS_NORM_IN_STEPS) or not origins.chip_has(RMS_NORM.name):
        return NotImplemented
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _trailing_norm(_rms_norm_of_rows, input, normalized_shape, eps, weight)


@instead_of(torch.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    _check("group_norm", norms.GROUP_NORM_PARAMETERS, input, weight, bias)
    function = dispatched(
        normalise_groups,
        groups=integer(num_groups, "num_groups"),
        eps=real(eps, "eps"),
        narrows_statistics=_choice(norms.GROUP_NORM_SAVES_INPUT_DTYPE),
    )
    return differentiable(function, input, weight, bias)[0]


def _are_vectors(*parameters: object) -> bool:
    """Whether all the weights and biases are 1-D. PyTorch takes any shape of the right size."""
    return all(x.dim() == 1 for x in tensors_in(parameters))


def _by_instance(x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    return ne.instance_norm(x, weight=weight, bias=bias, eps=eps)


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
    return differentiable(bound(_by_instance, eps=eps), x, weight, bias)[0]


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
    if not (x.dim() and _are_vectors(weight) and 0 <= smoothing <= 1):
        return NotImplemented
    if not _choice(norms.CROSS_ENTROPY_IN_STEPS):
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
    if not _are_vectors(weight):
        return NotImplemented
    _check("nll_loss", norms.CLASS_WEIGHTS, x, weight)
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
