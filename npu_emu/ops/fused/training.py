"""torch_npu's own AdamW step and cross-entropy."""

import jax.numpy as jnp
from jax import Array

from npu_emu.dispatch.call import Arrays, type_of
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.dispatch.python_numbers import NumberOperand, NumberUse
from npu_emu.ops.vector.activations import LOG_SOFTMAX
from npu_emu.ops.vector.losses import NLL
from npu_emu.state.context import Context
from precision.adapter.fused import ADAMW_NUMBERS


def _adamw(grad: Array, var: Array, m: Array, v: Array, *rest: Array, maximize: bool) -> Arrays:
    beta1_power, beta2_power, lr, decay, beta1, beta2, eps, *largest = rest
    grad = -grad if maximize else grad
    m = m * beta1 + (1 - beta1) * grad
    v = v * beta2 + (1 - beta2) * grad * grad
    second = jnp.maximum(largest[0], v) if largest else v
    denominator = jnp.sqrt(second / (1 - beta2_power * beta2)) + eps
    return var * (1 - lr * decay) - lr * m / (1 - beta1_power * beta1) / denominator, m, v


_ADAMW = VectorOperator("NpuApplyAdamW", _adamw, data=1)


def adamw_step(
    context: Context,
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    largest: Array | None,
    hyperparameters: Array,
    *,
    maximize: bool,
) -> Arrays:
    """The new `var`, `m` and `v`, each in its own dtype.

    Args:
        context: The call's context.
        var, m, v, grad: The parameter, its two moments and its gradient.
        largest: For AMSGrad, the largest `v` so far.
        hyperparameters: In float32: both betas to the power of the steps before this one, the
            learning rate, the weight decay, both betas, and epsilon.
        maximize: Whether to climb the gradient.
    """
    given = [NumberOperand(x, NumberUse(ADAMW_NUMBERS)) for x in jnp.unstack(hyperparameters)]
    # The gradient leads, as its dtype is the one to which the numbers are rounded.
    operands: list[Array | NumberOperand] = [grad, var, m, v, *given]
    operands += [] if largest is None else [largest]
    types = [type_of(x) for x in (var, m, v)]
    return _ADAMW.apply(context, operands, {"maximize": maximize}, types)


def _cross_entropy(x: Array, weight: Array, target: Array, **options: object) -> Arrays:
    log_p = LOG_SOFTMAX.formula(x, axis=-1)
    return NLL.formula(log_p, weight, target, **options).reshape(-1), log_p


def _cross_entropy_gradient(
    log_p: Array,
    dy: Array,
    weight: Array,
    target: Array,
    *,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> Array:
    counted = (target != ignored)[:, None]
    wanted = jnp.where(counted & (target[:, None] == jnp.arange(len(weight))), weight, 0.0)
    if reduction == "mean":
        total = jnp.sum(jnp.sum(wanted, -1))
        dy = dy / jnp.where(counted.any(), total, 1.0)
    if smoothing:
        spread = jnp.where(counted, smoothing / len(weight) * weight, 0.0)
        wanted = (1 - smoothing) * wanted + spread
    return (jnp.exp(log_p) * jnp.sum(wanted, -1, keepdims=True) - wanted) * dy[:, None]


_CROSS_ENTROPY = VectorOperator("CrossEntropyLoss", _cross_entropy, data=1, valid=NLL.valid)
_CROSS_ENTROPY_GRADIENT = VectorOperator("CrossEntropyLossGrad", _cross_entropy_gradient, data=1)


def cross_entropy(
    context: Context, x: Array, target: Array, weight: Array | None, **options: object
) -> Arrays:
    """The loss of `[N, C]` logits as a vector, and their log-probabilities.

    `options` are `reduction`, the `ignored` label and `smoothing`. A label out of range gives NaN.
    """
    return _CROSS_ENTROPY(context, x, _class_weights(x, weight), target, **options)


def cross_entropy_gradient(
    context: Context,
    dy: Array,
    log_p: Array,
    target: Array,
    weight: Array | None,
    **options: object,
) -> Array:
    """The gradient of `cross_entropy`'s logits, from that of its loss and its second result."""
    weight = _class_weights(log_p, weight)
    return _CROSS_ENTROPY_GRADIENT(context, log_p, dy, weight, target, **options)


def _class_weights(x: Array, weight: Array | None) -> Array:
    return jnp.ones(x.shape[-1], jnp.float32) if weight is None else weight
