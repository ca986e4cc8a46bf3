"""The policy: from an operator, its dtype and the settings to a `Lowering`, which says how it runs.

`cube` and `vector` lower the operators of each unit, and `instructions` the work that no precision
mode changes. `settings` and `config_files` hold the user's choices.
"""

import dataclasses

from precision.chips import Chip, find_chip
from precision.chips.facts import fact
from precision.chips.kernels import FP32
from precision.formats import FLOAT32, DataType
from precision.modes import PrecisionMode, Unit
from precision.operators import TABLE
from precision.policy.cube import adds_in_float32 as adds_in_float32
from precision.policy.cube import lower_cube
from precision.policy.cube import lower_mmad as lower_mmad
from precision.policy.cube import lower_mx as lower_mx
from precision.policy.instructions import lower_instruction as lower_instruction
from precision.policy.instructions import lower_to_host as lower_to_host
from precision.policy.lowering import CallTraits, Lowering
from precision.policy.settings import Settings
from precision.policy.steps import TENSOR_FORMATS as TENSOR_FORMATS
from precision.policy.steps import amend, with_overflow
from precision.policy.vector import lower_vector


def lower(operator: str, origin: DataType, settings: Settings, traits: CallTraits) -> Lowering:
    """Decide how `operator` runs on operands of type `origin`, or raise `UnsupportedOnChip`."""
    row = TABLE[operator]
    settings.hardware.require(origin, operator)
    lower_on_unit = lower_cube if row.unit is Unit.CUBE else lower_vector
    lowering = lower_on_unit(row, origin, settings, traits)
    return amend(with_overflow(lowering, settings), traits=traits)


def lower_fused(lowering: Lowering, settings: Settings) -> Lowering:
    """Lower `lowering`'s operator again, in float32, as one step of a fused kernel."""
    plain = dataclasses.replace(
        settings, precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE, customize_dtypes=None
    )
    wide = lower(lowering.operator, FLOAT32, plain, lowering.traits or CallTraits())
    facts = (fact("modes.fusion"), *wide.facts[1:])
    return dataclasses.replace(wide, reason="it is fused with its neighbours", facts=facts)


def has_kernel(operator: str, chip: Chip) -> bool:
    """Whether the chip has the operator at all."""
    return bool(TABLE[operator].kernels[chip.family])


def has_float32_kernel(lowering: Lowering) -> bool:
    """Whether `lowering`'s operator has a float32 kernel on `lowering`'s chip."""
    family = find_chip(lowering.chip)[0].family
    return FP32 in TABLE[lowering.operator].kernels[family]
