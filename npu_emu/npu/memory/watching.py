"""How a tool follows what the caching allocators do."""

from typing import Protocol


class Watcher(Protocol):
    """Told of each change, in bytes, while the allocator's lock is held. It must not allocate."""

    def allocated(self, device: int, address: int, size: int, capacity: int) -> None:
        """A block has come into use, on a device of `capacity` bytes."""

    def freed(self, device: int, address: int) -> None:
        """A block has gone out of use."""

    def reserved(self, device: int, total: int) -> None:
        """The allocator now holds `total` bytes of the device."""

    def ran_out(self, device: int, size: int, capacity: int, limit: int) -> bool:
        """A block does not fit within `limit`. Return whether to grant it all the same."""


watchers: list[Watcher] = []
