"""The caching allocator of one device. It hands out addresses, and holds no data."""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

from npu_emu.npu.errors import OutOfMemoryError
from npu_emu.npu.memory import reports
from npu_emu.npu.memory.blocks import Block, Pool
from npu_emu.npu.memory.config import BLOCK, SMALL_REQUEST, SMALL_SEGMENT, AllocatorConfig
from npu_emu.npu.memory.statistics import Statistics
from npu_emu.npu.memory.watching import watchers
from precision.chips.memories import round_up

_FIRST_ADDRESS = 0x12C0_0000_0000
_EXPANDABLE_SPAN = 1 << 42
_TOO_LARGE = 1 << 60


class CachingAllocator:
    """Reserves large segments from the device, and splits, merges and reuses their blocks.

    Every public method is thread-safe. `requested` and `padding` are the bytes asked for and those
    that the chip adds, `stream` is a stream's handle, and `capacity` is the device's size.
    """

    def __init__(self, device: int, config: AllocatorConfig) -> None:
        self.device, self.config, self.fraction = device, config, config.fraction
        self._stats = Statistics()
        self._pools: dict[tuple[int, bool], Pool] = {}
        self._live: dict[int, Block] = {}
        self._pending: list[Block] = []  # Freed blocks that another stream has used.
        self._promised: tuple[Block, int] | None = None  # Reserved by `check_room`: (block, size).
        self._next_address = _FIRST_ADDRESS + (device << 54)
        self._clock = itertools.count()
        self._lock = threading.Lock()
        self._dropped: collections.deque[int] = collections.deque()  # Addresses queued by `free`.

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            self._free_dropped()
            yield

    def _free_dropped(self) -> None:
        while self._dropped:
            self._free(self._live.pop(self._dropped.popleft()))

    def allocate(self, requested: int, stream: int, capacity: int, padding: int) -> int:
        """Return the address of a new block, on a device of `capacity` bytes."""
        size = self.config.block_size(requested + padding)
        with self._lock:  # The `_locked` context manager is too slow to use once per operator.
            self._free_dropped()
            block = self._trim(self._take(size, stream, capacity), size)
            self._promised = None
            block.state, block.requested = "active_allocated", requested
            self._live[block.address] = block
            self._stats.change(
                block.pool.small, active=1, active_bytes=block.size, requested_bytes=requested
            )
            self._count_allocation(block, 1)
            for watcher in watchers:
                watcher.allocated(self.device, block.address, block.size, capacity)
            return block.address

    def surely_fits(self, requested: int, capacity: int, padding: int) -> bool:
        """Whether the device has room for a request, without reusing or releasing cached blocks."""
        config = self.config
        size = config.block_size(requested + padding)
        needed = config.segment_size(size)
        if config.expandable_segments:
            needed = size + config.base_alignment + config.page_size(small=False)
        return self._stats.current("reserved_bytes") + needed <= self.fraction * capacity

    def check_room(self, requested: int, stream: int, capacity: int, padding: int) -> None:
        """Raise now if `allocate` would. Any segment that this reserves is kept for that call."""
        if not self.surely_fits(requested, capacity, padding):
            size = self.config.block_size(requested + padding)
            with self._locked():
                block = self._take(size, stream, capacity)
                block.pool.add(block)
                self._promised = (block, size)

    def free(self, address: int) -> None:
        """Queue a block to be freed later, since a finaliser may call this with the lock held."""
        self._dropped.append(address)

    def record_stream(self, address: int, stream: int) -> None:
        """Note that another stream uses a block, so that its reuse waits for that work."""
        with self._locked():
            block = self._live[address]
            block.used_on_other_streams |= stream != block.pool.stream

    def empty_cache(self) -> None:
        """Give wholly free segments, and free pages of expandable ones, back to the device."""
        with self._locked():
            self._release_cached()

    def statistics(self) -> dict[str, Any]:
        """Every statistic, in the form of `memory_stats_as_nested_dict`."""
        limit = self.config.max_split_size
        with self._locked():
            return self._stats.nested(-1 if math.isinf(limit) else int(limit))

    def reset_statistics(self, *, peaks: bool) -> None:
        """Reset the statistics' peaks if `peaks` is true, and otherwise their totals."""
        with self._locked():
            self._stats.reset(peaks=peaks)

    def holdings(self) -> tuple[dict[int, int], int]:
        """The size of each block in use, by address, and the bytes that are reserved."""
        with self._locked():
            sizes = {address: block.size for address, block in self._live.items()}
            return sizes, self._stats.current("reserved_bytes")

    def snapshot(self) -> list[dict[str, Any]]:
        """Describe each segment, by address. Unmapped pages split an expandable one in parts."""
        with self._locked():
            firsts = (first for pool in self._pools.values() for first in pool.segments.values())
            segments, expandable = [], self.config.expandable_segments
            for first in sorted(firsts, key=lambda block: block.address):
                runs = itertools.groupby(first.onwards(), lambda block: block.state == "unmapped")
                segments += [list(blocks) for is_hole, blocks in runs if not is_hole]
            return [reports.describe_segment(s, self.device, expandable) for s in segments]

    def _misalignment(self, block: Block, size: int) -> int:
        """The bytes to skip, so that a large block of an expandable segment starts aligned."""
        aligned = self.config.expandable_segments and size >= SMALL_SEGMENT
        return -block.address % (self.config.base_alignment or 1) if aligned else 0

    def _take(self, size: int, stream: int, capacity: int) -> Block:
        """Remove and return a free block of at least `size` bytes, reserving memory if need be."""
        if size >= _TOO_LARGE:
            self._may_exceed(size, capacity, capacity)
            raise OutOfMemoryError("NPU out of memory. Tried to allocate more than 1EB memory.")
        self._finish_pending()
        key = (stream, size <= SMALL_REQUEST)
        pool = self._pools.get(key) or self._pools.setdefault(key, Pool(*key))
        block = self._take_cached(pool, size) or self._take_new(pool, size, capacity)
        if block.size < size + self._misalignment(block, size):
            pool.add(block)
            room = size + self.config.base_alignment
            block = self._take_cached(pool, room) or self._take_new(pool, room, capacity)
        return block

    def _take_cached(self, pool: Pool, size: int) -> Block | None:
        block, limit = pool.best_fit(size), self.config.max_split_size
        ceiling = limit if size < limit else size + self.config.max_non_split_rounding
        # Skip an oversized cached block, unless `check_room` reserved it for this very size.
        if block is None or (block.size >= ceiling and (block, size) != self._promised):
            return None
        pool.remove(block)
        return block

    def _take_new(self, pool: Pool, size: int, capacity: int) -> Block:
        limit = int(self.fraction * capacity)
        if self.config.garbage_collection_threshold and self.fraction < 1:
            self._collect_garbage(int(self.config.garbage_collection_threshold * limit))
        reserve = self._map_pages if self.config.expandable_segments else self._reserve_segment
        counters = self._stats.counters
        if block := reserve(pool, size, limit):
            return block
        if self.config.throw_on_oom:
            counters["num_oom_rejections"] += 1
        else:
            self._release_cached()
            counters["num_alloc_retries"] += 1
            if block := reserve(pool, size, limit):
                return block
        if self._may_exceed(size, capacity, limit) and (block := reserve(pool, size, _TOO_LARGE)):
            return block
        counters["num_ooms"] += 1
        wanted = self.config.segment_size(size)
        message = reports.out_of_memory(self._stats, self.device, wanted, capacity, self.fraction)
        raise OutOfMemoryError(message)

    def _may_exceed(self, size: int, capacity: int, limit: int) -> bool:
        """Tell every watcher that a block does not fit. Return whether any grants it."""
        answers = [watcher.ran_out(self.device, size, capacity, limit) for watcher in watchers]
        return any(answers)

    def _new_segment(self, pool: Pool, size: int) -> Block:
        block = pool.segments[self._next_address] = Block(pool, self._next_address, size)
        self._next_address += round_up(size, SMALL_SEGMENT)
        return block

    def _reserve_segment(self, pool: Pool, size: int, limit: int) -> Block | None:
        size = self.config.segment_size(size)
        if self._stats.current("reserved_bytes") + size > limit:
            return None
        block = self._new_segment(pool, size)
        self._count_reservation(block, 1, segments=1)
        return block

    def _map_pages(self, pool: Pool, size: int, limit: int) -> Block | None:
        """Map an expandable segment's first gap that, with its free neighbours, fits `size`."""
        if not pool.segments:
            pool.holes.add(hole := self._new_segment(pool, _EXPANDABLE_SPAN))
            hole.state = "unmapped"

        def free_size(block: Block | None) -> int:
            return block.size if block is not None and block.state == "inactive" else 0

        fits = (h for h in pool.holes if free_size(h.before) + h.size + free_size(h.after) >= size)
        first = min(fits, key=lambda h: h.address, default=None)
        if first is None:
            return None
        page = self.config.page_size(pool.small)
        needed = min(round_up(size - free_size(first.before), page), first.size)
        if self._stats.current("reserved_bytes") + needed > limit:
            return None
        pool.holes.remove(first)
        if needed < first.size:
            pool.holes.add(first.cut(needed))
        self._count_reservation(first, 1, segments=1 - self._mapped_neighbours(first))
        first.state = "inactive"
        return self._merge(first)[0]

    def _trim(self, block: Block, size: int) -> Block:
        """Cut a free block down to `size`, if what is left over is worth keeping."""
        pool, config = block.pool, self.config
        if lead := self._misalignment(block, size):
            skipped, block = block, block.cut(lead)
            pool.add(skipped)

        was_split, spare = block.is_split, block.size - size
        if pool.small or config.expandable_segments:
            splits = spare >= BLOCK
        else:
            splits = spare > SMALL_REQUEST and size < config.max_split_size
        if splits:
            pool.add(block.cut(size))
        if was_split:
            self._count_split(pool, 0 if splits else -1, -block.size)
        elif splits:
            self._count_split(pool, 1, spare)
        return block

    def _free(self, block: Block) -> None:
        self._count_allocation(block, -1)
        for watcher in watchers:
            watcher.freed(self.device, block.address)
        if block.used_on_other_streams:
            block.state, block.used_on_other_streams = "active_pending_free", False
            self._pending.append(block)
        else:
            self._return_to_pool(block)

    def _finish_pending(self) -> None:
        """Make blocks that other streams used reusable. Emulated streams have always finished."""
        while self._pending:
            self._return_to_pool(self._pending.pop())

    def _return_to_pool(self, block: Block) -> None:
        pool, size = block.pool, block.size
        self._stats.change(
            pool.small, active=-1, active_bytes=-size, requested_bytes=-block.requested
        )
        block.state, block.requested = "inactive", 0
        merged, neighbours = self._merge(block)
        merged.freed_at = next(self._clock)
        pool.add(merged)
        split_bytes = size if merged.is_split else size - merged.size
        self._count_split(pool, merged.is_split - neighbours, split_bytes)

    def _merge(self, block: Block) -> tuple[Block, int]:
        """Join `block` to its same-state neighbours. Return the new block and how many joined."""
        joined = [b for b in (block.after, block.before) if b and b.state == block.state]
        holder = block.pool if block.state == "inactive" else block.pool.holes
        for neighbour in joined:
            holder.remove(neighbour)
            block = block if neighbour is block.after else neighbour
            block.absorb_next()
        return block, len(joined)

    def _release_cached(self) -> None:
        self._stats.counters["num_sync_all_streams"] += 1
        self._finish_pending()
        for block in [block for pool in self._pools.values() for block in pool]:
            if self.config.expandable_segments:
                self._unmap_pages(block)
            elif not block.is_split:
                self._release_segment(block)

    def _collect_garbage(self, target: int) -> None:
        large_pools = (pool for pool in self._pools.values() if not pool.small)
        idle = (block for pool in large_pools for block in pool if not block.is_split)
        for block in sorted(idle, key=lambda block: block.freed_at):
            if self._stats.current("reserved_bytes") <= target:
                break
            self._release_segment(block)

    def _release_segment(self, block: Block) -> None:
        block.pool.remove(block)
        del block.pool.segments[block.address]
        self._count_reservation(block, -1, segments=-1)

    def _unmap_pages(self, block: Block) -> None:
        pool = block.pool
        page, (base,) = self.config.page_size(pool.small), pool.segments
        lead = (base - block.address) % page
        pages = (block.size - lead) // page * page
        if pages <= 0:
            return
        pool.remove(block)
        if lead:
            kept, block = block, block.cut(lead)
            pool.add(kept)
        if pages < block.size:
            pool.add(block.cut(pages))
        self._count_reservation(block, -1, segments=self._mapped_neighbours(block) - 1)
        block.state = "unmapped"
        pool.holes.add(self._merge(block)[0])

    @staticmethod
    def _mapped_neighbours(block: Block) -> int:
        return sum(b is not None and b.state != "unmapped" for b in (block.before, block.after))

    def _count_allocation(self, block: Block, sign: int) -> None:
        self._stats.change(block.pool.small, allocation=sign, allocated_bytes=sign * block.size)
        if block.size >= self.config.max_split_size:
            self._stats.oversize["oversize_allocations"].change(sign)

    def _count_reservation(self, block: Block, sign: int, segments: int) -> None:
        self._stats.change(block.pool.small, segment=segments, reserved_bytes=sign * block.size)
        self._stats.counters["num_device_alloc" if sign > 0 else "num_device_free"] += 1
        for watcher in watchers:
            watcher.reserved(self.device, self._stats.current("reserved_bytes"))
        if block.size >= self.config.max_split_size:
            self._stats.oversize["oversize_segments"].change(sign)

    def _count_split(self, pool: Pool, blocks: int, size: int) -> None:
        if not self.config.expandable_segments:  # An expandable segment can release any free page.
            self._stats.change(pool.small, inactive_split=blocks, inactive_split_bytes=size)
