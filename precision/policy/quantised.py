"""How the quantised operators run. Their types are given, so no precision mode changes them."""

from precision.chips import CHIPS
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, INT32, BlockFormat, DataType, Integer
from precision.modes import Rounding, Unit
from precision.operators import TABLE
from precision.policy.lowering import Lowering
from precision.policy.settings import Settings
from precision.policy.steps import amend, in_one_type, with_accumulator, with_overflow

_REASON = "its types are given, so no precision mode applies"


def lower_from_floats(
    name: str,
    origin: DataType,
    output: DataType,
    settings: Settings,
    *facts: str,
    rounding: Rounding = Rounding.NEAREST_EVEN,
) -> Lowering:
    """Describe the operator `name`, whose first operand is of the float type `origin`.

    Raise `UnsupportedOnChip` if its record has no kernel for that type on the chip.
    """
    row, chip = TABLE[name], settings.hardware
    inputs = [kernel.input for kernel in row.kernels[chip.family]]
    if not inputs:
        others = ", ".join(other.name for other in CHIPS if row.kernels[other.family])
        raise UnsupportedOnChip(f"{chip.name} has no {name} operator. Set chip to one of {others}.")
    if origin not in inputs:
        raise UnsupportedOnChip(
            f"{name} cannot take {origin} on {chip.name}. Cast to {' or '.join(map(str, inputs))}."
        )
    lowering = in_one_type(name, origin, settings, row.unit, _REASON)
    lowering = amend(lowering, *facts, compute=FLOAT32, output=output, output_rounding=rounding)
    if row.unit is not Unit.VECTOR:
        lowering = with_accumulator(lowering, settings)
    return with_overflow(lowering, settings)


def lower_quantised_product(
    name: str,
    types: tuple[DataType, DataType],
    output: DataType,
    settings: Settings,
    *facts: str,
    has_mx_scales: bool,
) -> Lowering:
    """Describe the product `name` of operands of these `types`, of 8 bits or fewer."""
    first, second = types
    lowering = amend(
        in_one_type(name, first, settings, Unit.CUBE, _REASON),
        *facts,
        compute=INT32 if isinstance(first, Integer) else FLOAT32,
        output=output,
    )
    if has_mx_scales:
        assert not isinstance(first, Integer)
        lowering = amend(lowering, "formats.mx", input=BlockFormat(f"MX {first}", first))
    elif second != first:
        lowering = amend(lowering, second_input=second)
    return with_overflow(with_accumulator(lowering, settings), settings)
