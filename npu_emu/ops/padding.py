"""Padding operands to a few sizes, so that front ends with ever new shapes seldom compile."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Host = np.ndarray[Any, Any]


def bucket(length: int, least: int = 16) -> int:
    """The next size with at most two leading bits: 16, 32, 48, 64, 96, 128, 192 and so on."""
    step = max(1 << max(length.bit_length() - 2, 0), least)
    return length + -length % step


def padded(x: Host, sizes: Sequence[int], fill: float | None) -> Host:
    """`x` with its last axes lengthened. With no `fill`, their last elements repeat."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    if fill is None:
        return np.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)], "edge")
    longer = np.full(shape, fill, x.dtype)
    longer[tuple(map(slice, x.shape))] = x
    return longer
