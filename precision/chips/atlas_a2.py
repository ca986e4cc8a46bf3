"""The Atlas A2 chips: 910B and A3. Other chip families' definitions reuse parts of these."""

import dataclasses

from precision import formats as f
from precision.chips.accumulators import Accumulator
from precision.chips.hccl import Hccl, StrictLimits
from precision.chips.kernels import Family, MatmulShape
from precision.chips.memories import BT, FB, GM, L0A, L0B, L0C, L1, UB, CoreDesign, Path, kibibytes
from precision.chips.records import Casts, Chip, Pair, Soc
from precision.modes import CollectiveOrder, Overflow, PrecisionMode, Rounding

NO_CAST: frozenset[Rounding] = frozenset()
EVEN_ONLY = frozenset({Rounding.NEAREST_EVEN})
FIVE_MODES = EVEN_ONLY | {Rounding.NEAREST_AWAY, Rounding.FLOOR, Rounding.CEIL, Rounding.TRUNC}
# Products summed per rounding on every Ascend chip, for operands of up to 4, 8 and 16 bits.
NARROW_ACCUMULATORS = {4: Accumulator(64), 8: Accumulator(32), 16: Accumulator(16)}

_CASTS: Casts = {
    (f.FLOAT32, f.FLOAT16): FIVE_MODES | {Rounding.ODD},
    (f.FLOAT32, f.BFLOAT16): FIVE_MODES,
    (f.FLOAT16, f.BFLOAT16): NO_CAST,
    (f.BFLOAT16, f.FLOAT16): NO_CAST,
    (f.BFLOAT16, f.INT32): FIVE_MODES,
    **{(f.FLOAT32, target): FIVE_MODES for target in (f.FLOAT32, f.INT16, f.INT32, f.INT64)},
    **{(f.FLOAT16, target): FIVE_MODES for target in (f.INT4, f.INT8, f.UINT8, f.INT16, f.INT32)},
    (f.INT16, f.FLOAT16): FIVE_MODES,
    (f.INT32, f.FLOAT32): FIVE_MODES,
    (f.INT64, f.FLOAT32): FIVE_MODES,
}
_MODELESS_CASTS: set[Pair] = {
    *((source, f.FLOAT16) for source in (f.INT8, f.UINT8, f.INT16, f.FLOAT32)),
    *((source, f.FLOAT32) for source in (f.INT16, f.INT32, f.FLOAT16, f.BFLOAT16)),
    *((f.FLOAT16, target) for target in (f.INT8, f.UINT8)),
    *((f.INT32, target) for target in (f.INT16, f.INT64)),
    (f.INT64, f.INT32),
}

_CORE = CoreDesign(
    sizes=kibibytes(UB=192, L1=512 - 128 / 1024, L0A=64, L0B=64, L0C=128, BT=1, FB=7),
    positions={"C1": L1, "C2": BT, "CO2": GM},
    copies=(
        Path(GM, UB, pipe="MTE2", forms=("blocks", "slice", "nd2nz", "pad")),
        Path(UB, GM, pipe="MTE3", forms=("blocks", "slice", "nz2nd", "pad")),
        Path(GM, L1, pipe="MTE2", forms=("blocks", "nd2nz", "fractals")),
        Path(UB, L1, pipe="MTE3", forms=("blocks", "nd2nz", "pad"), through_global=True),
        Path(L1, GM, pipe="MTE3", forms=("blocks",)),
        Path(L1, BT, pipe="MTE1", forms=("blocks",)),
        Path(L1, FB, pipe="FIX", forms=("blocks",)),
        Path(L1, L0C, pipe="MTE1", forms=("enhanced",)),
        *(Path(L0C, target, pipe="FIX", forms=("co1",)) for target in (GM, L1)),
        *(Path(GM, target, pipe="MTE2", forms=("fractals",)) for target in (L0A, L0B)),
    ),
    is_split=True,
    linked_cards=8,
    software_nd2nz=True,
)

