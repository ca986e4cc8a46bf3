"""Choosing a collective's order from the chip and HCCL's variables, when no setting gives it."""

from typing import NamedTuple

from precision.chips import Chip
from precision.formats import FLOAT32, DataType
from precision.modes import Collective, CollectiveOrder, Overflow, Reduction
from precision.policy.hccl_variables import HcclVariables

_ALGORITHMS = {"ring": CollectiveOrder.RING, "h-d_r": CollectiveOrder.RHD}
_STRICT_COLLECTIVES = ("HcclAllReduce", "HcclReduceScatter")


class CollectiveCall(NamedTuple):
    """What can change a collective's order. The defaults describe a usual call."""

    collective: Collective = "HcclAllReduce"
    ranks: int = 8
    dtype: DataType = FLOAT32
    reduction: Reduction = "sum"


class ChosenOrder(NamedTuple):
    """An order, and why it was chosen.

    Attributes:
        cause: Who chose it, in words.
        facts: The `facts.toml` keys of the evidence for the choice.
        unmet: A sentence for each request in HCCL's variables that the order does not meet.
    """

    order: CollectiveOrder
    cause: str
    facts: tuple[str, ...] = ()
    unmet: tuple[str, ...] = ()


def choose_order(
    chip: Chip, overflow: Overflow, variables: HcclVariables, call: CollectiveCall
) -> ChosenOrder:
    """The order of `call`: HCCL_DETERMINISTIC's, or else HCCL_ALGO's, or else the chip's."""
    if (hccl := chip.hccl) is None:
        return ChosenOrder(CollectiveOrder.MESH, "by definition", ("collectives.reference",))
    determinism, algorithm = variables.determinism(), variables.algorithm(call.collective)
    facts: tuple[str, ...] = ("collectives.deterministic",)
    unmet: tuple[str, ...] = ()
    if determinism == "false":
        facts = () if hccl.repeats else ("collectives.unrepeatable",)
    elif determinism == "strict":
        if obstacle := _against_strict(chip, overflow, call):
            unmet = (f"HCCL_DETERMINISTIC=strict is not supported {obstacle}.",)
        # Too few ranks for the strict order are two at most, whose sum is the same in any order.
        elif hccl.strict and call.ranks >= hccl.strict.least_ranks:
            return ChosenOrder(CollectiveOrder.STRICT, "as HCCL_DETERMINISTIC asks", facts)

    if algorithm:
        asked, facts = _ALGORITHMS.get(algorithm), ("collectives.algo", *facts)
        if asked and asked in hccl.algorithms:
            return ChosenOrder(asked, "as HCCL_ALGO asks", (*facts, "collectives.one_level"), unmet)
        lack = f"supported on {chip.name}" if asked else "modelled"
        unmet += (f"HCCL_ALGO's algorithm {algorithm!r} is not {lack}.",)
    return ChosenOrder(hccl.order, "the chip's default", ("collectives.default", *facts), unmet)


def usual_order(chip: Chip, overflow: Overflow, variables: HcclVariables) -> CollectiveOrder:
    """The order of a usual all-reduce. Malformed `variables` count as unset."""
    try:
        return choose_order(chip, overflow, variables, CollectiveCall()).order
    except ValueError:
        return choose_order(chip, overflow, HcclVariables(), CollectiveCall()).order


def _against_strict(chip: Chip, overflow: Overflow, call: CollectiveCall) -> str | None:
    """The words for why `call` cannot have the strict order, if it cannot."""
    limits, on_chip = chip.hccl.strict if chip.hccl else None, f"on {chip.name}"
    if limits is None:
        return on_chip
    if overflow is Overflow.SATURATION:
        return "in saturation mode"
    if call.collective not in _STRICT_COLLECTIVES:
        return f"for {call.collective}"
    if call.reduction not in limits.reductions:
        return f"for {call.reduction} {on_chip}"
    if limits.types is not None and call.dtype not in limits.types:
        return f"for {call.dtype} {on_chip}"
    return None
