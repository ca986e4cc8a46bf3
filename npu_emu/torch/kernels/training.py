"""The kernels behind `torch.amp.GradScaler`, fused optimisers and weight norm."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import npu_emu as ne
from npu_emu.npu import overflow
from npu_emu.ops import observers
from npu_emu.settings import without_lowering
from npu_emu.torch import fusion, sites
from npu_emu.torch.arrays import as_array
from npu_emu.torch.gradients import through_autograd
from npu_emu.torch.kernels.pointwise import pointwise
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.launch import launch_flat
from precision.modes import Overflow

Tensors = Sequence[torch.Tensor]


def _is_finite(x: torch.Tensor) -> bool:
    return bool(np.isfinite(as_array(x)).all())


def _unlowered_mul(x: Any, factor: Any) -> Any:
    with without_lowering():
        return ne.mul(x, factor)


def unscale(gradients: Tensors, inverse: float) -> bool:
    """Multiply gradients in place, and say whether all were finite, before and after."""
    finite = True
    for x in (x for x in gradients if x.numel()):
        finite &= _is_finite(x)  # 910A's multiplication turns Inf into a finite value.
        finite &= _is_finite(x.copy_(launch_flat(_unlowered_mul, x, inverse, fuses=False)))
    return finite


@kernel("_amp_foreach_non_finite_check_and_unscale_", takes_any_dtype=True)
def _check_and_unscale(gradients: Tensors, found: torch.Tensor, inverse: torch.Tensor) -> None:
    site = sites.current()
    saturates = sites.settings_for(site.origin).overflow is Overflow.SATURATION
    if saturates and overflow.flag_is_raised(site.device):
        overflow.lower_flag(site.device)
        found.fill_(1)
    elif not unscale(gradients, float(inverse)):
        found.fill_(1)


@kernel("_amp_update_scale_", takes_any_dtype=True)
def _update_scale(scale: torch.Tensor, tracker: Any, found: torch.Tensor, *rule: Any) -> Any:
    for listen in observers.on_step:
        listen(float(scale), bool(found))
    return torch._amp_update_scale_(scale, tracker, found, *rule)  # It only counts, and doubles.


def _adamw(*operands: Any) -> Any:
    w, dw, mean, square, step, lr, beta1, beta2, eps, decay = operands
    return ne.adamw_step(
        w, dw, mean, square, step, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay
    )


def _adam(
    decoupled: bool,
    *lists: Tensors,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> Any:
    if amsgrad:
        return NotImplemented
    if found_inf is not None and found_inf:
        return None
    for weight, gradient, mean, square, step in zip(*lists[:4], lists[5], strict=True):
        if not weight.numel():
            continue
        if grad_scale is not None:
            gradient.copy_(launch_flat(ne.div, gradient, float(grad_scale), fuses=False))
        gradient = pointwise(ne.neg, gradient) if maximize else gradient
        if weight_decay and not decoupled:
            gradient = pointwise(ne.add, gradient, pointwise(ne.mul, weight, weight_decay))
        rule = map(float, (step, lr, beta1, beta2, eps, weight_decay * decoupled))
        new = launch_flat(_adamw, weight, gradient, mean, square, *rule)
        fusion.flush()
        for state, values in zip((weight, mean, square), new, strict=True):
            state.copy_(values)
    return None


kernel("_fused_adamw_", takes_any_dtype=True)(functools.partial(_adam, True))
kernel("_fused_adam_", takes_any_dtype=True)(functools.partial(_adam, False))


@composite("_fused_sgd_")
def _sgd(
    weights: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    if found_inf is not None and found_inf:
        return
    for weight, gradient, velocity in itertools.zip_longest(weights, gradients, velocities):
        step = gradient if grad_scale is None else gradient.div_(float(grad_scale))
        step = -step if maximize else step
        step = step.add(weight, alpha=weight_decay) if weight_decay else step
        if momentum:
            moved = step if is_first_step else (velocity * momentum).add(step, alpha=1 - dampening)
            velocity.copy_(moved)
            step = step.add(velocity, alpha=momentum) if nesterov else velocity
        weight.add_(step, alpha=-float(lr))


@composite("_weight_norm_interface_backward")
def _weight_norm_backward(dy: Any, v: Any, g: Any, norms: Any, dim: int) -> Any:
    return through_autograd(lambda v, g: v * (g / torch.norm_except_dim(v, 2, dim)), dy, v, g)
