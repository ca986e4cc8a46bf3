"""`data_copy_pad`: copies whose length need not be a multiple of the 32-byte block."""

import numpy as np

from npu_emu.asc.copies import paths
from npu_emu.asc.copies.data_copy import nd_to_nz
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.pipes import PipeStep
from npu_emu.asc.memory.tensors import BaseTensor, bursts, check_volume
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

Bursts = DataCopyExtParams | DataCopyParams
Padding = DataCopyPadExtParams | DataCopyPadParams


def _into_ub(
    instruction: PipeStep, dst: BaseTensor, src: BaseTensor, p: Bursts, pad: Padding
) -> None:
    core, size = cores.current(), dst.dtype.sizeof()
    left, right, length = pad.left_padding, pad.right_padding, p.block_len // size
    cores.require(max(left, right) * size <= BLOCK, "a padding is at most 32 bytes")
    if pad.is_pad:
        cores.require(size < 8 or not pad.padding_value, "64-bit types pad with 0 only")
        core.registers.pad_value = pad.padding_value
    where = bursts(p.block_count, p.block_len, p.src_stride)  # In bytes, like src_stride.
    values = src._as(dtypes.uint8)._read(instruction, where).view(dst.dtype.numpy)

    width, value = round_up(left + length + right, dst._per_block), core.registers.pad_value
    rows = np.repeat(values[:, :1], width, axis=1)  # With no padding, filler repeats element 0.
    written = np.full(rows.shape, not (left or right) or value is not None)
    if left or right:
        rows.view(np.uint8)[:] = 0xFF
        if value is not None:
            rows[:] = converted(value, dst.dtype)
    rows[:, left : left + length], written[:, left : left + length] = values, True
    to = bursts(p.block_count, width, p.dst_stride * dst._per_block)
    paths.store(instruction, dst, to, rows, written)


def _out_of_ub(
    instruction: PipeStep, dst: BaseTensor, src: BaseTensor, p: Bursts
) -> tuple[np.ndarray, np.ndarray | None]:
    length = p.block_len // src.dtype.sizeof()
    gap = round_up(length, src._per_block) - length + p.src_stride * src._per_block
    return paths.fetch(instruction, dst, src, bursts(p.block_count, length, gap))


def _into_gm(instruction: PipeStep, dst: BaseTensor, src: BaseTensor, p: Bursts) -> None:
    values, _ = _out_of_ub(instruction, dst, src, p)
    if p.dst_stride % dst.dtype.sizeof() and p.block_count > 1:  # The gap splits elements.
        dst, values = dst._as(dtypes.uint8), values.view(np.uint8)
    to = bursts(p.block_count, values.shape[1], p.dst_stride // dst.dtype.sizeof())
    paths.store(instruction, dst, to, values)


def _into_l1(
    instruction: PipeStep, dst: BaseTensor, src: BaseTensor, p: Bursts, nz: Nd2NzParams
) -> None:
    """Copy from the UB to L1 as a device does: out to global scratch, then in again as NZ."""
    size = dst.dtype.sizeof()
    cores.require(nz.nd_num <= 1, "out of the UB, nd_num must be 1")
    cores.require(not p.dst_stride % size, "dst_stride must be whole elements")
    values, written = _out_of_ub(instruction, dst, src, p)
    written = np.ones(values.shape, bool) if written is None else written

    def read(where: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        burst, place = np.divmod(where, (p.block_len + p.dst_stride) // size)
        inside = (burst < len(values)) & (place < values.shape[1])
        found = burst * inside, place * inside
        return values[found], written[found] & inside

    nd_to_nz(instruction, dst, nz, read)


def data_copy_pad(
    dst: BaseTensor,
    src: BaseTensor,
    data_copy_params: DataCopyExtParams | DataCopyParams,
    pad_params: Padding | Nd2NzParams | None = None,
    *,
    nd2nz_params: Nd2NzParams | None = None,
) -> None:
    """Copy runs of bytes from `src` to `dst`. In the UB, each is padded to whole blocks.

    `data_copy_params` has the runs' number, length and gaps. A copy into the UB also takes
    `pad_params`, and one into L1 takes `nd2nz_params`.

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
    extra = pad_params or nd2nz_params
    p = cores.checked(data_copy_params, DataCopyExtParams, DataCopyParams)
    if not (instruction := paths.start("data_copy_pad", dst, src, "pad")):
        return
    paths.check_types(dst, src)
    cores.require(
        not p.block_len % src.dtype.sizeof(), "block_len must be whole elements, in bytes"
    )
    if not p.block_count * p.block_len:
        return
    check_volume(p.block_count * p.block_len // src.dtype.sizeof(), dst, src)
    if dst._buffer is Buffer.UB:
        pad = cores.checked(extra, DataCopyPadExtParams, DataCopyPadParams)
        dtype = getattr(pad, "dtype", dst.dtype)
        cores.require(dtype == dst.dtype, f"the padding is {dtype}, and not {dst.dtype}", dst._name)
        _into_ub(instruction, dst, src, p, pad)
    elif dst._buffer is Buffer.L1:
        _into_l1(instruction, dst, src, p, cores.checked(extra, Nd2NzParams))
    elif extra is None:
        _into_gm(instruction, dst, src, p)
    else:
        raise RuntimeError("Into global memory, data_copy_pad takes no pad_params.")
