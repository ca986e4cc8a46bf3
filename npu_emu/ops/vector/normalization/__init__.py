"""The norms. The operators that `emulate` and the fused layers run are also named here."""

from npu_emu.ops.vector.normalization.batch import BN_INFER as BN_INFER
from npu_emu.ops.vector.normalization.batch import training_batch_norm as training_batch_norm
from npu_emu.ops.vector.normalization.rows import LAYER_NORM as LAYER_NORM
from npu_emu.ops.vector.normalization.rows import RMS_NORM as RMS_NORM
from npu_emu.ops.vector.normalization.rows import RMS_NORM_WITH_SCALE as RMS_NORM_WITH_SCALE
