"""Choosing devices, and asking about them."""

import contextlib
import dataclasses
import os
import re
import uuid
import warnings

from npu_emu.dispatch.observing import callbacks
from npu_emu.npu.errors import invalid_parameter
from npu_emu.npu.runtime import RUNTIME, DeviceLike, current_soc, device_index
from npu_emu.state.store import current_context, current_settings, for_thread, set_for_thread
from precision.adapter.frontend import CANN_MODULES, CANN_VERSION
from precision.chips.socs import MIB
from precision.formats import BFLOAT16

_SYNC_DEBUG_MODES = ("default", "warn", "error")


class DeviceName(str):
    """A tensor's device. It is a string such as "npu:0", with torch.device's attributes."""

    type = "npu"
    __hash__ = str.__hash__

    def _named(self, other: object) -> object:
        """The name of `other` if it is an NPU's `torch.device`, and otherwise `other` itself."""
        return str(other) if str(getattr(other, "type", "")) == self.type else other

    def __eq__(self, other: object) -> bool:
        return super().__eq__(self._named(other))

    def __ne__(self, other: object) -> bool:
        return super().__ne__(self._named(other))

    @property
    def index(self) -> int:  # type: ignore[override]
        """The device's number."""
        return device_index(self)


@dataclasses.dataclass(frozen=True)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    uuid: uuid.UUID
    L2_cache_size: int

    # Properties of CUDA devices, which torch_npu leaves empty.
    major = minor = is_multi_gpu_board = is_integrated = warp_size = None
    max_threads_per_multi_processor = regs_per_multiprocessor = gcnArchName = None

    @property
    def multi_processor_count(self) -> int:
        return self.vector_core_num or self.cube_core_num

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name={self.name!r}, total_memory={self.total_memory // MIB}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={self.L2_cache_size // MIB}MB)"
        )


def is_available() -> bool:
    """Whether any device is visible.

    >>> ne.npu.is_available()
    True
    """
    return RUNTIME.device_count() > 0


def device_count() -> int:
    """The number of visible devices: see `NPU_EMU_DEVICE_COUNT` and `ASCEND_RT_VISIBLE_DEVICES`.

    >>> ne.npu.device_count()
    8
    """
    return RUNTIME.device_count()


def init() -> None:
    """Create the devices and their allocators now, instead of at their first use.

    >>> ne.npu.init()
    """
    RUNTIME.initialize()


def is_initialized() -> bool:
    """Whether the devices have been created, by `init` or by their first use.

    >>> ne.npu.init(); ne.npu.is_initialized()
    True
    """
    return RUNTIME.initialized


def current_device() -> int:
    """The index of this thread's device.

    >>> ne.npu.current_device()
    0
    """
    return RUNTIME.device().index


def set_device(device: DeviceLike) -> None:
    """Make `device` (an index, or a name like "npu:1") current in this thread, unless negative.

    >>> ne.npu.set_device("npu:1"); ne.npu.current_device()
    1
    """
    if device_index(device) >= 0:
        set_for_thread(device=RUNTIME.device(device, problem="Invalid device ID (107001)").index)


class device(contextlib.ContextDecorator):
    """Make `device` this thread's current device within a `with` block, unless it is negative.

    `idx` is its index, and `prev_idx` that of the device which was current as the block began.

    >>> with ne.npu.device(3):
    ...     ne.tensor([1.0]).device
    'npu:3'
    """

    def __init__(self, device: DeviceLike) -> None:
        self.idx, self.prev_idx = device_index(device), -1
        self._given = device
        self._blocks: list[contextlib.ExitStack] = []

    def __index__(self) -> int:
        return self.idx

    def __enter__(self) -> None:
        self.prev_idx = current_context().run.device
        with contextlib.ExitStack() as block:
            block.enter_context(for_thread(device=self.prev_idx))
            set_device(self.idx)
            self._blocks.append(block.pop_all())

    def __exit__(self, *error: object) -> None:
        self._blocks.pop().close()

    def _recreate_cm(self) -> "device":
        """A new block for each call of a decorated function, which may run in any thread."""
        return device(self._given)


