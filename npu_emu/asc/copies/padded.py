"""`data_copy_pad`: copies that need not be whole blocks."""

from typing import Any

import numpy as np

from npu_emu.asc.copies.data_copy import nd_to_nz
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.memory import paths
from npu_emu.asc.memory.tensors import BaseTensor
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.parameters import (
    DataCopyExtParams,
    DataCopyPadExtParams,
    DataCopyPadParams,
    DataCopyParams,
    Nd2NzParams,
)
from npu_emu.asc.values.scalars import converted
from precision.chips.memories import BLOCK, Buffer, round_up


def _into_ub(instruction: Instruction, dst: BaseTensor, src: BaseTensor, p: Any, pad: Any) -> None:
    core, size = cores.current(), dst.dtype.sizeof()
    left, right, length = pad.left_padding, pad.right_padding, p.block_len // size
    core.require(max(left, right) * size <= BLOCK, "a padding is at most 32 bytes")
    if pad.is_pad:
        core.require(size < 8 or not pad.padding_value, "64-bit types pad with 0 only")
        core.registers.pad_value = pad.padding_value
    where = paths.bursts(p.block_count, p.block_len, p.src_stride)  # In bytes, as the gap is.
    values = src._as(dtypes.uint8)._read(instruction, where).view(dst.dtype.numpy)

    width, value = round_up(left + length + right, dst._per_block), core.registers.pad_value
    rows = np.repeat(values[:, :1], width, axis=1)  # With no padding, the first element fills.
    written = np.full(rows.shape, not (left or right) or value is not None)
    if left or right:
        rows.view(np.uint8)[:] = 0xFF
        if value is not None:
            rows[:] = converted(value, dst.dtype)
    rows[:, left : left + length], written[:, left : left + length] = values, True
    to = paths.bursts(p.block_count, width, p.dst_stride * dst._per_block)
    paths.store(instruction, dst, to, rows, written)


def _out_of_ub(instruction: Instruction, dst: BaseTensor, src: BaseTensor, p: Any) -> Any:
    length = p.block_len // src.dtype.sizeof()
    gap = round_up(length, src._per_block) - length + p.src_stride * src._per_block
    return paths.fetch(instruction, dst, src, paths.bursts(p.block_count, length, gap))


def _into_gm(instruction: Instruction, dst: BaseTensor, src: BaseTensor, p: Any) -> None:
    values, _ = _out_of_ub(instruction, dst, src, p)
    if p.dst_stride % dst.dtype.sizeof() and p.block_count > 1:  # Bursts straddle elements.
        dst, values = dst._as(dtypes.uint8), values.view(np.uint8)
    to = paths.bursts(p.block_count, values.shape[1], p.dst_stride // dst.dtype.sizeof())
    paths.store(instruction, dst, to, values)


def _into_l1(instruction: Instruction, dst: BaseTensor, src: BaseTensor, p: Any, nz: Any) -> None:
    """Out to scratch memory, and in again as NZ."""
    core, size = cores.current(), dst.dtype.sizeof()
    core.require(nz.nd_num <= 1, "out of the UB, nd_num must be 1")
    core.require(not p.dst_stride % size, "dst_stride must be whole elements")
    values, written = _out_of_ub(instruction, dst, src, p)
    written = np.ones(values.shape, bool) if written is None else written

    def read(where: Host) -> tuple[Host, Host]:
        burst, place = np.divmod(where, (p.block_len + p.dst_stride) // size)
        inside = (burst < len(values)) & (place < values.shape[1])
        found = burst * inside, place * inside
        return values[found], written[found] & inside

    nd_to_nz(instruction, dst, nz, read)


def data_copy_pad(
    dst: BaseTensor,
    src: BaseTensor,
    data_copy_params: DataCopyExtParams | DataCopyParams,
    pad_params: Any = None,
    *,
    nd2nz_params: Nd2NzParams | None = None,
) -> None:
    """Copy bursts of `block_len` bytes. In the UB, each is padded to whole blocks.

    Into the UB it takes `pad_params`, and into L1 `nd2nz_params`.

    >>> @asc.jit
    ... def kernel(x):
    ...     src, dst = asc.GlobalTensor(), asc.LocalTensor(asc.int32, tile_size=8)
    ...     src.set_global_buffer(x)
    ...     pad = asc.DataCopyPadExtParams(asc.int32, True, 1, 0, -1)
    ...     asc.data_copy_pad(dst, src, asc.DataCopyExtParams(1, 12), pad)
    ...     print(dst.numpy())
    >>> kernel[1](np.int32([1, 2, 3]))
    [-1  1  2  3 -1 -1 -1 -1]
    """
    core, extra = cores.current(), pad_params or nd2nz_params
    p = core.checked(data_copy_params, DataCopyExtParams, DataCopyParams)
    if not (instruction := paths.start("data_copy_pad", dst, src, "pad")):
        return
    paths.check_types(dst, src)
    core.require(not p.block_len % src.dtype.sizeof(), "block_len must be whole elements, in bytes")
    if not p.block_count * p.block_len:
        return
    paths.check_volume(p.block_count * p.block_len // src.dtype.sizeof(), dst, src)
    if dst._buffer is Buffer.UB:
        pad = core.checked(extra, DataCopyPadExtParams, DataCopyPadParams)
        dtype = getattr(pad, "dtype", dst.dtype)
        core.require(dtype == dst.dtype, f"the padding is {dtype}, and not {dst.dtype}", dst._name)
        _into_ub(instruction, dst, src, p, pad)
    elif dst._buffer is Buffer.L1:
        _into_l1(instruction, dst, src, p, core.checked(extra, Nd2NzParams))
    elif extra is None:
        _into_gm(instruction, dst, src, p)
    else:
        raise RuntimeError("Into global memory, data_copy_pad takes no pad_params.")
