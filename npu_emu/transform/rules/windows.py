"""`reduce_window` and its derivatives, as pooling operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube.windows import Window
from npu_emu.dispatch.call import type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.ops.vector.arithmetic import NEG
from npu_emu.ops.vector.pooling import AVG_POOL, AVG_POOL_3D, MAX_POOL
from npu_emu.state.context import Context
from npu_emu.transform.graph.nodes import Node
from npu_emu.transform.rules.operation import Operation

Pool = Callable[[Context, Array, Window], Array]

_WINDOW_SUM = dataclasses.replace(AVG_POOL, name="ReduceSum")


def _sliding_axes(params: dict[str, Any]) -> tuple[list[int], Window]:
    """The axes on which a pooling window has size, stride, dilation or padding, and that window."""
    size = params["window_dimensions"]
    dilation = params.get("window_dilation", (1,) * len(size))
    axes = [
        (int(n), int(step), int(gap), (int(low), int(high)))
        for n, step, gap, (low, high) in zip(
            size, params["window_strides"], dilation, params["padding"], strict=True
        )
    ]
    moving = [i for i, axis in enumerate(axes) if axis != (1, 1, 1, (0, 0))] or [len(axes) - 1]
    return moving, Window(*zip(*(axes[i] for i in moving), strict=True))


def _slide(context: Context, params: dict[str, Any], pool: Pool, fill: float, x: Array) -> Array:
    if set(spacing := params.get("base_dilation", ())) - {1}:
        x = lax.pad(x, jnp.array(fill, x.dtype), [(0, 0, step - 1) for step in spacing])
    axes, window = _sliding_axes(params)
    last = range(-len(axes), 0)
    return jnp.moveaxis(pool(context, jnp.moveaxis(x, axes, last), window), last, axes)


def _extreme(context: Context, params: dict[str, Any], greatest: bool, x: Array) -> Array:
    if not greatest:
        return NEG(context, _extreme(context, params, True, NEG(context, x)))
    return _slide(context, params, lambda c, x, w: MAX_POOL(c, x, window=w)[0], -jnp.inf, x)


def extreme_pool(node: Node) -> Operation:
    """MaxPool for `reduce_window_max`. For `reduce_window_min` it runs on negated values."""
    greatest = node.name.endswith("max")
    return Operation(
        MAX_POOL.name, node.inputs, lambda context, x: _extreme(context, node.params, greatest, x)
    )


def sum_pool(node: Node, divisor: int | None = None) -> Operation:
    """The pooling operator for `reduce_window_sum`, or with `divisor`, for an average."""
    rank = len(_sliding_axes(node.params)[0])
    operator = _WINDOW_SUM if divisor is None else AVG_POOL_3D if rank == 3 else AVG_POOL

    def pool(context: Context, x: Array, window: Window) -> Array:
        return operator(context, x, window=window, counted=(), divisor=divisor or 1)

    return Operation(
        operator.name, node.inputs, lambda context, x: _slide(context, node.params, pool, 0.0, x)
    )


def extreme_pool_derivative(node: Node) -> Operation:
    """MaxPool's gradient (`select_and_scatter_add`) or tangent (`select_and_gather_add`)."""
    greatest = node.params["select_prim"].name == "ge"

    def apply(context: Context, change: Array, x: Array) -> Array:
        def pool(x: Array) -> Array:
            return _extreme(context, node.params, greatest, x)

        change = convert(context, change, type_of(x))
        if node.name == "select_and_gather_add":
            return jax.jvp(pool, [x], [change])[1]
        return jax.vjp(pool, x)[1](change)[0]

    return Operation(MAX_POOL.name, node.inputs, apply)
