"""One device's blocks, its fullest moment and its timeline, in bounded memory.

A block is often known for what it is only later: a result becomes a gradient when autograd stores
it. So a new label also corrects every kept moment that the block has lived through.
"""

import dataclasses
from typing import NamedTuple

from npu_emu.accuracy.memory.profile import Kind, MemoryProfile, Part, Place, Sample, Shortage

MOST_SAMPLES = 400
Label = tuple[Kind, str]  # A kind, and for activations their module.


class _Block(NamedTuple):
    size: int
    label: Label
    born: int


@dataclasses.dataclass(slots=True)
class _Moment:
    time: int
    place: Place
    allocated: int
    reserved: int
    sizes: dict[Label, int]

    def parts(self) -> tuple[Part, ...]:
        parts = (Part(*label, size) for label, size in self.sizes.items() if size)
        return tuple(sorted(parts, key=lambda part: (-part.size, part)))


def _move(sizes: dict[Label, int], size: int, old: Label, new: Label) -> None:
    sizes[old] -= size
    sizes[new] = sizes.get(new, 0) + size


class Books:
    """The account of one device. Its time is the number of allocations so far.

    Args:
        held: The size of each block that is in use already, by address.
        reserved: What the allocator has reserved already.
    """

    def __init__(self, held: dict[int, int], reserved: int) -> None:
        unknown = (Kind.OTHER, "")
        self.capacity = 0  # Known from the first request on.
        self._blocks = {address: _Block(size, unknown, 0) for address, size in held.items()}
        self._time, self._allocated = 0, sum(held.values())
        self._reserved = self._most_reserved = reserved
        self._by_module = {unknown: self._allocated}
        self._by_kind = self._by_module.copy()  # The same sizes, with "" for every module.
        self._peak = self._now(Place(), self._by_module)
        self._samples = [self._now(Place(), self._by_kind)]
        self._stretch = 1  # The time that one sample stands for.
        self._shortages: list[tuple[Shortage, _Moment]] = []  # The first and the latest.

    def _now(self, place: Place, sizes: dict[Label, int]) -> _Moment:
        return _Moment(self._time, place, self._allocated, self._reserved, sizes.copy())

    def _count(self, label: Label, size: int) -> None:
        kind = (label[0], "")
        self._allocated += size
        self._by_module[label] = self._by_module.get(label, 0) + size
        self._by_kind[kind] = self._by_kind.get(kind, 0) + size

    def add(self, address: int, size: int, label: Label, place: Place) -> None:
        """Count a new block."""
        self._time += 1
        self._blocks[address] = _Block(size, label, self._time)
        self._count(label, size)
        if self._allocated > self._peak.allocated:
            self._peak = self._now(place, self._by_module)
        last = self._samples[-1]
        if last.time // self._stretch != self._time // self._stretch:
            self._samples.append(self._now(place, self._by_kind))
            if len(self._samples) > MOST_SAMPLES:
                self._halve_timeline()
        elif self._allocated > last.allocated:
            self._samples[-1] = self._now(place, self._by_kind)

    def _halve_timeline(self) -> None:
        self._stretch *= 2
        pairs = (self._samples[i : i + 2] for i in range(0, len(self._samples), 2))
        self._samples = [max(pair, key=lambda moment: moment.allocated) for pair in pairs]

    def remove(self, address: int) -> None:
        """Stop counting a block."""
        if block := self._blocks.pop(address, None):
            self._count(block.label, -block.size)

    def reserve(self, total: int) -> None:
        """Note how much the allocator holds."""
        self._reserved, self._most_reserved = total, max(total, self._most_reserved)

    def run_out(self, size: int, limit: int, place: Place, went_on: bool) -> None:
        """Note a request that did not fit."""
        if not (went_on and self._shortages):
            shortage = Shortage(place, size, self._reserved, limit, (), went_on)
            self._shortages[1:] = [(shortage, self._now(place, self._by_module))]

    def _shortage(self) -> Shortage | None:
        if not self._shortages:
            return None
        is_over = self._shortages[-1][1].time < self._time
        shortage, moment = self._shortages[0 if is_over else -1]
        return shortage._replace(parts=moment.parts(), was_caught=is_over and not shortage.went_on)

    def relabel(self, address: int, kind: Kind, unless: frozenset[Kind]) -> None:
        """Count a live block as `kind` from its birth on, `unless` its kind is among those."""
        block = self._blocks.get(address)
        if block is None or block.label[0] is kind or block.label[0] in unless:
            return
        size, old, born = block
        new, old_kind = (kind, ""), (old[0], "")
        self._blocks[address] = _Block(size, new, born)
        self._count(old, -size)
        self._count(new, size)
        for moment in (self._peak, *(moment for _, moment in self._shortages)):
            if moment.time >= born:
                _move(moment.sizes, size, old, new)
        for moment in reversed(self._samples):
            if moment.time < born:
                break
            _move(moment.sizes, size, old_kind, new)

    def profile(self, device: int, rank: int | None) -> MemoryProfile:
        """The account so far."""
        timeline = tuple(
            Sample(x.time, x.place.step, x.reserved, {k: n for (k, _), n in x.sizes.items() if n})
            for x in self._samples
        )
        peak = self._peak
        return MemoryProfile(
            device=device,
            rank=rank,
            capacity=self.capacity,
            allocated=peak.allocated,
            reserved=self._most_reserved,
            place=peak.place,
            parts=peak.parts(),
            timeline=timeline,
            out_of_memory=self._shortage(),
        )
