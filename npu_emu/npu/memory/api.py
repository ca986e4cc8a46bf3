"""torch_npu's memory functions."""

import collections
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from npu_emu.dispatch.arguments import ints
from npu_emu.npu.errors import coded, invalid_parameter, invalid_type, invalid_value
from npu_emu.npu.memory import reports
from npu_emu.npu.memory.caching import CachingAllocator
from npu_emu.npu.memory.pluggable import NPUPluggableAllocator, PluggedAllocator
from npu_emu.npu.runtime import RUNTIME, DeviceLike
from npu_emu.npu.streams import Stream

T = TypeVar("T")


def _allocator(device: DeviceLike) -> CachingAllocator | PluggedAllocator:
    return RUNTIME.device(device, problem="Invalid device argument").allocator


def _flattened(stats: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in stats.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _gauge(device: DeviceLike, name: str, part: str) -> int:
    stats = memory_stats_as_nested_dict(device)
    return stats[name]["all"][part] if stats else 0


def caching_allocator_alloc(
    size: int, device: DeviceLike = None, stream: Stream | int | None = None
) -> int:
    """Allocate `size` bytes on `device` for `stream` (or its handle), and return the address.

    >>> address = ne.npu.caching_allocator_alloc(512)
    >>> ne.npu.memory_allocated()  # 32 bytes of padding take it to the next multiple of 512.
    1024
    """
    if isinstance(stream, Stream):
        stream = stream.npu_stream
    if stream is not None and (not isinstance(stream, int) or isinstance(stream, bool)):
        raise invalid_type("Invalid type for stream argument: give a Stream or an int.")
    owner = RUNTIME.device(device)
    owner.raw_addresses.add(address := owner.allocate(ints(size, "size", 1, least=0)[0], stream))
    return address


def caching_allocator_delete(mem_ptr: int) -> None:
    """Free the memory at `mem_ptr`, an address that `caching_allocator_alloc` returned.

    >>> ne.npu.caching_allocator_delete(ne.npu.caching_allocator_alloc(4))
    >>> ne.npu.memory_allocated(), ne.npu.memory_reserved()
    (0, 2097152)
    """
    if address := ints(mem_ptr, "mem_ptr", 1)[0]:
        owner = next((d for d in RUNTIME.devices if address in d.raw_addresses), None)
        if owner is None:  # Tensors' addresses fail too: only `caching_allocator_alloc`'s pass.
            raise RuntimeError(coded(f"invalid device pointer: {address:#x}", "invalid pointer"))
        owner.raw_addresses.remove(address)
        owner.allocator.free(address)


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Let the allocator reserve at most `fraction`, from 0 to 1, of the memory of `device`.

    >>> ne.npu.set_per_process_memory_fraction(0.5)
    >>> ne.empty((40 << 30,), "uint8")
    Traceback (most recent call last):
    npu_emu.npu.OutOfMemoryError: ... 30.48 GiB allowed; ...
    """
    if not isinstance(fraction, float):
        raise invalid_type("Invalid type for fraction argument: it must be a float.")
    if not 0 <= fraction <= 1:
        raise invalid_value(f"Invalid fraction value: {fraction}. It must be from 0 to 1.")
    _allocator(device).fraction = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    """The share of the memory of `device` that the allocator may reserve.

    >>> ne.npu.set_per_process_memory_fraction(0.5); ne.npu.get_per_process_memory_fraction()
    0.5
    """
    return _allocator(device).fraction


def ipc_collect() -> None:
    """Free memory that other processes have stopped sharing: none, since they are given copies.

    >>> ne.npu.ipc_collect()
    """
    RUNTIME.initialize()


def empty_cache() -> None:
    """Release the cached memory segments that hold no live block, on every device.

    >>> ne.empty((4,), "uint8").shape; ne.npu.empty_cache(); ne.npu.memory_reserved()
    (4,)
    0
    """
    for device in RUNTIME.devices:
        device.allocator.empty_cache()


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free and total bytes of `device`. Memory that the allocator has reserved is not free.

    >>> [size >> 20 for size in ne.npu.mem_get_info()]
    [62420, 62420]
    """
    RUNTIME.device(device, AssertionError)
    total, reserved = RUNTIME.capacity(), 0 if RUNTIME.pluggable else memory_reserved(device)
    return max(total - reserved, 0), total


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    """The allocator's statistics for `device`. They are empty until the devices are initialised.

    >>> x = ne.tensor([1.0])
    >>> ne.npu.memory_stats_as_nested_dict()["requested_bytes"]["small_pool"]
    {'current': 4, 'peak': 4, 'allocated': 4, 'freed': 0}
    """
    return _allocator(device).statistics() if RUNTIME.initialized else {}


def memory_stats(device: DeviceLike = None) -> collections.OrderedDict[str, int]:
    """The allocator's statistics for `device`, under sorted keys such as "active.all.peak".

    >>> ne.npu.init(); len(ne.npu.memory_stats())
    123
    """
    return collections.OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Zero the `allocated` and `freed` totals and the `num_*` counters of `device`.

    >>> x = ne.tensor([1.0]); ne.npu.reset_accumulated_memory_stats()
    >>> ne.npu.memory_stats()["allocation.all.allocated"]
    0
    """
    _allocator(device).reset_statistics(peaks=False)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Set the peak of each memory statistic of `device` to its current value.

    >>> x = ne.tensor([1.0]); del x; ne.npu.reset_peak_memory_stats(); ne.npu.max_memory_allocated()
    0
    """
    _allocator(device).reset_statistics(peaks=True)


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """Describe each memory segment of every device, with its blocks.

    `mempool_id`, if given, selects one memory pool. Here all segments are in the pool (0, 0).

    >>> x = ne.tensor([1.0])
    >>> [(block["size"], block["state"]) for block in ne.npu.memory_snapshot()[0]["blocks"]]
    [(512, 'active_allocated'), (2096640, 'inactive')]
    """
    segments = [segment for device in RUNTIME.devices for segment in device.allocator.snapshot()]
    return [s for s in segments if mempool_id is None or s["segment_pool_id"] == tuple(mempool_id)]


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """torch_npu's table of statistics for `device`. `abbreviated` omits the rows for each pool.

    >>> x = ne.tensor([1.0]); ne.npu.memory_summary().splitlines()[7]
    '| Allocated memory      |     512 B  |     512 B  |     512 B  |       0 B  |'
    """
    allocator = _allocator(device)
    return reports.summary(allocator.statistics(), allocator.device, abbreviated)


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    """Use `allocator` in place of the caching allocator. Call this before any device is used.

    >>> ne.npu.change_current_allocator(None)
    Traceback (most recent call last):
    TypeError: Expected an NPUPluggableAllocator...
    """
    if not isinstance(allocator, NPUPluggableAllocator):
        raise invalid_type(f"Expected an NPUPluggableAllocator, but got {allocator!r}.")
    if RUNTIME.devices:
        raise invalid_parameter("Can't swap an already initialized allocator")
    RUNTIME.pluggable = allocator


def get_allocator_backend() -> str:
    """`"native"` for the caching allocator, or `"pluggable"` after `change_current_allocator`.

    >>> ne.npu.get_allocator_backend()
    'native'
    """
    return "pluggable" if RUNTIME.pluggable else "native"


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that live allocations take on `device`, padding included.

    >>> x = ne.tensor([1.0]); ne.npu.memory_allocated()
    512
    """
    return _gauge(device, "allocated_bytes", "current")


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated` on `device`.

    >>> x = ne.tensor([1.0]); ne.npu.max_memory_allocated()
    512
    """
    return _gauge(device, "allocated_bytes", "peak")


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes that the allocator holds on `device`, whether in use or cached.

    >>> x = ne.tensor([1.0]); ne.npu.memory_reserved()
    2097152
    """
    return _gauge(device, "reserved_bytes", "current")


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The peak of `memory_reserved` on `device`.

    >>> x = ne.tensor([1.0]); ne.npu.max_memory_reserved()
    2097152
    """
    return _gauge(device, "reserved_bytes", "peak")


def _deprecated(name: str, successor: Callable[[DeviceLike], T]) -> Callable[..., T]:
    def function(device: DeviceLike = None) -> T:
        message = f"{name} is deprecated, and now calls {successor.__name__}."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return successor(device)

    function.__name__ = function.__qualname__ = name
    function.__annotations__ = successor.__annotations__
    function.__doc__ = f"""A deprecated name for `{successor.__name__}(device)`.

    >>> with pytest.warns(DeprecationWarning):
    ...     ne.npu.{name}() == ne.npu.{successor.__name__}()
    True
    """
    return function


memory_cached = _deprecated("memory_cached", memory_reserved)
max_memory_cached = _deprecated("max_memory_cached", max_memory_reserved)
reset_max_memory_allocated = _deprecated("reset_max_memory_allocated", reset_peak_memory_stats)
reset_max_memory_cached = _deprecated("reset_max_memory_cached", reset_peak_memory_stats)
