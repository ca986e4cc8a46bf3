"""PyTorch's norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.dispatch.arguments import integer, real
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.vector.normalization.channels import normalise_groups
from npu_emu.ops.vector.normalization.rows import RMS_NORM, normalise_layer
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.kernels.composites.checks import are_vectors, check_dtypes
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter import norms
from precision.policy import has_kernel
from precision.policy.kernel_choice import eager_choice

Shape = int | Sequence[int]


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
    check_dtypes("layer_norm", norms.LAYER_NORM_PARAMETERS, input, weight, bias)
    return _trailing_norm(_layer_norm_of_rows, input, normalized_shape, eps, weight, bias)


@instead_of(torch.rms_norm)
def _rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    settings = origins.settings_here()
    in_steps = eager_choice(norms.RMS_NORM_IN_STEPS, settings)
    if in_steps or not has_kernel(RMS_NORM.name, settings.hardware):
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
    check_dtypes("group_norm", norms.GROUP_NORM_PARAMETERS, input, weight, bias)
    groups, eps = integer(num_groups, "num_groups"), real(eps, "eps")
    function = dispatched(normalise_groups, groups=groups, eps=eps)
    return differentiable(function, input, weight, bias)[0]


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
    if x.dim() < 3 or not are_vectors(weight, bias):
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
    if is_single or not (is_paired and are_vectors(weight, bias, mean, variance)):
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
