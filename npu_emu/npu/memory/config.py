"""`PYTORCH_NPU_ALLOC_CONF`, and the sizes that follow from it."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from precision.chips.memories import round_up
from precision.chips.socs import MIB

BLOCK = 512
SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
_MEDIUM_REQUEST = 10 * MIB

# These tune host memory and timing, which are not modelled.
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
    max_non_split_rounding: int = 20 * MIB
    garbage_collection_threshold: float | None = None
    divisions: tuple[tuple[float, int], ...] = ()  # For sizes below each bound, in ascending order.
    expandable_segments: bool = False
    large_segment: int = 20 * MIB
    expandable_page: int | None = None
    base_alignment: int = 16 << 10
    large_multiple: int = 2 * MIB
    fraction: float = 1.0
    throw_on_oom: bool = False

    def block_size(self, padded: int) -> int:
        """The size of the block that serves a request."""
        steps = next((count for bound, count in self.divisions if padded < bound), 1)
        if steps > 1 and padded > BLOCK * steps:
            return round_up(padded, (1 << (padded.bit_length() - 1)) // steps)
        return round_up(padded, BLOCK)

    def segment_size(self, size: int) -> int:
        """How much to reserve for a block that no cached one can serve."""
        if size <= SMALL_REQUEST:
            return SMALL_SEGMENT
        if size < _MEDIUM_REQUEST and self.large_multiple <= self.large_segment:
            return self.large_segment
        return round_up(size, self.large_multiple)

    def page_size(self, small: bool) -> int:
        """The step in which an expandable segment grows."""
        large = self.expandable_page or self.large_segment
        return SMALL_SEGMENT if small else max(large, self.large_multiple)


def _number(kind: type, scale: int, accept: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not accept(value := kind(text)):
            raise ValueError
        return value * scale

    return parse


def _boolean(text: str) -> bool:
    return bool(("False", "True").index(text))


def _page_size(text: str) -> int:
    if text != "1g":
        raise ValueError
    return 1 << 30


_power_of_two = _number(int, 1, lambda n: n >= 0 and n & (n - 1) == 0)


def _divisions(text: str) -> tuple[tuple[float, int], ...]:
    pairs = (
        [item.split(":") for item in text[1:-1].split(",")] if text[:1] == "[" else [[">", text]]
    )
    bounds = [
        (math.inf if bound == ">" else _power_of_two(bound) * MIB, _power_of_two(n))
        for bound, n in pairs
    ]
    return tuple(sorted(bounds))


# For each key: the field that it sets, its reader, and what it takes.
KEYS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "max_split_size_mb": ("max_split_size", _number(int, MIB, lambda n: n > 20), "an int above 20"),
    "max_non_split_rounding_mb": (
        "max_non_split_rounding",
        _number(int, MIB, lambda n: n > 0),
        "a positive int",
    ),
    "garbage_collection_threshold": (
        "garbage_collection_threshold",
        _number(float, 1, lambda x: 0 < x < 1),
        "a number between 0 and 1",
    ),
    "roundup_power2_divisions": (
        "divisions",
        _divisions,
        "a power of two, or a list such as [256:1,>:8]",
    ),
    "expandable_segments": ("expandable_segments", _boolean, "True or False"),
    "large_segment_size_mb": (
        "large_segment",
        _number(int, MIB, lambda n: n > 10),
        "an int above 10",
    ),
    "segment_size_mb": (
        "expandable_page",
        _number(int, MIB, lambda n: 20 <= n <= 512),
        "an int from 20 to 512",
    ),
    "base_addr_aligned_kb": (
        "base_alignment",
        _number(int, 1024, lambda n: 0 <= n <= 16),
        "an int from 0 to 16",
    ),
    "page_size": ("large_multiple", _page_size, "1g"),
    "per_process_memory_fraction": (
        "fraction",
        _number(float, 1, lambda x: 0 <= x <= 1),
        "a number from 0 to 1",
    ),
    "throw_on_npumalloc_oom": ("throw_on_oom", _boolean, "True or False"),
}


def read_config(environment: Mapping[str, str]) -> AllocatorConfig:
    """Read `key:value,...` from `PYTORCH_NPU_ALLOC_CONF` or its alias."""
    variables = [
        name for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if environment.get(name)
    ]
    if len(variables) > 1:
        raise ValueError("Set only one of PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF.")

    fields = {}
    for variable in variables:
        for item in re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(environment[variable].split())):
            key, _, text = item.partition(":")
            if key in IGNORED_KEYS:
                continue
            if key not in KEYS:
                raise ValueError(
                    f"Unrecognized key {key!r} in {variable}. Choose from: {', '.join(KEYS)}."
                )
            field, parse, expected = KEYS[key]
            try:
                fields[field] = parse(text)
            except ValueError:
                raise ValueError(f"{variable}: {key} takes {expected}, not {text!r}.") from None

    if fields.get("expandable_segments") and fields.keys() & {
        "max_split_size",
        "garbage_collection_threshold",
    }:
        raise ValueError(
            "expandable_segments cannot be set with max_split_size_mb "
            "or garbage_collection_threshold."
        )
    return AllocatorConfig(**fields)
