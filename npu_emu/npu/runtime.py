"""The state of the process's emulated devices, which the functions of `ne.npu` read and change."""

import ctypes
import dataclasses
import itertools
import os
import re
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, SupportsIndex

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir

from npu_emu.dispatch.observing import messages
from npu_emu.npu.errors import coded, invalid_type, invalid_value
from npu_emu.npu.memory.caching import CachingAllocator
from npu_emu.npu.memory.config import SMALL_REQUEST, read_config
from npu_emu.npu.memory.pluggable import NPUPluggableAllocator, PluggedAllocator
from npu_emu.state import observers
from npu_emu.state.store import current_context, current_settings, set_for_process
from precision.chips import DEFAULT_CHIP
from precision.chips.socs import Soc, find_soc

DEFAULT_DEVICES, _MOST_DEVICES = 8, 64
COUNT_VARIABLE = "NPU_EMU_DEVICE_COUNT"
_SYNC_LAUNCH_STREAMS = 4
# The id of the first stream of each kind. The default stream's is 0.
_SYNC_LAUNCH_IDS, _NORMAL_IDS, _HIGH_PRIORITY_IDS, _EXTERNAL_IDS = 64, 96, 128, 160
_BAD_ID = "Invalid device id"
_FORKED = (
    "Cannot re-initialize NPU in forked subprocess: its parent had used a device or JAX. "
    "Use the 'spawn' start method, and give a DataLoader's workers CPU tensors."
)
_watchers_lock = threading.Lock()
Watcher = Callable[[messages.OperatorRan], None]


class _TorchDevice(Protocol):
    type: str


# A device's index, a name such as "npu:1" or a `torch.device`. None is this thread's device.
DeviceLike = SupportsIndex | str | _TorchDevice | None


@dataclasses.dataclass(frozen=True)
class StreamQueue:
    """Identifies a stream. It holds no work, since all work runs in the order of the program."""

    device: int
    handle: int
    id: int = 0  # torch_npu's `stream_id`.
    blocking: bool = False
    external: bool = False


@dataclasses.dataclass
class PhiloxState:
    """A Philox random generator's seed, and how many words have been drawn from it."""

    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(53))
    offset: int = 0


class Device:
    """One emulated NPU. Its memory size is always that of the chip that is currently set."""

    def __init__(
        self, index: int, allocator: CachingAllocator | PluggedAllocator, streams: int
    ) -> None:
        self.index, self.allocator = index, allocator
        self.generator = PhiloxState()
        self.lock = threading.Lock()
        self.raw_addresses: set[int] = set()  # What `caching_allocator_delete` may free.
        self.bad_addresses: list[int] = []  # Where uncorrectable memory errors were injected.
        self.multi_bit_error = False
        self.has_allocated = False
        self.epoch = 0  # Counts restarts with `rebuild_all_resources`; older tensors are refused.

        handles = itertools.count(0x5500_0000 + (index << 16), 0x40)
        self.default_queue = StreamQueue(index, next(handles))
        self.queues = {0: self.default_queue}  # Every stream, by its id.

        def pool(first: int, size: int, blocking: bool = False) -> Iterator[StreamQueue]:
            queues = [StreamQueue(index, next(handles), first + i, blocking) for i in range(size)]
            self.queues |= {queue.id: queue for queue in queues}
            return itertools.cycle(queues)

        # New streams are taken from these pools in turn, while holding `lock`.
        self.normal_queues = pool(_NORMAL_IDS, streams)
        self.high_priority_queues = pool(_HIGH_PRIORITY_IDS, streams)
        self.blocking_queues = pool(_SYNC_LAUNCH_IDS, _SYNC_LAUNCH_STREAMS, blocking=True)
        self._thread = threading.local()

    @property
    def queue(self) -> StreamQueue:
        """This thread's current stream."""
        return getattr(self._thread, "queue", self.default_queue)

    @queue.setter
    def queue(self, queue: StreamQueue) -> None:
        self._thread.queue = queue

    def external_queue(self, handle: int) -> StreamQueue:
        """The stream for another library's `handle`. The same handle gives the same stream."""
        with self.lock:
            known = {queue.handle: queue for queue in self.queues.values() if queue.external}
            new = StreamQueue(self.index, handle, _EXTERNAL_IDS + len(known), external=True)
            return known.get(handle) or self.queues.setdefault(new.id, new)

    def allocate(self, size: int, stream: int | None = None) -> int:
        """Allocate `size` bytes, and return their address, which is 0 if `size` is 0."""
        self.check_running()
        self.has_allocated = True
        if size == 0:
            return 0
        stream = self.queue.handle if stream is None else stream
        padding = current_settings().hardware.allocation_padding
        return self.allocator.allocate(size, stream, RUNTIME.capacity(), padding)

    def surely_fits(self, size: int) -> bool:
        """Whether `size` bytes fit so easily that `check_room` need not be called."""
        return size <= SMALL_REQUEST or self.allocator.surely_fits(
            size, RUNTIME.capacity(), current_settings().hardware.allocation_padding
        )

    def check_room(self, size: int) -> None:
        """Raise now if `size` bytes would not fit. Small sizes are not worth the check."""
        if size > SMALL_REQUEST:
            padding = current_settings().hardware.allocation_padding
            self.allocator.check_room(size, self.queue.handle, RUNTIME.capacity(), padding)

    def check_running(self) -> None:
        """Refuse work after a stop or a fault."""
        if not RUNTIME.forked:  # A forked child cannot compute, but may read inherited tensors.
            current_context().run.check_running(self.index)