class device_of(device):
    """Use the device of `obj` within a `with` block, if `obj` is an NPU's tensor or storage.

    >>> with ne.npu.device_of(ne.tensor([1.0], device=2)):
    ...     ne.npu.current_device()
    2
    """

    def __init__(self, obj: object) -> None:
        place = getattr(obj, "device", None)
        super().__init__(place if getattr(place, "type", None) == DeviceName.type else -1)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all launched work, and raise any error that is pending on `device`.

    >>> ne.npu.synchronize()
    """
    RUNTIME.device(device).check_running()
    RUNTIME.synchronize()
    callbacks.raise_pending(device_index(device))


def get_device_properties(device_name: DeviceLike = None) -> _NPUDeviceProperties:
    """The name, memory, cores and cache of the device `device_name`, for the chip that is set.

    >>> with ne.settings(chip="Ascend910B3"):
    ...     ne.npu.get_device_properties(0)
    _NPUDeviceProperties(name='Ascend910B3', total_memory=62420MB, cube_core_num=20, ...)
    """
    soc, index = current_soc(), RUNTIME.device(device_name, AssertionError).index
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{soc.name}:{index}")
    return _NPUDeviceProperties(
        soc.name, soc.memory, soc.cube_cores, soc.vector_cores, identity, soc.l2_cache
    )


def get_device_name(device_name: DeviceLike = None) -> str:
    """The SoC (chip model) name of the device `device_name`. All devices have the same one.

    >>> ne.npu.get_device_name()
    'Ascend910B1'
    """
    return get_device_properties(device_name).name


def get_soc_version() -> int:
    """torch_npu's numeric code for the SoC (chip model) that is set.

    >>> ne.npu.get_soc_version()
    220
    """
    return current_soc().code


def get_cann_version(module: str = "CANN") -> str:
    """The release of CANN, the vendor's software, that libraries are told is installed.

    `module` is "CANN", or a part of it such as "RUNTIME". For "DRIVER" or an unknown name, the
    result is empty, as it is when torch_npu finds no version.

    >>> ne.npu.get_cann_version()
    '9.1.0'
    """
    return CANN_VERSION if module in CANN_MODULES else ""


def is_bf16_supported() -> bool:
    """Whether the chip has bfloat16.

    >>> with ne.settings(chip="310P"):
    ...     ne.npu.is_bf16_supported()
    False
    """
    return BFLOAT16 in current_settings().hardware.types


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    """Whether `device_id` can access the memory of `peer_device_id`: true if they differ.

    >>> ne.npu.can_device_access_peer(0, 1)
    True
    """
    own, peer = (RUNTIME.device(spec, AssertionError) for spec in (device_id, peer_device_id))
    return own is not peer


def utilization(device: DeviceLike = None) -> int:
    """How busy `device` is, in percent. It is always 0, since timing is not modelled.

    >>> ne.npu.utilization()
    0
    """
    RUNTIME.device(device, AssertionError)
    return 0


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """Return `(a, b)` from the variable `TORCH_NPU_DEVICE_CAPABILITY=a.b`, for any `device`.

    If the variable is not set, warn and return None.

    >>> with pytest.warns(UserWarning):
    ...     ne.npu.get_device_capability()
    """
    capability = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").strip()
    if match := re.fullmatch(r"(\d+)\.(\d+)", capability):
        return int(match[1]), int(match[2])
    message = "get_device_capability isn't implemented: set TORCH_NPU_DEVICE_CAPABILITY=a.b."
    warnings.warn(message, stacklevel=2)
    return None


def current_blas_handle() -> None:
    """Warn that an NPU has no BLAS handle, and return None, as torch_npu does.

    >>> with pytest.warns(UserWarning):
    ...     ne.npu.current_blas_handle()
    """
    warnings.warn("The NPU does not use a BLAS handle.", stacklevel=2)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Choose what happens when reading a tensor or synchronising a stream waits for the device.

    `debug_mode` is 0 or "default" to allow it, 1 or "warn" to warn, and 2 or "error" to raise.

    >>> ne.npu.set_sync_debug_mode("error")
    >>> ne.tensor([1.0]).item()
    Traceback (most recent call last):
    RuntimeError: called a synchronizing NPU operation
    """
    if debug_mode in _SYNC_DEBUG_MODES:
        debug_mode = _SYNC_DEBUG_MODES.index(debug_mode)
    if debug_mode not in (0, 1, 2):
        message = f"invalid debug_mode {debug_mode!r}: expected 0, 1, 2 or {_SYNC_DEBUG_MODES}."
        raise invalid_parameter(message)
    RUNTIME.sync_debug_mode = int(debug_mode)


def get_sync_debug_mode() -> int:
    """The mode that `set_sync_debug_mode` set.

    >>> ne.npu.get_sync_debug_mode()
    0
    """
    return RUNTIME.sync_debug_mode
