"""Pooling."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.cube.windows import Window
from npu_emu.dispatch.arguments import ArrayLike, Ints, check_rank, integer, ints, named
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.state.context import Context


def _flat_windows(x: Array, window: Window, fill: float) -> tuple[Array, int]:
    """Each window along one axis, and that axis."""
    windows, rank = window.gather(x, fill), len(window.size)
    shape = (*x.shape[:-rank], math.prod(window.size), *windows.shape[-rank:])
    return windows.reshape(shape), -rank - 1


def _max_pool(x: Array, *, window: Window) -> tuple[Array, Array]:
    space = x.shape[-len(window.size) :]
    values, axis = _flat_windows(x, window, -jnp.inf)
    places, _ = _flat_windows(
        jnp.arange(math.prod(space), dtype=jnp.int32).reshape(space), window, -1
    )
    # The first greatest element wins, as in PyTorch, and padding never does.
    held = lax.stop_gradient(values)
    best = (held == jnp.max(held, axis, keepdims=True)) | jnp.isnan(held)
    choice = jnp.argmax(best & (places >= 0), axis, keepdims=True)
    chosen = (
        jnp.take_along_axis(part, choice, axis)
        for part in (values, jnp.broadcast_to(places, values.shape))
    )
    value, place = (part.squeeze(axis) for part in chosen)
    return value, place


def _avg_pool(x: Array, *, window: Window, counted: tuple[int, ...], divisor: int | None) -> Array:
    total = jnp.sum(*_flat_windows(x, window, 0.0))
    if divisor is not None:
        return total / divisor

    # A window counts the elements that it covers, and `counted` places of padding on each side.
    counts = []
    for axis, margin in enumerate(counted, start=-len(counted)):
        starts = np.arange(total.shape[axis]) * window.stride[axis] - window.padding[axis][0]
        counts.append(
            np.minimum(starts + window.size[axis], x.shape[axis] + margin)
            - np.maximum(starts, -margin)
        )
    return total / functools.reduce(np.multiply.outer, counts).astype(np.float64)


def _global_average(x: Array) -> Array:
    return jnp.sum(x, tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])


MAX_POOL = VectorOperator("MaxPool", _max_pool, broadcasts=True)
AVG_POOL = VectorOperator("AvgPool", _avg_pool, broadcasts=True, linear_in=({0},))
AVG_POOL_3D = dataclasses.replace(AVG_POOL, name="AvgPool3D")
POOLING = VectorOperator("Pooling", _global_average, linear_in=({0},))


def _window(rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints) -> Window:
    sizes, widths = (
        ints(size, "kernel_size", rank, least=1),
        ints(padding, "padding", rank, least=0),
    )
    if any(2 * width > length for width, length in zip(widths, sizes, strict=True)):
        raise ValueError(f"padding={padding} must be at most half of kernel_size={size}.")
    strides = sizes if stride is None else ints(stride, "stride", rank, least=1)
    return Window(
        sizes, strides, ints(dilation, "dilation", rank, least=1), tuple((w, w) for w in widths)
    )


def _pool(
    context: Context,
    x: Array,
    *,
    operator: VectorOperator,
    window: Window,
    ceil_mode: bool,
    **attributes: Any,
) -> Any:
    rank = len(window.size)
    check_rank(x, (rank + 1, rank + 2), operator.name, f"{rank} spatial axes after [N, C] or [C]")
    space = x.shape[-rank:]
    if (
        ceil_mode
    ):  # Pad for one more window, if it would start inside the input or its left padding.
        axes = zip(window.padding, window.stride, window.reach, strict=True)
        padding = tuple((low, min(high + stride - 1, reach)) for (low, high), stride, reach in axes)
        window = dataclasses.replace(window, padding=padding)
    if min(*space, *window.positions(space)) < 1:
        raise ValueError(
            f"{operator.name}: a kernel of {window.size} leaves no output from {x.shape}."
        )
    return operator(context, x, window=window, **attributes)


def _max_pooling(rank: int, doc: str) -> Callable[..., Any]:
    def max_pool(
        input: ArrayLike,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        window = _window(rank, kernel_size, stride, padding, dilation)
        results = dispatch(
            _pool, input, operator=MAX_POOL, window=window, ceil_mode=bool(ceil_mode)
        )
        return results if return_indices else results[0]

    return named(max_pool, f"max_pool{rank}d", doc)


def _avg_pooling(rank: int, doc: str) -> Callable[..., Array]:
    def avg_pool(
        input: ArrayLike,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        window = _window(rank, kernel_size, stride, padding, 1)
        if divisor_override == 0:
            raise ValueError("divisor_override must not be 0.")
        return dispatch(
            _pool,
            input,
            operator=AVG_POOL_3D if rank == 3 else AVG_POOL,
            window=window,
            ceil_mode=bool(ceil_mode),
            counted=tuple(low if count_include_pad else 0 for low, _ in window.padding),
            divisor=None
            if divisor_override is None
            else integer(divisor_override, "divisor_override"),
        )

    return named(avg_pool, f"avg_pool{rank}d", doc)


max_pool1d = _max_pooling(
    1,
    """As `max_pool2d`, for `[N, C, W]`.

    >>> ne.max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2).tolist()
    [[3.0, 2.0]]
    """,
)
max_pool2d = _max_pooling(
    2,
    """MaxPool of `[N, C, H, W]`. 910A and 310P have only a float16 kernel, so they round float32.

    >>> with ne.settings(chip="910A"):
    ...     ne.max_pool2d([[[1.0001, 0.5]]], (1, 2)).item()
    1.0
    """,
)
max_pool3d = _max_pooling(
    3,
    """As `max_pool2d`, for `[N, C, D, H, W]`.

    >>> ne.max_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).item()
    7.0
    """,
)
avg_pool1d = _avg_pooling(
    1,
    """As `avg_pool2d`, for `[N, C, W]`.

    >>> ne.avg_pool1d([[1.0, 3.0, 2.0, 0.0]], 2).tolist()
    [[2.0, 1.0]]
    """,
)
avg_pool2d = _avg_pooling(
    2,
    """AvgPool of `[N, C, H, W]`, summed in float32. 910A and 310P take only float16.

    >>> ne.avg_pool2d(np.float16([[[60000, 60000]]]), (1, 2)).item()
    60000.0
    """,
)
avg_pool3d = _avg_pooling(
    3,
    """AvgPool3D: as `avg_pool2d`, for `[N, C, D, H, W]`.

    >>> ne.avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).item()
    3.5
    """,
)


def _global_avg_pool(context: Context, x: Array) -> Array:
    check_rank(x, (3, 4, 5), "Pooling", "[N, C] and one to three spatial axes")
    return POOLING(context, x)


def global_avg_pool(input: ArrayLike) -> Array:
    """Pooling in its global-average form: the mean of each channel, with the axes kept.

    >>> ne.global_avg_pool([[[1.0, 3.0]]]).tolist()
    [[[2.0]]]
    """
    return dispatch(_global_avg_pool, input)
