"""Sampling images at new positions: resizing and ROIAlign."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.dispatch.arguments import (
    ArrayLike,
    Ints,
    Sizes,
    check_rank,
    integer,
    ints,
    length_along,
    real,
)
from npu_emu.dispatch.dispatcher import as_host_array, dispatch
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.state.context import Context
from precision.adapter.norms import BILINEAR_HEEDS_FACTORS
from precision.errors import choose
from precision.policy.kernel_choice import eager_choice


def _neighbours(position: Array, length: int) -> list[tuple[Array, Array]]:
    """The index and weight of the element on each side of a position along one axis."""
    position = jnp.clip(position, 0.0, length - 1.0)
    below = jnp.floor(position)
    index, beyond = below.astype(jnp.int32), position - below
    return [(index, 1 - beyond), (jnp.minimum(index + 1, length - 1), beyond)]


def _resize(x: Array, *, size: Sizes, steps: tuple[float, ...], align_corners: bool) -> Array:
    for axis in (-1, -2):
        index = jnp.arange(size[axis], dtype=x.dtype)
        position = index * steps[axis] if align_corners else (index + 0.5) * steps[axis] - 0.5
        near, far = (
            jnp.take(x, index, axis) * jnp.expand_dims(weight, range(1, -axis))
            for index, weight in _neighbours(position, x.shape[axis])
        )
        x = near + far
    return x


def _roi_align(
    x: Array, boxes: Array, *, size: Sizes, scale: float, ratio: int, most: Sizes, aligned: bool
) -> Array:
    """Average the bilinear samples in each cell of each box: up to `most` along each axis."""
    boxes = lax.stop_gradient(boxes)
    image = boxes[:, 0].astype(jnp.int32)
    taps, counts = [], []
    for axis, (low, high) in enumerate([(2, 4), (1, 3)]):  # Rows, then columns.
        start, end = (
            boxes[:, column, None, None] * scale - 0.5 * aligned for column in (low, high)
        )
        cell = (end - start if aligned else jnp.maximum(end - start, 1.0)) / size[axis]
        count = jnp.full_like(cell, ratio) if ratio > 0 else jnp.maximum(jnp.ceil(cell), 0.0)
        sample = jnp.arange(most[axis], dtype=x.dtype)
        position = start + jnp.arange(size[axis], dtype=x.dtype)[:, None] * cell
        position += (sample + 0.5) * cell / jnp.maximum(count, 1.0)  # [boxes, cells, samples]
        length = x.shape[2 + axis]
        inside = (sample < count) & (position >= -1) & (position <= length)
        taps.append([(index, weight, inside) for index, weight in _neighbours(position, length)])
        counts.append(count)

    def down(part: Array) -> Array:
        return part[:, :, None, :, None]

    def across(part: Array) -> Array:
        return part[:, None, :, None, :]

    pixels, terms = jnp.moveaxis(x, 1, -1), []
    for row, row_weight, row_inside in taps[0]:
        for column, column_weight, column_inside in taps[1]:
            values = pixels[image[:, None, None, None, None], down(row), across(column)]
            values = jnp.where((down(row_inside) & across(column_inside))[..., None], values, 0.0)
            terms.append((down(row_weight) * across(column_weight))[..., None] * values)
    # Sum each sample axis separately: its padding is then trailing zeros, which change no rounding.
    total = jnp.sum(jnp.sum(terms[0] + terms[1] + terms[2] + terms[3], 4), 3)
    mean = total / jnp.maximum(counts[0] * counts[1], 1.0)[..., None]
    return jnp.moveaxis(mean, -1, 1)


def _boxes_in_range(
    x: Array, boxes: Array, *, size: Sizes, scale: float, ratio: int, most: Sizes, **_: object
) -> Array:
    """Whether every RoI box indexes an image of `x`, and needs at most `most` samples per bin."""
    cells = (boxes[:, 4:2:-1] - boxes[:, 2:0:-1]) * scale / np.array(size)
    enough_samples = (ratio > 0) | (cells < np.array(most) - 0.5).all()
    return enough_samples & ((boxes[:, 0] >= 0) & (boxes[:, 0] < len(x))).all()


def _nearest(x: Array, *, size: Sizes, steps: tuple[float, ...]) -> Array:
    for axis in (-1, -2):
        index = (np.arange(size[axis], dtype=np.float32) * np.float32(steps[axis])).astype(np.int32)
        x = jnp.take(x, np.minimum(index, x.shape[axis] - 1), axis)
    return x


NEAREST = VectorOperator("GatherV2", _nearest, broadcasts=True, moves_data=True, linear_in=({0},))
RESIZE = VectorOperator("ResizeBilinearV2", _resize, broadcasts=True, linear_in=({0},))
ROI_ALIGN = VectorOperator("ROIAlign", _roi_align, data=1, valid=_boxes_in_range, linear_in=({0},))


def _interpolate(
    context: Context,
    x: Array,
    *,
    size: Sizes | None,
    factors: tuple[float, ...],
    align_corners: bool,
    nearest: bool,
) -> Array:
    check_rank(x, (4,), "interpolate", "[N, C, H, W]")
    space = x.shape[2:]
    size = size or tuple(math.floor(n * factor) for n, factor in zip(space, factors, strict=True))
    if min(*size, *space) < 1:
        raise ValueError(f"interpolate cannot resize {space} to {size}.")
    if align_corners:
        steps = tuple((n - 1) / max(m - 1, 1) for n, m in zip(space, size, strict=True))
    elif factors and (nearest or eager_choice(BILINEAR_HEEDS_FACTORS, context.settings)):
        steps = tuple(1 / factor for factor in factors)
    else:
        steps = tuple(n / m for n, m in zip(space, size, strict=True))
    if nearest:
        return NEAREST(context, x, size=size, steps=steps)
    return RESIZE(context, x, size=size, steps=steps, align_corners=align_corners)


def interpolate(
    input: ArrayLike,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Array:
    """Resize `input`, `[N, C, H, W]`, to the height and width `size`, or by `scale_factor`.

    `mode` is `"nearest"`, which only moves data, or `"bilinear"`, which is ResizeBilinearV2 and
    computes in float32. With `align_corners`, the centres of the corner pixels stay in place. In
    eager execution on 910A and 310P, a bilinear `scale_factor` decides only the result's size.

    >>> ne.interpolate([[[[0.0, 4.0]]]], size=(1, 4), mode="bilinear").tolist()
    [[[[0.0, 1.0, 3.0, 4.0]]]]
    """
    nearest = choose("interpolation mode", mode, {"nearest": True, "bilinear": False})
    if nearest and align_corners:
        raise ValueError("align_corners is for mode='bilinear'.")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes one of size and scale_factor.")
    factors = () if scale_factor is None else np.broadcast_to(scale_factor, 2)
    return dispatch(
        _interpolate,
        input,
        size=None if size is None else ints(size, "size", 2, least=1),
        factors=tuple(real(factor, "scale_factor") for factor in factors),
        align_corners=bool(align_corners),
        nearest=nearest,
    )


def _roi(
    context: Context, x: Array, boxes: Array, *, extents: Sizes | None, **attributes: Any
) -> Array:
    check_rank(x, (4,), "roi_align", "[N, C, H, W]")
    cells = zip(extents or x.shape[2:], attributes["size"], strict=True)
    most = tuple(max(attributes["ratio"], 0) or extent // count + 2 for extent, count in cells)
    return ROI_ALIGN(context, x, boxes, most=most, **attributes)


def roi_align(
    input: ArrayLike,
    boxes: ArrayLike,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """ROIAlign: resample boxes of images to one size in float32, with torchvision's arguments.

    Args:
        input: `[N, C, H, W]`.
        boxes: Rows of `(image, x1, y1, x2, y2)`.
        output_size: The height and width of each box's result, in cells.
        spatial_scale: Multiplies the boxes' coordinates.
        sampling_ratio: Samples along each side of a cell. By default a box's size sets them. Traced
            boxes must then be no larger than the image, or the result is NaN.
        aligned: Shift the boxes back by half a pixel.

    >>> ne.roi_align(np.arange(4.0).reshape(1, 1, 2, 2), [[0, 0, 0, 1, 1]], 1).item()
    1.5
    """
    scale, extents = real(spatial_scale, "spatial_scale"), None
    if not isinstance(boxes, jax.core.Tracer):
        boxes = as_host_array(boxes).astype(np.float32)
    if np.ndim(boxes) != 2 or np.shape(boxes)[1] != 5:
        raise ValueError(f"roi_align takes boxes of [K, 5], not {np.shape(boxes)}.")
    if isinstance(boxes, np.ndarray):
        images = length_along(input, 0, "roi_align")
        if not np.isfinite(boxes).all() or ((boxes[:, 0] < 0) | (boxes[:, 0] >= images)).any():
            raise ValueError(f"roi_align needs finite boxes whose image index is below {images}.")
        sides = (boxes[:, [4, 3]] - boxes[:, [2, 1]]).max(axis=0, initial=1) * scale
        # Round the largest box height and width up to powers of two, to limit recompilation.
        extents = tuple(1 << int(side).bit_length() for side in sides)
    return dispatch(
        _roi,
        input,
        boxes,
        extents=extents,
        size=ints(output_size, "output_size", 2, least=1),
        scale=scale,
        ratio=integer(sampling_ratio, "sampling_ratio"),
        aligned=bool(aligned),
    )