class Runtime:
    """All the visible devices. They are created when first needed, as torch_npu's are."""

    def __init__(self) -> None:
        self.devices: list[Device] = []
        self.pluggable: NPUPluggableAllocator | None = None
        self.memory_cap: int | None = None
        self.sync_debug_mode = 0
        self.matmul_nd = True  # Whether float16 matmul results are row-major (ND), not tiled (NZ).
        self.flags: dict[int, messages.FlagRaised] = {}  # By device: what raised its overflow flag.
        self.watchers: dict[str, Watcher] = {}  # By tool name: callbacks told of operator runs.
        self.forked = False
        self._thread_owners: list[object] = []  # JAX's backends and thread pool at the last fork.
        self._waiting: list[Callable[[list[Device]], None]] = []
        self._lock = threading.Lock()

    @property
    def initialized(self) -> bool:
        """Whether the devices have been created, and can be used in this process."""
        return bool(self.devices) and not self.forked

    def device_count(self) -> int:
        """The number of visible devices, which follows the environment until they are created."""
        return len(self.devices) or len(visible_devices(os.environ))

    def initialize(self) -> None:
        """Create the devices, unless they exist. After a failure there are none."""
        if self.forked:
            raise RuntimeError(_FORKED)
        if self.devices:
            return
        with self._lock:
            if self.devices:
                return
            if not (count := self.device_count()):
                message = "No NPU is visible: see ASCEND_RT_VISIBLE_DEVICES."
                raise RuntimeError(coded(message, "resource not found"))
            config, streams = read_config(os.environ), _streams_per_device()
            library = self.pluggable
            devices = []
            for i in range(count):
                allocator = PluggedAllocator(i, library) if library else CachingAllocator(i, config)
                devices.append(Device(i, allocator, streams))
            while self._waiting:
                self._waiting.pop(0)(devices)
            self.devices = devices

    def when_initialized(self, action: Callable[[list[Device]], None]) -> None:
        """Call `action` with the devices: now if they exist, or else when they are created."""
        with self._lock:
            if self.devices:
                action(self.devices)
            else:
                self._waiting.append(action)

    def checked_index(
        self, spec: object, error: type[Exception] = RuntimeError, problem: str = _BAD_ID
    ) -> int:
        """The index of the device `spec`, without creating it. A bad index raises `error`."""
        index, count = device_index(spec), self.device_count()
        if not 0 <= index < count:
            raise error(coded(f"{problem} {index}: there are {count} devices.", "invalid value"))
        return index

    def device(
        self, spec: object = None, error: type[Exception] = RuntimeError, problem: str = _BAD_ID
    ) -> Device:
        """The device `spec`. A bad index raises `error`, as torch_npu's type varies by function."""
        if type(spec) is int and 0 <= spec < len(self.devices) and not self.forked:
            return self.devices[spec]  # The fast path, taken by every operator call.
        index = self.checked_index(spec, error, problem)
        self.initialize()
        return self.devices[index]

    def capacity(self) -> int:
        """The bytes that one device can reserve."""
        memory = current_soc().memory
        return min(memory, self.memory_cap or memory)

    def synchronize(self) -> None:
        """Wait for all the work that has been launched."""
        jax.block_until_ready(jax.live_arrays())
        jax.effects_barrier()

    def note_synchronizing(self) -> None:
        """Warn or raise about a call that waits for the device, as `set_sync_debug_mode` chose."""
        message = "called a synchronizing NPU operation"
        if self.sync_debug_mode == 2:
            raise RuntimeError(message)
        if self.sync_debug_mode == 1:
            warnings.warn(message, stacklevel=3)

    def _before_fork(self) -> None:
        """Wait for JAX's work, and note the objects that own its threads, if it has started any."""
        if not self.forked and xla_bridge.backends_are_initialized():
            jax.effects_barrier()
            self._thread_owners = [*xla_bridge.backends().values(), mlir.global_thread_pool]

    def _after_fork(self) -> None:
        for owner in self._thread_owners:  # Freeing one would join threads lost in fork, and crash.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        if self.devices or self._thread_owners:  # A fork loses JAX's threads, so kernels hang.
            self.forked = True
            set_for_process(halted=tuple((index, _FORKED) for index in range(_MOST_DEVICES)))


