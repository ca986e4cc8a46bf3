"""Out of L0C: where each element goes, and which of Fixpipe's conversions it takes."""

import dataclasses
import functools
from typing import Any

import numpy as np

from npu_emu import vector
from npu_emu.asc import arithmetic
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.memory import paths
from npu_emu.asc.memory.tensors import BaseTensor
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.dtypes import DataType
from npu_emu.asc.values.enums import DeqScale, QuantModes
from npu_emu.asc.values.parameters import DataCopyCO12DstParams, FixpipeConfig, FixpipeParamsV220
from npu_emu.core.layouts import FRACTAL, nz_offsets
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.cube.quantisation import check_offset, scaled_accumulator
from precision.chips.memories import Buffer
from precision.formats import data_type

_BYTES = (dtypes.int8, dtypes.uint8)
# For each mode, without its V: the accumulator's type, the results' types, and whether it scales.
_MODES: dict[str, tuple[DataType, tuple[DataType, ...], bool]] = {
    "F322F16": (dtypes.float32, (dtypes.half,), False),
    "F322BF16": (dtypes.float32, (dtypes.bfloat16,), False),
    "DEQF16": (dtypes.int32, (dtypes.half,), True),
    "QF322B8_PRE": (dtypes.float32, _BYTES, True),
    "REQ8": (dtypes.int32, _BYTES, True),
}
_SHIFT, _SHIFTS, _OFFSET, _SIGNED, _RELU = 32, 36, 37, 46, 47  # Where a scale word's fields start.
_SOURCE_STRIDE_UNIT = 256  # Elements between matrices, for each 1,024 bytes.


def scale_word(scale: float, offset: int = 0, signed: bool = True) -> int:
    """Ours: the word that tells Fixpipe a scale, and for 8-bit results an offset and their sign.

    >>> hex(asc.scale_word(2.0, offset=-1))
    '0x7fe040000000'
    """
    check_offset(np.asarray(offset))
    return int(np.float32(scale).view(np.uint32)) | offset % 512 << _OFFSET | signed << _SIGNED


def _field(words: Host, start: int, bits: int = 1) -> Host:
    return (words >> np.uint64(start) & np.uint64(2**bits - 1)).astype(np.int64)


def _through_fixpipe(x: Host, target: DataType, relu: bool, *scale_and_offset: Host) -> Host:
    options = {"target": data_type(target.name), "relu": relu}
    function = functools.partial(dispatch, scaled_accumulator, **options)
    return arithmetic.elementwise(function, x, *scale_and_offset)


def _shifted(x: Host, words: Host) -> Host:
    if x.dtype != np.int32 or not cores.current().design.shifts_accumulator:
        return x
    narrowed = np.clip(x >> _field(words, _SHIFT, 4) + 1, -(2**15), 2**15 - 1)
    return np.where(_field(words, _SHIFTS), narrowed, x).astype(np.int32)


def _scales(words: Host) -> Host:
    scales = _field(words, 0, 32).astype(np.uint32).view(np.float32)
    is_normal = np.isfinite(scales) & ((abs(scales) >= np.finfo(np.float32).tiny) | (scales == 0))
    cores.current().require(is_normal.all(), "a scale must not be Inf, NaN or subnormal")
    return scales


def _quantised(x: Host, dst: BaseTensor, relu: bool, scales: Host, words: Host) -> Host:
    if dst.dtype not in _BYTES:
        return _through_fixpipe(x, dst.dtype, relu, scales)
    offsets = ((_field(words, _OFFSET, 9) + 256) % 512 - 256).astype(np.int32)
    signed = _field(words, _SIGNED) == 1
    if np.any(signed != (dst.dtype == dtypes.int8)):
        problem = f"bit 46 of the scale word chooses the results' sign, and is not {dst.dtype}'s"
        cores.current().warn("bad parameter", problem, dst._name)
    needed = [kind for kind, wanted in zip(_BYTES, (signed, ~signed), strict=True) if wanted.any()]
    results = [
        _through_fixpipe(x, kind, relu, scales, offsets).view(dst.dtype.numpy) for kind in needed
    ]
    return np.where(signed, results[0], results[-1])


def mode_between(source: DataType, target: DataType) -> Any:
    """The mode that turns one type into another."""
    modes = (name for name, rule in _MODES.items() if rule[0] == source and target in rule[1])
    return QuantModes[next(modes, "NoQuant")]


