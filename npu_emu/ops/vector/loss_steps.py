"""The separate operators by which PyTorch defines cross-entropy, other than `nll_loss`."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.arguments import ArrayLike, check_shape, typed
from npu_emu.dispatch.call import scalar, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.dispatch.operator_kinds.vector_operator import REDUCE_SUM
from npu_emu.ops.vector.activations import log_softmax
from npu_emu.ops.vector.arithmetic import DIV, MUL, NEG, add, div, mul
from npu_emu.ops.vector.indexing import SELECT
from npu_emu.state.context import Context
from npu_emu.state.store import current_context, scoped


def class_axis(rank: int) -> int:
    """The axis of classes in scores of `rank` axes: 1, or 0 for a sample without a batch."""
    return 0 if rank < 2 else 1


def log_probabilities(logits: ArrayLike) -> Array:
    """`log_softmax` over the classes, in the logits' dtype even under autocast."""
    axis = class_axis(np.ndim(typed(logits)))
    if not current_context().run.autocast_enabled:
        return log_softmax(logits, axis)
    with scoped({"autocast_enabled": False}):
        return log_softmax(logits, axis)


def _weighted(context: Context, x: Array, weight: Array | None) -> Array:
    axis = class_axis(x.ndim)
    check_shape(weight, (x.shape[axis],), "The class weight")
    if weight is None:
        return x
    return MUL(context, x, weight.reshape(-1, *[1] * (x.ndim - 1 - axis)))


def _total(context: Context, x: Array) -> Array:
    return REDUCE_SUM(context, x.ravel(), axes=(-1,))


def _minus_class_sum(context: Context, x: Array) -> Array:
    return NEG(context, REDUCE_SUM(context, x, axes=(class_axis(x.ndim) - x.ndim,)))


def _uniform_loss(
    context: Context,
    log_p: Array,
    weight: Array | None,
    labels: Array,
    *,
    ignored: int,
    is_summed: bool,
) -> Array:
    """The loss against a target of 1 for every class, on the samples whose label counts."""
    losses = _minus_class_sum(context, _weighted(context, log_p, weight))
    losses = SELECT(context, losses, scalar(0), labels != ignored)
    return _total(context, losses) if is_summed else losses


def _per_label(
    context: Context, total: Array, weight: Array | None, labels: Array, *, ignored: int
) -> Array:
    """`total` over the number of labels that count, or over the sum of their weights."""
    counted = labels != ignored
    if weight is None:
        return DIV(context, total, convert(context, counted.sum(dtype=jnp.int32), type_of(total)))
    count = _total(context, jnp.where(counted, weight.at[labels].get(mode="clip"), 0))
    is_untyped = weight.weak_type
    return DIV(context, total, convert(context, count, type_of(total)) if is_untyped else count)


def smoothed(
    nll: Array,
    log_p: Array,
    labels: ArrayLike,
    weight: ArrayLike | None,
    *,
    ignored: int,
    reduction: str,
    smoothing: float,
) -> Array:
    """Mix `nll`, the `nll_loss` of `log_p`, with a share `smoothing` of a uniform target's loss."""
    is_summed = reduction != "none"
    uniform = dispatch(_uniform_loss, log_p, weight, labels, ignored=ignored, is_summed=is_summed)
    if reduction == "mean":
        uniform = dispatch(_per_label, uniform, weight, labels, ignored=ignored)
    classes = log_p.shape[class_axis(log_p.ndim)]
    return add(mul(nll, 1 - smoothing), mul(uniform, smoothing / classes))


def _soft_loss(
    context: Context, log_p: Array, target: Array, weight: Array | None, *, is_summed: bool
) -> Array:
    check_shape(target, log_p.shape, "A target of probabilities")
    terms = _weighted(context, MUL(context, log_p, target), weight)
    return NEG(context, _total(context, terms)) if is_summed else _minus_class_sum(context, terms)


def against_probabilities(
    log_p: Array, target: ArrayLike, weight: ArrayLike | None, *, reduction: str, smoothing: float
) -> Array:
    """The cross-entropy of the log-probabilities `log_p` against the probabilities `target`."""
    classes = log_p.shape[class_axis(log_p.ndim)]
    if smoothing:
        target = add(mul(target, 1 - smoothing), smoothing / classes)
    loss = dispatch(_soft_loss, log_p, target, weight, is_summed=reduction != "none")
    return div(loss, math.prod(log_p.shape) // classes) if reduction == "mean" else loss
