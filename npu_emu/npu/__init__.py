"""The emulated device, with the API of `torch_npu.npu`. It does not need PyTorch.

A `device` argument is an index, a name such as "npu:1" or a `torch.device`. None or "npu" means
this thread's current device.
"""

from types import ModuleType as _ModuleType

from npu_emu.core.layouts import Layout as _Layout
from npu_emu.npu import amp as amp
from npu_emu.npu import utils as utils
from npu_emu.npu.amp.autocast_mode import get_amp_supported_dtype as get_amp_supported_dtype
from npu_emu.npu.amp.autocast_mode import get_autocast_dtype as get_autocast_dtype
from npu_emu.npu.amp.autocast_mode import is_autocast_enabled as is_autocast_enabled
from npu_emu.npu.amp.autocast_mode import set_autocast_dtype as set_autocast_dtype
from npu_emu.npu.amp.autocast_mode import set_autocast_enabled as set_autocast_enabled
from npu_emu.npu.backends import are_compatible_impl_enabled as are_compatible_impl_enabled
from npu_emu.npu.backends import enable_flash_sdp as enable_flash_sdp
from npu_emu.npu.backends import enable_math_sdp as enable_math_sdp
from npu_emu.npu.backends import enable_mem_efficient_sdp as enable_mem_efficient_sdp
from npu_emu.npu.backends import flash_sdp_enabled as flash_sdp_enabled
from npu_emu.npu.backends import math_sdp_enabled as math_sdp_enabled
from npu_emu.npu.backends import mem_efficient_sdp_enabled as mem_efficient_sdp_enabled
from npu_emu.npu.backends import sdp_kernel as sdp_kernel
from npu_emu.npu.backends import use_compatible_impl as use_compatible_impl
from npu_emu.npu.debugging.compiler_files import set_aoe as set_aoe
from npu_emu.npu.debugging.dump import finalize_dump as finalize_dump
from npu_emu.npu.debugging.dump import init_dump as init_dump
from npu_emu.npu.debugging.dump import next_dump_step as next_dump_step
from npu_emu.npu.debugging.dump import set_dump as set_dump
from npu_emu.npu.debugging.faults import check_uce_in_memory as check_uce_in_memory
from npu_emu.npu.debugging.faults import inject_bit_flip as inject_bit_flip
from npu_emu.npu.debugging.faults import inject_core_fault as inject_core_fault
from npu_emu.npu.debugging.faults import inject_uce as inject_uce
from npu_emu.npu.debugging.faults import restart_device as restart_device
from npu_emu.npu.debugging.faults import stop_device as stop_device
from npu_emu.npu.debugging.faults import stress_detect as stress_detect
from npu_emu.npu.debugging.timeline import mstx as mstx
from npu_emu.npu.debugging.timeline import profile as profile
from npu_emu.npu.devices import can_device_access_peer as can_device_access_peer
from npu_emu.npu.devices import current_blas_handle as current_blas_handle
from npu_emu.npu.devices import current_device as current_device
from npu_emu.npu.devices import device as device
from npu_emu.npu.devices import device_count as device_count
from npu_emu.npu.devices import device_of as device_of
from npu_emu.npu.devices import get_cann_version as get_cann_version
from npu_emu.npu.devices import get_device_capability as get_device_capability
from npu_emu.npu.devices import get_device_name as get_device_name
from npu_emu.npu.devices import get_device_properties as get_device_properties
from npu_emu.npu.devices import get_soc_version as get_soc_version
from npu_emu.npu.devices import get_sync_debug_mode as get_sync_debug_mode
from npu_emu.npu.devices import init as init
from npu_emu.npu.devices import is_available as is_available
from npu_emu.npu.devices import is_bf16_supported as is_bf16_supported
from npu_emu.npu.devices import is_initialized as is_initialized
from npu_emu.npu.devices import set_device as set_device
from npu_emu.npu.devices import set_sync_debug_mode as set_sync_debug_mode
from npu_emu.npu.devices import synchronize as synchronize
from npu_emu.npu.devices import utilization as utilization
from npu_emu.npu.errors import OutOfMemoryError as OutOfMemoryError
from npu_emu.npu.memory.api import caching_allocator_alloc as caching_allocator_alloc
from npu_emu.npu.memory.api import caching_allocator_delete as caching_allocator_delete
from npu_emu.npu.memory.api import change_current_allocator as change_current_allocator
from npu_emu.npu.memory.api import empty_cache as empty_cache
from npu_emu.npu.memory.api import get_allocator_backend as get_allocator_backend
from npu_emu.npu.memory.api import (
    get_per_process_memory_fraction as get_per_process_memory_fraction,
)
from npu_emu.npu.memory.api import ipc_collect as ipc_collect
from npu_emu.npu.memory.api import max_memory_allocated as max_memory_allocated
from npu_emu.npu.memory.api import max_memory_cached as max_memory_cached
from npu_emu.npu.memory.api import max_memory_reserved as max_memory_reserved
from npu_emu.npu.memory.api import mem_get_info as mem_get_info
from npu_emu.npu.memory.api import memory_allocated as memory_allocated
from npu_emu.npu.memory.api import memory_cached as memory_cached
from npu_emu.npu.memory.api import memory_reserved as memory_reserved
from npu_emu.npu.memory.api import memory_snapshot as memory_snapshot
from npu_emu.npu.memory.api import memory_stats as memory_stats
from npu_emu.npu.memory.api import memory_stats_as_nested_dict as memory_stats_as_nested_dict
from npu_emu.npu.memory.api import memory_summary as memory_summary
from npu_emu.npu.memory.api import reset_accumulated_memory_stats as reset_accumulated_memory_stats
from npu_emu.npu.memory.api import reset_max_memory_allocated as reset_max_memory_allocated
from npu_emu.npu.memory.api import reset_max_memory_cached as reset_max_memory_cached
from npu_emu.npu.memory.api import reset_peak_memory_stats as reset_peak_memory_stats
from npu_emu.npu.memory.api import (
    set_per_process_memory_fraction as set_per_process_memory_fraction,
)
from npu_emu.npu.memory.pluggable import NPUPluggableAllocator as NPUPluggableAllocator
from npu_emu.npu.options import set_option as set_option
from npu_emu.npu.overflow import clear_npu_overflow_flag as clear_npu_overflow_flag
from npu_emu.npu.overflow import get_npu_overflow_flag as get_npu_overflow_flag
from npu_emu.npu.overflow import is_support_inf_nan as is_support_inf_nan
from npu_emu.npu.overflow import npu_check_overflow as npu_check_overflow
from npu_emu.npu.random import get_rng_state as get_rng_state
from npu_emu.npu.random import get_rng_state_all as get_rng_state_all
from npu_emu.npu.random import initial_seed as initial_seed
from npu_emu.npu.random import manual_seed as manual_seed
from npu_emu.npu.random import manual_seed_all as manual_seed_all
from npu_emu.npu.random import random_key as random_key
from npu_emu.npu.random import seed as seed
from npu_emu.npu.random import seed_all as seed_all
from npu_emu.npu.random import set_rng_state as set_rng_state
from npu_emu.npu.random import set_rng_state_all as set_rng_state_all
from npu_emu.npu.streams import Event as Event
from npu_emu.npu.streams import ExternalStream as ExternalStream
from npu_emu.npu.streams import Stream as Stream
from npu_emu.npu.streams import StreamContext as StreamContext
from npu_emu.npu.streams import SyncLaunchStream as SyncLaunchStream
from npu_emu.npu.streams import current_stream as current_stream
from npu_emu.npu.streams import default_stream as default_stream
from npu_emu.npu.streams import set_stream as set_stream
from npu_emu.npu.streams import stream as stream
from npu_emu.npu.switches import aclnn as aclnn
from npu_emu.npu.switches import config as config
from npu_emu.npu.switches import conv as conv
from npu_emu.npu.switches import get_mm_bmm_format_nd as get_mm_bmm_format_nd
from npu_emu.npu.switches import is_jit_compile_false as is_jit_compile_false
from npu_emu.npu.switches import matmul as matmul
from npu_emu.npu.switches import set_compile_mode as set_compile_mode
from npu_emu.npu.switches import set_mm_bmm_format_nd as set_mm_bmm_format_nd
from npu_emu.npu.tensor import typed as _typed
from npu_emu.npu.tensor.formats import get_npu_format as get_npu_format
from npu_emu.npu.tensor.formats import npu_format_cast as npu_format_cast
from npu_emu.npu.tensor.formats import npu_format_cast_ as npu_format_cast_
from precision.modes import CubeMathType as CubeMathType

Format = _Layout
BoolTensor, BoolStorage = _typed.classes("bool", _typed.NE)
ByteTensor, ByteStorage = _typed.classes("uint8", _typed.NE)
CharTensor, CharStorage = _typed.classes("int8", _typed.NE)
ShortTensor, ShortStorage = _typed.classes("int16", _typed.NE)
IntTensor, IntStorage = _typed.classes("int32", _typed.NE)
LongTensor, LongStorage = _typed.classes("int64", _typed.NE)
HalfTensor, HalfStorage = _typed.classes("float16", _typed.NE)
BFloat16Tensor, BFloat16Storage = _typed.classes("bfloat16", _typed.NE)
FloatTensor, FloatStorage = _typed.classes("float32", _typed.NE)
DoubleTensor, DoubleStorage = _typed.classes("float64", _typed.NE)

# Public: the names above that have no leading underscore, and of the submodules only these two.
__all__ = ["amp", "utils"]
__all__ += [k for k, x in globals().items() if k[0] != "_" and not isinstance(x, _ModuleType)]