def takes_scale(mode: Any) -> bool:
    """Whether a mode reads scale words."""
    rule = _MODES.get(QuantModes(mode).name.removeprefix("V"))
    return rule is not None and rule[2]


def converted(x: Host, dst: BaseTensor, mode: Any, relu: bool, words: Host | None) -> Host:
    """An accumulator's values in a destination's type. There is one word, or one per column."""
    core, name, given = cores.current(), QuantModes(mode).name, DataType(x.dtype.name)
    source, targets, scales = _MODES.get(name.removeprefix("V"), (given, (given,), False))
    is_known = given in (dtypes.float32, dtypes.int32)
    problem = f"{name} cannot turn {given} into {dst.dtype}"
    core.require(is_known and given == source and dst.dtype in targets, problem, dst._name)
    if not scales:
        return _through_fixpipe(x, dst.dtype, relu) if relu or given != dst.dtype else x
    core.require(words is not None, f"{name} needs its scale words, and none are set", dst._name)
    assert words is not None
    return _quantised(_shifted(x, words), dst, relu, _scales(words), words)


def _destinations(dst: BaseTensor, p: FixpipeParamsV220, as_rows: bool) -> Host:
    core = cores.current()
    core.require(p.dst_stride > 0, "dst_stride must be above 0")
    splits = p.is_channel_split and (dst._buffer, dst.dtype) == (Buffer.GM, dtypes.float32)
    core.require(not p.is_channel_split or (splits and not as_rows), "only float32 NZ in GM splits")
    if as_rows:
        core.require(p.m_size <= 8192, "as rows, m_size is at most 8192")
        return paths.bursts(p.m_size, p.n_size, p.dst_stride - p.n_size)
    least = FRACTAL // 2 if splits else FRACTAL
    core.require(not p.n_size % least, f"as NZ, n_size must be a multiple of {least}")
    width, stride = 2 * FRACTAL if dst.dtype in _BYTES else least, p.dst_stride * dst._per_block
    offsets = nz_offsets(p.m_size, p.n_size, width, stride, width)
    if odd := p.n_size % width:  # The last 16 columns of bytes have no partner, and stay 16 wide.
        offsets[:, -odd:] = offsets[0, -odd] + paths.bursts(p.m_size, odd, 0)
    return offsets


def _leave(
    name: str, dst: Any, src: Any, p: FixpipeParamsV220, as_rows: bool, word: Any, vector: Any
) -> None:
    if (
        not (instruction := paths.start(name, dst, src, "co1"))
        or not p.nd_num * p.m_size * p.n_size
    ):
        return
    paths.check_volume(p.nd_num * p.m_size * p.n_size, src)
    matrices = np.arange(p.nd_num if as_rows else 1)[:, None, None]
    to = matrices * p.dst_nd_stride + _destinations(dst, p, as_rows)
    where = nz_offsets(p.m_size, p.n_size, FRACTAL, p.src_stride * FRACTAL, FRACTAL)
    is_paired = p.unit_flag and cores.current().registers.unit_flag
    if is_paired:  # The hardware then orders this after the product by itself.
        cores.current().wait("FIX", cores.current().signal("M"))
    x = src._read(instruction, matrices * p.src_nd_stride * _SOURCE_STRIDE_UNIT + where)

    words = None if word is None else np.array([word % 2**64], np.uint64)
    if QuantModes(p.quant_pre).name.startswith("V"):
        words = vector and vector._as(dtypes.uint64)._read(instruction, p.n_size)
    paths.store(instruction, dst, to, converted(x, dst, p.quant_pre, bool(p.relu_en), words))
    if is_paired:
        cores.current().wait("M", {"FIX": instruction.number})


def copy_out(dst: BaseTensor, src: BaseTensor, intri_params: Any) -> None:
    """`data_copy` out of L0C, which takes from registers what `fixpipe` is given."""
    core = cores.current()
    p, registers = core.checked(intri_params, DataCopyCO12DstParams), core.registers
    count, source, target = registers.matrices if p.nz2nd_en else (1, 0, 0)
    sizes = (p.n_size, p.m_size, p.src_stride, p.dst_stride)
    full = FixpipeParamsV220(*sizes, p.quant_pre, 0, count, source, target, bool(p.relu_pre))
    full = core.checked(dataclasses.replace(full, is_channel_split=p.channel_split), type(full))
    _leave("data_copy", dst, src, full, p.nz2nd_en, registers.scale_word, registers.scale_words)


