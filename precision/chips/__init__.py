"""Chips and reference profiles, as data. The evidence for each field is in `facts.toml`."""

import dataclasses
import enum
import re
from collections.abc import Mapping
from typing import Literal

from precision import formats as f
from precision.chips.accumulators import Accumulator
from precision.chips.socs import SOCS
from precision.errors import UnsupportedOnChip, choose
from precision.formats import BlockFormat, DataType, Format, Integer
from precision.modes import Bias, Overflow, PrecisionMode, Rounding


class Family(enum.Enum):
    """Chips that share their operator kernels."""

    FIRST_TRAINING = enum.auto()
    FIRST_INFERENCE = enum.auto()
    A2 = enum.auto()
    A5 = enum.auto()
    REFERENCE = enum.auto()


Pair = tuple[DataType, DataType]
Casts = Mapping[Pair, frozenset[Rounding]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Chip:
    """What a chip computes, and how."""

    name: str
    description: str
    soc: str | None
    family: Family
    types: frozenset[DataType]
    precision_mode: PrecisionMode
    operator_table_fact: str

    overflow_modes: tuple[Overflow, ...]  # The default comes first.
    reads_overflow_variables: bool = False
    saturates_float32: bool = False

    hf32: Format | None = None
    accumulators: Mapping[int, Accumulator]  # For operands of up to so many bits.
    # The facts behind those, each with the widest operand that it is about.
    order_facts: tuple[tuple[str, int], ...] = (("cube.order", 32),)
    cube_float32: bool = True
    cube_integers: Mapping[Pair, Integer]
    cube_bias: Bias = Bias.FIRST
    fixpipe_outputs: tuple[DataType, ...] = ()
    careful_float32: Literal["split_k", "vector"] | None = None  # What USE_FP32_ADD selects.

    estimates_reciprocals: bool = False
    flushing_instructions: frozenset[str] = frozenset()
    fuses_multiply_add: bool = False
    nan_is_never_unequal: bool = False
    integral_rounding_drops_zero_sign: bool = False
    bfloat16_instructions: frozenset[str] = frozenset()
    reduction_types: tuple[Format, ...] = (f.FLOAT16, f.FLOAT32)
    counted_sum: Literal["tree", "sequence", "elementwise"] = "tree"
    # The modes of each cast instruction. A pair with none is absent; an unlisted one is unchecked.
    casts: Casts = dataclasses.field(default_factory=dict)
    modeless_casts: frozenset[Pair] = frozenset()  # Those that a kernel can give CAST_NONE.

    allocation_padding: int = 32
    # Whether torch_npu's operator compiler and internal formats are on, off, or cannot be.
    operator_compiler: Literal["on", "off", "never"] = "off"

    def __repr__(self) -> str:
        return self.name

    @property
    def is_reference(self) -> bool:
        """Whether this is a profile to compare with, not a model of a device."""
        return self.family is Family.REFERENCE

    def saturates(self, format: Format) -> bool:
        """Whether saturation mode reaches results in `format`."""
        return format.bits <= 16 or (self.saturates_float32 and format != f.FLOAT64)

    def accumulator(self, operand: DataType | BlockFormat) -> Accumulator:
        """How it adds products of a format. One that it lacks has that of the next wider."""
        wide_enough = [bits for bits in self.accumulators if bits >= operand.bits]
        accumulator = self.accumulators[min(wide_enough, default=max(self.accumulators))]
        return Accumulator(accumulator.block) if isinstance(operand, Integer) else accumulator

    def accumulator_facts(self, operand: DataType | BlockFormat) -> tuple[str, ...]:
        """The keys of the facts behind that accumulator."""
        bits = 32 if isinstance(operand, Integer) else operand.bits  # Integers are never cut.
        return tuple(key for key, widest in self.order_facts if bits <= widest)

    def require(self, data_type: DataType, operator: str) -> None:
        """Refuse a type that the chip does not have."""
        if data_type not in self.types:
            others = ", ".join(chip.name for chip in CHIPS if data_type in chip.types)
            raise UnsupportedOnChip(
                f"{operator} cannot take {data_type} on {self.name}: the chip has no such type. "
                f"Set chip to one of {others}, or study the format with round_to."
            )

    def number_format(self, spec: object) -> Format | BlockFormat:
        """Return a format by name, where `"hf32"` is this chip's."""
        if self.hf32 is None and isinstance(spec, str) and spec.lower() == "hf32":
            raise UnsupportedOnChip(
                f"{self.name} has no HF32. Set chip to one that has, or name the width: "
                "'hf32_11' (910B, A3) or 'hf32_10' (950)."
            )
        return f.number_format(spec, self.hf32)


_ABSENT: frozenset[Rounding] = frozenset()
_EVEN = frozenset({Rounding.NEAREST_EVEN})
_FIVE = _EVEN | {Rounding.NEAREST_AWAY, Rounding.FLOOR, Rounding.CEIL, Rounding.TRUNC}

_A2_CASTS: Casts = {
    (f.FLOAT32, f.FLOAT16): _FIVE | {Rounding.ODD},
    (f.FLOAT32, f.BFLOAT16): _FIVE,
    (f.FLOAT16, f.BFLOAT16): _ABSENT,
    (f.BFLOAT16, f.FLOAT16): _ABSENT,
    (f.BFLOAT16, f.INT32): _FIVE,
    **{(f.FLOAT32, target): _FIVE for target in (f.FLOAT32, f.INT16, f.INT32, f.INT64)},
    **{(f.FLOAT16, target): _FIVE for target in (f.INT4, f.INT8, f.UINT8, f.INT16, f.INT32)},
    (f.INT16, f.FLOAT16): _FIVE,
    (f.INT32, f.FLOAT32): _FIVE,
    (f.INT64, f.FLOAT32): _FIVE,
}
_910A_CASTS: Casts = {
    **_A2_CASTS,
    (f.FLOAT32, f.FLOAT16): _EVEN | {Rounding.ODD},
    (f.FLOAT32, f.FLOAT32): _ABSENT,
    (f.FLOAT32, f.INT16): _ABSENT,
    (f.FLOAT16, f.INT16): _ABSENT,
    (f.INT16, f.FLOAT16): _EVEN,
    (f.INT32, f.FLOAT32): _EVEN,
    (f.INT64, f.FLOAT32): _ABSENT,
}
_310P_CASTS: Casts = {**_910A_CASTS, (f.FLOAT16, f.INT16): _EVEN, (f.FLOAT16, f.INT4): _EVEN}
_950_CASTS: Casts = {
    **_A2_CASTS,
    (f.FLOAT16, f.BFLOAT16): _FIVE,
    (f.BFLOAT16, f.FLOAT16): _FIVE,
    (f.BFLOAT16, f.E2M1): _FIVE,
    (f.FLOAT32, f.E4M3): _EVEN,
    (f.FLOAT32, f.E5M2): _EVEN,
}

_910A_MODELESS: frozenset[Pair] = frozenset(
    {
        *((source, f.FLOAT16) for source in (f.INT8, f.UINT8, f.INT16, f.FLOAT32)),
        *((f.FLOAT16, target) for target in (f.INT8, f.UINT8, f.FLOAT32)),
        (f.INT32, f.FLOAT32),
    }
)
_310P_MODELESS: frozenset[Pair] = _910A_MODELESS | {(f.INT32, f.INT16)}
_A2_MODELESS: frozenset[Pair] = _310P_MODELESS | {
    (f.INT16, f.FLOAT32),
    (f.BFLOAT16, f.FLOAT32),
    (f.INT32, f.INT64),
    (f.INT64, f.INT32),
}
_950_MODELESS: frozenset[Pair] = (
    _A2_MODELESS
    - {(f.INT16, f.FLOAT16), (f.FLOAT16, f.INT8), (f.FLOAT16, f.UINT8), (f.INT32, f.FLOAT32)}
) | {
    (source, target)
    for source, targets in {
        f.INT8: (f.INT16, f.INT32),
        f.UINT8: (f.UINT16, f.UINT32),
        f.INT16: (f.UINT8, f.INT32, f.UINT32),
        f.UINT16: (f.UINT8, f.UINT32),
        f.INT32: (f.UINT8, f.UINT16),
        f.UINT32: (f.UINT8, f.INT16, f.UINT16),
    }.items()
    for target in targets
}

_BASIC_TYPES: frozenset[DataType] = frozenset({f.FLOAT16, f.FLOAT32, *f.INTEGERS})
_LOW_BIT_TYPES: frozenset[DataType] = frozenset(
    {f.E4M3, f.E5M2, f.HIFLOAT8, f.E2M1, f.E1M2, f.E8M0}
)
_ALL_TYPES = _BASIC_TYPES | _LOW_BIT_TYPES | {f.BFLOAT16, f.FLOAT64}
_NARROW_ACCUMULATORS = {4: Accumulator(64), 8: Accumulator(32), 16: Accumulator(16)}
_FUSED_MULTIPLY_ADDS = Accumulator(1)
_INT8_ONLY: dict[Pair, Integer] = {(f.INT8, f.INT8): f.INT32}
_ALL_INTEGER_PAIRS = _INT8_ONLY | {
    (f.UINT8, f.INT8): f.INT32,
    (f.UINT8, f.UINT8): f.INT32,
    (f.INT4, f.INT4): f.INT32,
}
_FIXPIPE_OUTPUTS = (f.FLOAT32, f.FLOAT16, f.BFLOAT16, f.INT32, f.INT8, f.UINT8)

ASCEND_910A = Chip(
    name="910A",
    description="first-generation Atlas training series",
    soc="Ascend910A",
    family=Family.FIRST_TRAINING,
    types=_BASIC_TYPES - {f.INT4},
    precision_mode=PrecisionMode.ALLOW_FP32_TO_FP16,
    operator_table_fact="table.assumed",
    overflow_modes=(Overflow.SATURATION,),
    saturates_float32=True,
    accumulators=_NARROW_ACCUMULATORS,
    cube_float32=False,
    cube_integers=_INT8_ONLY | {(f.UINT8, f.INT8): f.INT32, (f.UINT8, f.UINT8): f.UINT32},
    cube_bias=Bias.AFTER_NARROWING,
    estimates_reciprocals=True,
    reduction_types=(f.FLOAT16,),
    casts=_910A_CASTS,
    modeless_casts=_910A_MODELESS,
    operator_compiler="on",
)

ASCEND_310P = dataclasses.replace(
    ASCEND_910A,
    name="310P",
    description="Atlas inference series",
    soc="Ascend310P3",
    family=Family.FIRST_INFERENCE,
    types=_BASIC_TYPES,
    saturates_float32=False,
    cube_integers=_ALL_INTEGER_PAIRS,
    reduction_types=(f.FLOAT16, f.FLOAT32),
    casts=_310P_CASTS,
    modeless_casts=_310P_MODELESS,
)

ASCEND_910B = Chip(
    name="910B",
    description="Atlas A2",
    soc="Ascend910B1",
    family=Family.A2,
    types=_BASIC_TYPES | {f.BFLOAT16},
    precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE,
    operator_table_fact="table.a2",
    overflow_modes=(Overflow.INF_NAN, Overflow.SATURATION),
    reads_overflow_variables=True,
    hf32=f.HF32_11,
    accumulators=_NARROW_ACCUMULATORS | {f.HF32_11.bits: Accumulator(8), 32: Accumulator(4)},
    cube_integers=_INT8_ONLY | {(f.INT4, f.INT4): f.INT32},
    fixpipe_outputs=_FIXPIPE_OUTPUTS,
    careful_float32="split_k",
    estimates_reciprocals=True,
    nan_is_never_unequal=True,
    integral_rounding_drops_zero_sign=True,
    counted_sum="sequence",
    casts=_A2_CASTS,
    modeless_casts=_A2_MODELESS,
)

ASCEND_A3 = dataclasses.replace(
    ASCEND_910B,
    name="A3",
    description="Atlas A3",
    soc="Ascend910_9391",
    operator_table_fact="table.assumed",
)

ASCEND_950 = Chip(
    name="950",
    description="Ascend 950PR and 950DT",
    soc="Ascend950PR_9599",
    family=Family.A5,
    types=_ALL_TYPES,
    precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE,
    operator_table_fact="table.assumed",
    overflow_modes=(Overflow.INF_NAN, Overflow.SATURATION),
    hf32=f.HF32_10,
    accumulators=_NARROW_ACCUMULATORS | {f.HF32_11.bits: Accumulator(8), 32: _FUSED_MULTIPLY_ADDS},
    cube_integers=_INT8_ONLY,
    fixpipe_outputs=(*_FIXPIPE_OUTPUTS, f.E4M3, f.HIFLOAT8),
    careful_float32="vector",
    flushing_instructions=frozenset({"exp", "log", "log2", "log10", "sqrt", "rsqrt", "div"}),
    fuses_multiply_add=True,
    bfloat16_instructions=frozenset(
        {"add", "sub", "mul", "mul_add", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"}
    ),
    counted_sum="elementwise",
    casts=_950_CASTS,
    modeless_casts=_950_MODELESS,
    allocation_padding=0,
    operator_compiler="never",
)

CPU = Chip(
    name="cpu",
    description="reference: IEEE arithmetic, nothing lowered",
    soc=None,
    family=Family.REFERENCE,
    types=_ALL_TYPES,
    precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE,
    operator_table_fact="reference.ieee",
    overflow_modes=(Overflow.INF_NAN,),
    accumulators={32: _FUSED_MULTIPLY_ADDS},
    order_facts=(),
    cube_integers=_ALL_INTEGER_PAIRS,
    fixpipe_outputs=ASCEND_950.fixpipe_outputs,
    fuses_multiply_add=True,
    reduction_types=(f.FLOAT16, f.BFLOAT16, f.FLOAT32),
)

GPU = dataclasses.replace(
    CPU,
    name="gpu",
    description="reference: as cpu, with TF32 operands under the HF32 switches",
    hf32=f.TF32,
)


def _tensor_core(block: int, alignment_bits: int, result_bits: int = 23) -> Accumulator:
    return Accumulator(block, alignment_bits, Rounding.TRUNC, result_bits)


V100 = dataclasses.replace(
    CPU,
    name="V100",
    description="reference: NVIDIA Volta's tensor cores",
    types=_BASIC_TYPES - {f.INT4} | {f.FLOAT64},
    operator_table_fact="gpu.rest",
    accumulators={16: _tensor_core(4, 23), 32: _FUSED_MULTIPLY_ADDS},
    order_facts=(("gpu.tensor_cores", f.TF32.bits), ("gpu.libraries", 32)),
    cube_integers=_INT8_ONLY,
    cube_bias=Bias.AFTER_SUM,
    fixpipe_outputs=_FIXPIPE_OUTPUTS,
)

A100 = dataclasses.replace(
    V100,
    name="A100",
    description="reference: NVIDIA Ampere's tensor cores",
    types=V100.types | {f.INT4, f.BFLOAT16},
    hf32=f.TF32,
    accumulators={
        16: _tensor_core(8, 24),
        f.TF32.bits: _tensor_core(4, 24),
        32: _FUSED_MULTIPLY_ADDS,
    },
    cube_integers=_ALL_INTEGER_PAIRS,
)

L40S = dataclasses.replace(
    A100,
    name="L40S",
    description="reference: NVIDIA Ada's tensor cores",
    types=A100.types | {f.E4M3, f.E5M2},
    accumulators={**A100.accumulators, 8: _tensor_core(16, 13, 13)},
    fixpipe_outputs=(*_FIXPIPE_OUTPUTS, f.E4M3),
)

H100 = dataclasses.replace(
    L40S,
    name="H100",
    description="reference: NVIDIA Hopper's tensor cores",
    types=L40S.types - {f.INT4},
    accumulators={
        8: _tensor_core(32, 13, 13),
        16: _tensor_core(16, 25),
        f.TF32.bits: _tensor_core(8, 25),
        32: _FUSED_MULTIPLY_ADDS,
    },
    cube_integers={pair: sums for pair, sums in _ALL_INTEGER_PAIRS.items() if f.INT4 not in pair},
)

B200 = dataclasses.replace(
    H100,
    name="B200",
    description="reference: NVIDIA Blackwell's tensor cores",
    types=H100.types | {f.E2M1, f.E8M0},
    accumulators={**H100.accumulators, 8: _tensor_core(32, 25)},
    order_facts=(("gpu.b200_narrow", 8), *H100.order_facts),
)

CHIPS = (
    *(ASCEND_910A, ASCEND_310P, ASCEND_910B, ASCEND_A3, ASCEND_950),
    *(CPU, GPU, V100, A100, L40S, H100, B200),
)
DEFAULT_CHIP = ASCEND_910B

_NAMES: dict[str, tuple[Chip, str | None]] = {
    **{chip.name: (chip, chip.soc) for chip in CHIPS},
    "A2": (ASCEND_910B, ASCEND_910B.soc),
    "910C": (ASCEND_A3, ASCEND_A3.soc),
    "Ascend910C": (ASCEND_A3, ASCEND_A3.soc),
    "A800": (A100, None),
    **dict.fromkeys(("H20", "H200", "H800"), (H100, None)),
    "Ascend310P": (ASCEND_310P, ASCEND_310P.soc),
    "Ascend950": (ASCEND_950, ASCEND_950.soc),
    **{name: (chip, name) for chip in CHIPS for name, soc in SOCS.items() if soc.chip == chip.name},
}


def find_chip(name: object) -> tuple[Chip, str | None]:
    """Return the chip and the SoC that a short name or a SoC name stands for."""
    if isinstance(name, int) and not isinstance(name, bool):
        name = str(name)
    if isinstance(name, str):
        upper = name.strip().upper()
        if upper == "ASCEND910B":
            raise ValueError(
                "'Ascend910B' is ambiguous: to torch_npu it is a first-generation part "
                "(chip='910A'), but in operator code it means Atlas A2 (chip='910B', "
                "or a SoC name such as 'Ascend910B3')."
            )
        # The 950 has dozens of variants, which differ in size and not in arithmetic.
        if variant := re.fullmatch(r"(?:ASCEND)?(950(?:PR|DT))(_9\w{3})?", upper):
            return ASCEND_950, f"Ascend{variant[1]}{variant[2]}" if variant[2] else ASCEND_950.soc
        if upper != "910B" and any(known.upper() == f"ASCEND{upper}" for known in _NAMES):
            name = f"Ascend{upper}"
    return choose("chip", name, _NAMES)
