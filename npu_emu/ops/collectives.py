"""The arithmetic of collectives: reducing what several ranks hold for one slice of a tensor."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.dispatch.call import type_of
from npu_emu.dispatch.dispatcher import pointwise
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, as_kernel
from npu_emu.state.context import Context
from precision.collectives import Tree, combine, slices, tree_for, turn_of
from precision.modes import Collective, Reduction
from precision.policy.collective_choice import CollectiveCall
from precision.policy.collectives import order_of

_FUNCTIONS = {"sum": jnp.add, "prod": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _reduced(*parts: Array, reduction: Reduction, tree: Tree) -> Array:
    return combine(parts, _FUNCTIONS[reduction], tree)


def _in_any_order(*parts: Array, reduction: Reduction) -> Array:
    """A reduction along an axis, whose order a rounding band chooses anew in each sample."""
    return getattr(jnp, reduction)(jnp.stack(jnp.broadcast_arrays(*parts)), axis=0)


def _kernel(runner: FormulaRunner, *parts: Array, reduction: Reduction, tree: Tree) -> Array:
    if runner.machine.variation:
        return as_kernel(_in_any_order)(runner, *parts, reduction=reduction)
    return as_kernel(_reduced)(runner, *parts, reduction=reduction, tree=tree)


def _sum_backward(
    context: Context, dy: Array, y: Array, *parts: Array, **_: object
) -> list[Callable[[], Array]]:
    return [lambda: dy] * len(parts)


@functools.cache
def _operator(collective: Collective, reduction: Reduction, ranks: int) -> VectorOperator:
    plain = VectorOperator(
        collective, _reduced, kernels={None: _kernel}, broadcasts=True, pointwise=True
    )
    if reduction != "sum":
        return plain
    return dataclasses.replace(plain, backward=_sum_backward, linear_in=(set(range(ranks)),))


@pointwise
def reduce_parts(
    context: Context, *parts: Array, collective: Collective, reduction: Reduction, owner: int
) -> Array:
    """Reduce `parts`, each rank's values for the slice that the rank at position `owner` owns.

    The parts have one shape and one dtype, to which every step is rounded. A lone part is returned
    as it is, since nothing is added to it.
    """
    if len({(x.shape, x.dtype) for x in parts}) != 1:
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in parts)
        raise ValueError(f"{collective} needs one dtype and shape on every rank, not {found}.")
    if len(parts) == 1:
        return parts[0]
    ranks, dtype = len(parts), type_of(parts[0])
    tree = tree_for(context.settings, collective, ranks, owner, dtype, reduction)
    operator = _operator(collective, reduction, ranks)
    attributes = {"reduction": reduction, "tree": tree}
    return operator.apply(context, parts, attributes, ranks=ranks, reduction=reduction)


def sum_of_ranks(context: Context, tensors: Array, collective: Collective, axis: int) -> Array:
    """The sum of every rank's whole tensor, as one operator.

    `tensors[i]` is the tensor of rank `i`, whose `axis` is cut into the slices that ranks own.
    """
    ranks = len(tensors)
    order = order_of(context.settings, CollectiveCall(collective, ranks, type_of(tensors))).order
    turns = [turn_of(order, owner) for owner in range(ranks)]
    if any(turns):
        lengths = [x.stop - x.start for x in slices(tensors.shape[axis + 1], ranks)]
        cuts = lax.split(tensors, lengths, axis + 1)
        tensors = lax.concatenate(list(map(_turned, cuts, turns)), axis + 1)
    parts = jnp.unstack(tensors)
    return reduce_parts(context, *parts, collective=collective, reduction="sum", owner=0)


def _turned(x: Array, turn: int) -> Array:
    """`x` with its first `turn` rows last. `jnp.roll` would leave additions in the gradient."""
    return lax.concatenate(lax.split(x, [turn, len(x) - turn])[::-1], 0)
