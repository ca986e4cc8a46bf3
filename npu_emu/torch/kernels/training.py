"""The kernels behind `torch.amp.GradScaler`, fused optimisers and weight norm."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.observing import messages
from npu_emu.npu import overflow
from npu_emu.ops.vector.arithmetic import DIV, MUL
from npu_emu.state import dry, observers
from npu_emu.state.store import without_lowering
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import through_autograd
from npu_emu.torch.execution.launch import dispatched, launch, launch_or_defer
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.elementwise.numbers import within_kernel
from npu_emu.torch.kernels.elementwise.pointwise import as_number, pointwise
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array
from precision.modes import Overflow

Tensors = Sequence[Tensor]


def _is_finite(x: Tensor) -> bool:
    return (dry.is_on and placeholders.is_unknown(x)) or bool(np.isfinite(as_array(x)).all())


def _narrow(x: Tensor) -> Tensor:
    """A float64 tensor as float32, in which the chip updates parameters. Others pass through."""
    return converted(x, torch.float32) if x.dtype == torch.float64 else x


def _unlowered_mul(x: Array, factor: float) -> Array:
    with without_lowering():
        return dispatch(MUL, x, factor)


def unscale(gradients: Tensors, inverse: float) -> bool:
    """Multiply gradients in place, and say whether all were finite, before and after."""
    finite = True
    for x in (x for x in gradients if x.numel()):
        finite &= _is_finite(x)  # 910A's multiplication turns Inf into a finite value.
        finite &= _is_finite(x.copy_(launch(_unlowered_mul, _narrow(x), inverse)))
    return finite


@kernel("_amp_foreach_non_finite_check_and_unscale_", takes_any_dtype=True)
def _check_and_unscale(gradients: Tensors, found: Tensor, inverse: Tensor) -> None:
    origin = origins.current()
    saturates = origin.settings.overflow is Overflow.SATURATION
    if saturates and overflow.flag_is_raised(origin.device):
        overflow.lower_flag(origin.device)
        found.fill_(1)
    elif not unscale(gradients, float(inverse)):
        found.fill_(1)


@kernel("_amp_update_scale_", takes_any_dtype=True)
def _update_scale(scale: Tensor, tracker: Tensor, found: Tensor, *rule: Any) -> Tensor:
    observers.publish(messages.ScaledStep(tracker.data_ptr(), float(scale), bool(found)))
    return private.amp_update_scale(scale, tracker, found, *rule)  # Bookkeeping, not emulated.


def _adamw(*operands: Any) -> Sequence[Array]:
    w, dw, mean, square, step, lr, beta1, beta2, eps, decay = operands
    return ne.adamw_step(
        w, dw, mean, square, step, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay
    )


def _amsgrad(w: Array, dw: Array, mean: Array, square: Array, peak: Array, *rule: float) -> object:
    """AMSGrad: AdamW with the largest mean square so far, in float32 until results are stored."""
    step, lr, beta1, beta2, eps, decay = rule
    old = (w, mean, square, peak)
    dw, w, mean, square, peak = (ne.cast(x, "float32") for x in (dw, *old))
    # With a learning rate of zero, `_adamw` only updates the moments.
    _, mean, square = _adamw(w, dw, mean, square, step, 0.0, beta1, beta2, eps, 0.0)
    peak = ne.maximum(peak, square)
    divisor = ne.add(dispatch(DIV, ne.sqrt(peak), math.sqrt(1 - beta2**step)), eps)
    change = ne.mul(ne.div(mean, divisor), lr / (1 - beta1**step))
    new = (ne.sub(ne.mul(w, 1 - lr * decay), change), mean, square, peak)
    return [ne.cast(x, like.dtype) for x, like in zip(new, old, strict=True)]


def _fused_step(update: Function) -> Function:
    """Wrap an optimiser's step as one kernel, which does nothing if `found_inf` is set."""

    def step(*args: object, found_inf: Tensor | None = None, **options: object) -> None:
        if not found_inf:
            with within_kernel():
                update(*args, **options)

    return step


@_fused_step
def _adam(
    decoupled: bool,
    *lists: Tensors,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
) -> None:
    weights, gradients, means, squares, peaks, steps = lists
    kept = (weights, means, squares, peaks) if amsgrad else (weights, means, squares)
    states = zip(*kept, strict=True)
    for state, stored, step in zip(states, gradients, steps, strict=True):
        if not stored.numel():
            continue
        (weight, *moments), gradient = map(_narrow, state), _narrow(stored)
        if grad_scale is not None:
            gradient = launch(dispatched(DIV), gradient, as_number(grad_scale))
            stored.copy_(gradient)
        gradient = pointwise(ne.neg, gradient) if maximize else gradient
        if weight_decay and not decoupled:
            decay = pointwise(dispatched(MUL), weight, weight_decay)
            gradient = pointwise(ne.add, gradient, decay)
        rule = map(as_number, (step, lr, beta1, beta2, eps, weight_decay if decoupled else 0))
        update = _amsgrad if amsgrad else _adamw
        new = launch_or_defer(update, weight, gradient, *moments, *rule, fuses=not amsgrad)
        with on_host():
            for target, values in zip(state, new, strict=True):
                target.copy_(converted(values, target.dtype))


kernel("_fused_adamw_", takes_any_dtype=True)(functools.partial(_adam, True))
kernel("_fused_adam_", takes_any_dtype=True)(functools.partial(_adam, False))


def _value(lr: float | Tensor) -> float:
    return lr.item() if isinstance(lr, Tensor) else lr


@composite("_fused_sgd_")
@_fused_step
def _sgd(
    weights: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
) -> None:
    for weight, gradient, velocity in itertools.zip_longest(weights, gradients, velocities):
        step = gradient if grad_scale is None else gradient.div_(grad_scale.item())
        step = -step if maximize else step
        step = step.add(weight, alpha=weight_decay) if weight_decay else step
        if momentum:
            moved = step if is_first_step else (velocity * momentum).add(step, alpha=1 - dampening)
            velocity.copy_(moved)
            step = step.add(velocity, alpha=momentum) if nesterov else velocity
        weight.add_(step, alpha=-_value(lr))


@composite("_fused_adagrad_")
@_fused_step
def _adagrad(
    weights: Tensors,
    gradients: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
) -> None:
    """Adagrad's step. Like PyTorch's fused kernel, it works in float32 and casts on storing."""
    for weight, stored, total, step in zip(weights, gradients, sums, steps, strict=True):
        wide, gradient = weight.float(), stored.float()
        if grad_scale is not None:
            gradient = gradient / grad_scale.item()
            stored.copy_(gradient)
        gradient = -gradient if maximize else gradient
        gradient = gradient.add(wide, alpha=weight_decay) if weight_decay else gradient
        squares = total.float().addcmul(gradient, gradient)
        rate = _value(lr) / (1 + (step.item() - 1) * lr_decay)
        total.copy_(squares)
        weight.copy_(wide.addcdiv(gradient, squares.sqrt() + eps, value=-rate))


@composite("_weight_norm_interface_backward")
def _weight_norm_backward(dy: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Tensors:
    return through_autograd(lambda v, g: v * (g / torch.norm_except_dim(v, 2, dim)), dy, v, g)
