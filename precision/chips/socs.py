"""Finding a SoC by its name. The SoCs themselves are listed in their chips' entries."""

import dataclasses

from precision.chips import CHIPS
from precision.chips.records import MIB, Soc

__all__ = ["MIB", "SOCS", "Soc", "find_soc"]

SOCS = {soc.name: soc for chip in CHIPS for soc in chip.socs}


def find_soc(name: str) -> Soc:
    """A SoC by name. An unlisted 950DT or 950PR variant takes the sizes of a listed DT or PR."""
    sibling = "Ascend950DT_9582" if "DT" in name else "Ascend950PR_9599"
    return SOCS.get(name) or dataclasses.replace(SOCS[sibling], name=name)
