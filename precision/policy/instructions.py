"""Lowerings of work that no precision mode changes: single instructions, and host fallbacks."""

from precision.chips.facts import fact
from precision.formats import DataType
from precision.modes import Rounding, Unit
from precision.policy.lowering import Lowering
from precision.policy.settings import Settings
from precision.policy.steps import with_overflow


def lower_instruction(
    name: str,
    origin: DataType,
    output: DataType,
    settings: Settings,
    fact_key: str,
    *,
    unit: Unit = Unit.VECTOR,
    rounding: Rounding = Rounding.NEAREST_EVEN,
) -> Lowering:
    """Describe a cast or a single instruction from `origin` to `output`, backed by one fact."""
    lowering = Lowering(
        operator=name,
        chip=settings.chip,
        unit=unit,
        origin=origin,
        input=origin,
        compute=origin,
        output=output,
        output_rounding=rounding,
        reason="its types are given, so no precision mode applies",
        facts=(fact(fact_key),),
    )
    return with_overflow(lowering, settings)


def lower_to_host(name: str, origin: DataType, settings: Settings) -> Lowering:
    """Describe an operator that the emulator lacks, which runs in the host's arithmetic."""
    return Lowering(
        operator=name,
        chip=settings.chip,
        unit=Unit.HOST,
        origin=origin,
        input=origin,
        compute=origin,
        output=origin,
        reason="it is not emulated, so it runs in the host's arithmetic",
        facts=(fact("pytorch.fallback"),),
    )
