"""Layer, RMS, group, instance, batch and local response normalisation."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube.windows import Window
from npu_emu.dispatch.arguments import (
    ArrayLike,
    Axes,
    Ints,
    Sizes,
    check_rank,
    check_shape,
    integer,
    ints,
    real,
)
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, as_kernel
from npu_emu.ops.vector import statistics
from npu_emu.ops.vector.eager_rules import check_parameters, choice
from npu_emu.ops.vector.statistics import moments, one_over_n, scaled_sum
from npu_emu.state.context import Context
from precision.adapter import norms
from precision.chips import Chip
from precision.formats import FLOAT32
from precision.policy import has_kernel
from precision.policy.lowering import Variant

_WITH_CHANNELS, _WITH_SPACE = range(2, 33), range(3, 33)  # Ranks of [N, C, ...] and [N, C, L, ...].


def _norm(*operands: Array, **attributes: Any) -> Array:
    return statistics.norm_and_statistics(*operands, **attributes)[0]


def _norm_gradient(
    dy: Array, y: Array, x: Array, weight: Array, bias: Array, *, axes: Axes, eps: float
) -> Arrays:
    unit, _, scale = statistics.standardised(x, axes, eps)
    return statistics.norm_gradients(dy, unit, scale, weight, axes)


def _rms_scale(x: Array, axes: Axes, eps: float) -> Array:
    return 1 / jnp.sqrt(jnp.sum(x * x, axes, keepdims=True) * one_over_n(x, axes) + eps)


def _rms(x: Array, weight: Array, *, axes: Axes, eps: float) -> Array:
    return x * _rms_scale(x, axes, eps) * weight


def _rms_gradient(
    dy: Array, y: Array, x: Array, weight: Array, *, axes: Axes, eps: float
) -> Arrays:
    scale = _rms_scale(x, axes, eps)
    unit, weighted = x * scale, dy * weight
    return scale * (weighted - unit * scaled_sum(weighted * unit, axes)), dy * unit


def _add_rms(a: Array, b: Array, weight: Array, *, axes: Axes, eps: float) -> tuple[Array, Array]:
    total = a + b
    normed = _rms(total, weight, axes=axes, eps=eps)
    return normed, jnp.broadcast_to(total, normed.shape)


def _infer(
    x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *, eps: float
) -> Array:
    return (x - mean) * (1 / jnp.sqrt(variance + eps)) * weight + bias


def _running(x: Array, old_mean: Array, old_var: Array, *, axes: Axes, momentum: float) -> Arrays:
    """Batch norm's new running mean and variance. The batch's variance is the unbiased one."""
    mean, _, variance = moments(x, axes)
    return statistics.moved_averages(x, (old_mean, old_var), (mean, variance), axes, momentum)


def _lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    window = Window((size,), (1,), (1,), ((size // 2, (size - 1) // 2),))
    energy = jnp.sum(window.gather(jnp.moveaxis(x * x, 1, -1), 0.0), -2)
    return x / (k + alpha / size * jnp.moveaxis(energy, -1, 1)) ** beta


def _norm_operator(name: str) -> VectorOperator:
    two_passes = as_kernel(functools.partial(_norm, refine=False))
    return VectorOperator(
        name,
        _norm,
        data=1,
        kernels={Variant.TWO_PASSES: two_passes},
        gradient=_norm_gradient,
        broadcasts=True,
    )


LAYER_NORM, GROUP_NORM, INSTANCE_NORM, BATCH_NORM, BATCH_NORM_V3 = map(
    _norm_operator, ("LayerNorm", "GroupNorm", "InstanceNorm", "BatchNorm", "BatchNormV3")
)
BN_INFER = VectorOperator("BNInfer", _infer, data=1, broadcasts=True)
BN_UPDATE = VectorOperator("BNTrainingUpdate", _running, data=1)
RMS_NORM = VectorOperator("RmsNorm", _rms, data=1, gradient=_rms_gradient, broadcasts=True)
RMS_NORM_WITH_SCALE = dataclasses.replace(
    RMS_NORM, formula=lambda x, weight, **how: (_rms(x, weight, **how), _rms_scale(x, **how))
)
ADD_RMS_NORM = VectorOperator("AddRmsNorm", _add_rms, data=2, broadcasts=True)
LRN = VectorOperator("LRN", _lrn)


def _affine(
    name: str, weight: Array | None, bias: Array | None, given: Sizes, shape: Sizes
) -> tuple[Array, Array]:
    """Check that weight and bias have the shape `given`, and reshape them to `shape`.

    Missing ones are 1 and -0, which change no bit.
    """
    check_shape(weight, given, f"{name}'s weight")
    check_shape(bias, given, f"{name}'s bias")
    return (
        jnp.float32(1) if weight is None else weight.reshape(shape),
        jnp.float32(-0.0) if bias is None else bias.reshape(shape),
    )


def _trailing_axes(name: str, x: Array, shape: Sizes) -> Axes:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name}: normalized_shape {shape} is not the end of the input's shape {x.shape}."
        )
    return tuple(range(-len(shape), 0))


def normalise_layer(
    context: Context, x: Array, *parameters: Array | None, shape: Sizes, eps: float, saves: bool
) -> Array | Arrays:
    """Implements `layer_norm`. If it `saves`, the float32 mean and 1/std follow the result."""
    weight, bias = parameters
    attributes = {"axes": _trailing_axes("layer_norm", x, shape), "eps": eps}
    operands = [x, *_affine("layer_norm", weight, bias, shape, shape)]
    if saves:
        types = [type_of(x), FLOAT32, FLOAT32]
        return statistics.SAVING_LAYER_NORM.apply(context, operands, attributes, types)
    return LAYER_NORM.apply(context, operands, attributes)


def layer_norm(
    input: ArrayLike,
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """LayerNorm: `(input - mean) / sqrt(variance + eps) * weight + bias`, in float32.

    Statistics are taken over the last axes, whose shape is `normalized_shape`, as is that of
    `weight` and `bias`. The result is rounded once. On 910B and A3, bfloat16 ties go away from
    zero. A device refuses a `weight` and `bias` unless both are float32 or both like `input`.

    >>> ne.layer_norm([1.0, 3.0], 2, eps=0).tolist()
    [-1.0, 1.0]
    """
    shape, eps = ints(normalized_shape, "normalized_shape"), real(eps, "eps")
    check_parameters("layer_norm", norms.LAYER_NORM_PARAMETERS, input, (weight, bias))
    return dispatch(normalise_layer, input, weight, bias, shape=shape, eps=eps, saves=False)


def _rms_norm(context: Context, *operands: Array, shape: Sizes, eps: float) -> Array | Arrays:
    *terms, weight = operands
    operator = RMS_NORM if len(terms) == 1 else ADD_RMS_NORM
    check_shape(terms[-1], terms[0].shape, f"{operator.name}'s residual")
    axes = _trailing_axes(operator.name, terms[0], shape)
    weight, _ = _affine(operator.name, weight, None, shape, shape)
    return operator(context, *terms, weight, axes=axes, eps=eps)


def rms_norm(
    input: ArrayLike, normalized_shape: Ints, weight: ArrayLike | None = None, eps: float = 1e-6
) -> Array:
    """RmsNorm: `input / sqrt(mean(input ** 2) + eps) * weight` in float32, rounded once.

    The mean is over the last axes, of shape `normalized_shape`. The default `eps` is the vendor's.
    This is `npu_rms_norm`'s operator: on a device, PyTorch's `rms_norm` runs as separate steps.

    >>> ne.rms_norm([2.0, -2.0], 2, eps=0).tolist()
    [1.0, -1.0]
    """
    shape = ints(normalized_shape, "normalized_shape")
    return dispatch(_rms_norm, input, weight, shape=shape, eps=real(eps, "eps"))


def add_rms_norm(
    input: ArrayLike,
    residual: ArrayLike,
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    eps: float = 1e-6,
) -> tuple[Array, Array]:
    """AddRmsNorm: `rms_norm(input + residual, normalized_shape, weight, eps)`, and that sum.

    >>> [part.tolist() for part in ne.add_rms_norm([1.0, 1.0], [1.0, -3.0], 2, eps=0)]
    [[1.0, -1.0], [2.0, -2.0]]
    """
    shape = ints(normalized_shape, "normalized_shape")
    return dispatch(_rms_norm, input, residual, weight, shape=shape, eps=real(eps, "eps"))


def _in_groups(
    name: str, x: Array, weight: Array | None, bias: Array | None, groups: int
) -> Arrays:
    """The operands of the operator `name`, shaped to `[N, groups, channels of a group, rest]`."""
    channels = x.shape[1]
    if groups < 1 or channels % groups:
        raise ValueError(f"{name} cannot divide {channels} channels into {groups} groups.")
    shape = (groups, channels // groups)
    grouped = x.reshape(len(x), *shape, math.prod(x.shape[2:]))
    return grouped, *_affine(name, weight, bias, (channels,), (*shape, 1))


def group_norm_and_statistics(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float
) -> Arrays:
    """GroupNorm's result, and each group's mean and 1/std, `[N, groups]`, in the dtype of `x`."""
    operands = _in_groups(GROUP_NORM.name, x, weight, bias, groups)
    y, *saved = statistics.SAVING_GROUP_NORM(context, *operands, axes=(-2, -1), eps=eps)
    return y.reshape(x.shape), *(part.reshape(len(x), groups) for part in saved)


def normalise_groups(
    context: Context, *operands: Any, groups: int, eps: float, narrows_statistics: bool
) -> Array:
    """Implements `group_norm`. With `narrows_statistics`, backward reads them in `x`'s dtype."""
    context, (x, weight, bias) = autocast(context, GROUP_NORM.name, *operands)
    check_rank(x, _WITH_CHANNELS, GROUP_NORM.name, "[N, C, ...]")
    if narrows_statistics and type_of(x) != FLOAT32:
        return group_norm_and_statistics(context, x, weight, bias, groups=groups, eps=eps)[0]
    grouped = _in_groups(GROUP_NORM.name, x, weight, bias, groups)
    return GROUP_NORM(context, *grouped, axes=(-2, -1), eps=eps).reshape(x.shape)


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """GroupNorm: standardise each of `num_groups` groups of channels of `input`, `[N, C, ...]`.

    `weight` and `bias` are `[C]`, and `eps` is added to the variance. It computes in float32.
    A device refuses a `weight` or `bias` of another dtype than `input`'s. In eager execution, the
    gradient uses a mean and a standard deviation that were saved in that dtype too.

    >>> ne.group_norm([[1.0, 3.0, 0.0, 8.0]], 2, eps=0).tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """
    groups, eps = integer(num_groups, "num_groups"), real(eps, "eps")
    check_parameters("group_norm", norms.GROUP_NORM_PARAMETERS, input, (weight, bias))
    narrows = choice(norms.GROUP_NORM_SAVES_INPUT_DTYPE)
    return dispatch(
        normalise_groups, input, weight, bias, groups=groups, eps=eps, narrows_statistics=narrows
    )


