"""Choosing a collective's order, from the setting, HCCL's variables and the chip."""

import warnings
from typing import NamedTuple, cast

from precision.chips.hccl import Hccl
from precision.errors import UnsupportedOnChip
from precision.formats import DataType, Format
from precision.modes import Collective, CollectiveOrder, Overflow, Reduction
from precision.operators import OperatorRecord
from precision.policy.lowering import CallTraits, Lowering
from precision.policy.settings import Settings
from precision.policy.steps import TENSOR_FORMATS, amend, in_one_type

_ALGORITHMS = {"ring": CollectiveOrder.RING, "h-d_r": CollectiveOrder.RHD}
_STRICT_COLLECTIVES = ("HcclAllReduce", "HcclReduceScatter")
_LEAST_RANKS_WITH_AN_ORDER = 3  # Two values have only one sum.


class ChosenOrder(NamedTuple):
    """An order, who chose it, and the `facts.toml` keys of the evidence for that choice."""

    order: CollectiveOrder
    cause: str
    facts: tuple[str, ...]


def order_of(
    settings: Settings, collective: Collective, ranks: int, dtype: DataType, reduction: Reduction
) -> ChosenOrder:
    """The order of one call. It warns of a request that is not met, if that could change a bit."""
    if settings.collective_order_is_set:
        return ChosenOrder(settings.collective_order, "as collective_order asks", ())
    if (hccl := settings.hardware.hccl) is None:
        return ChosenOrder(settings.collective_order, "by definition", ("collectives.reference",))

    determinism, algorithm = settings.hccl.determinism(), settings.hccl.algorithm(collective)
    facts: tuple[str, ...] = ("collectives.deterministic",) if determinism != "false" else ()
    unmet = []
    if determinism == "strict":
        if not (obstacle := _against_strict(settings, hccl, collective, ranks, dtype, reduction)):
            return ChosenOrder(CollectiveOrder.STRICT, "as HCCL_DETERMINISTIC asks", facts)
        unmet.append(f"HCCL_DETERMINISTIC=strict is not supported {obstacle}.")
    if determinism == "false" and not (hccl.repeats or settings.deterministic):
        facts = ("collectives.unrepeatable",)

    asked = _ALGORITHMS.get(algorithm or "")
    if asked and asked in hccl.algorithms:
        facts = ("collectives.algo", "collectives.one_level", *facts)
        chosen = ChosenOrder(asked, "as HCCL_ALGO asks", facts)
    else:
        chosen = ChosenOrder(hccl.order, "the chip's default", ("collectives.default", *facts))
        if algorithm:
            lack = f"supported on {settings.chip}" if asked else "modelled"
            unmet.append(f"HCCL_ALGO's algorithm {algorithm!r} is not {lack}.")

    if reduction in ("sum", "prod") and isinstance(dtype, Format):
        for request in unmet:
            warnings.warn(f"{request} {collective} takes the {chosen.order} order.", stacklevel=2)
    return chosen


def _against_strict(
    settings: Settings,
    hccl: Hccl,
    collective: Collective,
    ranks: int,
    dtype: DataType,
    reduction: Reduction,
) -> str | None:
    """The words for why this call cannot have the strict order, if it cannot."""
    limits, on_chip = hccl.strict, f"on {settings.chip}"
    if limits is None:
        return on_chip
    if settings.overflow is Overflow.SATURATION:
        return "in saturation mode"
    if collective not in _STRICT_COLLECTIVES:
        return f"for {collective}"
    if ranks < limits.least_ranks:
        return f"for {ranks} ranks {on_chip}"
    if reduction not in limits.reductions:
        return f"for {reduction} {on_chip}"
    if limits.types is not None and dtype not in limits.types:
        return f"for {dtype} {on_chip}"
    return None


def lower_collective(
    row: OperatorRecord, origin: DataType, settings: Settings, traits: CallTraits
) -> Lowering:
    """Describe a collective on tensors of dtype `origin`, which no precision mode changes."""
    if origin not in TENSOR_FORMATS:
        raise UnsupportedOnChip(
            f"{row.name} is emulated for float32, float16 and bfloat16, not {origin}."
        )
    ranks = traits.ranks or _LEAST_RANKS_WITH_AN_ORDER
    chosen = order_of(settings, cast(Collective, row.name), ranks, origin, traits.reduction)
    reason = f"ranks add in the tensor's own dtype, in the {chosen.order} order, {chosen.cause}"
    plain = in_one_type(row.name, origin, settings, row.unit, reason)
    facts = ("collectives.dtype", f"collectives.{chosen.order}", *chosen.facts)
    return amend(plain, *facts, rank_order=chosen.order)
