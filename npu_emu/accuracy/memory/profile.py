"""`MemoryProfile`: what a run held in one device's memory. Every size is in bytes."""

import collections
import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Kind(enum.StrEnum):
    """What a block of memory turned out to be. The values are the words that reports show."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMISER = "optimiser state"
    ACTIVATIONS = "activations"  # Results of a forward pass.
    CACHE = "KV cache"  # That of transformers. Any other counts as activations.
    WEIGHT_COPIES = "copies of weights"  # Autocast's, and those that FSDP gathers.
    COMMUNICATION = "communication buffers"  # Those of DDP and FSDP.
    BUFFERS = "buffers"  # Those that modules register.
    INPUTS = "inputs"
    TEMPORARIES = "temporaries"  # Working memory of a backward pass or of an optimiser's step.
    OTHER = "other"


class Place(NamedTuple):
    """A moment of a run. `phase` is "forward", "backward", "optimiser", or "" outside them."""

    step: int = 0
    phase: str = ""
    module: str = ""
    source: str = ""  # The user's "file:line".

    def __str__(self) -> str:
        during = {"": "", "optimiser": "the optimiser's update of "}.get(
            self.phase, f"the {self.phase} pass of "
        )
        module = f", in {self.module}" if self.module else ""
        return f"{during}step {self.step}{module}" + (f", at {self.source}" if self.source else "")


class Part(NamedTuple):
    """The memory of one kind. Activations have a part for each `module` that made some."""

    kind: Kind
    module: str
    size: int


class Sample(NamedTuple):
    """The fullest moment of a stretch of the run. `time` counts the allocations until then."""

    time: int
    step: int
    reserved: int
    sizes: Mapping[Kind, int]

    @property
    def allocated(self) -> int:
        """The memory in use, of all kinds."""
        return sum(self.sizes.values())


class Shortage(NamedTuple):
    """A request for which the device had no room, and what it held then.

    Attributes:
        limit: What the process could reserve: the capacity, or the fraction that it had set.
        went_on: Whether a dry run granted the request anyway, so that the peak is the full need.
        was_caught: Whether the script got the error, and used the device again afterwards.
    """

    place: Place
    requested: int
    reserved: int
    limit: int
    parts: tuple[Part, ...]
    went_on: bool = False
    was_caught: bool = False

    @property
    def allocated(self) -> int:
        """The memory that was in use."""
        return sum(part.size for part in self.parts)


def by_kind(parts: Iterable[Part]) -> dict[Kind, int]:
    """The total size of each kind among `parts`, the largest first."""
    totals: collections.Counter[Kind] = collections.Counter()
    for part in parts:
        totals[part.kind] += part.size
    return dict(totals.most_common())


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryProfile:
    """What a run held on one device. `report.memory` has one for each device and rank.

    Attributes:
        rank: The rank, or None outside a distributed run.
        allocated: The peak of the memory in use, as `max_memory_allocated()` gives it.
        reserved: The peak of what the allocator took, as `max_memory_reserved()` gives it.
        place: When and where the peak of `allocated` came.
        parts: What that peak consists of, the largest first. They sum to it exactly.
        timeline: A few hundred moments at most, in order. The peak is among them.
        out_of_memory: The shortage that ended the run, or else the first, even if it was caught.
    """

    device: int
    rank: int | None
    capacity: int
    allocated: int
    reserved: int
    place: Place
    parts: tuple[Part, ...]
    timeline: tuple[Sample, ...] = ()
    out_of_memory: Shortage | None = None

    @property
    def fits(self) -> bool:
        """Whether the device had room for every request."""
        return self.out_of_memory is None

    @property
    def kinds(self) -> dict[Kind, int]:
        """The peak's bytes of each kind, such as `kinds["weights"]`, the largest first."""
        return by_kind(self.parts)

    @property
    def activations(self) -> dict[str, int]:
        """The peak's activations by the module that made them, the largest first."""
        return {part.module: part.size for part in self.parts if part.kind is Kind.ACTIVATIONS}

    def __repr__(self) -> str:
        from npu_emu.accuracy.memory.text import describe  # It imports this module.

        return "\n".join(describe([self]))

    def to_json(self) -> dict[str, Any]:
        """The profile as JSON's types, which `from_json` reads."""
        short = self.out_of_memory
        return vars(self) | {
            "place": self.place._asdict(),
            "parts": [part._asdict() for part in self.parts],
            "timeline": [sample._asdict() for sample in self.timeline],
            "out_of_memory": short
            and short._asdict()
            | {"place": short.place._asdict(), "parts": [part._asdict() for part in short.parts]},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "MemoryProfile":
        """The profile for which `to_json` gave `stored`."""
        short = stored["out_of_memory"]
        timeline = tuple(
            Sample(**sample | {"sizes": {Kind(k): n for k, n in sample["sizes"].items()}})
            for sample in stored["timeline"]
        )
        shortage = short and Shortage(**_with_place_and_parts(short))
        fields = _with_place_and_parts(stored)
        fields.update(timeline=timeline, out_of_memory=shortage)
        return cls(**fields)


def distress(profile: MemoryProfile) -> tuple[bool, bool, int]:
    """A key that is greatest for the device that is worst off."""
    short = profile.out_of_memory
    return bool(short and not short.was_caught), bool(short), profile.allocated


def _with_place_and_parts(stored: Mapping[str, Any]) -> dict[str, Any]:
    parts = tuple(Part(Kind(x["kind"]), x["module"], x["size"]) for x in stored["parts"])
    return {**stored, "place": Place(**stored["place"]), "parts": parts}
