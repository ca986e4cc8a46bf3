"""Splitting a call into arrays, which are traced, and the rest, which stays Python."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from npu_emu.ops.call import scattered, selected

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Static:
    """An argument that stays Python as a whole, whatever it holds."""

    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any
    is_array: tuple[bool, ...]
    others: tuple[Any, ...]

    def filled(self, arrays: Sequence[Any]) -> Any:
        """The pytree, with these arrays."""
        others = [x.value if isinstance(x, Static) else x for x in self.others]
        return jax.tree.unflatten(self.structure, scattered(arrays, self.is_array, others))

    def _identity(self) -> tuple[Any, ...]:
        return self.structure, tuple(map(_identity, self.others))

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._identity() == other._identity()


def _identity(leaf: Any) -> Any:
    """What tells leaves apart: 1 is not 1.0, nor 0.0 -0.0."""
    leaf = leaf.value if isinstance(leaf, Static) else leaf
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)
    if isinstance(leaf, tuple | list):
        return type(leaf), tuple(map(_identity, leaf))
    return type(leaf), leaf


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """A pytree's arrays, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree)
    is_array = tuple(isinstance(x, _ARRAYS) and not isinstance(x, str) for x in leaves)
    others = tuple(None if flag else x for x, flag in zip(leaves, is_array, strict=True))
    return selected(leaves, is_array), Skeleton(structure, is_array, others)


def variables(tree: Any) -> list[Any]:
    """The Flax NNX variables in a pytree. Functions may change those in place."""
    kind = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if kind else []
    return [x for x in leaves if isinstance(x, kind)]