def fixpipe(
    dst: BaseTensor,
    src: BaseTensor,
    *args: Any,
    cbuf_workspace: Any = None,
    params: Any = None,
    config: FixpipeConfig = FixpipeConfig.cfg_row_major,
) -> None:
    """Copy out of L0C, with ReLU and quantisation: `(dst, src, [cbuf_workspace,] params, config)`.

    The V modes read a uint64 word for each column from `cbuf_workspace`, in L1.

    >>> with asc.interactive():
    ...     src = asc.local(range(-8, 8), asc.int32, asc.TPosition.CO1)
    ...     dst = asc.local([0] * 32, asc.int8, asc.TPosition.A1)
    ...     mode, word = asc.QuantModes.REQ8, asc.scale_word(0.5, offset=10)
    ...     asc.fixpipe(dst, src, asc.FixpipeParamsV220(16, 1, 1, 16, mode, word, relu_en=True))
    ...     dst.numpy()[7:12].tolist()
    [10, 10, 10, 11, 12]
    """
    core, rest = cores.current(), list(args)
    words = rest.pop(0) if rest and isinstance(rest[0], BaseTensor) else cbuf_workspace
    p = core.checked(rest.pop(0) if rest else params, FixpipeParamsV220)
    as_rows = FixpipeConfig(rest.pop() if rest else config) is FixpipeConfig.cfg_row_major
    if words is not None and words._buffer is not Buffer.L1:
        raise core.fault("illegal path", "cbuf_workspace must be in L1", words._name)
    _leave("fixpipe", dst, src, p, as_rows, p.deq_scalar, words)


def dequantise(
    instruction: Instruction, dst: BaseTensor, src: BaseTensor, where: Host, gap: int, p: Any
) -> None:
    """310P's way out of L0C, through the vector unit. `where` has a row for each burst."""
    core, x = cores.current(), src._read(instruction, where)
    name, words = DeqScale(p.deq_scale).name, np.array([p.deq_value_in % 2**64], np.uint64)
    if name.startswith("V"):
        core.require(p.deq_tensor is not None, f"{name} needs deq_tensor, which is our addition")
        each = p.deq_tensor._as(dtypes.uint16 if name == "VDEQ" else dtypes.uint64)
        words = np.resize(each._read(instruction, FRACTAL), x.shape[1]).astype(np.uint64)
    pairs = {
        "DEQ_NONE": [(src.dtype, src.dtype), (dtypes.float32, dtypes.half)],
        "DEQ": [(dtypes.int32, dtypes.half), (dtypes.half, dtypes.half)],
        "DEQ8": [(dtypes.int32, kind) for kind in _BYTES],
        "DEQ16": [(dtypes.int32, dtypes.half), (dtypes.int32, dtypes.int16)],
    }[kind := name.removeprefix("V")]
    core.require(
        (src.dtype, dst.dtype) in pairs, f"{name} cannot turn {src.dtype} into {dst.dtype}"
    )

    if dst.dtype == dtypes.int16 and kind == "DEQ16":
        x = _shifted(x, words | np.uint64(1 << _SHIFTS)).astype(np.int16)
    elif kind != "DEQ_NONE":
        is_half = kind == "DEQ"
        scales = words.astype(np.uint16).view(np.float16) if is_half else _scales(words)
        wide = arithmetic.elementwise(
            functools.partial(vector.cast, dtype="float32"), x if is_half else _shifted(x, words)
        )
        x = arithmetic.instruction("mul", wide, scales.astype(np.float32))  # All its bits count.
    x = np.where((p.is_relu_in | (_field(words, _RELU) == 1)) & (x < 0), x.dtype.type(0), x)
    if x.dtype != dst.dtype.numpy:
        x = _quantised(x, dst, False, np.ones(1, np.float32), words)

    to = paths.bursts(len(x), x.shape[1], gap * dst._per_block)
    if dst.dtype in _BYTES and p.sid_store_mode_in < 2:  # Each 16 results take half a block.
        places = np.arange(x.shape[1])
        to = to[:, :1] + np.arange(len(x))[:, None] * x.shape[1]
        to = to + places + (places // FRACTAL + p.sid_store_mode_in) * FRACTAL
    paths.store(instruction, dst, to, x)
