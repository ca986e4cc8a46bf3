"""What torch_npu changes in PyTorch's optimisers and modules, and the version that it reports."""

from precision.adapter import Rule
from precision.chips import Family

CANN_VERSION = "9.1.0"  # The release of the vendor's software that libraries are told is installed.
CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")

_FIRST_GENERATION = (Family.FIRST_TRAINING, Family.FIRST_INFERENCE)

# Whether an optimiser that is told neither `foreach` nor `fused` takes its foreach form.
FOREACH_BY_DEFAULT = Rule(
    "frontend.foreach",
    ascend=True,
    pytorch=False,
    families=dict.fromkeys(_FIRST_GENERATION, False),
)

# Whether moving a module to the device, with JIT compilation on, rounds Conv3d weights to float16.
ROUNDS_CONV3D_WEIGHTS = Rule(
    "frontend.weights",
    ascend=False,
    pytorch=False,
    families=dict.fromkeys(_FIRST_GENERATION, True),
)
