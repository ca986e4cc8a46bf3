"""Tensors: typed windows on a memory, through which every access is checked."""

import copy
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host, Memory, Places, Touch
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.dtypes import DataType, checked
from npu_emu.asc.values.enums import TPosition
from npu_emu.asc.values.parameters import ShapeInfo
from npu_emu.asc.values.scalars import Scalar, converted
from npu_emu.core.vector.reductions import REPEAT_BYTES
from precision.chips.memories import ALIGNMENT, BLOCK, Buffer, round_up

Where = int | Host  # The first so many elements of a tensor, or those at some offsets.


class GlobalAddress:
    """A kernel's array argument. `address + n` is `n` elements further.

    >>> @asc.jit
    ... def kernel(x: asc.GlobalAddress):
    ...     print(x + 2)
    >>> kernel[1](np.zeros(4, np.float16))
    <float16 at x + 2>
    """

    def __init__(self, memory: Memory, dtype: DataType, offset: int = 0) -> None:
        self.memory, self.dtype, self.offset = memory, dtype, offset

    def __repr__(self) -> str:
        return f"<{self.dtype} at {self.memory.name} + {self.offset}>"

    def __add__(self, elements: Any) -> "GlobalAddress":
        return GlobalAddress(self.memory, self.dtype, self.offset + operator.index(elements))

    __radd__ = __add__

    def __sub__(self, elements: Any) -> "GlobalAddress":
        return self + -operator.index(elements)


class BaseTensor:
    """What global and local tensors share. Addresses are in bytes, from the start of the memory."""

    dtype: DataType
    _memory: Memory
    _name: str
    _address = 0
    _bounds = (0, 0)  # Those of the allocation, which views keep.
    _size = 0
    _shape = ShapeInfo()
    _slot: Any = None  # The queue's buffer, if it is one.
    _lease = 0  # How often that had been allocated, when this was.

    def __repr__(self) -> str:
        return f"<{self.dtype} {self._name}, from byte {self._address - self._bounds[0]}>"

    def __getitem__(self, start: Any) -> Self:
        """`t[n:]` and `t[n]` are both the view from element `n` on."""
        if isinstance(start, slice):
            if start.stop is not None or start.step is not None:
                raise RuntimeError("A tensor's slice takes only a start, as in t[n:].")
            start = 0 if start.start is None else start.start
        view, start = copy.copy(self), operator.index(start)
        view._address += start * self.dtype.sizeof()
        view._size = max(self._size - start, 0)
        return view

    __call__ = __getitem__
    __iter__ = None  # Or Python would make views for ever.

    def get_size(self) -> Any:
        """Its number of elements."""
        return Scalar(self._size, dtypes.uint32)

    def get_value(self, index: Any) -> Any:
        """One element, read by the scalar unit."""
        instruction, where = self._scalar("get_value"), np.array([operator.index(index)])
        return Scalar(self._read(instruction, where).item() if instruction else 0, self.dtype)

    def set_value(self, index: Any, value: Any) -> None:
        """Write one element, with the scalar unit."""
        if instruction := self._scalar("set_value"):
            self._write(
                instruction, np.array([operator.index(index)]), converted(value, self.dtype)
            )

    def get_shape_info(self) -> ShapeInfo:
        """What `set_shape_info` gave."""
        return self._shape

    def set_shape_info(self, shape_info: ShapeInfo) -> None:
        """Give it a shape, for copies of slices."""
        self._shape = shape_info

    def numpy(self) -> Host:
        """Ours: a copy of its elements, for `print` and `pdb`. The sanitiser does not see this."""
        start, size = self._address // self.dtype.sizeof(), self.dtype.sizeof()
        end = start + self._size if self._size else self._bounds[1] // size
        return self._memory.elements(self.dtype.numpy)[start:end].copy()

    @property
    def _buffer(self) -> Buffer:
        return self._memory.buffer

    @property
    def _is_freed(self) -> bool:
        return bool(self._slot) and (self._slot.is_free or self._lease != self._slot.tensor._lease)

    @property
    def _per_block(self) -> int:
        return BLOCK // self.dtype.sizeof()

    @property
    def _per_repeat(self) -> int:
        return REPEAT_BYTES // self.dtype.sizeof()

    def _as(self, dtype: DataType) -> Self:
        view = copy.copy(self)
        view.dtype, view._size = dtype, self._size * self.dtype.sizeof() // dtype.sizeof()
        return view

    def _scalar(self, name: str) -> Instruction | None:
        core = cores.current()
        if self._buffer not in (Buffer.UB, Buffer.GM):
            raise core.fault("illegal path", f"{name} reaches only the UB and GM", self._name)
        if self._memory.device not in (None, core.context.run.device):
            problem = f"only copies reach npu:{self._memory.device} from another card"
            raise core.fault("illegal path", problem, self._name)
        is_here = self._buffer is Buffer.GM or core.runs(name, Buffer.UB)
        return core.issue(name, "S") if is_here else None

    def _aligned(self, name: str, alignment: int | None = None) -> None:
        alignment = alignment or ALIGNMENT[self._buffer]
        if self._address % alignment:
            problem = f"{name} needs a multiple of {alignment} bytes, and not {self._address}"
            raise cores.current().fault("misaligned", problem, self._name)

    def _places(self, instruction: Instruction, where: Where, touch: Touch) -> Places:
        core, size = cores.current(), self.dtype.sizeof()
        if self._is_freed:
            problem = f"{instruction.name} {touch} a tensor that has been freed"
            raise core.fault("queue misuse", problem, self._name)
        self._aligned(instruction.name, size)
        first, last = (0, where - 1) if isinstance(where, int) else (where.min(), where.max())
        (low, high), start = self._bounds, self._address // size
        if (start + first) * size < low or (start + last + 1) * size > high:
            ends = ((start + first) * size - low, (start + last + 1) * size - low)
            problem = f"{instruction.name} {touch} bytes {ends[0]} to {ends[1]} of {high - low}"
            raise core.fault("out of range", problem, self._name)
        return slice(start, start + where) if isinstance(where, int) else where + start

    def _fetch(self, instruction: Instruction, where: Where) -> tuple[Host, Host | None]:
        """Some elements, and unless all have been written, which have."""
        memory, places = self._memory, self._places(instruction, where, Touch.READ)
        cells = memory.cells(places, self.dtype.sizeof())
        cores.current().touch(instruction, memory, cells, Touch.READ, self._name)
        values = memory.elements(self.dtype.numpy)[places].copy()
        if memory.written(cells) is None:
            return values, None
        places = np.arange(places.start, places.stop) if isinstance(places, slice) else places
        written = memory.written(memory.cells(places, self.dtype.sizeof()))
        assert written is not None
        return values, np.asarray(written.reshape(*values.shape, -1).all(-1))

    def _read(self, instruction: Instruction, where: Where) -> Host:
        """Some elements, all of which matter."""
        values, written = self._fetch(instruction, where)
        if written is not None:
            self._warn_of_unwritten(instruction, written)
        return values

    def _warn_of_unwritten(self, instruction: Instruction, written: Host) -> None:
        count = f"{written.size - written.sum()} of {written.size} elements"
        problem = f"{instruction.name} reads {count} that nothing has written"
        cores.current().warn("unwritten memory", problem, self._name)

    def _write(
        self,
        instruction: Instruction,
        where: Where,
        values: Any,
        written: Host | None = None,
        touch: Touch = Touch.WRITE,
    ) -> None:
        memory, places = self._memory, self._places(instruction, where, touch)
        cells = memory.cells(places, self.dtype.sizeof())
        cores.current().touch(instruction, memory, cells, touch, self._name)
        memory.elements(self.dtype.numpy)[places] = values
        memory.is_changed = True
        memory.set_written(cells, True)
        if written is not None:
            places = np.arange(places.start, places.stop) if isinstance(places, slice) else places
            memory.set_written(memory.cells(places[~written], self.dtype.sizeof()), False)


