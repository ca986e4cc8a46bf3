"""How a collective runs: in its tensor's dtype, and in the order that the settings give it."""

import warnings
from typing import cast

from precision.errors import UnsupportedOnChip
from precision.formats import DataType, Format
from precision.modes import Collective
from precision.operators import OperatorRecord
from precision.policy.collective_choice import ChosenOrder, CollectiveCall, choose_order
from precision.policy.lowering import CallTraits, Lowering
from precision.policy.settings import Settings
from precision.policy.steps import TENSOR_FORMATS, amend, in_one_type


def order_of(settings: Settings, call: CollectiveCall) -> ChosenOrder:
    """The order of `call`. If the call rounds, this warns of each request that is not met."""
    if settings.collective_order_is_set:
        return ChosenOrder(settings.collective_order, "as collective_order asks")
    chosen = choose_order(settings.hardware, settings.overflow, settings.hccl, call)
    if call.reduction in ("sum", "prod") and isinstance(call.dtype, Format):
        instead = f"The order is {chosen.order} instead. To choose it, set collective_order."
        for request in chosen.unmet:
            warnings.warn(f"{request} {instead}", stacklevel=2)
    return chosen


def lower_collective(
    row: OperatorRecord, origin: DataType, settings: Settings, traits: CallTraits
) -> Lowering:
    """Describe a collective on tensors of dtype `origin`, which no precision mode changes."""
    if origin not in TENSOR_FORMATS:
        raise UnsupportedOnChip(
            f"{row.name} is emulated for float32, float16 and bfloat16, not {origin}."
        )
    call = CollectiveCall(cast(Collective, row.name), dtype=origin, reduction=traits.reduction)
    chosen = order_of(settings, call._replace(ranks=traits.ranks or call.ranks))
    reason = f"ranks add in the tensor's own dtype, in the {chosen.order} order, {chosen.cause}"
    plain = in_one_type(row.name, origin, settings, row.unit, reason)
    facts = ("collectives.dtype", f"collectives.{chosen.order}", *chosen.facts)
    return amend(plain, *facts, rank_order=chosen.order)
