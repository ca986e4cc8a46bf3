"""The names that torch_npu keeps in `torch_npu.npu.utils`."""

from npu_emu.npu.debugging.dump import finalize_dump as finalize_dump
from npu_emu.npu.debugging.dump import init_dump as init_dump
from npu_emu.npu.debugging.dump import set_dump as set_dump
from npu_emu.npu.debugging.faults import check_uce_in_memory as check_uce_in_memory
from npu_emu.npu.debugging.faults import stress_detect as stress_detect
from npu_emu.npu.devices import current_blas_handle as current_blas_handle
from npu_emu.npu.devices import current_device as current_device
from npu_emu.npu.devices import device as device
from npu_emu.npu.devices import device_of as device_of
from npu_emu.npu.devices import get_cann_version as get_cann_version
from npu_emu.npu.devices import get_soc_version as get_soc_version
from npu_emu.npu.devices import get_sync_debug_mode as get_sync_debug_mode
from npu_emu.npu.devices import is_bf16_supported as is_bf16_supported
from npu_emu.npu.devices import set_device as set_device
from npu_emu.npu.devices import set_sync_debug_mode as set_sync_debug_mode
from npu_emu.npu.devices import synchronize as synchronize
from npu_emu.npu.memory.api import ipc_collect as ipc_collect
from npu_emu.npu.overflow import clear_npu_overflow_flag as clear_npu_overflow_flag
from npu_emu.npu.overflow import get_npu_overflow_flag as get_npu_overflow_flag
from npu_emu.npu.overflow import is_support_inf_nan as is_support_inf_nan
from npu_emu.npu.overflow import npu_check_overflow as npu_check_overflow
from npu_emu.npu.streams import StreamContext as StreamContext
from npu_emu.npu.streams import current_stream as current_stream
from npu_emu.npu.streams import default_stream as default_stream
from npu_emu.npu.streams import set_stream as set_stream
from npu_emu.npu.streams import stream as stream

__all__ = [name for name in globals() if name[0] != "_"]
