"""Each SoC's size. SoCs of one chip share its arithmetic."""

import dataclasses

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Soc:
    """One part. `memory` is what torch_npu sees if that is known, or else the nominal size."""

    name: str
    chip: str
    code: int
    cube_cores: int
    vector_cores: int
    memory: int
    l2_cache: int


# names | chip | first code | cube and vector cores | memory and L2 in MiB
_TABLE = """
910PremiumA 910ProA 910A            | 910A | 100 | 32 0  | 32768 32
910ProB                             | 910A | 103 | 30 0  | 32768 32
310P1                               | 310P | 200 | 10 8  | 22886 16
310P3                               | 310P | 202 | 8 7   | 44280 16
910B1 910B2 910B2C                  | 910B | 220 | 24 48 | 62420 192
910B3                               | 910B | 223 | 20 40 | 62420 192
910B4                               | 910B | 224 | 20 40 | 30208 96
910B4-1                             | 910B | 225 | 20 40 | 30208 168
910_9391 910_9392 910_9381 910_9382 | A3   | 250 | 24 48 | 62740 192
910_9372                            | A3   | 254 | 20 40 | 62740 192
910_9362                            | A3   | 255 | 20 40 | 62740 168
910_9363                            | A3   | 256 | 20 40 | 32768 168
950PR_9579                          | 950  | 260 | 28 56 | 131072 128
950PR_9599                          | 950  | 260 | 36 72 | 131072 128
950DT_9582                          | 950  | 260 | 32 64 | 98304 128
"""


def _parse(line: str) -> list[Soc]:
    names, (chip,), *numbers = (cell.split() for cell in line.split("|"))
    code, cube, vector, memory, l2_cache = (int(n) for cell in numbers for n in cell)
    return [
        Soc(f"Ascend{name}", chip, code + offset, cube, vector, memory * MIB, l2_cache * MIB)
        for offset, name in enumerate(names)
    ]


SOCS = {soc.name: soc for line in _TABLE.strip().splitlines() for soc in _parse(line)}


def find_soc(name: str) -> Soc:
    """A SoC by name. An unlisted variant of the 950 takes the sizes of its listed sibling."""
    sibling = "Ascend950DT_9582" if "DT" in name else "Ascend950PR_9599"
    return SOCS.get(name) or dataclasses.replace(SOCS[sibling], name=name)
