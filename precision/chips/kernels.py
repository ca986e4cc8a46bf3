"""Types that describe a chip's operator kernels: their dtypes, chip families and matmul shapes."""

import dataclasses
import enum
import math
from typing import NamedTuple

from precision.formats import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, BlockFormat, DataType, Format

TILE = 128  # A matmul's result is shared among the Cube cores in square tiles with this side.


class Family(enum.Enum):
    """Chips that share their operator kernels."""

    FIRST_TRAINING = enum.auto()
    FIRST_INFERENCE = enum.auto()
    A2 = enum.auto()
    A5 = enum.auto()
    REFERENCE = enum.auto()


class Signature(NamedTuple):
    """The formats that one kernel takes and gives."""

    input: Format
    output: Format

    def __str__(self) -> str:
        return str(self.input) if self.input == self.output else f"{self.input}>{self.output}"


FP32 = Signature(FLOAT32, FLOAT32)
FP16 = Signature(FLOAT16, FLOAT16)
BF16 = Signature(BFLOAT16, BFLOAT16)
FP16_TO_FP32 = Signature(FLOAT16, FLOAT32)
BF16_TO_FP32 = Signature(BFLOAT16, FLOAT32)
HIF8_TO_FP32 = Signature(HIFLOAT8, FLOAT32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inheritance:
    """A chip family's kernels and mixed-precision lists, as changes to the family `base`'s.

    Where an `OperatorRecord` lists its own for the inheriting family, those are used instead.
    """

    base: Family
    # Kernels that every operator gains over family `base`, unless it has one for that input format.
    adds: tuple[Signature, ...] = ()
    adds_on_cube: tuple[Signature, ...] = ()  # Kernels that only Cube operators gain over `base`.
    lacks_formats: tuple[Format, ...] = ()  # Drop the base chip family's kernels for these inputs.
    lacks_operators: tuple[str, ...] = ()  # Operator types that have no kernel at all.
    keeps_details: bool = True  # Whether to inherit the quirks in `kernel_details.py` from `base`.


class MatmulShape(NamedTuple):
    """An [m, k] by [k, n] product of `input` operands, on a SoC with `cores` Cube cores."""

    m: int
    k: int
    n: int
    input: DataType | BlockFormat
    left_transposed: bool
    cores: int

    @property
    def tiles(self) -> int:
        """How many `TILE` by `TILE` squares, which the Cube cores share out, cover the result."""
        return math.ceil(self.m / TILE) * math.ceil(self.n / TILE)
