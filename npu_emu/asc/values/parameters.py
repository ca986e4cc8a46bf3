"""The parameter records of copies and instructions. Their fields are in pyasc's order."""

import enum
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from npu_emu.asc.values.dtypes import DataType
from npu_emu.asc.values.enums import BlockMode, CO2Layout, DataFormat, DeqScale, QuantModes, pad_t
from npu_emu.asc.values.scalars import Scalar

_WORD = (0, 65535)


class Record:
    """Parameters, with the range that each register holds."""

    ranges: ClassVar[dict[str, tuple[int, int]]] = {}

    def plain(self) -> Self:
        """A copy with Python's numbers, or a `ValueError` for one that is out of its range."""
        values: dict[str, Any]
        values = {name: x.value if isinstance(x, Scalar) else x for name, x in vars(self).items()}
        for name, (least, most) in self.ranges.items():
            field = f"{type(self).__name__}.{name}"
            if isinstance(values[name], float):
                raise ValueError(f"{field} is {values[name]}, but must be an integer. Use //")
            if not least <= operator.index(values[name]) <= most:
                raise ValueError(f"{field} is {values[name]}, but must be from {least} to {most}")
        return type(self)(**values)


def _limits(**ranges: int | tuple[int, int]) -> dict[str, tuple[int, int]]:
    return {name: (0, x) if isinstance(x, int) else x for name, x in ranges.items()}


@dataclass
class DataCopyParams(Record):
    """Bursts of 32-byte blocks. The strides are gaps, from one's end to the next's start."""

    block_count: int = 1
    block_len: int = 0
    src_stride: int = 0
    dst_stride: int = 0
    ranges = _limits(block_count=4095, block_len=_WORD, src_stride=_WORD, dst_stride=_WORD)


@dataclass
class DataCopyExtParams(Record):
    """Bursts of bytes. A gap is in bytes in global memory, and in blocks in the UB."""

    block_count: int = 1
    block_len: int = 0
    src_stride: int = 0
    dst_stride: int = 0
    rsv: int = 0
    ranges = _limits(block_count=4095, block_len=2**21 - 1, src_stride=2**32, dst_stride=2**32)


@dataclass
class DataCopyPadParams(Record):
    """Elements to put before and after each burst."""

    is_pad: bool = False
    left_padding: int = 0
    right_padding: int = 0
    padding_value: Any = 0
    ranges = _limits(left_padding=32, right_padding=32)


@dataclass
class DataCopyPadExtParams(Record):
    """`DataCopyPadParams`, for `DataCopyExtParams`."""

    dtype: DataType
    is_pad: bool = False
    left_padding: int = 0
    right_padding: int = 0
    padding_value: Any = 0
    ranges = DataCopyPadParams.ranges


@dataclass
class DataCopyEnhancedParams(Record):
    """The conversion out of 310P's L0C. `deq_tensor`, the V modes' words in the UB, is ours."""

    block_mode: Any = BlockMode.BLOCK_MODE_NORMAL
    deq_scale: Any = DeqScale.DEQ_NONE
    deq_value_in: int = 0
    sid_store_mode_in: int = 0
    is_relu_in: bool = False
    pad_mode_in: Any = pad_t.PAD_NONE
    pad_value_in: int = 0
    deq_tensor: Any = None
    ranges = _limits(sid_store_mode_in=2)


@dataclass
class SliceInfo(Record):
    """One axis of a slice. `end_index` is inclusive, `stride` a gap, and `burst_len` in blocks."""

    start_index: int = 0
    end_index: Any = None
    stride: int = 0
    burst_len: Any = None
    shape_value: int = 0

    def __post_init__(self) -> None:
        self.end_index, self.burst_len = self.end_index or 31, self.burst_len or 32  # For 0 too.


@dataclass
class Nd2NzParams(Record):
    """From rows to columns one block wide. The c0 and n strides are in blocks."""

    nd_num: int
    n_value: int
    d_value: int
    src_nd_matrix_stride: int
    src_d_value: int
    dst_nz_c0_stride: int
    dst_nz_n_stride: int
    dst_nz_matrix_stride: int
    ranges = _limits(
        nd_num=4095,
        n_value=16384,
        d_value=_WORD,
        src_nd_matrix_stride=_WORD,
        src_d_value=(1, 65535),
        dst_nz_c0_stride=(1, 16384),
        dst_nz_n_stride=(1, 16384),
        dst_nz_matrix_stride=_WORD,
    )


