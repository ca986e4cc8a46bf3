"""The allocator's options from `PYTORCH_NPU_ALLOC_CONF`, and the sizes that follow from them."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from precision.chips.memories import round_up
from precision.chips.socs import MIB

T = TypeVar("T")

BLOCK = 512  # Bytes. Every allocated block's size is a multiple of this.
SMALL_REQUEST = MIB  # Blocks up to this size come from the small pool.
SMALL_SEGMENT = 2 * MIB
_MEDIUM_REQUEST = 10 * MIB
_LARGE_SEGMENT = 20 * MIB
_SLOTS = 16  # `roundup_power2_divisions` holds a number for this many ranges of sizes.

# Keys that tune host memory and timing, which are not modelled.
IGNORED_KEYS = (
    "multi_stream_lazy_reclaim",
    "release_lock_on_npumalloc",
    "pinned_use_background_threads",
    "pin_memory_expandable_segments",
    "pinned_mem_register",
    "pinned_reserve_segment_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_max_cached_size_mb",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllocatorConfig:
    """The allocator's options, with sizes in bytes."""

    max_split_size: float = math.inf
    max_non_split_rounding: int = _LARGE_SEGMENT
    garbage_collection_threshold: float | None = None
    # For each `_slot`, n: its sizes round up to one of n steps between powers of two, if n > 1.
    divisions: tuple[int, ...] = ()
    expandable_segments: bool = False
    large_segment: int = _LARGE_SEGMENT
    expandable_page: int = _LARGE_SEGMENT
    base_alignment: int = 16 << 10
    large_multiple: int = 2 * MIB
    fraction: float = 1.0
    throw_on_oom: bool = False

    def block_size(self, padded: int) -> int:
        """The bytes in the block that serves a request of `padded` bytes, padding included."""
        steps = self.divisions[_slot(padded)] if self.divisions else 0
        if steps > 1 and padded > BLOCK * steps:
            return round_up(padded, (1 << (padded.bit_length() - 1)) // steps)
        return round_up(padded, BLOCK)

    def segment_size(self, size: int) -> int:
        """The bytes to reserve from the device for a block of `size`, when no cached block fits."""
        if size <= SMALL_REQUEST:
            return SMALL_SEGMENT
        if size < _MEDIUM_REQUEST and self.large_multiple <= self.large_segment:
            return self.large_segment
        return round_up(size, self.large_multiple)

    def page_size(self, small: bool) -> int:
        """The step in which an expandable segment grows."""
        large = self.expandable_page if self.large_segment == _LARGE_SEGMENT else self.large_segment
        return SMALL_SEGMENT if small else max(large, self.large_multiple)


def _slot(size: int) -> int:
    """The i for which `size` bytes are from 2^i up to 2^(i+1) MiB. The end slots take the rest."""
    return min(max((size // MIB).bit_length() - 1, 0), _SLOTS - 1)


def _int(least: int, most: float = math.inf, unit: int = MIB) -> Callable[[str], int]:
    """A parser of an integer from `least` to `most`, which returns it times `unit` bytes."""
    return lambda text: _checked(int(text), lambda n: least <= n <= most) * unit


def _checked(value: T, accept: Callable[[T], bool]) -> T:
    if not accept(value):
        raise ValueError
    return value


def _float(accept: Callable[[float], bool]) -> Callable[[str], float]:
    return lambda text: _checked(float(text), accept)


def _power_of_two(text: str) -> int:
    return _checked(int(text), lambda n: n >= 0 and n & (n - 1) == 0)


def _divisions(text: str) -> tuple[int, ...]:
    """Parse "4" or "[256:1,>:8]" into the number of divisions for each `_slot`.

    A key sets the slot that starts at that many MiB. The first also sets the slots below it, and
    ">" those above the key before it. Slots between two keys stay 0.
    """
    items = text[1:-1].split(",") if text.startswith("[") else [f">:{text}"]
    slots, last = [0] * _SLOTS, -1
    for key, count in (item.split(":") for item in items):
        if key == ">":
            chosen = range(last + 1, _SLOTS)
        else:
            slot = _slot(_power_of_two(key) * MIB)
            chosen, last = range(0 if last < 0 else slot, slot + 1), slot
        slots[chosen.start : chosen.stop] = [_power_of_two(count)] * len(chosen)
    return tuple(slots)


_boolean = {"True": True, "False": False}.__getitem__
_page_size = {"1g": 1 << 30}.__getitem__


class _Key(NamedTuple):
    field: str  # The field of `AllocatorConfig` that the key sets.
    parse: Callable[[str], object]
    expected: str  # What the key takes, for the error message.


_KEYS = {
    "max_split_size_mb": _Key("max_split_size", _int(1), "a positive int"),
    "max_non_split_rounding_mb": _Key("max_non_split_rounding", _int(1), "a positive int"),
    "garbage_collection_threshold": _Key(
        "garbage_collection_threshold", _float(lambda x: 0 < x < 1), "a number between 0 and 1"
    ),
    "roundup_power2_divisions": _Key(
        "divisions", _divisions, "a power of two, or a list such as [256:1,>:8]"
    ),
    "expandable_segments": _Key("expandable_segments", _boolean, "True or False"),
    "large_segment_size_mb": _Key("large_segment", _int(11), "an int above 10"),
    "segment_size_mb": _Key("expandable_page", _int(20, 512), "an int from 20 to 512"),
    "base_addr_aligned_kb": _Key("base_alignment", _int(0, 16, unit=1024), "an int from 0 to 16"),
    "page_size": _Key("large_multiple", _page_size, "1g"),
    "per_process_memory_fraction": _Key(
        "fraction", _float(lambda x: 0 <= x <= 1), "a number from 0 to 1"
    ),
    "throw_on_npumalloc_oom": _Key("throw_on_oom", _boolean, "True or False"),
}


def read_config(environment: Mapping[str, str]) -> AllocatorConfig:
    """Read `key:value,...` from `PYTORCH_NPU_ALLOC_CONF` or its alias."""
    names = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    variables = [name for name in names if environment.get(name)]
    if len(variables) > 1:
        raise ValueError("Set only one of PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF.")

    fields: dict[str, Any] = {}
    for variable in variables:
        for item in re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(environment[variable].split())):
            key, _, text = item.partition(":")
            if key in IGNORED_KEYS:
                continue
            if key not in _KEYS:
                raise ValueError(
                    f"Unrecognized key {key!r} in {variable}. Choose from: {', '.join(_KEYS)}."
                )
            field, parse, expected = _KEYS[key]
            try:
                fields[field] = parse(text)
            except (KeyError, ValueError):
                raise ValueError(f"{variable}: {key} takes {expected}, not {text!r}.") from None

    return _reconciled(fields)


def _reconciled(fields: Mapping[str, Any]) -> AllocatorConfig:
    """Check the given fields against each other, and fill in the defaults."""
    conflicts = fields.keys() & {"max_split_size", "garbage_collection_threshold"}
    if fields.get("expandable_segments") and conflicts:
        raise ValueError(
            "expandable_segments cannot be set with max_split_size_mb "
            "or garbage_collection_threshold."
        )
    floor = fields.get("large_segment", _LARGE_SEGMENT)
    for key in ("max_split_size_mb", "max_non_split_rounding_mb"):
        if fields.get(_KEYS[key].field, floor) < floor:
            raise ValueError(f"{key} must be at least large_segment_size_mb, {floor // MIB}.")
    if fields.keys() >= {"large_segment", "expandable_page"}:
        warnings.warn("large_segment_size_mb, unless 20, overrides segment_size_mb.", stacklevel=1)
    return AllocatorConfig(**{"max_non_split_rounding": floor, **fields})
