"""Stopping and recovering a device, and injecting faults from which to recover.

torch_npu has no `inject_*` functions. Unless they are called, a device is always healthy.
"""

import threading
import warnings

import numpy as np

from npu_emu.dispatch.arguments import integer
from npu_emu.npu import devices
from npu_emu.npu.errors import OutOfMemoryError, coded
from npu_emu.npu.memory.api import mem_get_info
from npu_emu.npu.runtime import RUNTIME, Device, DeviceLike
from npu_emu.npu.tensor import Tensor, tensor
from npu_emu.state.store import current_context, set_for_process, without_lowering

_STRESS_NEEDS = 10**10  # The free bytes that `stress_detect` needs.
_lock = threading.Lock()


def _set_for_device(field: str, index: int, value: object) -> None:
    """Set device `index`'s entry in the process-wide table of faults `field`. None removes it."""
    with _lock:
        values = dict(getattr(current_context().run, field)) | {index: value}
        pairs = tuple(sorted(item for item in values.items() if item[1] is not None))
        set_for_process(**{field: pairs or None})


def _halt(device: Device, message: str) -> None:
    _set_for_device("halted", device.index, coded(message, "call acl api failed", device.index))


def stop_device(device_id: int) -> int:
    """Make the device `device_id` refuse work until it is restarted. Return 0.

    >>> ne.npu.stop_device(0)
    0
    >>> ne.exp(1.0)
    Traceback (most recent call last):
    RuntimeError: FORCE STOP...
    """
    message = "FORCE STOP: the device was stopped (error 107022). Call restart_device."
    _halt(RUNTIME.device(device_id), message)
    return 0


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None:
    """Clear the faults of the device `device_id`, and let it work again.

    With `rebuild_all_resources`, existing tensors are refused as unsafe until `copy_` fills them,
    unless `disable_tensor_unsafe_check` is true.

    >>> x = ne.tensor([1.0]); ne.npu.restart_device(0, rebuild_all_resources=True)
    >>> x + 1
    Traceback (most recent call last):
    RuntimeError: There is unsafe data in the input tensor...
    """
    device = RUNTIME.device(device_id)
    device.bad_addresses, device.multi_bit_error = [], False
    if rebuild_all_resources and not disable_tensor_unsafe_check:
        device.epoch += 1
    for field in ("halted", "corrupted_bits"):
        _set_for_device(field, device.index, None)


def check_uce_in_memory(device_id: int) -> int:
    """Return where an uncorrectable memory error (UCE) lies on the device `device_id`.

    0: there is none. 1: outside the allocator's memory. 2: in cached memory, which this call frees.
    3: in memory that is in use, or anywhere for a multi-bit error.

    >>> x = ne.tensor([1.0]); ne.npu.inject_uce(x); ne.npu.check_uce_in_memory(0)
    3
    """
    device = RUNTIME.device(device_id)

    def is_reserved() -> bool:
        segments = device.allocator.snapshot()
        spans = [range(s["address"], s["address"] + s["total_size"]) for s in segments]
        return any(address in span for address in device.bad_addresses for span in spans)

    if device.multi_bit_error:
        return 3
    if not device.bad_addresses:
        return 0
    if not is_reserved():
        return 1
    device.allocator.empty_cache()
    return 3 if is_reserved() else 2


def stress_detect(detect_type: str = "aic") -> int:
    """Run matmuls and vector sums on the current device, and check them against exact integers.

    Return 0 if they are right, 2 if one is wrong, and 1 if the test could not run. It needs 10 GB
    free and the `detect_type` "aic": "hccs" needs a process group, which is not emulated.

    >>> ne.npu.stress_detect()
    0
    """
    if detect_type != "aic":
        is_hccs = detect_type == "hccs"
        problem = "needs an initialized process group" if is_hccs else "is not 'aic' or 'hccs'"
        warnings.warn(f"Stress detection did not run: {detect_type!r} {problem}.", stacklevel=2)
        return 1
    index = devices.current_device()
    if mem_get_info()[0] < _STRESS_NEEDS or index in dict(current_context().run.halted):
        return 1

    # Small whole numbers are exact in float16 and in any order, on every chip.
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 128))
    try:
        with without_lowering():
            pairs = [(tensor(a, dtype), tensor(b, dtype)) for dtype in (np.float16, np.float32)]
            checks = [
                (np.asarray(got.array), want)
                for x, y in pairs
                for got, want in ((x @ y.T, a @ b.T), (x + y, a + b))
            ]
    except OutOfMemoryError:
        return 1
    is_right = all(got.tobytes() == want.astype(got.dtype).tobytes() for got, want in checks)
    return 0 if is_right else 2


def inject_uce(
    where: Tensor | int | None = None, *, device: DeviceLike = None, multi_bit: bool = False
) -> None:
    """Give a device an uncorrectable memory error (UCE), so that it fails until it is restarted.

    `where` is a tensor, an address on `device`, or None for memory outside the allocator's.
    `multi_bit` makes it a multi-bit ECC error.

    >>> ne.npu.inject_uce(); ne.exp(1.0)
    Traceback (most recent call last):
    RuntimeError: UCE ERROR...
    """
    owner = where.storage().owner if isinstance(where, Tensor) else RUNTIME.device(device)
    address = where.data_ptr() if isinstance(where, Tensor) else integer(where or 0, "where")
    owner.bad_addresses.append(address)
    owner.multi_bit_error |= bool(multi_bit)
    kind = "HBM MULTI BIT ECC ERROR (error 507054)" if multi_bit else "UCE ERROR (error 507053)"
    _halt(owner, f"{kind} at {address:#x}.")


def inject_bit_flip(tensor: Tensor, index: int = 0, bit: int = 0) -> None:
    """Silently flip bit number `bit` of element `index` of `tensor`, counted in memory order.

    >>> x = ne.tensor([1.0, 1.0]); ne.npu.inject_bit_flip(x, index=1, bit=31); x.tolist()
    [1.0, -1.0]
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Expected an ne.Tensor, but got {type(tensor).__name__}.")
    storage = tensor.storage()
    if not (
        0 <= integer(index, "index") < storage.size()
        and 0 <= integer(bit, "bit") < 8 * storage.nbytes() // storage.size()
    ):
        raise ValueError(f"{storage} has no bit {bit} in element {index}.")
    values = np.array(storage, order="C")
    words = values.reshape(-1).view(f"u{values.itemsize}")
    words[index] ^= words.dtype.type(1 << bit)
    storage.write_raw(values)


def inject_core_fault(device: DeviceLike = None, bit: int = 0) -> None:
    """Make `device` silently flip bit `bit` of each result's first element, until it is restarted.

    >>> ne.npu.inject_core_fault(bit=31); ne.abs([1.0, 1.0]).tolist(), ne.npu.stress_detect()
    ([-1.0, 1.0], 2)
    """
    if not 0 <= integer(bit, "bit") < 32:
        raise ValueError(f"bit must be from 0 to 31, not {bit}.")
    _set_for_device("corrupted_bits", RUNTIME.device(device).index, bit)
