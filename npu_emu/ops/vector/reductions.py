"""Reductions, scans and sorting."""

import math

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.core.vector import reductions
from npu_emu.dispatch.arguments import ArrayLike, Axes, Ints, axes_of, integer, ints
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import REDUCE_SUM, VectorOperator, as_kernel
from npu_emu.state.context import Context
from precision.adapter.norms import FLOAT32_TOP_K
from precision.policy.kernel_choice import eager_choice
from precision.policy.lowering import Variant


def _count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean_by_reciprocal(x: Array, *, axes: Axes) -> Array:
    return jnp.sum(x, axes) * (1 / _count(x, axes) if x.size else math.nan)


def _to_extremes(dy: Array, y: Array, x: Array, *, axes: Axes) -> tuple[Array]:
    """The gradient of a maximum or minimum: the elements that reach it share `dy` equally."""
    wins = (x == jnp.expand_dims(y, axes)) | jnp.isnan(x)
    count = jnp.maximum(jnp.sum(wins, axes, keepdims=True), 1).astype(x.dtype)
    return (jnp.where(wins, jnp.expand_dims(dy, axes) / count, 0.0),)


def _cumsum_as_tree(runner: FormulaRunner, x: Array, *, axis: int) -> Array:
    return reductions.tree_scan(runner.machine, runner.format, x, axis)


def _cumsum_on_cube(runner: FormulaRunner, x: Array, *, axis: int) -> Array:
    return runner.run(lambda x: x @ jnp.triu(jnp.ones((x.shape[-1],) * 2, bool)).astype(x.dtype), x)


def _sorted(x: Array, *, axis: int, descending: bool, count: int) -> tuple[Array, Array]:
    order = jnp.argsort(lax.stop_gradient(x), axis, descending=descending).astype(jnp.int32)
    order = lax.slice_in_dim(order, 0, count, axis=x.ndim + axis)
    return jnp.take_along_axis(x, order, axis), order


REDUCE_MEAN = VectorOperator(
    "ReduceMean",
    lambda x, *, axes: jnp.sum(x, axes) / _count(x, axes),
    kernels={Variant.TIMES_RECIPROCAL: as_kernel(_mean_by_reciprocal)},
    linear_in=({0},),
)
REDUCE_PROD = VectorOperator("ReduceProd", lambda x, *, axes: jnp.prod(x, axes))
REDUCE_MAX = VectorOperator("ReduceMax", lambda x, *, axes: jnp.max(x, axes), gradient=_to_extremes)
REDUCE_MIN = VectorOperator("ReduceMin", lambda x, *, axes: jnp.min(x, axes), gradient=_to_extremes)
CUMSUM = VectorOperator(
    "Cumsum",
    lambda x, *, axis: jnp.cumsum(x, axis),
    kernels={Variant.TREE_SCAN: _cumsum_as_tree, Variant.CUBE_SCAN: _cumsum_on_cube},
    linear_in=({0},),
)
SORT = VectorOperator("Sort", _sorted, moves_data=True)
TOP_K = VectorOperator("TopK", _sorted, moves_data=True)
TOP_K_IN_FLOAT32 = VectorOperator("TopKAiCpu", _sorted, moves_data=True)


def _reduce(
    context: Context, x: Array, *, operator: VectorOperator, axis: Axes | None, keepdims: bool
) -> Array:
    axes = axes_of(x, axis, operator.name)
    if operator in (REDUCE_MAX, REDUCE_MIN) and _count(x, axes) == 0:
        raise ValueError(f"{operator.name} needs at least one element, but the shape is {x.shape}.")
    result = operator(context, x, axes=axes)
    return jnp.expand_dims(result, axes) if keepdims else result


def _reduction(operator: VectorOperator, x: ArrayLike, axis: Ints | None, keepdims: bool) -> Array:
    axes = None if axis is None else ints(axis, "axis")
    return dispatch(_reduce, x, operator=operator, axis=axes, keepdims=bool(keepdims))


def prefix_sums(context: Context, x: Array, *, axis: int) -> Array:
    """Run the Cumsum operator, giving it (rows, length), by which the chip picks its sum order."""
    (axis,) = axes_of(x, axis, "Cumsum")
    sizes = (math.prod(x.shape[:-1]), x.shape[-1]) if axis == -1 else None
    return CUMSUM.apply(context, [x], {"axis": axis}, sizes=sizes)


