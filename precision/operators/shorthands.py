"""What many operator records share: sets of kernels, mixed-precision lists and units."""

import functools

from precision.chips.kernels import BF16, BF16_TO_FP32, FP16, FP16_TO_FP32, FP32
from precision.modes import MixList, Unit
from precision.operators.records import OperatorRecord, per_family

# fmt: off
# The dtypes of an operator's kernels, by chip family. The default is `records.ALL_FLOATS`.
MATMUL = per_family(on_910a=(FP16, FP16_TO_FP32), on_310p=(FP16, FP16_TO_FP32),
                     on_a2=(FP16, BF16, FP32, FP16_TO_FP32, BF16_TO_FP32))
CONVOLUTION = per_family(on_910a=(FP16, FP16_TO_FP32), on_310p=(FP16, FP16_TO_FP32),
                          on_a2=(FP16, BF16, FP32))
FILTER_GRADIENT = per_family(on_910a=(FP16_TO_FP32,), on_310p=(FP16_TO_FP32,),
                              on_a2=(FP16_TO_FP32, BF16_TO_FP32, FP32))
BIAS_GRADIENT = per_family(on_910a=(FP16_TO_FP32, FP32), on_310p=(FP16_TO_FP32, FP32),
                            on_a2=(FP16_TO_FP32, BF16_TO_FP32, FP32))
FROM_A2 = per_family(on_910a=(), on_310p=(), on_a2=(FP16, BF16, FP32))
FROM_310P = per_family(on_910a=(), on_310p=(FP16, FP32), on_a2=(FP16, BF16, FP32))
NO_BFLOAT16 = per_family(on_910a=(FP16, FP32), on_310p=(FP16, FP32), on_a2=(FP16, FP32))
MAX_POOL = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16, FP32))
FLOAT16_ONLY = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16,))
FLOAT16_BEFORE_A2 = per_family(on_910a=(FP16,), on_310p=(FP16,), on_a2=(FP16, BF16, FP32))
RESIZE = per_family(on_910a=(FP16, FP32, FP16_TO_FP32), on_310p=(FP16, FP32, FP16_TO_FP32),
                     on_a2=(FP16, FP32, FP16_TO_FP32))
NLL_LOSS = per_family(on_910a=(FP32,), on_310p=(), on_a2=(BF16, FP32))
FLOAT32_ONLY = per_family(on_910a=(FP32,), on_310p=(FP32,), on_a2=(FP32,))

# Mixed-precision lists. A vector operator that names none is grey on every chip.
WHITE = per_family(on_910a=MixList.WHITE, on_310p=MixList.WHITE, on_a2=MixList.WHITE)
MOSTLY_WHITE = per_family(on_910a=MixList.BLACK, on_310p=MixList.WHITE, on_a2=MixList.WHITE)
MOSTLY_BLACK = per_family(on_910a=MixList.BLACK, on_310p=MixList.GREY, on_a2=MixList.BLACK)
WHITE_FROM_A2 = per_family(on_910a=MixList.GREY, on_310p=MixList.GREY, on_a2=MixList.WHITE)

vector = OperatorRecord
cube = functools.partial(OperatorRecord, unit=Unit.CUBE, lists=WHITE)
attention = functools.partial(OperatorRecord, unit=Unit.CUBE_AND_VECTOR, lists=WHITE_FROM_A2)

# fmt: on
