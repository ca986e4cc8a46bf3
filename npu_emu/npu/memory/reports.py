"""torch_npu's descriptions of memory: snapshots, the out-of-memory message and the summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from npu_emu.npu.memory.blocks import Block
from npu_emu.npu.memory.statistics import Statistics


def describe_segment(blocks: Sequence[Block], device: int, expandable: bool) -> dict[str, Any]:
    """The entry in `memory_snapshot` for the segment that consists of `blocks`."""
    pool = blocks[0].pool
    return {
        "device": device,
        "address": blocks[0].address,
        "total_size": sum(b.size for b in blocks),
        "allocated_size": sum(b.size for b in blocks if b.state == "active_allocated"),
        "active_size": sum(b.size for b in blocks if b.state != "inactive"),
        "requested_size": sum(b.requested for b in blocks),
        "stream": pool.stream,
        "segment_pool_id": (0, 0),
        "segment_type": "small" if pool.small else "large",
        "is_expandable": expandable,
        "frames": [],
        "blocks": [
            {
                "address": b.address,
                "size": b.size,
                "requested_size": b.requested,
                "state": b.state,
                "frames": [],
            }
            for b in blocks
        ],
    }


def out_of_memory(
    stats: Statistics, device: int, wanted: int, capacity: int, fraction: float
) -> str:
    """The message for failing to reserve `wanted` bytes, within a `fraction` of `capacity`."""
    reserved = stats.current("reserved_bytes")
    figures = {
        "total capacity": capacity,
        "already allocated": stats.current("allocated_bytes"),
        "current active": stats.current("active_bytes"),
        "free": max(capacity - reserved, 0),
        **({"allowed": int(fraction * capacity)} if fraction < 1 else {}),
        "reserved in total by PyTorch": reserved,
    }
    listed = "; ".join(f"{readable_size(size)} {label}" for label, size in figures.items())
    return (
        f"NPU out of memory. Tried to allocate {readable_size(wanted)} (NPU {device}; {listed}). "
        "If far more is reserved than allocated, memory is fragmented: try max_split_size_mb."
    )


def readable_size(size: int) -> str:
    """Format a number of bytes as the out-of-memory message does, such as "1.50 GiB"."""
    if size <= 1024:
        return f"{size} bytes"
    power = 1 if size <= 1 << 20 else 2 if size <= 1 << 30 else 3
    return f"{size / 1024**power:.2f} {'KMG'[power - 1]}iB"


_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize NPU segments",
}


def summary(stats: Mapping[str, Any], device: int, abbreviated: bool) -> str:
    """The table of `memory_summary`, from nested statistics."""

    def cell(value: int, total: int, in_bytes: bool) -> str:
        step, limit, units = 1000, 750_000, ["", "K", "M"]
        if in_bytes:
            step, limit, units = 1024, 768 * 1024, ["B ", "KB", "MB", "GB", "TB"]
        power = 0
        while total // step**power >= limit and power < len(units) - 1:
            power += 1
        return f"{value // step**power:7d} {units[power]:2}"

    halves = (f"NPU OOMs: {stats['num_ooms']}", f"npuMalloc retries: {stats['num_alloc_retries']}")
    lines = [
        "=" * 75,
        f"PyTorch NPU memory summary, device ID {device}".center(75),
        "-" * 75,
        "|".join(half.center(37) for half in halves),
        "=" * 75,
        "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  ",
    ]
    for name, title in _SUMMARY_ROWS.items():
        total = stats[name].get("all", stats[name])
        rows = [(title, total)]
        if "all" in stats[name] and not abbreviated:
            for pool in ("large", "small"):
                rows.append((f"      from {pool} pool", stats[name][f"{pool}_pool"]))
        lines.append("-" * 75)
        for label, gauge in rows:
            cells = (cell(gauge[key], total[key], name.endswith("bytes")) for key in gauge)
            lines.append(f" {label:21} | {' | '.join(cells)} ")
    return "".join(f"|{line}|\n" for line in [*lines, "=" * 75])
