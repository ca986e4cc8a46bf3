"""Merging reductions into few loops, as XLA recompiles the code for their inputs in each loop."""

import collections

import jax.numpy as jnp
from jax import Array, lax

Arrays = tuple[Array, ...]


class Totals:
    """Collects named sums and maxima of arrays, and reduces arrays of one shape in one loop."""

    def __init__(self) -> None:
        # Maps a shape to its arrays, each as (total's name, True for sum or False for max, array).
        self._terms = collections.defaultdict[tuple[int, ...], list[tuple[str, bool, Array]]](list)

    def sum(self, **arrays: Array) -> None:
        """Add each array's elements to the total that is named by its keyword."""
        for name, x in arrays.items():
            self._terms[x.shape].append((name, True, x.astype(jnp.float64)))

    def max(self, **arrays: Array) -> None:
        """Fold each array into the running maximum that its keyword names. NaN propagates."""
        for name, x in arrays.items():
            self._terms[x.shape].append((name, False, x.astype(jnp.float64)))

    def finish(self) -> dict[str, Array]:
        """The totals, in float64."""
        totals: dict[str, Array] = {}
        for shape, terms in self._terms.items():
            names, adds, arrays = zip(*terms, strict=True)

            def combine(left: Arrays, right: Arrays, adds: tuple[bool, ...] = adds) -> Arrays:
                return tuple(map(_combined, adds, left, right))

            starts = tuple(jnp.float64(0 if add else -jnp.inf) for add in adds)
            reduced = lax.reduce(arrays, starts, combine, range(len(shape)))
            for name, add, x in zip(names, adds, reduced, strict=True):
                totals[name] = _combined(add, totals[name], x) if name in totals else x
        return totals


def _combined(add: bool, a: Array, b: Array) -> Array:
    return a + b if add else jnp.maximum(a, b)
