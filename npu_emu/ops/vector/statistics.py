"""Means and variances, and the kernels that store them in memory or read them back."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.dispatch.arguments import Axes, Flags
from npu_emu.dispatch.call import Arrays, Call, Partials, scattered, selected, type_of
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, as_kernel, unbroadcast
from npu_emu.ops.vector.reductions import REDUCE_MEAN
from npu_emu.state.context import Context
from precision.formats import FLOAT32
from precision.policy.lowering import Variant

Pair = tuple[Array, Array]


def one_over_n(x: Array, axes: Axes) -> float:
    """The reciprocal of how many elements `x` has along `axes`, or 1 if it has none."""
    return 1 / max(math.prod(x.shape[axis] for axis in axes), 1)


def scaled_sum(x: Array, axes: Axes) -> Array:
    """The mean over `axes`, which are kept. Each term is scaled first, so no sum overflows."""
    return jnp.sum(x * one_over_n(x, axes), axes, keepdims=True)


def moments(x: Array, axes: Axes, refine: bool = True) -> tuple[Array, Array, Array]:
    """The mean of `x` over `axes`, `x` minus that mean, and the variance."""
    mean = scaled_sum(x, axes)
    if refine:  # Take out the first mean's rounding error, as Welford's method would.
        mean = mean + scaled_sum(x - mean, axes)
    centred = x - mean
    return mean, centred, scaled_sum(centred * centred, axes)


def standardised(x: Array, axes: Axes, eps: float, refine: bool = True) -> Arrays:
    """`x` standardised over `axes`, its mean, and one over its standard deviation."""
    mean, centred, variance = moments(x, axes, refine)
    scale = 1 / jnp.sqrt(variance + eps)
    return centred * scale, mean, scale


def norm_and_statistics(
    x: Array, weight: Array, bias: Array, *, axes: Axes, eps: float, refine: bool = True
) -> Arrays:
    """`standardised`, with its first result multiplied by `weight`, and `bias` added."""
    unit, mean, scale = standardised(x, axes, eps, refine)
    return unit * weight + bias, mean, scale


def norm_gradients(dy: Array, unit: Array, scale: Array, weight: Array, axes: Axes) -> Arrays:
    """A norm's gradients by input, weight and bias, the last two not yet summed.

    `unit` is the input standardised over `axes`, and `scale` is one over its standard deviation.
    """
    weighted = dy * weight
    dx = scale * (weighted - scaled_sum(weighted, axes) - unit * scaled_sum(weighted * unit, axes))
    return dx, dy * unit, dy


def moved_averages(x: Array, old: Pair, new: Pair, axes: Axes, momentum: float) -> Arrays:
    """Batch norm's next running mean and variance, from the `old` ones and the batch `x`'s `new`.

    The batch's variance is given biased, and is made unbiased here.
    """
    batch = (new[0], new[1] * (1 / (1 - one_over_n(x, axes))))
    pairs = zip(old, batch, strict=True)
    return [kept * (1 - momentum) + seen.reshape(kept.shape) * momentum for kept, seen in pairs]


def _spread(x: Array, mean: Array, *, degrees: float, root: bool) -> Array:
    centred = x - mean[..., None]
    variance = jnp.sum(centred * centred, -1) / degrees
    return jnp.sqrt(variance) if root else variance


def _spread_and_mean(x: Array, *, degrees: float, root: bool, with_mean: bool) -> Arrays:
    mean = jnp.sum(x, -1) / x.shape[-1]
    return [_spread(x, mean, degrees=degrees, root=root), mean][: 1 + with_mean]


STD_WITH_MEAN = VectorOperator("ReduceStdWithMean", _spread, data=1)
REDUCE_VAR = VectorOperator("ReduceVar", _spread_and_mean)


def row_variances(
    context: Context, x: Array, *, stores_mean: bool, degrees: float, root: bool, with_mean: bool
) -> Arrays:
    """Each row's variance, or if `root` its standard deviation, and if `with_mean` its mean too.

    The sum of squares is divided by `degrees`. With `stores_mean`, the mean is an operator of its
    own, and so is rounded to the dtype of `x` before it is subtracted.
    """
    if not stores_mean:
        results = REDUCE_VAR(context, x, degrees=degrees, root=root, with_mean=with_mean)
        return jax.tree.leaves(results)
    mean = REDUCE_MEAN(context, x, axes=(-1,))
    return [STD_WITH_MEAN(context, x, mean, degrees=degrees, root=root), mean][: 1 + with_mean]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_statistics(axes: Axes, x: Array, mean: Array, scale: Array) -> Pair:
    """The saved `mean` and `scale`, with the derivatives of the mean and 1/std of `x`."""
    return mean, scale


@_as_statistics.defjvp
def _statistics_jvp(axes: Axes, operands: Arrays, tangents: Arrays) -> tuple[Pair, Pair]:
    x, dx = operands[0], tangents[0]
    mean, scale = _as_statistics(axes, *operands)
    d_mean = scaled_sum(dx, axes)
    d_scale = -scale * scale * scaled_sum((x - mean) * scale * (dx - d_mean), axes)
    return (mean, scale), (d_mean, d_scale)


def _standardised_by(x: Array, mean: Array, scale: Array, axes: Axes) -> Pair:
    mean, scale = _as_statistics(axes, x, mean, scale)
    return (x - mean) * scale, scale


def _group_norm_gradients(
    dy: Array, x: Array, weight: Array, bias: Array, *saved: Array, axes: Axes, wanted: Flags
) -> Arrays:
    mean, scale = saved
    parts = norm_gradients(dy, *_standardised_by(x, mean, scale, axes), weight, axes)
    pairs = selected(list(zip(parts, (x, weight, bias), strict=True)), wanted)
    return [unbroadcast(part, operand.shape) for part, operand in pairs]


GROUP_NORM_GRAD = VectorOperator("GroupNormGrad", _group_norm_gradients, data=2)


class _SavingGroupNorm(VectorOperator):
    """GroupNorm whose backward kernel reads the mean and 1/std that follow its result."""

    def pullback(
        self, call: Call, operands: Arrays, results: Arrays, cotangents: Arrays, wanted: Flags
    ) -> Partials:
        tensors, own = call.tensors(operands), tuple(call.tensors(wanted))
        gradients = GROUP_NORM_GRAD.apply(
            call.context,
            [cotangents[0], *tensors, *map(lax.stop_gradient, results[1:])],
            {"axes": call.options["axes"], "wanted": own},
            [type_of(x) for x in selected(tensors, own)],
            derivative=True,
        )
        return scattered(jax.tree.leaves(gradients), wanted)


SAVING_GROUP_NORM = _SavingGroupNorm("GroupNorm", norm_and_statistics, data=1)
SAVING_LAYER_NORM = VectorOperator(
    "LayerNorm",
    norm_and_statistics,
    data=1,
    kernels={Variant.TWO_PASSES: as_kernel(functools.partial(norm_and_statistics, refine=False))},
)


def _sums(x: Array, *, axes: Axes) -> Pair:
    return jnp.sum(x, axes, keepdims=True), jnp.sum(x * x, axes, keepdims=True)


def _moments_of_sums(x: Array, sums: Array, squares: Array, axes: Axes) -> Pair:
    mean = sums * one_over_n(x, axes)
    return mean, squares * one_over_n(x, axes) - mean * mean


def _standardised_by_sums(x: Array, sums: Array, squares: Array, axes: Axes, eps: float) -> Pair:
    mean, variance = _moments_of_sums(x, sums, squares, axes)
    return _standardised_by(x, mean, 1 / jnp.sqrt(variance + eps), axes)


def _norm_by_sums(
    x: Array, weight: Array, bias: Array, sums: Array, squares: Array, *, axes: Axes, eps: float
) -> Array:
    return _standardised_by_sums(x, sums, squares, axes, eps)[0] * weight + bias


def _norm_by_sums_gradient(dy: Array, y: Array, *operands: Array, axes: Axes, eps: float) -> Arrays:
    x, weight, _, sums, squares = operands
    parts = norm_gradients(dy, *_standardised_by_sums(x, sums, squares, axes, eps), weight, axes)
    return *parts, jnp.zeros_like(sums), jnp.zeros_like(squares)


def _running_by_sums(x: Array, *statistics: Array, axes: Axes, momentum: float) -> Arrays:
    mean, variance, sums, squares = statistics
    batch = _moments_of_sums(x, sums, squares, axes)
    return moved_averages(x, (mean, variance), batch, axes, momentum)


BN_REDUCE = VectorOperator("BNTrainingReduce", _sums, broadcasts=True)
BN_BY_SUMS = VectorOperator(
    "BNTrainingUpdate", _norm_by_sums, data=1, gradient=_norm_by_sums_gradient, broadcasts=True
)
BN_RUNNING_BY_SUMS = VectorOperator("BNTrainingUpdate", _running_by_sums, data=1)


def batch_norm_by_sums(
    context: Context,
    x: Array,
    affine: Pair,
    running: Arrays,
    *,
    axes: Axes,
    momentum: float,
    eps: float,
) -> Array | Arrays:
    """Batch norm in training, from the sums and sums of squares of `x` over `axes`.

    `affine` is the weight and bias. If `running` holds a mean and a variance, their next values
    follow the result.
    """
    sums = BN_REDUCE.apply(context, [x], {"axes": axes}, [FLOAT32])
    # The one backward kernel also gives the part of the gradient that passes through the sums.
    y = BN_BY_SUMS(context, x, *affine, *map(lax.stop_gradient, sums), axes=axes, eps=eps)
    if not running:
        return y
    attributes, types = {"axes": axes, "momentum": momentum}, list(map(type_of, running))
    return y, *BN_RUNNING_BY_SUMS.apply(context, [x, *running, *sums], attributes, types)
