"""Many reductions in few loops. XLA compiles each separate one, with a copy of its producers."""

import collections
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


class Totals:
    """Collects named sums and maxima of arrays, and takes those of one shape together."""

    def __init__(self) -> None:
        self._terms: dict[tuple[int, ...], list[tuple[str, bool, Array]]] = collections.defaultdict(
            list
        )

    def sum(self, **arrays: Array) -> None:
        """Add each array's elements to the total of its name."""
        for name, x in arrays.items():
            self._terms[x.shape].append((name, True, x.astype(jnp.float64)))

    def max(self, **arrays: Array) -> None:
        """Raise the maximum of each name. NaN passes on."""
        for name, x in arrays.items():
            self._terms[x.shape].append((name, False, x.astype(jnp.float64)))

    def finish(self) -> dict[str, Array]:
        """The totals, in float64."""
        totals: dict[str, Array] = {}
        for shape, terms in self._terms.items():
            names, adds, arrays = zip(*terms, strict=True)

            def combine(left: Any, right: Any, adds: tuple[bool, ...] = adds) -> Any:
                return tuple(map(_combined, adds, left, right))

            starts = tuple(jnp.float64(0 if add else -jnp.inf) for add in adds)
            reduced = lax.reduce(arrays, starts, combine, range(len(shape)))
            for name, add, x in zip(names, adds, reduced, strict=True):
                totals[name] = _combined(add, totals[name], x) if name in totals else x
        return totals


def _combined(add: bool, a: Array, b: Array) -> Array:
    return a + b if add else jnp.maximum(a, b)