class GlobalTensor(BaseTensor):
    """A window on global memory.

    >>> @asc.jit
    ... def kernel(x):
    ...     tensor = asc.GlobalTensor()
    ...     tensor.set_global_buffer(x + 1, 2)
    ...     tensor.set_value(0, tensor.get_value(1) / 2)
    >>> x = np.int32([0, 0, 7]); kernel[1](x); x.tolist()
    [0, 3, 7]
    """

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "_memory", "_name") and cores.is_running():
            raise cores.current().fault("out of range", "a GlobalTensor needs set_global_buffer")
        raise AttributeError(f"GlobalTensor has no attribute {name!r}.")

    def set_global_buffer(self, buffer: GlobalAddress, buffer_size: Any = None) -> None:
        """Start at an address. With a size in elements, an access beyond that is a fault too."""
        if not isinstance(buffer, GlobalAddress):
            raise TypeError(f"set_global_buffer takes a kernel's array argument, not {buffer!r}.")
        self.dtype, self._memory = buffer.dtype, buffer.memory
        self._name, self._address = f"GM {buffer.memory.name}", buffer.offset * self.dtype.sizeof()
        self._size, self._bounds = 0, (0, len(self._memory.data))
        if buffer_size is not None:
            self._size = operator.index(buffer_size)
            end = self._address + self._size * self.dtype.sizeof()
            self._bounds = (max(self._address, 0), min(end, self._bounds[1]))

    def get_phy_addr(self, offset: Any = 0) -> GlobalAddress:
        """The address of an element."""
        return (
            GlobalAddress(self._memory, self.dtype, self._address // self.dtype.sizeof()) + offset
        )

    def set_l2_cache_hint(self, *modes: Any, **named: Any) -> None:
        """No cache is modelled, and no number depends on it."""


class LocalTensor(BaseTensor):
    """`tile_size` elements at the byte `addr` of a core's memory. With no size, all that follow.

    >>> with asc.interactive():
    ...     asc.LocalTensor(asc.half, asc.TPosition.VECIN, 64, 32)[16:].get_phy_addr()
    96
    """

    _tag: Any = 0

    def __init__(
        self, dtype: DataType, pos: Any = TPosition.VECIN, addr: Any = 0, tile_size: Any = 0
    ) -> None:
        core = cores.current()
        self.dtype, self._position = checked(dtype), TPosition(pos)
        self._memory, self._address = core.memory(self._position), operator.index(addr)
        self._name = f"{self._position.name} tensor at {self._buffer} {self._address}"
        self._size, capacity = operator.index(tile_size), len(self._memory.data)
        end = (
            round_up(self._address + self._size * dtype.sizeof(), BLOCK) if tile_size else capacity
        )
        self._aligned("LocalTensor", BLOCK)
        if not 0 <= self._address < end <= capacity:
            problem = f"it ends at byte {end}, and {core.context.settings.chip} has {capacity}"
            raise core.fault("full buffer", problem, self._name)
        self._bounds = (self._address, end)

    def reinterpret_cast(self, dtype: DataType) -> "LocalTensor":
        """The same bytes, as another type."""
        return self._as(checked(dtype))

    def get_length(self) -> Any:
        """Its number of bytes."""
        return self.get_size() * self.dtype.sizeof()

    def get_position(self) -> Any:
        """Its position."""
        return self._position

    def get_phy_addr(self, offset: Any = 0) -> Any:
        """An element's address in its memory."""
        return Scalar(self[offset]._address, dtypes.uint64)

    def set_size(self, size: Any) -> None:
        """Change what `get_size` gives. The allocation stays as it is."""
        self._size = operator.index(size)

    def set_buffer_len(self, data_len: Any) -> None:
        """The same in bytes."""
        self.set_size(operator.index(data_len) // self.dtype.sizeof())

    def get_user_tag(self) -> Any:
        """What `set_user_tag` gave, which passes through a queue."""
        return (self._slot or self)._tag

    def set_user_tag(self, tag: Any) -> None:
        """Attach a number."""
        (self._slot or self)._tag = tag

    def set_addr_with_offset(self, src: "LocalTensor", offset: Any) -> None:
        """Become a view of another tensor."""
        vars(self).update(vars(src[offset]))


def reserved(position: Any, length: int, what: str) -> LocalTensor:
    """The next `length` bytes of a position's memory, which only grows."""
    core = cores.current()
    memory = core.memory(position)
    start = round_up(core.used[memory.buffer], ALIGNMENT[memory.buffer])
    core.require(length > 0, f"{what} needs a length above 0, and not {length}")
    if (end := start + round_up(length, BLOCK)) > len(memory.data):
        problem = f"{what} needs {length} bytes, and {len(memory.data) - start} are left"
        raise core.fault("full buffer", f"{problem} of {len(memory.data)}", memory.name)
    core.used[memory.buffer] = end
    return LocalTensor(dtypes.uint8, position, start, end - start)


class LocalTensorAuto(LocalTensor):
    """A tensor in the UB that the compiler places. It also synchronises such a kernel.

    >>> with asc.interactive():
    ...     asc.LocalTensorAuto(asc.half, [4, 16]).get_size()
    64
    """

    def __init__(self, dtype: DataType, shape: Any) -> None:
        core, sizes = cores.current(), shape if isinstance(shape, Sequence) else [shape]
        count = math.prod(map(operator.index, sizes))
        length, frame, site = count * checked(dtype).sizeof(), sys._getframe(1), []
        while (
            frame.f_back
        ):  # The compiler gives each place in the code one buffer, unless unrolled.
            site.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        if (key := (*site, *core.unrolled, length)) not in core.automatic:
            core.automatic[key] = reserved(TPosition.VECCALC, length, "LocalTensorAuto")
        vars(self).update(vars(core.automatic[key]._as(dtype)), _size=count)
        self._memory.set_written(slice(*self._bounds), False)
        core.inserts_sync = True


def local(values: Any, dtype: DataType = dtypes.half, pos: Any = TPosition.VECCALC) -> LocalTensor:
    """Ours: a new tensor in any of a core's memories, which holds some values already.

    >>> with asc.interactive():
    ...     asc.local([1, 2], asc.int32, asc.TPosition.CO1).numpy().tolist()
    [1, 2]
    """
    array = np.asarray(values, dtype.numpy).ravel()
    tensor = reserved(TPosition(pos), array.nbytes, "local")._as(dtype)
    tensor.set_size(array.size)
    span = slice(tensor._address, tensor._address + array.nbytes)
    tensor._memory.data[span] = array.view(np.uint8)
    tensor._memory.set_written(span, True)
    return tensor
