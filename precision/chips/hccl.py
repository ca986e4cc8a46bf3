"""What a chip's library of collectives does by default, and which requests it heeds."""

import dataclasses
from typing import get_args

from precision.formats import DataType
from precision.modes import CollectiveOrder, Reduction


@dataclasses.dataclass(frozen=True)
class StrictLimits:
    """The calls that HCCL_DETERMINISTIC=strict covers on one chip."""

    least_ranks: int = 1
    reductions: tuple[Reduction, ...] = get_args(Reduction)
    types: tuple[DataType, ...] | None = None  # None for any type.


@dataclasses.dataclass(frozen=True)
class Hccl:
    """HCCL on one chip.

    Attributes:
        order: The order that it takes by itself.
        algorithms: The orders that HCCL_ALGO can ask for.
        strict: None if the chip does not support HCCL_DETERMINISTIC.
        repeats: Whether a sum has the same bits in every run, without HCCL_DETERMINISTIC.
        matmul_all_reduce_ranks: The sizes of groups for which it has a matmul with an all-reduce.
        scattered_matmul_ranks: Likewise, for a matmul with an all-gather or a reduce-scatter.
    """

    order: CollectiveOrder
    algorithms: tuple[CollectiveOrder, ...] = (CollectiveOrder.RING, CollectiveOrder.RHD)
    strict: StrictLimits | None = None
    repeats: bool = True
    matmul_all_reduce_ranks: tuple[int, ...] = ()
    scattered_matmul_ranks: tuple[int, ...] = ()
