"""Sorting the rows of an array into groups whose sizes are known only at run time.

`groups` holds each row's group, from 0 to `count - 1`, or `count` for a row that is in none. Shapes
depend only on the number of rows and of groups, so one trace serves every split.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_MOST_TILE_ROWS = 256  # Taller tiles would waste more work on padding. No height changes a result.


def take(x: Array, indices: Array, axis: int = 0) -> Array:
    """The slices of `x` at `indices` along `axis`. An index out of range takes the nearest end."""
    return jnp.take(x, indices, axis, mode="clip")


class Runs(NamedTuple):
    """The rows in order of group: group g has `order[starts[g] : starts[g] + sizes[g]]`."""

    order: Array
    starts: Array
    sizes: Array

    @classmethod
    def of(cls, groups: Array, count: int) -> "Runs":
        """Sort the rows by `groups`. Those of one group keep their order."""
        sizes = jnp.zeros(count + 1, jnp.int32).at[groups].add(1, mode="clip")[:count]
        return cls(jnp.argsort(groups, stable=True), jnp.cumsum(sizes) - sizes, sizes)


class Tiles(NamedTuple):
    """The rows cut into tiles of one height, each of which holds rows of a single group.

    A group's last tile is filled by repeating a row. Zeros would make NaN of an infinite weight.

    Attributes:
        rows: `[tiles, height]`: the rows in each tile.
        groups: Each tile's group.
        is_used: Whether a tile holds any row. There are enough tiles for the worst split.
        places: Where each row lies, if all the tiles are stacked.
        is_grouped: Whether a row is in any group.
    """

    rows: Array
    groups: Array
    is_used: Array
    places: Array
    is_grouped: Array

    @classmethod
    def of(cls, groups: Array, count: int) -> "Tiles":
        """Lay out one row or more, whose groups are `groups`."""
        order, starts, sizes = Runs.of(groups, count)
        height = min(math.ceil(len(groups) / count), _MOST_TILE_ROWS)
        tile = jnp.arange((len(groups) + count * (height - 1)) // height)
        needed = (sizes + height - 1) // height
        ends = jnp.cumsum(needed)
        # For each group, how much later its rows lie in the stacked tiles than in `order`.
        shifts = (ends - needed) * height - starts

        owners = jnp.minimum(jnp.sum(tile[:, None] >= ends, 1), count - 1)
        ranks = (tile * height - take(shifts, owners))[:, None] + jnp.arange(height)
        rows = take(order, jnp.minimum(ranks, take(starts + sizes - 1, owners)[:, None]))
        places = jnp.argsort(order) + take(shifts, groups)
        return cls(rows, owners, tile < ends[-1], places, groups < count)

    def joined(self, tiled: Array) -> Array:
        """`[tiles, height, N]` values as `[rows, N]`, with zeros for the rows in no group."""
        rows = take(tiled.reshape(-1, tiled.shape[-1]), self.places)
        return jnp.where(self.is_grouped[:, None], rows, jnp.zeros((), rows.dtype))


def for_each_row(values: Array, groups: Array) -> Array:
    """Spread `[count, N]` values to `[rows, N]`, with zeros for the rows in no group."""
    is_grouped = (groups < len(values))[:, None]
    return jnp.where(is_grouped, take(values, groups), jnp.zeros((), values.dtype))