def cumsum(input: ArrayLike, axis: int = -1) -> Array:
    """Cumsum: the prefix sums of `input` along `axis` in float32, each rounded once to its dtype.

    They are added in sequence; as a tree on 950; and on the Cube of 910B and A3 for large inputs.

    >>> ne.cumsum(np.float16([2048, 1, 1])).tolist()
    [2048.0, 2048.0, 2050.0]
    """
    return dispatch(prefix_sums, input, axis=integer(axis, "axis"))


def _order(
    context: Context, x: Array, *, k: int | None, axis: int, descending: bool
) -> tuple[Array, Array]:
    operator = SORT if k is None else TOP_K
    (axis,) = axes_of(x, axis, operator.name)
    if k is not None and not 0 <= k <= x.shape[axis]:
        raise ValueError(f"TopK cannot take {k} of {x.shape[axis]} values.")
    count = x.shape[axis] if k is None else k
    limits = None if k is None else eager_choice(FLOAT32_TOP_K, context.settings)
    if limits and x.dtype == jnp.float32 and limits.cover(count, x.size):
        operator = TOP_K_IN_FLOAT32
    return operator(context, x, axis=axis, descending=descending, count=count)


def sort(input: ArrayLike, axis: int = -1, descending: bool = False) -> tuple[Array, Array]:
    """Sort `input` along `axis`, upwards unless `descending`. Return the values and their indices.

    The sort is stable, and NaN is greatest. 910A and 310P sort in float16, which can change the
    order.

    >>> with ne.settings(chip="910A"):
    ...     ne.sort([1.0002, 1.0001])[1].tolist()
    [0, 1]
    """
    return dispatch(_order, input, k=None, axis=integer(axis, "axis"), descending=bool(descending))


def topk(input: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` `largest` (or else smallest) values of `input` along `axis`, and their indices.

    They are the first `k` that `sort` would give. But in eager execution, 910A keeps float32 if `k`
    is below 8 and `input` has over 32,768 elements.

    >>> [part.tolist() for part in ne.topk([1.0, 3.0, 2.0], 2)]
    [[3.0, 2.0], [1, 2]]
    """
    k, axis = integer(k, "k"), integer(axis, "axis")
    return dispatch(_order, input, k=k, axis=axis, descending=bool(largest))


def sum(
    input: ArrayLike, axis: Ints | None = None, keepdims: bool = False, *, keepdim: bool = False
) -> Array:
    """ReduceSum of `input` over `axis` (by default all), as a float32 tree that is rounded once.

    `keepdims`, or its alias `keepdim`, keeps the reduced axes with length 1. `ne.vector.reduce_sum`
    rounds each partial sum to the dtype.

    >>> ne.sum(np.float16([60000, 60000, -60000])).item()
    60000.0
    """
    return _reduction(REDUCE_SUM, input, axis, keepdims or keepdim)


def mean(
    input: ArrayLike, axis: Ints | None = None, keepdims: bool = False, *, keepdim: bool = False
) -> Array:
    """ReduceMean of `input` over `axis` (by default all): a float32 tree sum, divided by n.

    `keepdims`, or its alias `keepdim`, keeps the reduced axes with length 1. The 950 multiplies by
    1/n.

    >>> ne.mean(np.float16([60000, 60000])).item()
    60000.0
    """
    return _reduction(REDUCE_MEAN, input, axis, keepdims or keepdim)


def prod(
    input: ArrayLike, axis: Ints | None = None, keepdims: bool = False, *, keepdim: bool = False
) -> Array:
    """ReduceProd of `input` over `axis` (by default all), as a float32 tree that is rounded once.

    `keepdims`, or its alias `keepdim`, keeps the reduced axes with length 1.

    >>> ne.prod([2.0, 3.0, 4.0]).item()
    24.0
    """
    return _reduction(REDUCE_PROD, input, axis, keepdims or keepdim)


def amax(
    input: ArrayLike, axis: Ints | None = None, keepdims: bool = False, *, keepdim: bool = False
) -> Array:
    """ReduceMax: the maximum of `input` over `axis` (by default all), or NaN if there is one.

    `keepdims`, or its alias `keepdim`, keeps the reduced axes with length 1.

    >>> ne.amax([1.0, 3.0]).item()
    3.0
    """
    return _reduction(REDUCE_MAX, input, axis, keepdims or keepdim)


def amin(
    input: ArrayLike, axis: Ints | None = None, keepdims: bool = False, *, keepdim: bool = False
) -> Array:
    """ReduceMin: the minimum of `input` over `axis` (by default all), or NaN if there is one.

    `keepdims`, or its alias `keepdim`, keeps the reduced axes with length 1.

    >>> ne.amin([1.0, 3.0]).item()
    1.0
    """
    return _reduction(REDUCE_MIN, input, axis, keepdims or keepdim)