_910B_SOCS = (
    Soc("Ascend910B1", code=220, cube_cores=24, vector_cores=48, memory_mib=62420, l2_mib=192),
    Soc("Ascend910B2", code=221, cube_cores=24, vector_cores=48, memory_mib=62420, l2_mib=192),
    Soc("Ascend910B2C", code=222, cube_cores=24, vector_cores=48, memory_mib=62420, l2_mib=192),
    Soc("Ascend910B3", code=223, cube_cores=20, vector_cores=40, memory_mib=62420, l2_mib=192),
    Soc("Ascend910B4", code=224, cube_cores=20, vector_cores=40, memory_mib=30208, l2_mib=96),
    Soc("Ascend910B4-1", code=225, cube_cores=20, vector_cores=40, memory_mib=30208, l2_mib=168),
)
_A3_SOCS = (
    Soc("Ascend910_9391", code=250, cube_cores=24, vector_cores=48, memory_mib=62740, l2_mib=192),
    Soc("Ascend910_9392", code=251, cube_cores=24, vector_cores=48, memory_mib=62740, l2_mib=192),
    Soc("Ascend910_9381", code=252, cube_cores=24, vector_cores=48, memory_mib=62740, l2_mib=192),
    Soc("Ascend910_9382", code=253, cube_cores=24, vector_cores=48, memory_mib=62740, l2_mib=192),
    Soc("Ascend910_9372", code=254, cube_cores=20, vector_cores=40, memory_mib=62740, l2_mib=192),
    Soc("Ascend910_9362", code=255, cube_cores=20, vector_cores=40, memory_mib=62740, l2_mib=168),
    Soc("Ascend910_9363", code=256, cube_cores=20, vector_cores=40, memory_mib=32768, l2_mib=168),
)


def _may_split_k(shape: MatmulShape) -> bool:
    k, side = shape.k, max(shape.m, shape.n)
    return (
        k >= 27392
        or (k >= 384 * shape.cores and 2 * shape.tiles < shape.cores)
        or (shape.input == f.FLOAT32 and side <= 64 and k >= 6144)
        or (shape.left_transposed and side <= 256 and 1000 <= k <= 4608)
    )


ASCEND_910B = Chip(
    name="910B",
    aliases=("A2",),
    description="Atlas A2",
    soc="Ascend910B1",
    socs=_910B_SOCS,
    core=_CORE,
    types=frozenset({f.FLOAT16, f.BFLOAT16, f.FLOAT32, *f.INTEGERS}),
    precision_mode=PrecisionMode.MUST_KEEP_ORIGIN_DTYPE,
    family=Family.A2,
    operator_table_fact="table.a2",
    overflow_modes=(Overflow.INF_NAN, Overflow.SATURATION),
    reads_overflow_variables=True,
    hf32=f.HF32_11,
    accumulators=NARROW_ACCUMULATORS | {f.HF32_11.bits: Accumulator(8), 32: Accumulator(4)},
    cube_integers={(f.INT8, f.INT8): f.INT32, (f.INT4, f.INT4): f.INT32},
    fixpipe_outputs=(f.FLOAT32, f.FLOAT16, f.BFLOAT16, f.INT32, f.INT8, f.UINT8),
    careful_float32="split_k",
    may_split_k=_may_split_k,
    estimates_reciprocals=True,
    nan_is_never_unequal=True,
    integral_rounding_drops_zero_sign=True,
    counted_sum="sequence",
    casts=_CASTS,
    modeless_casts=frozenset(_MODELESS_CASTS),
    hccl=Hccl(
        CollectiveOrder.MESH,
        strict=StrictLimits(),
        repeats=False,
        matmul_all_reduce_ranks=(1, 2, 4, 8),
        scattered_matmul_ranks=(2, 4, 8),
    ),
)

ASCEND_A3 = dataclasses.replace(
    ASCEND_910B,
    name="A3",
    aliases=("910C", "Ascend910C"),
    description="Atlas A3",
    soc="Ascend910_9391",
    socs=_A3_SOCS,
    operator_table_fact="table.assumed",
    hccl=Hccl(
        CollectiveOrder.RING,
        strict=StrictLimits(3, ("sum",), (f.FLOAT16, f.BFLOAT16, f.FLOAT32)),
        repeats=False,
        scattered_matmul_ranks=(2, 4, 8, 16, 32),
    ),
)
