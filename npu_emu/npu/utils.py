"""The names that torch_npu keeps in `torch_npu.npu.utils`."""

from npu_emu.npu.debugging.dump import finalize_dump as finalize_dump
from npu_emu.npu.debugging.dump import init_dump as init_dump
from npu_emu.npu.debugging.dump import set_dump as set_dump
from npu_emu.npu.debugging.faults import stress_detect as stress_detect
from npu_emu.npu.devices import get_soc_version as get_soc_version
from npu_emu.npu.devices import is_bf16_supported as is_bf16_supported
from npu_emu.npu.overflow import clear_npu_overflow_flag as clear_npu_overflow_flag
from npu_emu.npu.overflow import get_npu_overflow_flag as get_npu_overflow_flag
from npu_emu.npu.overflow import is_support_inf_nan as is_support_inf_nan
from npu_emu.npu.overflow import npu_check_overflow as npu_check_overflow

__all__ = [name for name in globals() if name[0] != "_"]
