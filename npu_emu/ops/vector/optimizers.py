"""Optimiser steps. Each is one kernel that returns the new parameter and state.

Every array keeps its dtype. Hyperparameters are float32, and may be traced.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.arguments import ArrayLike, check_shape
from npu_emu.dispatch.call import Arrays, is_float, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operands import readable
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.state.context import Context


def _moments(grad: Array, m: Array, v: Array, beta1: Array, beta2: Array) -> tuple[Array, Array]:
    return m + (1 - beta1) * (grad - m), v + (1 - beta2) * (grad * grad - v)


def _adam(param: Array, grad: Array, m: Array, v: Array, *hyperparameters: Array) -> Arrays:
    step, lr, beta1, beta2, eps = hyperparameters
    m, v = _moments(grad, m, v, beta1, beta2)
    rate = lr * jnp.sqrt(1 - beta2**step) / (1 - beta1**step)
    return param - rate * m / (jnp.sqrt(v) + eps), m, v


def _adamw(param: Array, grad: Array, m: Array, v: Array, *hyperparameters: Array) -> Arrays:
    step, lr, beta1, beta2, eps, decay = hyperparameters
    m, v = _moments(grad, m, v, beta1, beta2)
    denominator = jnp.sqrt(v) / jnp.sqrt(1 - beta2**step) + eps
    return param * (1 - lr * decay) - lr / (1 - beta1**step) * (m / denominator), m, v


def _sgd(
    param: Array, grad: Array, velocity: Array, *hyperparameters: Array, nesterov: bool
) -> Arrays:
    lr, momentum, dampening, decay = hyperparameters
    grad = grad + decay * jnp.where(decay == 0, 0.0, param)
    velocity = momentum * velocity + (1 - dampening) * grad
    return param - lr * (grad + momentum * velocity if nesterov else velocity), velocity


ADAM = VectorOperator("ApplyAdamD", _adam, data=1)
ADAMW = VectorOperator("ApplyAdamWV2", _adamw, data=1)
SGD = VectorOperator("SGD", _sgd, data=1)
MOMENTUM = VectorOperator("ApplyMomentumD", _sgd, data=1)


def _step(
    context: Context, *operands: Array, operator: VectorOperator, arrays: int, **attributes: bool
) -> Arrays:
    param, _, *state = tensors = operands[:arrays]
    for x in tensors:
        check_shape(x, param.shape, f"{operator.name}'s gradient and state")
        if not is_float(x):
            raise TypeError(f"{operator.name} takes floating-point arrays, not {x.dtype}.")
    for x in operands[arrays:]:
        check_shape(x, (), f"A hyperparameter of {operator.name}")
    return operator.apply(context, operands, attributes, [type_of(x) for x in (param, *state)])


def _apply(
    operator: VectorOperator,
    arrays: tuple[ArrayLike, ...],
    *hyperparameters: object,
    **attributes: bool,
) -> Any:
    scalars = (
        jnp.asarray(x, jnp.float32) if isinstance(x, Array) else np.float32(x)
        for x in map(readable, hyperparameters)
    )
    return dispatch(_step, *arrays, *scalars, operator=operator, arrays=len(arrays), **attributes)


def _check_step(step: ArrayLike) -> None:
    if not isinstance(step, Array) and np.any(np.asarray(readable(step)) < 1):
        raise ValueError(f"step counts from 1, but is {step!r}.")


def adam_step(
    param: ArrayLike,
    grad: ArrayLike,
    exp_avg: ArrayLike,
    exp_avg_sq: ArrayLike,
    step: ArrayLike,
    *,
    lr: ArrayLike = 1e-3,
    betas: tuple[ArrayLike, ArrayLike] = (0.9, 0.999),
    eps: ArrayLike = 1e-8,
) -> tuple[Array, Array, Array]:
    """ApplyAdamD: one Adam step in float32. It returns the new `(param, exp_avg, exp_avg_sq)`.

    Args:
        param, grad: The parameter and its gradient.
        exp_avg, exp_avg_sq: The running means of the gradient and of its square.
        step: The number of this step, counted from 1.
        lr, betas: The learning rate, and the decay rates of the two running means.
        eps: Added to the denominator before the bias correction, as in TensorFlow. `adamw_step` has
            PyTorch's form.

    >>> ne.adam_step(np.float16([1]), [2.0], [0.0], [0.0], 1, lr=0.25)[0].tolist()
    [0.75]
    """
    _check_step(step)
    return _apply(ADAM, (param, grad, exp_avg, exp_avg_sq), step, lr, *betas, eps)


def adamw_step(
    param: ArrayLike,
    grad: ArrayLike,
    exp_avg: ArrayLike,
    exp_avg_sq: ArrayLike,
    step: ArrayLike,
    *,
    lr: ArrayLike = 1e-3,
    betas: tuple[ArrayLike, ArrayLike] = (0.9, 0.999),
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 1e-2,
) -> tuple[Array, Array, Array]:
    """ApplyAdamWV2, which is PyTorch's AdamW. On 910B and A3, bfloat16 ties go away from zero.

    `param`, `grad`, `exp_avg`, `exp_avg_sq`, `step`, `lr`, `betas` and the results are
    `adam_step`'s. `eps` is added after the bias correction, and `param` shrinks by a factor of
    `1 - lr * weight_decay`.

    >>> ne.adamw_step(np.float16([1]), [2.0], [0.0], [0.0], 1, lr=0.25, weight_decay=1)[0].tolist()
    [0.5]
    """
    _check_step(step)
    return _apply(ADAMW, (param, grad, exp_avg, exp_avg_sq), step, lr, *betas, eps, weight_decay)


def sgd_step(
    param: ArrayLike,
    grad: ArrayLike,
    velocity: ArrayLike,
    *,
    lr: ArrayLike,
    momentum: ArrayLike = 0.0,
    dampening: ArrayLike = 0.0,
    weight_decay: ArrayLike = 0.0,
    nesterov: bool = False,
) -> tuple[Array, Array]:
    """SGD: one step in float32. It returns the new `(param, velocity)`.

    With `g = grad + weight_decay * param`, the new velocity `v` is
    `momentum * velocity + (1 - dampening) * g`. `param` falls by `lr * v`, or with `nesterov` by
    `lr * (g + momentum * v)`. For PyTorch's first step, give a zero velocity and no dampening.

    >>> ne.sgd_step(np.float16([1]), [1.0], [0.0], lr=1e-4)[0].tolist()
    [1.0]
    """
    return _apply(
        SGD, (param, grad, velocity), lr, momentum, dampening, weight_decay, nesterov=bool(nesterov)
    )


def momentum_step(
    param: ArrayLike,
    grad: ArrayLike,
    velocity: ArrayLike,
    *,
    lr: ArrayLike,
    momentum: ArrayLike,
    nesterov: bool = False,
) -> tuple[Array, Array]:
    """ApplyMomentumD: `sgd_step(param, grad, velocity)` with only `lr`, `momentum` and `nesterov`.

    It is a separate operator type from SGD, so a precision mode may treat it differently.

    >>> [x.tolist() for x in ne.momentum_step([1.0], [1.0], [2.0], lr=0.25, momentum=0.5)]
    [[0.5], [2.0]]
    """
    return _apply(
        MOMENTUM, (param, grad, velocity), lr, momentum, 0.0, 0.0, nesterov=bool(nesterov)
    )
