"""A tensor's device memory."""

import math
import weakref
from typing import Any

import jax
import numpy as np

from npu_emu.core.layouts import Layout, Tiling
from npu_emu.dispatch.call import is_float
from npu_emu.npu.devices import DeviceName
from npu_emu.npu.errors import coded
from npu_emu.npu.runtime import RUNTIME, Device, DeviceLike
from npu_emu.npu.streams import BaseStream, queue_of
from precision.formats import data_type


class Storage:
    """A block of device memory and the values in it. `np.asarray` reads them as they are laid out.

    The block is freed with the last reference. The values live on the host, and take no room there
    until they are written.
    """

    is_npu = True

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype,
        layout: Layout,
        traced: bool = False,
    ) -> None:
        self.owner, self.dtype, self.layout = device, dtype, layout
        self.epoch = device.epoch
        self.unpadded_shape = shape
        self._tiling = Tiling(layout, shape, dtype.itemsize) if layout.is_internal else None
        self.shape = self._tiling.shape if self._tiling else shape
        self._stored: Any = None
        self._address = 0 if traced else device.allocate(self.nbytes())
        if self._address:
            weakref.finalize(self, device.allocator.free, self._address).atexit = False

    def __repr__(self) -> str:
        return f"<storage of {self.size()} {self.dtype} in {self.layout} on {self.device}>"

    def __len__(self) -> int:
        return self.size()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.raw(), dtype, copy=copy)

    @property
    def device(self) -> DeviceName:
        """The storage's device, such as "npu:0"."""
        return DeviceName(f"npu:{self.owner.index}")

    @property
    def is_written(self) -> bool:
        """Whether any values have been written to the storage."""
        return self._stored is not None

    def size(self) -> int:
        """The number of elements, padding included."""
        return math.prod(self.shape)

    def nbytes(self) -> int:
        """The bytes that were asked of the allocator."""
        return bytes_for(self.shape, self.dtype)

    def data_ptr(self) -> int:
        """The address of this storage's device memory."""
        return self._address

    def npu(self, device: DeviceLike = None) -> "Storage":
        """The storage on `device`, by default the current one. It is copied if it is on another."""
        if (owner := RUNTIME.device(device)) is self.owner:
            return self
        copy = Storage(owner, self.unpadded_shape, self.dtype, self.layout)
        copy.write_raw(self.raw())
        return copy

    def record_stream(self, stream: BaseStream) -> None:
        """Note that `stream` uses the storage too, which delays the reuse of its memory."""
        handle = queue_of(stream).handle
        if self._address:
            self.owner.allocator.record_stream(self._address, handle)

    def tolist(self) -> list[Any]:
        """The elements, in the order of memory."""
        return np.asarray(self).ravel().tolist()

    def check_readable(self) -> None:
        """Raise if the device has stopped, or if a restart has lost the values."""
        self.owner.check_running()
        if self.epoch != self.owner.epoch:
            message = "There is unsafe data in the input tensor: it predates a restart."
            raise RuntimeError(coded(message, "invalid value", self.owner.index))

    def raw(self) -> Any:
        """The array as it is laid out. Floats that were never written read as NaN."""
        self.check_readable()
        if self._stored is None:
            blank = np.array(np.nan if is_float(self) else 0).astype(self.dtype)
            return np.broadcast_to(blank, self.shape)
        return self._stored

    def read(self) -> Any:
        """The values in the tensor's own shape, without an internal format's tiles and padding."""
        return self._tiling.unpack(numpy_unless_traced(self.raw())) if self._tiling else self.raw()

    def write(self, values: Any) -> None:
        """Store `values` of the tensor's shape and dtype. The caller must not change them later."""
        self.write_raw(self._tiling.pack(numpy_unless_traced(values)) if self._tiling else values)

    def write_raw(self, stored: Any) -> None:
        """Store an array that is already laid out in the storage's format."""
        self.owner.check_running()
        if self._address and isinstance(stored, jax.core.Tracer):
            raise TypeError(
                "A traced value cannot be written into a tensor from outside the trace."
            )
        if isinstance(stored, np.ndarray | np.generic):
            stored = np.asarray(stored)
            stored.flags.writeable = False
        self._stored, self.epoch = stored, self.owner.epoch


def bytes_for(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """The device memory that an array needs. Elements of four bits share their bytes."""
    bits = 8 if dtype.kind == "b" else data_type(dtype).bits
    return (math.prod(shape) * bits + 7) // 8


def numpy_unless_traced(x: Any) -> Any:
    """`x` as a NumPy array, which slices without compiling, unless JAX is tracing it."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)
