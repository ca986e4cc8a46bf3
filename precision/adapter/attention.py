"""The sparse modes and the limits of torch_npu's attention operators."""

import dataclasses
import enum
from typing import NamedTuple

from precision.adapter import Rule
from precision.chips import Family


class Region(enum.Enum):
    """The keys j that query i may see, where d is the number of keys less the number of queries."""

    ALL = enum.auto()
    WINDOW = enum.auto()  # -before <= j - i <= after
    CAUSAL = enum.auto()  # j <= i
    CAUSAL_FROM_END = enum.auto()  # j <= i + d
    WINDOW_FROM_END = enum.auto()  # -before <= j - i - d <= after
    PREFIX = enum.auto()  # j <= i + d, or j < prefix


TRIANGLE = (2048, 2048)  # The shape of the compressed mask, which is true above its diagonal.
TRIANGLE_AND_PREFIX = (3072, 2048)  # Below that triangle, rows whose right half is true.


@dataclasses.dataclass(frozen=True)
class SparseMode:
    """What one value of `sparse_mode` means.

    Attributes:
        region: The keys that a query may see.
        compressed: The shape of the fixed mask that it takes, or None for one flag for each score.
        packed: True if it is only for the layout TND, and False if it is only for the others.
        windowed: Which of the sequences that have queries gets `Region.WINDOW_FROM_END` instead.
    """

    region: Region
    compressed: tuple[int, int] | None = None
    packed: bool | None = None
    windowed: int | None = None


SPARSE_MODES = {
    0: SparseMode(Region.WINDOW),
    1: SparseMode(Region.ALL),
    2: SparseMode(Region.CAUSAL, TRIANGLE),
    3: SparseMode(Region.CAUSAL_FROM_END, TRIANGLE),
    4: SparseMode(Region.WINDOW_FROM_END, TRIANGLE),
    5: SparseMode(Region.PREFIX, packed=False),
    6: SparseMode(Region.PREFIX, TRIANGLE_AND_PREFIX),
    7: SparseMode(Region.CAUSAL_FROM_END, TRIANGLE, packed=True, windowed=-1),
    8: SparseMode(Region.CAUSAL, TRIANGLE, packed=True, windowed=0),
}
COMMON_MODES = range(5)  # Those that inference has too.
PRECISE_MODES_FROM = 10  # Added to npu_prompt_flash_attention's mode, it selects high precision.

HIDDEN_SCORE = -(2 - 2**-23) * 2.0**127  # The lowest finite float32.
STATISTIC_COPIES = 8  # Training repeats each row's maximum and sum, to fill a 32-byte block.
ALIBI_ROWS = 1024  # The last rows of a causal bias, which may stand for all of it.
DROPOUT_ALIGNMENT = 128  # A packed dropout mask has a multiple of this many bits.
MOST_PREFIXES = 32


class Limits(NamedTuple):
    """The largest head size, and the most sequences in the layout TND."""

    head_size: int
    sequences: int


TRAINING_LIMITS = Limits(head_size=768, sequences=2048)
INFERENCE_LIMITS = Limits(head_size=512, sequences=4096)
MOST_INFERENCE_HEADS = 256
MOST_HEADS_IN_A_GROUP = 64
PACKED_HEAD_SIZES = (128, 192)  # Of npu_fused_infer_attention_score in TND, without rotary parts.


class BlockSizes(NamedTuple):
    """The numbers of tokens that a block of a paged cache may hold."""

    multiple_of: int
    most: int | None = None


INCREMENTAL_BLOCKS = BlockSizes(16)
FUSED_DECODING_BLOCKS = BlockSizes(16, 512)
FUSED_PREFILL_BLOCKS = BlockSizes(128, 512)
FUSED_PACKED_BLOCKS = BlockSizes(16, 1024)

_CHIPS, _310P = "attention.inference_chips", Family.FIRST_INFERENCE
PROMPT_GROUPS_HEADS = Rule(_CHIPS, ascend=True, pytorch=True, families={_310P: False})
PROMPT_HAS_SPARSE_MODES = Rule(_CHIPS, ascend=True, pytorch=True, families={_310P: False})
HAS_FUSED_INFERENCE = Rule(
    _CHIPS, ascend=True, pytorch=True, families={Family.FIRST_TRAINING: False, _310P: False}
)
