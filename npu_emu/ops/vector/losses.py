"""Loss functions. Each takes its sum or mean inside its kernel, in float32."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.arguments import (
    ArrayLike,
    check_shape,
    indices,
    integer,
    length_along,
    real,
    typed,
)
from npu_emu.dispatch.call import Arrays, is_float
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import Formula, VectorOperator, check_broadcast
from npu_emu.dispatch.refusals import check_parameters
from npu_emu.ops.vector import loss_steps
from npu_emu.ops.vector.activations import LOG_SOFTMAX
from npu_emu.state.context import Context
from npu_emu.state.store import current_settings
from precision.adapter import norms
from precision.errors import choose
from precision.policy import has_kernel
from precision.policy.kernel_choice import eager_choice

_REDUCTIONS = {name: name for name in ("mean", "sum", "none")}
_LOG_FLOOR = -100.0  # PyTorch's floor under the logarithms of binary cross-entropy.


def _reduced(losses: Array, reduction: str, count: Array | None = None) -> Array:
    if reduction == "none":
        return losses
    total = jnp.sum(losses)
    return total if reduction == "sum" else total / (losses.size if count is None else count)


def _loss(name: str, losses: Formula, **fields: Any) -> VectorOperator:
    def formula(*operands: Array, reduction: str, **attributes: object) -> Array:
        return _reduced(losses(*operands, **attributes), reduction)

    return VectorOperator(name, formula, **fields)


def _smooth_l1(x: Array, target: Array, *, beta: float) -> Array:
    difference = x - target
    size = difference * jnp.sign(difference)
    near = jnp.where(size < beta, difference, 0.0)
    return jnp.where(size < beta, 0.5 * near * near / (beta or 1.0), size - 0.5 * beta)


def _floored_logs(p: Array) -> tuple[Array, Array]:
    log_p = jnp.where(p == 0, _LOG_FLOOR, jnp.log(jnp.where(p == 0, 1.0, p)))
    log_q = jnp.where(p == 1, _LOG_FLOOR, jnp.log1p(jnp.where(p == 1, 0.0, -p)))
    return jnp.maximum(log_p, _LOG_FLOOR), log_q


def _binary_cross_entropy(p: Array, target: Array, weight: Array | float) -> Array:
    log_p, log_q = _floored_logs(p)
    return ((target - 1) * log_q - target * log_p) * weight


def _binary_gradient(
    dy: Array, y: Array, p: Array, target: Array, weight: Array, *, reduction: str
) -> Arrays:
    dy = dy / p.size if reduction == "mean" else dy
    log_p, log_q = _floored_logs(p)
    by_p = (p - target) / jnp.maximum((1 - p) * p, 1e-12)
    dp, d_target = dy * weight * by_p, dy * weight * (log_q - log_p)
    return dp, d_target, dy * _binary_cross_entropy(p, target, 1.0)


def _with_logits(x: Array, target: Array, weight: Array, positive_weight: Array) -> Array:
    negative = x < 0
    tail = jnp.log1p(jnp.exp(jnp.where(negative, x, -x)))
    # -log(sigmoid(x)) and -log(1 - sigmoid(x)), in forms that do not cancel.
    if_one, if_zero = tail - jnp.where(negative, x, 0.0), tail + jnp.where(negative, 0.0, x)
    return (positive_weight * target * if_one + (1 - target) * if_zero) * weight


# In `_nll`, `_with_labels` and `_with_probabilities`, classes lie along the last axis.
def _nll(
    log_p: Array,
    weight: Array,
    target: Array,
    *,
    reduction: str,
    ignored: int,
    smoothing: float = 0.0,
) -> Array:
    counted = target != ignored
    label = jnp.clip(target, 0, len(weight) - 1)
    share = jnp.where(counted, weight[label], 0.0)
    picked = jnp.take_along_axis(log_p, label[..., None], -1)[..., 0]
    losses = share * jnp.where(counted, -picked, 0.0)
    if smoothing:
        spread = jnp.where(counted, -jnp.sum(log_p * weight, -1), 0.0)
        losses = (1 - smoothing) * losses + smoothing / len(weight) * spread
    return _reduced(losses, reduction, jnp.sum(share))


def _labels_in_range(x: Array, weight: Array, target: Array, *, ignored: int, **_: object) -> Array:
    return (((target >= 0) & (target < len(weight))) | (target == ignored)).all()


def _with_labels(x: Array, weight: Array, target: Array, **attributes: Any) -> Array:
    return _nll(LOG_SOFTMAX.formula(x, axis=-1), weight, target, **attributes)


def _with_probabilities(x: Array, weight: Array, target: Array, *, smoothing: float) -> Array:
    target = target * (1 - smoothing) + smoothing / len(weight) if smoothing else target
    return -jnp.sum(LOG_SOFTMAX.formula(x, axis=-1) * target * weight, -1)


MSE = _loss("MseLoss", lambda x, target: (x - target) * (x - target))
SMOOTH_L1 = _loss("SmoothL1Loss", _smooth_l1)
BINARY = _loss("BinaryCrossEntropy", _binary_cross_entropy, data=2, gradient=_binary_gradient)
WITH_LOGITS = _loss("SigmoidCrossEntropyWithLogitsV2", _with_logits, data=2)
SOFT_LABELS = _loss("SoftmaxCrossEntropyWithLogits", _with_probabilities, data=1)
NLL = VectorOperator("NLLLoss", _nll, data=1, valid=_labels_in_range)
CROSS_ENTROPY = dataclasses.replace(NLL, name="CrossEntropyLoss", formula=_with_labels)
L2 = VectorOperator("L2Loss", lambda x: jnp.sum(x * x) * 0.5)


def _paired(
    context: Context,
    x: Array,
    target: Array,
    *weights: Array | None,
    operator: VectorOperator,
    **attributes: object,
) -> Array:
    check_shape(target, x.shape, f"{operator.name}'s target")
    factors = [jnp.float32(1) if weight is None else weight for weight in weights]
    if check_broadcast(operator.name, x.shape, *(factor.shape for factor in factors)) != x.shape:
        raise ValueError(
            f"{operator.name}'s weights must broadcast to the input's shape, {x.shape}."
        )
    return operator(context, x, target, *factors, **attributes)


def _paired_loss(
    operator: VectorOperator, reduction: str, *operands: ArrayLike | None, **attributes: object
) -> Array:
    reduction = choose("reduction", reduction, _REDUCTIONS)
    return dispatch(_paired, *operands, operator=operator, reduction=reduction, **attributes)


def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """MseLoss: `(input - target) ** 2` in float32. `reduction` is "mean", "sum" or "none".

    >>> ne.mse_loss([1.0, 2.0], [1.0, 4.0]).item()
    2.0
    """
    return _paired_loss(MSE, reduction, input, target)


def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Array:
    """SmoothL1Loss of `d = abs(input - target)`: `d * d / (2 * beta)` below `beta`, then linear.

    It computes in float32. `reduction` is `"mean"`, `"sum"` or `"none"`.

    >>> ne.smooth_l1_loss([0.5, 3.0], [0.0, 0.0], reduction="none").tolist()
    [0.125, 2.5]
    """
    beta = real(beta, "beta")
    if isinstance(beta, float) and beta < 0:
        raise ValueError(f"beta must not be negative, but is {beta}.")
    return _paired_loss(SMOOTH_L1, reduction, input, target, beta=beta)


def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """BinaryCrossEntropy of the probabilities `input` against `target`, times `weight`.

    Its float32 logarithms stop at -100, as PyTorch's do. `reduction` is `"mean"`, `"sum"` or
    `"none"`.

    >>> ne.binary_cross_entropy([1.0, 0.0], [1.0, 1.0], reduction="sum").item()
    100.0
    """
    return _paired_loss(BINARY, reduction, input, target, weight)


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """SigmoidCrossEntropyWithLogitsV2: the cross-entropy of `sigmoid(input)` against `target`.

    It computes in float32. `weight` multiplies each loss, and `pos_weight` the term of the positive
    class. `reduction` is `"mean"`, `"sum"` or `"none"`.

    >>> ne.binary_cross_entropy_with_logits([-200.0], [1.0]).item()
    200.0
    """
    return _paired_loss(WITH_LOGITS, reduction, input, target, weight, pos_weight)


def l2_loss(input: ArrayLike) -> Array:
    """L2Loss: half the sum of the squares of `input`, in float32 and rounded once.

    >>> ne.l2_loss([3.0, 4.0]).item()
    12.5
    """
    return dispatch(L2, input)


def classify(
    context: Context,
    x: Array,
    weight: Array | None,
    target: Array,
    *,
    logits: bool,
    ignored: int,
    **attributes: object,
) -> Array:
    """Implements `cross_entropy` if `logits` says that `x` holds logits, and else `nll_loss`."""
    class_axis = min(x.ndim - 1, 1)
    given, x = x.shape, jnp.moveaxis(x, class_axis, -1)
    check_shape(weight, x.shape[-1:], "The class weight")
    weight = jnp.ones(x.shape[-1], jnp.float32) if weight is None else weight
    if is_float(target):
        check_shape(target, given, "A target of probabilities")
        return SOFT_LABELS(context, x, weight, jnp.moveaxis(target, class_axis, -1), **attributes)

    check_shape(target, x.shape[:-1], "A target of class indices")
    fused = logits and has_kernel(CROSS_ENTROPY.name, context.settings.hardware)
    x = LOG_SOFTMAX(context, x, axis=-1) if logits and not fused else x
    operator = CROSS_ENTROPY if fused else NLL
    return operator(context, x, weight, target, ignored=ignored, **attributes)


def _checked_target(x: object, target: object, ignored: int, logits: bool) -> Any:
    """`target`, which must hold class indices unless `x` is `logits`: then it may hold floats."""
    axis = loss_steps.class_axis(np.ndim(typed(x)))
    classes = length_along(x, axis, "The input of a class loss")
    if logits and is_float(typed(target)):
        return target
    return indices(target, "target", classes, also=ignored)


def class_loss(
    x: object, target: object, weight: object, ignore_index: int, reduction: str, **attributes: Any
) -> Array:
    """Check the labels and options of `nll_loss` or `cross_entropy`, and dispatch `classify`."""
    ignored = integer(ignore_index, "ignore_index")
    target = _checked_target(x, target, ignored, attributes["logits"])
    reduction = choose("reduction", reduction, _REDUCTIONS)
    return dispatch(classify, x, weight, target, ignored=ignored, reduction=reduction, **attributes)


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """NLLLoss: minus the log-probabilities `input`, `[N, C, ...]`, at the class indices `target`.

    `weight` has a factor for each class, and labels equal to `ignore_index` do not count.
    `reduction` is `"mean"`, `"sum"` or `"none"`. A traced label out of range gives NaN. A device
    refuses a `weight` of another dtype than `input`'s.

    >>> ne.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [1, 0]).item()
    2.5
    """
    check_parameters("nll_loss", norms.CLASS_WEIGHTS, input, (weight,))
    return class_loss(input, target, weight, ignore_index, reduction, logits=False)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Cross-entropy of the logits `input`, `[N, C, ...]`, against `target`.

    In eager execution it is PyTorch's steps, as on a device: `log_softmax` in the dtype of `input`,
    even under autocast, and then `nll_loss`. In a graph it is CrossEntropyLoss where the chip has
    that, or with probabilities as `target`, SoftmaxCrossEntropyWithLogits.

    `weight`, `ignore_index` and `reduction` are `nll_loss`'s. `label_smoothing` is the share of the
    target that is spread evenly over all classes.

    >>> ne.cross_entropy([[0.0, -200.0]], [1]).item()
    200.0
    """
    smoothing = real(label_smoothing, "label_smoothing")
    if isinstance(smoothing, float) and not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if not eager_choice(norms.CROSS_ENTROPY_IN_STEPS, current_settings()):
        return class_loss(
            input, target, weight, ignore_index, reduction, logits=True, smoothing=smoothing
        )

    ignored = integer(ignore_index, "ignore_index")
    target = _checked_target(input, target, ignored, logits=True)
    reduction = choose("reduction", reduction, _REDUCTIONS)
    log_p = loss_steps.log_probabilities(input)
    if is_float(typed(target)):
        return loss_steps.against_probabilities(
            log_p, target, weight, reduction=reduction, smoothing=smoothing
        )
    nll = nll_loss(log_p, target, weight, ignore_index=ignored, reduction=reduction)
    if not smoothing:
        return nll
    return loss_steps.smoothed(
        nll, log_p, target, weight, ignored=ignored, reduction=reduction, smoothing=smoothing
    )