@dataclass
class Nz2NdParamsFull(Record):
    """From columns 16 wide to rows. `src_nd_matrix_stride` is in fractals of 256 elements."""

    nd_num: int
    n_value: int
    d_value: int
    src_nd_matrix_stride: int
    src_n_stride: int
    dst_d_stride: int
    dst_nd_matrix_stride: int
    ranges = _limits(
        nd_num=4095,
        n_value=(1, 8192),
        d_value=(1, 8192),
        src_nd_matrix_stride=(1, 512),
        src_n_stride=4096,
        dst_d_stride=(1, 65535),
        dst_nd_matrix_stride=(1, 65535),
    )


@dataclass
class DataCopyCO12DstParams(Record):
    """Out of L0C. `dst_stride` is in elements with `nz2nd_en`, and otherwise in blocks."""

    n_size: int
    m_size: int
    dst_stride: int
    src_stride: int
    quant_pre: Any = QuantModes.NoQuant
    relu_pre: int = 0
    channel_split: bool = False
    nz2nd_en: bool = False
    ranges = _limits(n_size=4095, m_size=_WORD, src_stride=_WORD, relu_pre=1)


@dataclass
class FixpipeParamsV220(Record):
    """As `DataCopyCO12DstParams`, with the registers as fields, and the strides the other way."""

    n_size: int
    m_size: int
    src_stride: int
    dst_stride: int
    quant_pre: Any = QuantModes.NoQuant
    deq_scalar: int = 0
    nd_num: int = 1
    src_nd_stride: int = 0
    dst_nd_stride: int = 0
    relu_en: bool = False
    unit_flag: int = 0
    is_channel_split: bool = False
    ranges = _limits(
        n_size=4095,
        m_size=_WORD,
        src_stride=_WORD,
        nd_num=_WORD,
        src_nd_stride=512,
        dst_nd_stride=_WORD,
    )


class FixpipeConfig(enum.Enum):
    """The layout that `fixpipe` writes."""

    cfg_nz = CO2Layout.NZ
    cfg_row_major = CO2Layout.ROW_MAJOR


@dataclass
class LoadData2DParams(Record):
    """Fractals of 512 bytes. `src_stride` is from start to start, and `dst_gap` a gap."""

    start_index: int = 0
    repeat_times: int = 1
    src_stride: int = 0
    sid: int = 0
    dst_gap: int = 0
    if_transpose: bool = False
    addr_mode: int = 0
    ranges = _limits(
        start_index=_WORD, repeat_times=255, src_stride=_WORD, dst_gap=_WORD, addr_mode=0
    )


@dataclass
class MmadParams(Record):
    """The sizes of a product, and where its accumulator starts."""

    m: int = 0
    n: int = 0
    k: int = 0
    _: KW_ONLY
    unit_flag: int = 0
    cmatrix_source: bool = False
    cmatrix_init_val: bool = True
    ranges = _limits(m=4095, n=4095, k=4095)


@dataclass
class UnaryRepeatParams(Record):
    """Strides in blocks, from start to start: within a repeat, and between repeats."""

    dst_blk_stride: int = 1
    src_blk_stride: int = 1
    dst_rep_stride: int = 8
    src_rep_stride: int = 8
    ranges = _limits(
        dst_blk_stride=_WORD, src_blk_stride=_WORD, dst_rep_stride=255, src_rep_stride=255
    )


@dataclass
class BinaryRepeatParams(Record):
    """`UnaryRepeatParams`, for two sources."""

    dst_blk_stride: int = 1
    src0_blk_stride: int = 1
    src1_blk_stride: int = 1
    dst_rep_stride: int = 8
    src0_rep_stride: int = 8
    src1_rep_stride: int = 8
    ranges = {f"{x}_{y}_stride": (0, 255) for x in ("dst", "src0", "src1") for y in ("blk", "rep")}  # noqa: RUF012


@dataclass
class BrcbRepeatParams(Record):
    """The strides of `brcb`'s result, in blocks."""

    dst_blk_stride: int = 1
    dst_rep_stride: int = 8
    ranges = _limits(dst_blk_stride=_WORD, dst_rep_stride=4095)


class ShapeInfo:
    """A tensor's shape. Like a slice's list, it begins with the innermost axis."""

    def __init__(
        self,
        shape: Sequence[int] = (),
        original_shape: Sequence[int] | None = None,
        data_format: Any = DataFormat.ND,
    ) -> None:
        self.sizes, self.data_format = tuple(map(operator.index, shape)), data_format
        self._original = self.sizes if original_shape is None else original_shape

    def shape(self, dim: int) -> int:
        """The length of an axis."""
        return self.sizes[dim]

    def original_shape(self, dim: int) -> int:
        """Its length before padding."""
        return self._original[dim]


def array(dtype: DataType, values: Any) -> list[Any]:
    """A small array of run-time numbers, from its values or its length.

    >>> asc.array(asc.int32, [2, 3])
    [2, 3]
    """
    return [Scalar(x, dtype) for x in ([0] * values if isinstance(values, int) else values)]
