"""Running a kernel on one piece of its operands at a time, so that its temporaries stay small.

The slices are cut from an index space, such as attention's scores' shape, whose axes count from the
end. Arrays broadcast along its leading axes; a `Layout` maps its last two to an array's own axes.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.call import as_float64

# The most elements computed at once. Such slicing changes no result if sums take the Cube's order.
MOST_ELEMENTS = 1 << 20

# The array's axes that match a sliced result's rows and columns (queries and keys), None if absent.
Layout = tuple[int | None, int | None]
_Spans = Mapping[int, tuple[Array | int, int]]  # For each sliced axis, one slice's (start, length).


def fits(shape: Sequence[int]) -> bool:
    """Whether `shape` has few enough elements to be computed at once, without slicing."""
    return math.prod(shape) <= MOST_ELEMENTS


def full_axes(x: Array, shape: Sequence[int], before: int = 0) -> list[int]:
    """The axes in `range(-x.ndim, before)` on which `x` is as long as `shape`, not broadcast."""
    return [axis for axis in range(-x.ndim, before) if x.shape[axis] == shape[axis]]


def in_pieces(
    machine: Machine,
    body: Callable[..., Sequence[Array]],
    operands: Sequence[tuple[Array, Layout]],
    results: Sequence[Layout],
    shape: Sequence[int],
    axes: Sequence[int],
) -> Sequence[Array]:
    """Run `body(machine, *operands)` on float64 slices, cutting along `axes` to bound their size.

    Every result must have those axes. So must any value that can overflow, underflow or become NaN,
    or each slice would count that event again. Likewise a last slice is short, and never padded.
    """

    def run(machine: Machine, spans: _Spans, axes: Sequence[int]) -> Sequence[Array]:
        sizes = [spans[i][1] if i in spans else shape[i] for i in range(-len(shape), 0)]
        if not axes or fits(sizes):
            return body(machine, *(as_float64(_part(*operand, spans)) for operand in operands))
        axis, length = axes[0], shape[axes[0]]

        def piece(size: int, machine: Machine, start: Array | int) -> Sequence[Array]:
            return run(machine, {**spans, axis: (start, size)}, axes[1:])

        step = _step(length, max(MOST_ELEMENTS * length // math.prod(sizes), 1))
        end, own = length - length % step, [_own_axis(layout, axis) for layout in results]
        stacks = machine.map(functools.partial(piece, step), np.arange(0, end, step))
        joined = list(map(_joined, stacks, own))
        if end == length:
            return joined
        rest = piece(length - end, machine, end)
        return [jnp.concatenate(pair, i) for *pair, i in zip(joined, rest, own, strict=True)]

    return run(machine, {}, [axis for axis in axes if shape[axis] > 1])


def _step(length: int, most: int) -> int:
    """A slice length up to `most`. A divisor of `length` spares compiling a shorter last slice."""
    return next((n for n in range(most, most // 2, -1) if length % n == 0), most)


def _own_axis(layout: Layout, axis: int) -> int | None:
    return layout[axis] if axis >= -2 else axis


def _part(x: Array, layout: Layout, spans: _Spans) -> Array:
    starts: list[Array | int] = [0] * x.ndim
    sizes = list(x.shape)
    for axis, span in spans.items():
        own = _own_axis(layout, axis)
        if own is not None and x.ndim >= -own and x.shape[own] > 1:
            starts[own], sizes[own] = span
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False) if spans else x


def _joined(stack: Array, axis: int | None) -> Array:
    assert axis is not None
    return lax.collapse(
        jnp.moveaxis(stack, 0, axis - 1), stack.ndim + axis - 1, stack.ndim + axis + 1
    )
