"""Storage layouts. They only move data, and work on NumPy and JAX arrays alike."""

import enum
import math
from typing import Any

import numpy as np

Shape = tuple[int, ...]
FRACTAL = 16  # A fractal is the Cube's tile. It has this many rows, and in L0C as many columns.


class Layout(enum.IntEnum):
    """torch_npu's storage formats.

    >>> str(ne.npu.Format(29))
    'FRACTAL_NZ'
    """

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name

    @property
    def is_nz(self) -> bool:
        """Whether the layout cuts the last two axes into the Cube's tiles, called fractals."""
        return self.name.startswith("FRACTAL_NZ")

    @property
    def is_internal(self) -> bool:
        """Whether the layout reorders and pads data. The others only label row-major storage."""
        return self.is_nz or self in _CHANNEL_BLOCKED


# For each layout: its rank, the block on each tiled axis, the order of the split axes (a
# tiled axis splits into two), and how many leading axes are then merged.
_CHANNEL_BLOCKED = {
    Layout.NC1HWC0: (4, {1: 16}, (0, 1, 3, 4, 2), 1),
    Layout.NC1HWC0_C04: (4, {1: 4}, (0, 1, 3, 4, 2), 1),
    Layout.FRACTAL_Z: (4, {0: 16, 1: 16}, (2, 4, 5, 0, 1, 3), 3),
    Layout.NDC1HWC0: (5, {1: 16}, (0, 3, 1, 4, 5, 2), 1),
    Layout.FRACTAL_Z_3D: (5, {0: 16, 1: 16}, (4, 2, 5, 6, 0, 1, 3), 4),
}


def base_layout(rank: int) -> Layout:
    """The layout that torch_npu reports for an ordinary row-major tensor with `rank` axes."""
    return {4: Layout.NCHW, 5: Layout.NCDHW}.get(rank, Layout.ND)


class Tiling:
    """How an array of one shape is padded and reordered in a tiled layout, such as FRACTAL_NZ."""

    def __init__(self, layout: Layout, shape: Shape, itemsize: int) -> None:
        self._shape = shape
        if layout.is_nz:
            width = layout.name.partition("_C0_")[2] or (32 if itemsize == 1 else 16)
            lead = len(shape) - 2
            blocks, merged = {lead: FRACTAL, lead + 1: int(width)}, 1
            self._order = (*range(lead), lead + 2, lead, lead + 1, lead + 3)
        else:
            rank, blocks, self._order, merged = _CHANNEL_BLOCKED[layout]
            if len(shape) > rank or (rank == 5 and len(shape) != 5):
                raise ValueError(f"{layout} cannot store the shape {shape}: it has {rank} axes.")
            # As on a device, the first axis of a shape with too few axes is taken as C.
            shape = shape if len(shape) == rank else (1, *shape, 1, 1, 1)[:rank]

        self._full = shape
        self._padded = tuple(n + -n % blocks.get(axis, 1) for axis, n in enumerate(shape))
        self._split = tuple(
            part
            for axis, n in enumerate(self._padded)
            for part in ((n // blocks[axis], blocks[axis]) if axis in blocks else (n,))
        )
        self._ordered = tuple(self._split[axis] for axis in self._order)
        self.shape = (math.prod(self._ordered[:merged]), *self._ordered[merged:])

    def pack(self, x: Any) -> Any:
        """From the logical array to its storage, padded with zeros."""
        padding = [(0, p - n) for n, p in zip(self._full, self._padded, strict=True)]
        padded = x.__array_namespace__().pad(x.reshape(self._full), padding)
        return padded.reshape(self._split).transpose(self._order).reshape(self.shape)

    def unpack(self, stored: Any) -> Any:
        """From storage back to the logical array."""
        back = [self._order.index(axis) for axis in range(len(self._order))]
        padded = stored.reshape(self._ordered).transpose(back).reshape(self._padded)
        return padded[tuple(map(slice, self._full))].reshape(self._shape)


def nz_offsets(rows: int, columns: int, width: int, strip_stride: int, row_stride: int) -> Any:
    """Each element's offset in an NZ matrix, which is stored as strips of `width` columns."""
    tiling = Tiling(Layout[f"FRACTAL_NZ_C0_{width}"], (rows, columns), 0)
    strip, fractal, row, column = np.indices(tiling.shape, sparse=True)
    return tiling.unpack(strip * strip_stride + (fractal * FRACTAL + row) * row_stride + column)
