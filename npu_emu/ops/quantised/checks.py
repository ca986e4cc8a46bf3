"""The checks of a quantised operator's arguments, whose errors name the operator and the chip."""

from collections.abc import Collection
from typing import NamedTuple

from jax import Array

from npu_emu.dispatch.call import type_of
from precision.errors import NoRule, UnsupportedOnChip
from precision.formats import DataType


class Checks(NamedTuple):
    """Raises `UnsupportedOnChip` for arguments that `operator` does not take on `chip`."""

    operator: str
    chip: str

    def require(self, condition: object, rule: str) -> None:
        """Raise unless `condition` holds. `rule` is a sentence that says what is needed."""
        if not condition:
            raise UnsupportedOnChip(f"{self.operator} on {self.chip}: {rule}")

    def one_of(self, name: str, value: object, choices: Collection[object]) -> None:
        """Raise unless `value`, which the message calls `name`, is among `choices`."""
        listed = " or ".join(map(str, dict.fromkeys(choices)))
        self.require(value in choices, f"{name} must be {listed}, not {value}.")

    def tensor(
        self,
        name: str,
        x: Array | None,
        types: Collection[DataType],
        shapes: Collection[tuple[int, ...]],
    ) -> None:
        """Raise unless the argument `name` is None, or has one of `types` and one of `shapes`."""
        if x is not None:
            self.one_of(f"the dtype of {name}", bool if x.dtype == bool else type_of(x), types)
            self.one_of(f"the shape of {name}", x.shape, shapes)

    def not_emulated(self, feature: str, remedy: str) -> NoRule:
        """The error for a `feature` that a device may have, but the emulator lacks."""
        return NoRule(f"{self.operator}: npu-emu does not emulate {feature}. {remedy}")
