"""The 123 statistics that the caching allocator keeps, as torch_npu's does."""

import dataclasses
import itertools
from typing import Any

POOLS = ("all", "small_pool", "large_pool")
_POOLED = (
    "allocation", "segment", "active", "inactive_split", "allocated_bytes", "reserved_bytes",
    "active_bytes", "inactive_split_bytes", "requested_bytes",
)  # fmt: skip
_COUNTERS = (
    "num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free",
    "num_oom_rejections",
)  # fmt: skip


@dataclasses.dataclass(slots=True)
class Gauge:
    """A quantity, its peak, and the totals of its rises and falls."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def change(self, amount: int) -> None:
        """Add `amount`, which may be negative, and update the peak and the totals."""
        self.current += amount
        if amount > 0:
            self.allocated += amount
            if self.current > self.peak:
                self.peak = self.current
        else:
            self.freed -= amount


class Statistics:
    """One device's allocator statistics: quantities with their peaks, and counts of events."""

    def __init__(self) -> None:
        self._pooled = {name: (Gauge(), Gauge(), Gauge()) for name in _POOLED}
        self.oversize = {"oversize_allocations": Gauge(), "oversize_segments": Gauge()}
        self.counters = dict.fromkeys(_COUNTERS, 0)

    def change(self, small: bool, **amounts: int) -> None:
        """Add `amounts` to the named statistics of the small or large pool, and to the totals."""
        for name, amount in amounts.items():
            gauges = self._pooled[name]
            gauges[0].change(amount)
            gauges[1 if small else 2].change(amount)

    def current(self, name: str) -> int:
        """The current value of the statistic `name`, summed over the small and large pools."""
        return self._pooled[name][0].current

    def reset(self, *, peaks: bool) -> None:
        """Set each peak to the current value if `peaks`, or else zero the totals and counters."""
        for gauge in itertools.chain(*self._pooled.values(), self.oversize.values()):
            if peaks:
                gauge.peak = gauge.current
            else:
                gauge.allocated = gauge.freed = 0
        if not peaks:
            self.counters = dict.fromkeys(_COUNTERS, 0)

    def nested(self, max_split_size: int) -> dict[str, Any]:
        """All the statistics, in the form of `memory_stats_as_nested_dict`."""
        pooled = {
            name: dict(zip(POOLS, map(dataclasses.asdict, gauges), strict=True))
            for name, gauges in self._pooled.items()
        }
        oversize = {name: dataclasses.asdict(gauge) for name, gauge in self.oversize.items()}
        return {**self.counters, "max_split_size": max_split_size, **pooled, **oversize}
