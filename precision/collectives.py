"""The orders in which a collective combines its ranks' values, as trees of ranks.

A rank is a position in its group. A tensor is cut into one slice for each rank, which owns it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from precision.formats import DataType
from precision.modes import Collective, CollectiveOrder, Reduction
from precision.policy.collective_choice import CollectiveCall
from precision.policy.collectives import order_of
from precision.policy.settings import Settings

T = TypeVar("T")
# One rank's value, or the results of several trees, combined from left to right.
Tree: TypeAlias = "int | tuple[Tree, ...]"


def slices(size: int, ranks: int) -> list[slice]:
    """The part of a flat tensor of `size` elements that each rank owns. The last may be empty."""
    length = -(-size // ranks)
    return [slice(min(i * length, size), min((i + 1) * length, size)) for i in range(ranks)]


def combine(parts: Sequence[T], function: Callable[[T, T], T], tree: Tree) -> T:
    """Reduce `parts`, one for each rank, with `function`, in the order of `tree`."""
    if isinstance(tree, int):
        return parts[tree]
    return functools.reduce(function, (combine(parts, function, branch) for branch in tree))


def tree_for(
    settings: Settings,
    collective: Collective,
    ranks: int,
    owner: int,
    dtype: DataType,
    reduction: Reduction = "sum",
) -> Tree:
    """The tree by which `settings` have `collective` reduce the slice of rank `owner`."""
    order = order_of(settings, CollectiveCall(collective, ranks, dtype, reduction)).order
    return tree_of(order, collective, ranks, owner)


def tree_of(order: CollectiveOrder, collective: Collective, ranks: int, owner: int) -> Tree:
    """The tree by which `collective`, in `order`, reduces the slice of rank `owner`.

    >>> tree_of(CollectiveOrder.RING, "HcclAllReduce", ranks=4, owner=1)
    (2, 3, 0, 1)
    >>> tree_of(CollectiveOrder.STRICT, "HcclAllReduce", ranks=4, owner=1)
    ((0, 2), (1, 3))
    """
    if not 0 <= owner < ranks:
        raise ValueError(f"A group of {ranks} ranks has no rank {owner}.")
    match order:
        case CollectiveOrder.MESH:
            return tuple(range(ranks))
        case CollectiveOrder.RING:
            return (*range(owner + 1, ranks), *range(owner + 1))
        case CollectiveOrder.STRICT:
            return _farthest_first(range(ranks))
        case CollectiveOrder.RHD:
            surplus = ranks - _power_of_two_up_to(ranks)
            pairs = [(i, i + 1) for i in range(0, 2 * surplus, 2)]
            rounds = _farthest_first if collective == "HcclReduceScatter" else _nearest_first
            return rounds([*pairs, *range(2 * surplus, ranks)])


def turn_of(order: CollectiveOrder, owner: int) -> int:
    """By how many places to turn the ranks, for rank 0's tree to serve the slice of `owner`."""
    return owner if order is CollectiveOrder.RING else 0


def _power_of_two_up_to(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _farthest_first(trees: Sequence[Tree]) -> Tree:
    """Join the trees past the largest power of two to the first ones, until one is left."""
    while len(trees) > 1:
        kept = _power_of_two_up_to(len(trees) - 1)
        trees = [*zip(trees, trees[kept:], strict=False), *trees[len(trees) - kept : kept]]
    return trees[0]


def _nearest_first(trees: Sequence[Tree]) -> Tree:
    """Join neighbours in pairs, until one tree is left. Their number is a power of two."""
    while len(trees) > 1:
        trees = list(zip(trees[::2], trees[1::2], strict=True))
    return trees[0]
