"""`load_data`: copying fractals, the 512-byte tiles of 16 rows that the Cube multiplies."""

from npu_emu.asc.copies import paths
from npu_emu.asc.hardware import cores
from npu_emu.asc.memory.addressing import bursts
from npu_emu.asc.memory.tensors import BaseTensor, LocalTensor
from npu_emu.asc.values.parameters import LoadData2DParams
from npu_emu.core.layouts import FRACTAL
from precision.chips.memories import Buffer


def load_data(dst: LocalTensor, src: BaseTensor, params: LoadData2DParams) -> None:
    """Copy fractals (tiles of 512 bytes) from `src` to `dst` in L0A or L0B, the Cube's inputs.

    `params` chooses the fractals. Its `if_transpose` transposes each, for 16-bit data out of L1.

    >>> with asc.interactive():
    ...     src = asc.local(range(256), pos=asc.TPosition.B1)
    ...     dst = asc.LocalTensor(asc.half, asc.TPosition.B2, 0, 256)
    ...     asc.load_data(dst, src, asc.LoadData2DParams(if_transpose=True))
    ...     dst.numpy()[:3].tolist()
    [0.0, 16.0, 32.0]
    """
    p = cores.checked(params, LoadData2DParams)
    if not (instruction := paths.start("load_data", dst, src, "fractals")) or not p.repeat_times:
        return
    paths.check_types(dst, src, (1, 2, 4))
    size = FRACTAL * src._per_block
    where = p.start_index * size + bursts(p.repeat_times, size, (p.src_stride - 1) * size)
    if p.if_transpose:
        is_allowed = src._buffer is Buffer.L1 and src.dtype.sizeof() == 2
        cores.require(is_allowed, "if_transpose takes 16-bit data out of L1", src._name)
        where = where.reshape(-1, FRACTAL, FRACTAL).mT.reshape(-1, size)
    paths.move(instruction, dst, bursts(p.repeat_times, size, p.dst_gap * size), src, where)
