"""The vector unit's reductions and scans, each in a fixed order, on float64 carriers."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.instructions import execute, order_key
from npu_emu.core.machine import Machine
from precision.formats import Format

REPEAT_BYTES = 256

_IDENTITY = {"add": -0.0, "mul": 1.0}


def pad_axis(x: Array, axis: int, multiple: int, value: float = 0.0) -> Array:
    """Lengthen an axis to a multiple."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple, 0)
    return lax.pad(x, jnp.array(value, x.dtype), widths) if widths[axis][1] else x


def tree(machine: Machine, name: str, format: Format, x: Array, axes: Sequence[int]) -> Array:
    """Reduce with `"add"` or `"mul"` over adjacent pairs. Every node rounds, and may saturate."""
    if not axes:
        return x
    axes = sorted(axis % x.ndim for axis in axes)
    axis, after = axes[0], axes[0] + len(axes)
    x = jnp.moveaxis(x, axes, range(axis, after))
    before, rest = x.shape[:axis], x.shape[after:]
    length = math.prod(x.shape[axis:after])
    if length == 0:
        return jnp.full(before + rest, abs(_IDENTITY[name]), x.dtype)

    x = x.reshape(math.prod(before), length, math.prod(rest))
    if machine.variation:
        x = x[:, machine.variation.order(length)]
        if machine.variation.sequential:
            return running_sum(machine, format, x, 1, name=name)[:, -1].reshape(before + rest)

    def climb(machine: Machine, x: Array, saturate: bool | None) -> Array:
        while x.shape[1] > 1:
            x = pad_axis(x, 1, 2, _IDENTITY[name])
            pairs = (lax.slice_in_dim(x, i, None, 2, 1) for i in (0, 1))
            x = execute(machine, name, format, *pairs, saturate=saturate)
        return x.reshape(before + rest)

    total = climb(machine.silent, x, None)
    if machine.flagging or machine.counting:
        # Unsaturated, any node's Inf or NaN reaches the root. That spares a test at every level.
        unsaturated = climb(machine.silent, x, False) if machine.saturates(format) else total
        machine.raise_flag(broken := ~jnp.isfinite(unsaturated))
        # Only a product can also underflow.
        machine.count_if(name == "mul" or broken.any(), lambda inner: climb(inner, x, None))
    return total


def counted_sum(machine: Machine, format: Format, x: Array) -> Array:
    """Sum the last axis as the count form of ReduceSum does, in the chip's order."""
    repeat = REPEAT_BYTES * 8 // format.bits
    repeats = math.ceil(x.shape[-1] / repeat)
    order = machine.chip.counted_sum
    if repeats < 2 or order == "tree" or (order == "elementwise" and repeats > 4):
        return tree(machine, "add", format, x, [-1])
    x = pad_axis(x, -1, repeat, -0.0).reshape(*x.shape[:-1], repeats, repeat)
    if order == "sequence":
        return running_sum(machine, format, tree(machine, "add", format, x, [-1]), -1)[..., -1]
    return tree(machine, "add", format, running_sum(machine, format, x, -2)[..., -1, :], [-1])


def extreme(name: str, x: Array, axes: Sequence[int]) -> Array:
    """Reduce with `"max"` or `"min"`. One NaN anywhere gives NaN."""
    best = getattr(jnp, name)(order_key(x), axis=tuple(axes))
    value = lax.bitcast_convert_type(order_key(best), jnp.float64)
    return jnp.where(jnp.isnan(x).any(axis=tuple(axes)), jnp.nan, value)


def running_sum(
    machine: Machine, format: Format, x: Array, axis: int, reverse: bool = False, name: str = "add"
) -> Array:
    """Prefix sums, or with `"mul"` products, one element after another."""

    def step(machine: Machine, total: Array, term: Array) -> tuple[Array, Array]:
        if machine.variation and not machine.variation.sequential:
            # Prefixes cannot be reordered, so each step errs as another order's might.
            total = machine.variation.nudged(total, format)
        total = execute(machine, name, format, total, term)
        return total, total

    x = jnp.moveaxis(x, axis, 0)
    _, sums = machine.scan(step, jnp.full(x.shape[1:], _IDENTITY[name]), x, reverse=reverse)
    return jnp.moveaxis(sums, 0, axis)


def tree_scan(machine: Machine, format: Format, x: Array, axis: int) -> Array:
    """Prefix sums by doubling: each round adds the partial sum that ends twice as far back."""
    if machine.variation:
        return running_sum(machine, format, x, axis)
    x = jnp.moveaxis(x, axis, 0)
    distance = 1
    while distance < len(x):
        x = jnp.concatenate(
            [x[:distance], execute(machine, "add", format, x[:-distance], x[distance:])]
        )
        distance *= 2
    return jnp.moveaxis(x, 0, axis)


def scatter_add(
    machine: Machine, format: Format, table: Array, indices: Array, rows: Array
) -> Array:
    """Add rows into a table one after another."""

    def step(machine: Machine, table: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        index, row = entry
        return table.at[index].set(execute(machine, "add", format, table[index], row)), None

    if machine.variation:
        order = machine.variation.order(len(indices))
        indices, rows = indices[order], rows[order]
    return machine.scan(step, table, (indices, rows))[0]
