"""The names that torch_npu keeps in `torch_npu.npu.utils`."""

from npu_emu.npu.debugging.dump import finalize_dump, init_dump, set_dump
from npu_emu.npu.debugging.faults import stress_detect
from npu_emu.npu.devices import get_soc_version, is_bf16_supported
from npu_emu.npu.overflow import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    is_support_inf_nan,
    npu_check_overflow,
)

__all__ = [
    "clear_npu_overflow_flag",
    "finalize_dump",
    "get_npu_overflow_flag",
    "get_soc_version",
    "init_dump",
    "is_bf16_supported",
    "is_support_inf_nan",
    "npu_check_overflow",
    "set_dump",
    "stress_detect",
]
