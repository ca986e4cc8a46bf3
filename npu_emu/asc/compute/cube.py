"""Loading fractals into L0A and L0B, and multiplying them."""

from typing import Any

import numpy as np

from npu_emu.asc import arithmetic
from npu_emu.asc.faults import not_emulated
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.memory import paths
from npu_emu.asc.memory.tensors import BaseTensor, LocalTensor
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.dtypes import DataType
from npu_emu.asc.values.parameters import LoadData2DParams, MmadParams
from npu_emu.core.layouts import FRACTAL, nz_offsets
from precision.chips.memories import Buffer, round_up

_RESULT_ALIGNMENT = 1024
_LEAST_UNHURRIED = 10  # With so many fractals, one product is done before the next reads it.


def load_data(dst: LocalTensor, src: BaseTensor, params: LoadData2DParams) -> None:
    """Move fractals of 512 bytes into L0A or L0B. `if_transpose` transposes each, for 16-bit types.

    >>> with asc.interactive():
    ...     src = asc.local(range(256), pos=asc.TPosition.B1)
    ...     dst = asc.LocalTensor(asc.half, asc.TPosition.B2, 0, 256)
    ...     asc.load_data(dst, src, asc.LoadData2DParams(if_transpose=True))
    ...     dst.numpy()[:3].tolist()
    [0.0, 16.0, 32.0]
    """
    core = cores.current()
    p = core.checked(params, LoadData2DParams)
    if not (instruction := paths.start("load_data", dst, src, "fractals")) or not p.repeat_times:
        return
    paths.check_types(dst, src, (1, 2, 4))
    size = FRACTAL * src._per_block
    where = p.start_index * size + paths.bursts(p.repeat_times, size, (p.src_stride - 1) * size)
    if p.if_transpose:
        can = src._buffer is Buffer.L1 and src.dtype.sizeof() == 2
        core.require(can, "if_transpose takes 16-bit data out of L1", src._name)
        where = where.reshape(-1, FRACTAL, FRACTAL).mT.reshape(-1, size)
    paths.move(instruction, dst, paths.bursts(p.repeat_times, size, p.dst_gap * size), src, where)


def accumulator_type(operand: DataType) -> DataType:
    """The type that the Cube sums an operand's products in."""
    return dtypes.float32 if operand.is_float() else dtypes.int32


def _left_offsets(m: int, k: int, width: int) -> Host:
    if m == 1:
        return np.arange(k)[None]
    if cores.current().design.left_is_nz:
        return nz_offsets(m, k, width, round_up(m, FRACTAL) * width, width)
    # Each band of 16 rows is an NZ matrix of its own.
    band, row = np.divmod(np.arange(m), FRACTAL)
    within = nz_offsets(FRACTAL, k, width, FRACTAL * width, width)
    return band[:, None] * FRACTAL * round_up(k, width) + within[row]


def mmad(
    dst: LocalTensor,
    fm: LocalTensor,
    filter: LocalTensor,
    *args: Any,
    bias: Any = None,
    params: Any = None,
) -> None:
    """`dst = start + fm @ filter`, for `(dst, fm, filter, [bias,] params)`.

    The start is zero. With `cmatrix_init_val=False` it is the bias, or else what `dst` holds.

    >>> with asc.interactive():
    ...     a = asc.local([1, 2], pos=asc.TPosition.A2)
    ...     b = asc.local([3, 4], pos=asc.TPosition.B2)
    ...     c = asc.LocalTensor(asc.float32, asc.TPosition.CO1, 0, 256)
    ...     asc.mmad(c, a, b, asc.MmadParams(1, 1, 2)); c.numpy()[0].item()
    11.0
    """
    core, rest = cores.current(), list(args)
    bias = rest.pop(0) if rest and isinstance(rest[0], BaseTensor) else bias
    p = core.checked(rest.pop() if rest else params, MmadParams)
    if bias is None and p.cmatrix_source and not p.cmatrix_init_val:
        raise not_emulated("cmatrix_source without a bias tensor")
    operands = [(dst, Buffer.L0C), (fm, Buffer.L0A), (filter, Buffer.L0B)]
    for tensor, buffer in operands + [(bias, core.design.buffer("C2"))] * (bias is not None):
        if tensor._buffer is not buffer:
            raise core.fault("illegal path", f"mmad needs this operand in {buffer}", tensor._name)
        tensor._aligned("mmad", _RESULT_ALIGNMENT if tensor is dst else None)
    if not core.runs("mmad", Buffer.L0C) or not p.m * p.n * p.k:
        return
    wanted = accumulator_type(fm.dtype)
    is_wide = dst.dtype == wanted and (bias is None or bias.dtype == wanted)
    core.require(is_wide, f"products of {fm.dtype} are summed in {wanted}", dst._name)

    padded_m, padded_n, width = round_up(p.m, FRACTAL), round_up(p.n, FRACTAL), fm._per_block
    if padded_m * padded_n >= _LEAST_UNHURRIED * FRACTAL**2:
        core.barrier("M")
    instruction = core.issue("mmad", "M")
    a = fm._read(instruction, _left_offsets(p.m, p.k, width))
    b = filter._read(instruction, nz_offsets(p.n, p.k, width, padded_n * width, width).T)
    to = nz_offsets(p.m, padded_n, FRACTAL, padded_m * FRACTAL, FRACTAL)
    used = to[:, : p.n]
    if p.cmatrix_init_val:
        start = np.zeros(used.shape, wanted.numpy)
        if bias is not None:
            core.warn(
                "bad parameter", "the bias counts only with cmatrix_init_val=False", dst._name
            )
    elif bias is not None:
        start = np.broadcast_to(bias._read(instruction, p.n), used.shape)
    else:
        start = dst._read(instruction, used)
    core.registers.unit_flag = bool(p.unit_flag)
    sums = arithmetic.product(a, b, start, core.registers.hf32, core.registers.hf32_ties_away)
    dst._write(instruction, used, sums)
