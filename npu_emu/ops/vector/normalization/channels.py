"""Group, instance and local response normalisation, of `[N, C, ...]`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube.windows import Window
from npu_emu.dispatch.arguments import (
    ArrayLike,
    Axes,
    Flags,
    check_rank,
    integer,
    ints,
    real,
)
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, Call, Partials, scattered, selected, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, unbroadcast
from npu_emu.dispatch.refusals import check_parameters
from npu_emu.ops.vector.normalization.shared import (
    WITH_CHANNELS,
    WITH_SPACE,
    affine_operands,
    norm_and_statistics,
    norm_gradients,
    norm_operator,
)
from npu_emu.ops.vector.statistics import standardised_by
from npu_emu.state.context import Context
from precision.adapter import norms
from precision.formats import FLOAT32
from precision.policy.kernel_choice import eager_choice


def _group_norm_gradients(
    dy: Array, x: Array, weight: Array, bias: Array, *saved: Array, axes: Axes, wanted: Flags
) -> Arrays:
    mean, scale = saved
    parts = norm_gradients(dy, *standardised_by(x, mean, scale, axes), weight, axes)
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


def _lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    window = Window((size,), (1,), (1,), ((size // 2, (size - 1) // 2),))
    energy = jnp.sum(window.gather(jnp.moveaxis(x * x, 1, -1), 0.0), -2)
    return x / (k + alpha / size * jnp.moveaxis(energy, -1, 1)) ** beta


GROUP_NORM, INSTANCE_NORM = map(norm_operator, ("GroupNorm", "InstanceNorm"))
SAVING_GROUP_NORM = _SavingGroupNorm("GroupNorm", norm_and_statistics, data=1)
LRN = VectorOperator("LRN", _lrn)


def _in_groups(
    name: str, x: Array, weight: Array | None, bias: Array | None, groups: int
) -> Arrays:
    """The operands of the operator `name`, shaped to `[N, groups, channels of a group, rest]`."""
    channels = x.shape[1]
    if groups < 1 or channels % groups:
        raise ValueError(f"{name} cannot divide {channels} channels into {groups} groups.")
    shape = (groups, channels // groups)
    grouped = x.reshape(len(x), *shape, math.prod(x.shape[2:]))
    return grouped, *affine_operands(name, weight, bias, (channels,), (*shape, 1))


def group_norm_and_statistics(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float
) -> Arrays:
    """GroupNorm's result, and each group's mean and 1/std, `[N, groups]`, in the dtype of `x`."""
    operands = _in_groups(GROUP_NORM.name, x, weight, bias, groups)
    y, *saved = SAVING_GROUP_NORM(context, *operands, axes=(-2, -1), eps=eps)
    return y.reshape(x.shape), *(part.reshape(len(x), groups) for part in saved)


def normalise_groups(context: Context, *operands: Any, groups: int, eps: float) -> Array:
    """Implements `group_norm`."""
    context, (x, weight, bias) = autocast(context, GROUP_NORM.name, *operands)
    check_rank(x, WITH_CHANNELS, GROUP_NORM.name, "[N, C, ...]")
    if type_of(x) != FLOAT32 and eager_choice(norms.GROUP_NORM_SAVES_INPUT_DTYPE, context.settings):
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
    return dispatch(normalise_groups, input, weight, bias, groups=groups, eps=eps)


def _instance_norm(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    check_rank(x, WITH_SPACE, INSTANCE_NORM.name, "[N, C, ...]")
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


def _local_response_norm(context: Context, x: Array, **attributes: object) -> Array:
    check_rank(x, WITH_SPACE, "LRN", "[N, C, L, ...]")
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