def _instance_norm(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    check_rank(x, _WITH_SPACE, INSTANCE_NORM.name, "[N, C, ...]")
    grouped = _in_groups(INSTANCE_NORM.name, x, weight, bias, x.shape[1])
    return INSTANCE_NORM(context, *grouped, axes=(-2, -1), eps=eps).reshape(x.shape)


def instance_norm(
    input: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """InstanceNorm: standardise each channel of each sample of `input`, `[N, C, L, ...]`.

    `weight` and `bias` are `[C]`, and `eps` is added to the variance. It computes in float32.

    >>> ne.instance_norm([[[1.0, 3.0]]], eps=0).tolist()
    [[[-1.0, 1.0]]]
    """
    return dispatch(_instance_norm, input, weight, bias, eps=real(eps, "eps"))


def training_batch_norm(chip: Chip) -> VectorOperator:
    """The operator for batch norm in training: BatchNormV3 if `chip` has it, or else BatchNorm."""
    return BATCH_NORM_V3 if has_kernel(BATCH_NORM_V3.name, chip) else BATCH_NORM


def _batch_norm(
    context: Context,
    x: Array,
    *parameters: Any,
    training: bool,
    momentum: float,
    eps: float,
    return_stats: bool,
    one_kernel_channels: int | None,
) -> Array | Arrays:
    mean, variance, weight, bias = parameters
    check_rank(x, _WITH_CHANNELS, "batch_norm", "[N, C, ...]")
    channels, shape = x.shape[1:2], (x.shape[1],) + (1,) * (x.ndim - 2)
    affine = _affine("batch_norm", weight, bias, channels, shape)
    if (mean is None or variance is None) and (return_stats or not training):
        raise ValueError("batch_norm needs running_mean and running_var, unless it only trains.")
    check_shape(mean, channels, "batch_norm's running_mean")
    check_shape(variance, channels, "batch_norm's running_var")

    if not training:
        y = BN_INFER(context, x, *affine, mean.reshape(shape), variance.reshape(shape), eps=eps)
        return (y, mean, variance) if return_stats else y

    axes = (-x.ndim, *range(2 - x.ndim, 0))
    if one_over_n(x, axes) == 1:
        raise ValueError(
            f"batch_norm needs more than one value per channel to train, but has {x.shape}."
        )
    if one_kernel_channels is None or x.shape[1] < one_kernel_channels:
        running = (mean, variance) if return_stats else ()
        return statistics.batch_norm_by_sums(
            context, x, affine, running, axes=axes, momentum=momentum, eps=eps
        )
    operator = training_batch_norm(context.settings.hardware)
    y = operator(context, x, *affine, axes=axes, eps=eps)
    if not return_stats:
        return y
    types = [type_of(mean), type_of(variance)]
    attributes = {"axes": axes, "momentum": momentum}
    return y, *BN_UPDATE.apply(context, [x, mean, variance], attributes, types)


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
) -> Any:
    """Standardise each channel of `input`, `[N, C, ...]`, in float32, and round once.

    Inference is BNInfer. Training is BatchNormV3 where the chip has it: on 910B and A3, its
    bfloat16 ties go away from zero. Eager training on 910A and 310P, and below 64 channels on 910B
    and A3, instead takes the variance from sums of squares, which cancel if the mean is large.

    Args:
        input: The batch.
        running_mean, running_var: `[C]` each. Training without `return_stats` takes None.
        weight, bias: The scale and shift of each channel.
        training: Use the batch's own statistics, not the running ones.
        momentum: The weight of the batch's statistics in the new running ones.
        eps: Added to the variance.
        return_stats: Return `(output, running_mean, running_var)`, since nothing changes in place.

    >>> ne.batch_norm([[1.0], [3.0]], None, None, training=True, eps=0).tolist()
    [[-1.0], [1.0]]
    """
    return dispatch(
        _batch_norm,
        *(input, running_mean, running_var, weight, bias),
        training=bool(training),
        momentum=real(momentum, "momentum"),
        eps=real(eps, "eps"),
        return_stats=bool(return_stats),
        one_kernel_channels=choice(norms.ONE_KERNEL_CHANNELS),
    )


def _local_response_norm(context: Context, x: Array, **attributes: object) -> Array:
    check_rank(x, _WITH_SPACE, "LRN", "[N, C, L, ...]")
    return LRN(context, x, **attributes)


def local_response_norm(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """LRN: `input / (k + alpha * mean(input ** 2)) ** beta` in float32, as PyTorch defines it.

    `input` is `[N, C, L, ...]`, and the mean is over `size` neighbouring channels.

    >>> ne.local_response_norm([[[1.0]]], 1, alpha=3, beta=0.5).tolist()
    [[[0.5]]]
    """
    (size,) = ints(size, "size", 1, least=1)
    alpha, beta, k = real(alpha, "alpha"), real(beta, "beta"), real(k, "k")
    return dispatch(_local_response_norm, input, size=size, alpha=alpha, beta=beta, k=k)
