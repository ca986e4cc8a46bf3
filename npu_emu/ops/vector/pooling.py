"""Maximum and average pooling."""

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
    """Gather every window of `x`, with each one's elements along one axis. Return that axis too."""
    windows, rank = window.gather(x, fill), len(window.size)
    shape = (*x.shape[:-rank], math.prod(window.size), *windows.shape[-rank:])
    return windows.reshape(shape), -rank - 1


def _max_pool(x: Array, *, window: Window) -> tuple[Array, Array]:
    space = x.shape[-len(window.size) :]
    values, axis = _flat_windows(x, window, -jnp.inf)
    numbering = jnp.arange(math.prod(space), dtype=jnp.int32).reshape(space)
    places, _ = _flat_windows(numbering, window, -1)
    # The first greatest element wins, as in PyTorch, and padding never does.
    held = lax.stop_gradient(values)
    best = (held == jnp.max(held, axis, keepdims=True)) | jnp.isnan(held)
    choice = jnp.argmax(best & (places >= 0), axis, keepdims=True)
    value = jnp.take_along_axis(values, choice, axis).squeeze(axis)
    place = jnp.take_along_axis(jnp.broadcast_to(places, values.shape), choice, axis).squeeze(axis)
    return value, place


def _avg_pool(x: Array, *, window: Window, counted: tuple[int, ...], divisor: int | None) -> Array:
    total = jnp.sum(*_flat_windows(x, window, 0.0))
    if divisor is not None:
        return total / divisor

    # Each average divides by the elements in its window, with up to `counted` of padding per side.
    counts = []
    for axis, margin in enumerate(counted, start=-len(counted)):
        starts = np.arange(total.shape[axis]) * window.stride[axis] - window.padding[axis][0]
        ends = np.minimum(starts + window.size[axis], x.shape[axis] + margin)
        counts.append(ends - np.maximum(starts, -margin))
    return total / functools.reduce(np.multiply.outer, counts).astype(np.float64)


def _global_average(x: Array) -> Array:
    return jnp.sum(x, tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])


MAX_POOL = VectorOperator("MaxPool", _max_pool, broadcasts=True)
AVG_POOL = VectorOperator("AvgPool", _avg_pool, broadcasts=True, linear_in=({0},))
AVG_POOL_3D = dataclasses.replace(AVG_POOL, name="AvgPool3D")
POOLING = VectorOperator("Pooling", _global_average, linear_in=({0},))


def _window(rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints) -> Window:
    sizes = ints(size, "kernel_size", rank, least=1)
    widths = ints(padding, "padding", rank, least=0)
    if any(2 * width > length for width, length in zip(widths, sizes, strict=True)):
        raise ValueError(f"padding={padding} must be at most half of kernel_size={size}.")
    strides = sizes if stride is None else ints(stride, "stride", rank, least=1)
    dilations = ints(dilation, "dilation", rank, least=1)
    return Window(sizes, strides, dilations, tuple((w, w) for w in widths))


def _pool(
    context: Context,
    x: Array,
    *,
    operator: VectorOperator,
    window: Window,
    ceil_mode: bool,
    **attributes: object,
) -> Array | tuple[Array, Array]:
    rank = len(window.size)
    check_rank(x, (rank + 1, rank + 2), operator.name, f"{rank} spatial axes after [N, C] or [C]")
    space = x.shape[-rank:]
    if ceil_mode:  # Pad for one more window, if it would start in the input or its left padding.
        axes = zip(window.padding, window.stride, window.reach, strict=True)
        padding = tuple((low, min(high + stride - 1, reach)) for (low, high), stride, reach in axes)
        window = dataclasses.replace(window, padding=padding)
    if min(*space, *window.positions(space)) < 1:
        raise ValueError(
            f"{operator.name}: a kernel of {window.size} leaves no output from {x.shape}."
        )
    return operator(context, x, window=window, **attributes)


def _max_pooling(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: ArrayLike,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """MaxPool: each window's maximum over the last 1, 2 or 3 axes (`max_pool1d`, `2d` or `3d`).

        910A and 310P have only a float16 kernel, so they round float32.

        Args:
            input: `[N, C]` or `[C]`, and then the spatial axes.
            kernel_size, stride, dilation: A window's size, the step between windows (by default
                their size) and that between a window's elements. Each is an int, or one per axis.
            padding: How far windows may reach beyond each edge.
            ceil_mode: Keep a last window that only partly fits.
            return_indices: Also return each maximum's index in its flattened channel.

        >>> ne.max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2).tolist()
        [[3.0, 2.0]]
        >>> with ne.settings(chip="910A"):
        ...     ne.max_pool2d([[[1.0001, 0.5]]], (1, 2)).item()
        1.0
        >>> ne.max_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).item()
        7.0
        """
        window = _window(rank, kernel_size, stride, padding, dilation)
        results = dispatch(
            _pool, input, operator=MAX_POOL, window=window, ceil_mode=bool(ceil_mode)
        )
        return results if return_indices else results[0]

    return named(max_pool, f"max_pool{rank}d")


def _avg_pooling(rank: int) -> Callable[..., Array]:
    def avg_pool(
        input: ArrayLike,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        """AvgPool: each window's mean over the last 1, 2 or 3 axes (`avg_pool1d`, `2d` or `3d`).

        The sum is float32. 910A and 310P take only float16. With three axes it is AvgPool3D.

        Args:
            input, kernel_size, stride, padding, ceil_mode: As in `max_pool2d`.
            count_include_pad: Whether the zeros of the padding count towards the divisor.
            divisor_override: A divisor to use for every window.

        >>> ne.avg_pool1d([[1.0, 3.0, 2.0, 0.0]], 2).tolist()
        [[2.0, 1.0]]
        >>> ne.avg_pool2d(np.float16([[[60000, 60000]]]), (1, 2)).item()
        60000.0
        >>> ne.avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).item()
        3.5
        """
        window = _window(rank, kernel_size, stride, padding, 1)
        if divisor_override == 0:
            raise ValueError("divisor_override must not be 0.")
        if divisor_override is not None:
            divisor_override = integer(divisor_override, "divisor_override")
        return dispatch(
            _pool,
            input,
            operator=AVG_POOL_3D if rank == 3 else AVG_POOL,
            window=window,
            ceil_mode=bool(ceil_mode),
            counted=tuple(low if count_include_pad else 0 for low, _ in window.padding),
            divisor=divisor_override,
        )

    return named(avg_pool, f"avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pooling, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pooling, (1, 2, 3))


def _global_avg_pool(context: Context, x: Array) -> Array:
    check_rank(x, (3, 4, 5), "Pooling", "[N, C] and one to three spatial axes")
    return POOLING(context, x)


def global_avg_pool(input: ArrayLike) -> Array:
    """Pooling: the float32 mean of each channel of `input`, `[N, C, ...]`, with the axes kept.

    >>> ne.global_avg_pool([[[1.0, 3.0]]]).tolist()
    [[[2.0]]]
    """
    return dispatch(_global_avg_pool, input)
