"""Blocks of device memory, and the pools that hold the free ones."""

import bisect
import dataclasses
import heapq
from collections.abc import Iterator
from typing import Literal

State = Literal["active_allocated", "active_pending_free", "inactive", "unmapped"]


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """A range of addresses in a segment, the unit in which memory is reserved from the device.

    Only an expandable segment has "unmapped" blocks (holes), which have no memory behind them.
    """

    pool: "Pool"
    address: int
    size: int
    state: State = "inactive"
    requested: int = 0
    before: "Block | None" = None
    after: "Block | None" = None
    used_on_other_streams: bool = False
    freed_at: int = 0

    @property
    def is_split(self) -> bool:
        """Whether the block's segment has other blocks too."""
        return self.before is not None or self.after is not None

    def onwards(self) -> Iterator["Block"]:
        """Yield this block, and then the later blocks of its segment."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.after

    def cut(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest as a new block."""
        rest = Block(self.pool, self.address + size, self.size - size, self.state)
        rest.before, rest.after = self, self.after
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb_next(self) -> None:
        """Merge the following block into this one."""
        assert self.after is not None
        self.size += self.after.size
        self.after = self.after.after
        if self.after is not None:
            self.after.before = self


class Pool:
    """One stream's free small blocks, or its free large ones, ordered by size and then address."""

    def __init__(self, stream: int, small: bool) -> None:
        self.stream, self.small = stream, small
        self.segments: dict[int, Block] = {}  # Each segment's first block, by address.
        self.holes: set[Block] = set()  # The unmapped blocks of the pool's expandable segment.
        self._sizes: list[int] = []
        # For each size: free blocks by address, and a min-heap of their addresses, some stale.
        self._by_size: dict[int, tuple[dict[int, Block], list[int]]] = {}

    def __iter__(self) -> Iterator[Block]:
        return iter([block for blocks, _ in self._by_size.values() for block in blocks.values()])

    def add(self, block: Block) -> None:
        """Add a free block to the pool."""
        if block.size not in self._by_size:
            self._by_size[block.size] = ({}, [])
            bisect.insort(self._sizes, block.size)
        blocks, heap = self._by_size[block.size]
        blocks[block.address] = block
        heapq.heappush(heap, block.address)
        if len(heap) > 2 * len(blocks) + 16:
            heap[:] = sorted(blocks)

    def remove(self, block: Block) -> None:
        """Remove a free block from the pool."""
        blocks, _ = self._by_size[block.size]
        del blocks[block.address]
        if not blocks:
            del self._by_size[block.size]
            del self._sizes[bisect.bisect_left(self._sizes, block.size)]

    def best_fit(self, size: int) -> Block | None:
        """The smallest block that holds `size`, lowest address first."""
        index = bisect.bisect_left(self._sizes, size)
        if index == len(self._sizes):
            return None
        blocks, heap = self._by_size[self._sizes[index]]
        while heap[0] not in blocks:
            heapq.heappop(heap)
        return blocks[heap[0]]
