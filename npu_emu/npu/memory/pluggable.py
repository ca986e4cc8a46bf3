"""An allocator from a user's shared library."""

import ctypes
import os
import warnings
from typing import Any

from npu_emu.npu.errors import OutOfMemoryError
from npu_emu.npu.memory.reports import readable_size
from npu_emu.npu.memory.statistics import Statistics


class NPUPluggableAllocator:
    """Two C functions to use in place of the caching allocator: see `change_current_allocator`.

    The library `path_to_so_file` has them under the names `alloc_fn_name` and `free_fn_name`:
    `void* alloc(size_t size, int device, void* stream)` and `void free(void* ptr, size_t size, int
    device, void* stream)`.

    >>> ne.npu.NPUPluggableAllocator("./missing.so", "my_alloc", "my_free")
    Traceback (most recent call last):
    OSError: ...missing.so...
    """

    def __init__(
        self, path_to_so_file: str | os.PathLike[str], alloc_fn_name: str, free_fn_name: str
    ) -> None:
        library = ctypes.CDLL(os.fspath(path_to_so_file))
        self._alloc, self._free = getattr(library, alloc_fn_name), getattr(library, free_fn_name)
        arguments = [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
        self._alloc.argtypes, self._alloc.restype = arguments, ctypes.c_void_p
        self._free.argtypes, self._free.restype = [ctypes.c_void_p, *arguments], None


class PluggedAllocator:
    """One device's use of a pluggable allocator, with the caching allocator's methods."""

    fraction = 1.0

    def __init__(self, device: int, library: NPUPluggableAllocator) -> None:
        self.device, self._library = device, library
        self._live: dict[int, tuple[int, int]] = {}

    def allocate(self, requested: int, stream: int, capacity: int, padding: int) -> int:
        is_possible = requested < 1 << 60
        address = self._library._alloc(requested, self.device, stream) if is_possible else None
        if not address:
            raise OutOfMemoryError(
                f"NPU out of memory. The pluggable allocator refused {readable_size(requested)}."
            )
        self._live[address] = (requested, stream)
        return address

    def surely_fits(self, requested: int, capacity: int, padding: int) -> bool:
        """Always true: only an allocation would show whether the user's library has room."""
        return True

    def check_room(self, requested: int, stream: int, capacity: int, padding: int) -> None:
        """Do nothing: probing for free memory would show in the user's allocator as a request."""

    def free(self, address: int) -> None:
        size, stream = self._live.pop(address)
        self._library._free(address, size, self.device, stream)

    def record_stream(self, address: int, stream: int) -> None:
        """Do nothing: no block is cached, so there is no reuse to delay."""

    def empty_cache(self) -> None:
        """Do nothing, since no block is cached."""

    def statistics(self) -> dict[str, Any]:
        self._warn("statistics")
        return Statistics().nested(-1)

    def reset_statistics(self, *, peaks: bool) -> None:
        self._warn("statistics")

    def snapshot(self) -> list[dict[str, Any]]:
        self._warn("snapshot")
        return []

    @staticmethod
    def _warn(what: str) -> None:
        warnings.warn(f"A pluggable allocator has no {what}.", stacklevel=4)
