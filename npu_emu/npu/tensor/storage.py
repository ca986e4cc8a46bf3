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
from npu_emu.npu.runtime import Device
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
        dtype: np.dtype[Any],
        layout: Layout,
        traced: bool = False,
    ) -> None:
        self.owner, self.dtype, self.layout = device, dtype, layout
        self.epoch = device.epoch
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.raw(), dtype, copy=copy)

    @property
    def device(self) -> DeviceName:
        """Its device."""
        return DeviceName(f"npu:{self.owner.index}")

    @property
    def is_written(self) -> bool:
        """Whether it holds any values."""
        return self._stored is not None

    def size(self) -> int:
        """The number of elements, padding included."""
        return math.prod(self.shape)

    def nbytes(self) -> int:
        """The bytes that were asked of the allocator."""
        return bytes_for(self.shape, self.dtype)

    def data_ptr(self) -> int:
        """The block's address."""
        return self._address

    def record_stream(self, stream: BaseStream) -> None:
        """Say that another stream uses it, which delays the reuse of its memory."""
        handle = queue_of(stream).handle
        if self._address:
            self.owner.allocator.record_stream(self._address, handle)

    def tolist(self) -> list[Any]:
        """The elements, in the order of memory."""
        return np.asarray(self).ravel().tolist()

    def check_readable(self) -> None:
        """Refuse to be read after a stop, or after a restart that has lost its values."""
        self.owner.check_running()
        if self.epoch != self.owner.epoch:
            raise RuntimeError(
                coded(
                    "There is unsafe data in the input tensor: it predates a restart.",
                    "invalid value",
                    self.owner.index,
                )
            )

    def raw(self) -> Any:
        """The array as it is laid out. Floats that were never written read as NaN."""
        self.check_readable()
        if self._stored is None:
            return np.broadcast_to(
                np.array(np.nan if is_float(self) else 0).astype(self.dtype), self.shape
            )
        return self._stored

    def read(self) -> Any:
        """The logical array."""
        return self._tiling.unpack(movable(self.raw())) if self._tiling else self.raw()

    def write(self, values: Any) -> None:
        """Replace the logical array with one of its shape and dtype, which nobody will change."""
        self.write_raw(self._tiling.pack(movable(values)) if self._tiling else values)

    def write_raw(self, stored: Any) -> None:
        """Replace the array as it is laid out."""
        self.owner.check_running()
        if self._address and isinstance(stored, jax.core.Tracer):
            raise TypeError(
                "A traced value cannot be written into a tensor from outside the trace."
            )
        if isinstance(stored, np.ndarray | np.generic):
            stored = np.asarray(stored)
            stored.flags.writeable = False
        self._stored, self.epoch = stored, self.owner.epoch


def bytes_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """The device memory that an array needs. Elements of four bits share their bytes."""
    bits = 8 if dtype.kind == "b" else data_type(dtype).bits
    return (math.prod(shape) * bits + 7) // 8


def movable(x: Any) -> Any:
    """An array to slice or reshape. NumPy does that without compiling, where nothing is traced."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)
