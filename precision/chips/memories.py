"""Each chip's memories, and the paths that copies may take between them."""

import dataclasses
import enum
from collections.abc import Mapping

from precision.chips import Chip, Family

BLOCK = 32  # Bytes. Copies and vector instructions count in these.
_KIB = 1024


class Buffer(enum.StrEnum):
    """A physical memory."""

    GM = "GM"
    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    BT = "BT"
    FB = "FB"


ALIGNMENT = dict(zip(Buffer, (1, BLOCK, BLOCK, 512, 512, 64, 64, 128), strict=True))

# source | destination | forms | pipe | 910A, 310P, A2 and A3, 950. "g" is by way of global memory.
_PATHS = """
GM  | UB      | blocks      | MTE2 | y y y y
UB  | GM      | blocks      | MTE3 | y y y y
GM  | UB      | slice nd2nz | MTE2 | - y y y
UB  | GM      | slice nz2nd | MTE3 | - y y y
GM  | UB      | pad         | MTE2 | - - y y
UB  | GM      | pad         | MTE3 | - - y y
UB  | UB      | blocks      | V    | y y y y
GM  | L1      | blocks      | MTE2 | y y y y
GM  | L1      | nd2nz       | MTE2 | - y y y
UB  | L1      | blocks      | MTE3 | - y g y
UB  | L1      | nd2nz pad   | MTE3 | - - g y
L1  | GM      | blocks      | MTE3 | - - y -
L1  | BT      | blocks      | MTE1 | - - y y
L1  | FB      | blocks      | FIX  | - - y y
L1  | L0C     | enhanced    | MTE1 | - - y -
L0C | GM L1   | co1         | FIX  | - - y y
L0C | UB      | enhanced    | V    | - y - -
L1  | L0A L0B | fractals    | MTE1 | y y y y
GM  | L0A L0B | fractals    | MTE2 | y y y -
GM  | L1      | fractals    | MTE2 | y y y -
"""


@dataclasses.dataclass(frozen=True)
class Path:
    """A way from one memory to another."""

    pipe: str
    through_global: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoreDesign:
    """What a kernel can tell of its chip.

    Attributes:
        sizes: In bytes.
        positions: The memory behind each of pyasc's positions that differs between chips.
        is_split: Whether the UB belongs to vector cores, and all else to cube cores.
        events: How many flags there are between two pipes.
        linked_cards: HCCS joins each group of so many cards.
        left_is_nz: Whether L0A's fractals go down its columns, and not along its rows.
        shifts_accumulator: Whether a scale word can shift int32 first.
        software_nd2nz: Whether ND to NZ into the UB is a loop that departs from its documents.
        extremes_use_scratch: Whether `reduce_max` and `reduce_min` write to the scratch given.
        compare_heeds_mask: Whether a comparison takes only the lanes of its mask.
    """

    sizes: Mapping[Buffer, int]
    positions: Mapping[str, Buffer]
    paths: Mapping[tuple[Buffer, Buffer, str], Path]
    is_split: bool
    events: int = 8
    linked_cards: int = 1
    left_is_nz: bool = False
    shifts_accumulator: bool = True
    software_nd2nz: bool = False
    extremes_use_scratch: bool = True
    compare_heeds_mask: bool = False

    def buffer(self, position: str) -> Buffer:
        """The memory behind a position."""
        return self.positions.get(position) or _POSITIONS[position]


_POSITIONS = {
    "GM": Buffer.GM,
    **dict.fromkeys(("A1", "B1"), Buffer.L1),
    "A2": Buffer.L0A,
    "B2": Buffer.L0B,
    "CO1": Buffer.L0C,
    **dict.fromkeys(("VECIN", "VECOUT", "VECCALC"), Buffer.UB),
    "C2PIPE2GM": Buffer.FB,
}


def _paths(column: int) -> dict[tuple[Buffer, Buffer, str], Path]:
    rows = ([cell.split() for cell in line.split("|")] for line in _PATHS.strip().splitlines())
    return {
        (Buffer(source), Buffer(target), form): Path(pipe, chips[column] == "g")
        for (source,), targets, forms, (pipe,), chips in rows
        for target in targets
        for form in forms
        if chips[column] != "-"
    }


def _sizes(*kibibytes: float) -> dict[Buffer, int]:
    return {buffer: int(n * _KIB) for buffer, n in zip(list(Buffer)[1:], kibibytes, strict=True)}


_FIRST = CoreDesign(
    sizes=_sizes(256, 1024, 64, 64, 256, 0, 0),
    positions={"C1": Buffer.UB, "C2": Buffer.L0C, "CO2": Buffer.UB},
    paths=_paths(0),
    is_split=False,
    events=4,
)
_A2 = CoreDesign(
    sizes=_sizes(192, 512 - 128 / _KIB, 64, 64, 128, 1, 7),
    positions={"C1": Buffer.L1, "C2": Buffer.BT, "CO2": Buffer.GM},
    paths=_paths(2),
    is_split=True,
    linked_cards=8,
    software_nd2nz=True,
)
_DESIGNS = {
    Family.FIRST_TRAINING: _FIRST,
    Family.FIRST_INFERENCE: dataclasses.replace(_FIRST, paths=_paths(1), events=8),
    Family.A2: _A2,
    Family.A5: CoreDesign(
        sizes=_sizes(248, 512, 64, 64, 256, 4, 16),
        positions=_A2.positions,
        paths=_paths(3),
        is_split=True,
        left_is_nz=True,
        shifts_accumulator=False,
        extremes_use_scratch=False,
        compare_heeds_mask=True,
    ),
    Family.REFERENCE: _A2,
}


def core_design(chip: Chip) -> CoreDesign:
    """A chip's cores. A reference profile has those of Atlas A2."""
    return _DESIGNS[chip.family]


def round_up(size: int, multiple: int) -> int:
    """The least multiple that is not below `size`."""
    return size + -size % multiple
