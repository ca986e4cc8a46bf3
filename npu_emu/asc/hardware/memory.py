"""A memory as bytes, and its record of who has touched each of them."""

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from precision.chips.memories import Buffer

Host = np.ndarray[Any, Any]
Places = slice | Host  # Elements of some size, counted from the start of a memory.

_NOBODY = np.iinfo(np.int32).max
_UNWRITTEN = 0xFF  # As any float, it is NaN.


class Touch(enum.StrEnum):
    """What an instruction does to memory."""

    READ = "reads"
    WRITE = "writes"
    ADD = "adds to"
    MAX = "takes the maximum with"
    MIN = "takes the minimum with"

    def conflicts_with(self, other: "Touch") -> bool:
        """Whether the order of the two matters."""
        return self is not other or self is Touch.WRITE


class Memory:
    """One core's buffer, or one array in global memory.

    Instructions are numbered in the order of the program, and a pipe completes them in that order.
    So for each pipe, only the latest that touched a byte needs to be remembered.
    """

    def __init__(
        self, name: str, buffer: Buffer, data: Host, unit: int = 1, device: int | None = None
    ) -> None:
        self.name, self.buffer, self.data, self.device = name, buffer, data, device
        self.is_changed = False
        self._unit = unit  # The bytes that share a record.
        self._written: Host | None = None  # None if all of it is.
        self._latest: dict[tuple[Touch, str], Host] = {}
        self._earliest: dict[Touch, Host] = {}  # Cores run in turn, so this finds the others'.

    @classmethod
    def local(cls, buffer: Buffer, size: int) -> "Memory":
        """A core's own memory, which nothing has written."""
        memory = cls(str(buffer), buffer, np.full(size, _UNWRITTEN, np.uint8))
        memory.set_written(slice(None), False)
        return memory

    def elements(self, dtype: np.dtype[Any]) -> Host:
        """All of it, as a type."""
        return self.data[: len(self.data) - len(self.data) % dtype.itemsize].view(dtype)

    def cells(self, places: Places, size: int) -> Places:
        """The records of some elements."""
        if isinstance(places, slice):
            return slice(places.start * size // self._unit, -(-places.stop * size // self._unit))
        if size <= self._unit:
            return places * size // self._unit
        return places[..., None] * (size // self._unit) + np.arange(size // self._unit)

    def _record(self, fill: Any, dtype: type = np.int32) -> Host:
        length = -(-len(self.data) // self._unit)
        return np.full(length, fill, dtype) if fill else np.zeros(length, dtype)

    def written(self, cells: Places) -> Host | None:
        """Which of some cells hold a value, or None if all do."""
        if self._written is None or (found := self._written[cells]).all():
            return None
        return found

    def set_written(self, cells: Places, written: Any) -> None:
        """Say which of some cells hold a value."""
        if self._written is None and not np.all(written):
            self._written = self._record(True, bool)
        if self._written is not None:
            self._written[cells] = written

    def conflicts(self, cells: Places, touch: Touch, first: int) -> Iterator[tuple[int, Touch]]:
        """Earlier instructions that a touch may race with. This core's begin at `first`."""
        for other, numbers in self._earliest.items():
            if touch.conflicts_with(other) and (number := numbers[cells].min()) < first:
                yield int(number), other
        for (other, _), numbers in self._latest.items():
            if touch.conflicts_with(other) and (number := numbers[cells].max()) >= first:
                yield int(number), other

    def note(self, cells: Places, touch: Touch, pipe: str, number: int) -> None:
        """Remember that an instruction has touched some cells."""
        if (touch, pipe) not in self._latest:
            self._latest[touch, pipe] = self._record(0)
        self._latest[touch, pipe][cells] = number
        if self.buffer is Buffer.GM:
            if touch not in self._earliest:
                self._earliest[touch] = self._record(_NOBODY)
            self._earliest[touch][cells] = np.minimum(self._earliest[touch][cells], number)
