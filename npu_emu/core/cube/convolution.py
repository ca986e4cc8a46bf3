"""Convolution and its two gradients, as matrix products on the Cube.

Images are `[N, C, *space]` and weights `[O, C / groups, *kernel]`, all float arrays.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube import product
from npu_emu.core.cube.windows import Window
from npu_emu.core.machine.machine import Machine
from npu_emu.core.vector.reductions import pad_axis
from precision.policy.lowering import Lowering

_BLOCK_BITS = 256  # The Cube reads channels in 32-byte blocks.
_WINDOW_ELEMENTS = 1 << 21  # Images are unfolded a few at a time, to bound memory.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution's window and groups, and the size of the image that it slides over."""

    window: Window
    groups: int
    image: tuple[int, ...]


def forward(
    machine: Machine, lowering: Lowering, geometry: Geometry, x: Array, w: Array, bias: Array | None
) -> Array:
    """The convolution of `x` with `w`."""
    return _correlate(machine, lowering, geometry.window, geometry.groups, x, w, bias, None)


def mirrored_weights(w: Array, groups: int) -> Array:
    """The weights reversed in space, with each group's inputs and outputs swapped."""
    w = jnp.flip(w, range(2, w.ndim)).reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    return w.reshape(-1, *w.shape[2:])


def transposed(
    machine: Machine, lowering: Lowering, geometry: Geometry, y: Array, w: Array, bias: Array | None
) -> Array:
    """A convolution's input gradient: `y`, dilated by the stride, convolved with flipped `w`."""
    window, groups = geometry.window, geometry.groups
    lengths = y.shape[2:]
    axes = zip(window.reach, window.padding, window.stride, geometry.image, lengths, strict=True)
    padding = tuple((reach - low, n + low - (m - 1) * s - 1) for reach, (low, _), s, n, m in axes)
    mirrored = Window(window.size, (1,) * len(padding), window.dilation, padding)
    w = mirrored_weights(w, groups)
    return _correlate(machine, lowering, mirrored, groups, y, w, bias, window.stride)


def filter_gradient(
    machine: Machine, lowering: Lowering, geometry: Geometry, x: Array, y: Array, bias: None
) -> Array:
    """The weights' gradient. No group of products that the Cube sums at once spans two images."""
    window, groups = geometry.window, geometry.groups
    taps, positions = x.shape[1] // groups * math.prod(window.size), math.prod(y.shape[2:])
    outputs = y.shape[1] // groups
    lowering = _for_length(lowering, positions)
    group, normal = lowering.group or 1, product.products_are_normal(machine, lowering, x, y)

    def add_images(machine: Machine, sums: Array, images: product.Arrays) -> tuple[Array, None]:
        x, y = images
        windows = pad_axis(window.gather(x, 0.0).reshape(len(x), groups, taps, positions), 3, group)
        y = pad_axis(y.reshape(len(y), groups, outputs, positions), 3, group, -0.0)
        left = y.transpose(1, 2, 0, 3).reshape(groups, outputs, -1)
        right = windows.transpose(1, 0, 3, 2).reshape(groups, -1, taps)
        return product.matmul(machine, lowering, left, right, sums, normal), None

    size = groups * taps * positions
    zeros = jnp.zeros((groups, outputs, taps), jnp.float32)
    sums, _ = machine.scan(add_images, zeros, (_chunks(x, size), _chunks(y, size)))
    return sums.reshape(y.shape[1], -1, *window.size)


def exact(geometry: Geometry, role: str, a: Array, b: Array) -> Array:
    """The convolution (`role` "y"), or its gradient for "x" or "w", by JAX in `a`'s dtype."""
    window, groups = geometry.window, geometry.groups

    def convolve(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(
            x, w, window.stride, window.padding, None, window.dilation, None, groups
        )

    if role == "y":
        return convolve(a, b)
    if role == "x":
        x = jax.ShapeDtypeStruct((len(a), b.shape[1] * groups, *geometry.image), a.dtype)
        return jax.linear_transpose(lambda x: convolve(x, b), x)(a)[0]
    w = jax.ShapeDtypeStruct((b.shape[1], a.shape[1] // groups, *window.size), a.dtype)
    return jax.linear_transpose(lambda w: convolve(a, w), w)(b)[0]


def _correlate(
    machine: Machine,
    lowering: Lowering,
    window: Window,
    groups: int,
    x: Array,
    w: Array,
    bias: Array | None,
    spacing: tuple[int, ...] | None,
) -> Array:
    outputs, channels = w.shape[0] // groups, w.shape[1]
    normal = product.products_are_normal(machine, lowering, x, w)
    depth = window.size[0] if len(window.size) == 3 else 1
    plane = math.prod(window.size) // depth
    # Channels are zero-padded to 32 bytes or, if less, a multiple of the accumulator's block.
    lowering = _for_length(lowering, channels)
    block = channels
    if group := lowering.group:
        width = max(4, 1 << (lowering.input.bits - 1).bit_length())
        block = min(_BLOCK_BITS // width, math.ceil(channels / group) * group)

    w = pad_axis(w.reshape(groups, outputs, channels, depth, plane), 2, block, -0.0)
    w = w.reshape(groups, outputs, -1, block, depth, plane).transpose(0, 1, 4, 2, 5, 3)
    w = w.reshape(groups, outputs, -1)
    initial = None if bias is None else bias.reshape(groups, outputs, 1)

    def some_images(machine: Machine, x: Array) -> Array:
        count = len(x)
        x = pad_axis(x.reshape(count, groups, channels, *x.shape[2:]), 2, block)
        windows = window.gather(x, 0.0, spacing)
        positions = windows.shape[-len(window.size) :]
        blocks, places = x.shape[2] // block, math.prod(positions)
        windows = windows.reshape(count, groups, blocks, block, depth, plane, places)
        windows = windows.transpose(1, 4, 2, 5, 3, 0, 6).reshape(groups, w.shape[2], count * places)
        sums = product.matmul(machine, lowering, w, windows, initial, normal)
        return sums.reshape(groups * outputs, count, *positions).swapaxes(0, 1)

    size = groups * w.shape[2] * math.prod(x.shape[2:]) * math.prod(spacing or ())
    result: Array = machine.map(some_images, _chunks(x, size))
    return result.reshape(len(x), *result.shape[2:])


def _for_length(lowering: Lowering, length: int) -> Lowering:
    accumulator = lowering.accumulator
    return dataclasses.replace(lowering, accumulator=accumulator and accumulator.for_length(length))


def _chunks(images: Array, unfolded_size: int) -> Array:
    """Split a batch into equal parts, each of about `_WINDOW_ELEMENTS` elements after im2col."""
    most = max(_WINDOW_ELEMENTS // unfolded_size, 1)
    count = next((n for n in range(min(most, len(images)), 0, -1) if len(images) % n == 0), 1)
    return images.reshape(len(images) // count, count, *images.shape[1:])
