"""The record of one operator type."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Self, TypeVar

from precision.chips import INHERITANCES, Chip, Family
from precision.chips.kernels import BF16, FP16, FP32, Signature
from precision.modes import MixList, Unit

T = TypeVar("T")


class Autocast(enum.Enum):
    """What autocast does with an operator's floating-point operands."""

    LOWER = enum.auto()  # Cast the operands to the autocast dtype.
    FLOAT32 = enum.auto()
    FLOAT32_BY_DEFAULT = enum.auto()  # Cast to float32, unless a PyTorch call gives a dtype.
    PROMOTE = enum.auto()  # In PyTorch only, cast to float32 if the operands' dtypes differ.
    BANNED = enum.auto()  # Raise an error.


def per_family(*, on_910a: T, on_310p: T, on_a2: T) -> Mapping[Family, T]:
    """Map the 910A, 310P and A2 chip families to values. Other families inherit these."""
    return {Family.FIRST_TRAINING: on_910a, Family.FIRST_INFERENCE: on_310p, Family.A2: on_a2}


ALL_FLOATS = per_family(on_910a=(FP16, FP32), on_310p=(FP16, FP32), on_a2=(FP16, BF16, FP32))
GREY = per_family(on_910a=MixList.GREY, on_310p=MixList.GREY, on_a2=MixList.GREY)


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorRecord:
    """All that is known of one operator type. The defaults suit a plain vector operator.

    Attributes:
        kernels, lists: Its kernels, and its list under mixed precision, on each family of chips.
        inferred: Whether those kernels are inferred, as no table of the vendor's gives them.
        autocast: None if autocast leaves its operands alone.
        pytorch: The names of the PyTorch operators that share its autocast class.
        versions: Other names for it in the vendor's files, which share this record.
        runs_as: For a type that only other frameworks emit, the type that does its work here.
        eager_stand_in: The type whose kernel aclnn uses where this one has none for the dtype.
        fast_only_by_name: Whether impl_mode high_performance skips it unless a setting names it.
        is_matmul: Whether it obeys `matmul_allow_hf32`. Other Cube operators are convolutions.
        bypasses_aclnn: Whether it bypasses aclnn while JIT compilation or internal formats are on.
        is_collective: Whether it reduces across ranks. No precision mode or fusion changes it.
    """

    name: str
    kernels: Mapping[Family, tuple[Signature, ...]] = dataclasses.field(
        default_factory=lambda: ALL_FLOATS
    )
    _: dataclasses.KW_ONLY
    lists: Mapping[Family, MixList] = dataclasses.field(default_factory=lambda: GREY)
    unit: Unit = Unit.VECTOR
    inferred: bool = False
    autocast: Autocast | None = None
    pytorch: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    runs_as: str | None = None
    eager_stand_in: str | None = None
    fast_only_by_name: bool = False
    is_matmul: bool = False
    bypasses_aclnn: bool = False
    is_collective: bool = False

    def table_fact(self, chip: Chip) -> str:
        """The `facts.toml` key for this operator's kernels and mixed-precision list on `chip`."""
        return "table.inferred" if self.inferred else chip.operator_table_fact

    def for_every_family(self) -> Self:
        """A copy with kernels and mixed-precision lists filled in for chips that inherit them."""
        kernels = {family: self._kernels_on(family) for family in INHERITANCES}
        lists = {family: self._list_on(family) for family in INHERITANCES}
        return dataclasses.replace(self, kernels=kernels, lists=lists)

    def _list_on(self, family: Family) -> MixList:
        inherits = INHERITANCES[family]
        if family in self.lists or inherits is None:
            return self.lists[family]
        return self._list_on(inherits.base)

    def _kernels_on(self, family: Family) -> tuple[Signature, ...]:
        inherits = INHERITANCES[family]
        if family in self.kernels or inherits is None:
            return self.kernels[family]
        if self.name in inherits.lacks_operators:
            return ()
        kept = [k for k in self._kernels_on(inherits.base) if k.input not in inherits.lacks_formats]
        added = inherits.adds + (inherits.adds_on_cube if self.unit is Unit.CUBE else ())
        return (*kept, *(new for new in added if all(new.input != k.input for k in kept)))
