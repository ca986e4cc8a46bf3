"""Reading HCCL's environment variables, HCCL_DETERMINISTIC and HCCL_ALGO."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from precision.errors import choose
from precision.modes import Collective

HCCL_VARIABLES = ("HCCL_DETERMINISTIC", "HCCL_ALGO")

_DETERMINISM = {name: name for name in ("false", "true", "strict")}
_OPERATORS = "allreduce reducescatter reduce allgather broadcast scatter alltoall".split()  # noqa: SIM905
_EVERY_OPERATOR = ""
_LEVEL = re.compile(r"(level[0-3]):([\w-]+)")


class HcclVariables(NamedTuple):
    """The variables' text. It is parsed on use, so a program with no collective never minds it."""

    deterministic: str = ""
    algo: str = ""

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        """Take the variables from `environment`."""
        return cls(*(environment.get(name, "").strip() for name in HCCL_VARIABLES))

    def made_deterministic(self) -> Self:
        """These variables, with HCCL_DETERMINISTIC true if it was off."""
        is_off = self.deterministic.lower() in ("", "false")
        return self._replace(deterministic="true") if is_off else self

    def determinism(self) -> str:
        """HCCL_DETERMINISTIC, as "false", "true" or "strict"."""
        return choose("HCCL_DETERMINISTIC", self.deterministic or "false", _DETERMINISM)

    def algorithm(self, collective: Collective) -> str | None:
        """The lower-case name of the algorithm that HCCL_ALGO gives `collective` at level 1."""
        entries = self._entries()
        own = collective.removeprefix("Hccl").lower()
        name = entries.get(own, entries.get(_EVERY_OPERATOR, {})).get("level1")
        return None if name in ("na", "null") else name

    def _entries(self) -> dict[str, dict[str, str]]:
        """For each operator in HCCL_ALGO, the algorithm at each of its levels."""
        entries: dict[str, dict[str, str]] = {}
        for entry in filter(None, "".join(self.algo.lower().split()).split("/")):
            operator, named, levels = entry.rpartition("=")
            if named and operator not in _OPERATORS:
                raise self._malformed(f"{operator!r} is none of {', '.join(_OPERATORS)}")
            if operator in entries:
                raise self._malformed(f"{operator or 'the default'} is given twice")
            entries[operator] = {}
            for level in levels.removesuffix(";").split(";"):
                if not (found := _LEVEL.fullmatch(level)):
                    raise self._malformed(f"{level!r} is not a level with its algorithm")
                if found[1] in entries[operator]:
                    raise self._malformed(f"{found[1]} is given twice")
                entries[operator][found[1]] = found[2]
        return entries

    def _malformed(self, why: str) -> ValueError:
        return ValueError(
            f"HCCL_ALGO={self.algo!r} is malformed: {why}. Write 'level0:NA;level1:ring', or "
            "'allreduce=level0:NA;level1:ring/reducescatter=level0:NA;level1:H-D_R'."
        )
