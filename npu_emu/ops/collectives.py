"""The arithmetic of collectives: reducing what several ranks hold for one slice of a tensor."""

import jax.numpy as jnp
from jax import Array

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.dispatch.call import type_of
from npu_emu.dispatch.dispatcher import pointwise
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, as_kernel
from npu_emu.state.context import Context
from precision.collectives import Tree, combine, tree_of
from precision.modes import COLLECTIVES, Collective, Reduction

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


_OPERATORS = {
    name: VectorOperator(name, _reduced, kernels={None: _kernel}, broadcasts=True, pointwise=True)
    for name in COLLECTIVES
}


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
    traits = {"ranks": len(parts), "reduction": reduction}
    order = context.lower(collective, type_of(parts[0]), **traits).rank_order
    assert order
    attributes = {"reduction": reduction, "tree": tree_of(order, collective, len(parts), owner)}
    return _OPERATORS[collective].apply(context, parts, attributes, None, **traits)