def watch_operators(name: str, listener: Watcher | None) -> None:
    """Call `listener` after every operator, in all threads. None removes the listener `name`."""
    with _watchers_lock:
        watchers = RUNTIME.watchers | {name: listener}
        RUNTIME.watchers = {key: watcher for key, watcher in watchers.items() if watcher}
        set_for_process(watchers=frozenset(RUNTIME.watchers) or None)


def _tell_watchers(ran: messages.OperatorRan) -> None:
    for listener in RUNTIME.watchers.values():
        listener(ran)


def current_soc() -> Soc:
    """The SoC (chip model) that is set, or the default one while a CPU or GPU is emulated."""
    return find_soc(current_settings().soc or str(DEFAULT_CHIP.soc))


def device_index(spec: object) -> int:
    """The index that a device's name or number stands for."""
    if isinstance(spec, str) or hasattr(spec, "type"):  # A torch.device prints as its name.
        match = re.fullmatch(r"npu(?::(\d+))?", str(spec))
        if not match:
            raise invalid_value(f"Expected a npu device, such as 'npu:0', but got: {spec}")
        spec = None if match[1] is None else int(match[1])
    if spec is None:
        return current_context().run.device
    if isinstance(spec, bool) or not hasattr(spec, "__index__"):
        raise invalid_type(f"Expected a device's index or name, but got: {spec!r}")
    return int(spec)


def visible_devices(environment: Mapping[str, str]) -> list[int]:
    """The physical ids that `ASCEND_RT_VISIBLE_DEVICES` lets through."""
    text = environment.get(COUNT_VARIABLE, "").strip() or str(DEFAULT_DEVICES)
    if not (text.isdecimal() and int(text) <= _MOST_DEVICES):
        raise ValueError(f"{COUNT_VARIABLE} must be from 0 to {_MOST_DEVICES}, not {text!r}.")
    physical = list(range(int(text)))
    if "ASCEND_RT_VISIBLE_DEVICES" not in environment:
        return physical
    items = re.split(r"[^0-9,]", environment["ASCEND_RT_VISIBLE_DEVICES"])[0].split(",")
    ids = list(map(int, itertools.takewhile(lambda item: item and int(item) in physical, items)))
    return ids if ids == sorted(set(ids)) else []


def _streams_per_device() -> int:
    value = os.environ.get("STREAMS_PER_DEVICE", "32")
    if value not in ("8", "32"):
        warnings.warn(f"STREAMS_PER_DEVICE takes 8 or 32, not {value!r}. Using 32.", stacklevel=2)
    return 8 if value == "8" else 32


def _raise_flag(raised: messages.FlagRaised) -> None:
    RUNTIME.flags.setdefault(raised.context.run.device, raised)


RUNTIME = Runtime()
observers.subscribe(messages.FlagRaised, _raise_flag)
observers.subscribe(messages.OperatorRan, _tell_watchers)
observers.subscribe(observers.Reset, lambda _: Runtime.__init__(RUNTIME))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=RUNTIME._before_fork, after_in_child=RUNTIME._after_fork)
