"""Every name, option and context key that users know is present, and is in the manual's table."""

import operator
import re
from pathlib import Path

import pytest

import npu_emu as ne

TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"
NAMES = """
get_npu_overflow_flag clear_npu_overflow_flag utils.is_support_inf_nan utils.npu_check_overflow
matmul.allow_hf32 conv.allow_hf32 aclnn.allow_hf32 aclnn.flags aclnn.version set_option config
set_compile_mode is_jit_compile_false set_mm_bmm_format_nd get_mm_bmm_format_nd set_aoe init_dump
set_dump finalize_dump stress_detect stop_device restart_device check_uce_in_memory SyncLaunchStream
get_amp_supported_dtype is_autocast_enabled set_autocast_enabled get_autocast_dtype
set_autocast_dtype get_rng_state get_rng_state_all set_rng_state set_rng_state_all manual_seed
manual_seed_all seed seed_all initial_seed caching_allocator_alloc caching_allocator_delete
set_per_process_memory_fraction empty_cache memory_stats memory_stats_as_nested_dict
reset_accumulated_memory_stats reset_peak_memory_stats reset_max_memory_allocated
reset_max_memory_cached memory_allocated max_memory_allocated memory_reserved max_memory_reserved
memory_cached max_memory_cached memory_snapshot memory_summary NPUPluggableAllocator
change_current_allocator mstx.mark mstx.range_start mstx.range_end mstx.mstx_range is_initialized
init get_device_name get_device_properties can_device_access_peer device_of current_blas_handle
set_stream set_sync_debug_mode get_sync_debug_mode utilization get_device_capability amp.autocast
amp.GradScaler
""" + " ".join(f"{name}Tensor {name}Storage" for name in TYPES.split())

OPTIONS = """
ACL_PRECISION_MODE=must_keep_origin_dtype ACL_AICORE_NUM=4 ACL_OP_SELECT_IMPL_MODE=high_precision
ACL_OPTYPELIST_FOR_IMPLMODE=LRN ACL_OP_DEBUG_LEVEL=3 ACL_DEBUG_DIR=debug
ACL_OP_COMPILER_CACHE_MODE=disable ACL_OP_COMPILER_CACHE_DIR=cache MM_BMM_ND_ENABLE=anything
ACL_OP_DEBUG_OPTION=oom ALLOW_MATMUL_HF32=enable ALLOW_CONV_HF32=enable ALLOW_INTERNAL_FORMAT=enable
jitCompile=enable CUBE_MATH_TYPE=0 jitCompileInit=disable NPU_FUZZY_COMPILE_BLACKLIST=x
FORCE_ACLNN_OP_LIST=x OP_HOOK_ENABLE=enable STRONG_CONSISTENCY=enable bmmv2_enable=1
TORCH_NPU_USE_COMPATIBLE_IMPL=enable autotune=disable autotunegraphdumppath=aoe mdldumpswitch=enable
mdldumpconfigpath=empty.json
"""

CONTEXT = {
    "mode": 0, "device_target": "Ascend", "device_id": 1, "deterministic": "ON",
    "max_call_depth": 5,
    "max_device_memory": "3.5GB", "variable_memory_max_size": "31GB", "mempool_block_size": "2GB",
    "memory_optimize_level": "O1", "memory_offload": "ON", "pynative_synchronize": True,
    "enable_compile_cache": True, "compile_cache_path": "cache", "inter_op_parallel_num": 2,
    "runtime_num_threads": 2, "jit_syntax_level": 0, "jit_config": {"jit_level": "O1"},
    "exec_order": "dfs", "op_timeout": 0, "aoe_tune_mode": "offline", "save_graphs": True,
    "aoe_config": {"job_type": "1"}, "save_graphs_path": "graphs", "precompile_only": True,
    "print_file_path": "log.pb", "env_config_path": "empty.json", "debug_level": 1,
    "reserve_class_name_in_scope": True, "check_bprop": True, "support_binary": True,
    "enable_reduce_precision": True, "grad_for_scalar": True,
}  # fmt: skip
ASCEND = {
    "precision_mode": "allow_fp32_to_bf16", "matmul_allow_hf32": True, "conv_allow_hf32": False,
    "op_precision_mode": "empty.ini", "ge_options": {"session": {"a": "b"}}, "jit_compile": True,
    "op_debug_option": "oom", "atomic_clean_policy": 0, "host_scheduling_max_threshold": 3,
    "exception_dump": "1", "parallel_speed_up_json_path": None, "hccl_watchdog": False,
}  # fmt: skip
GPU = {
    "conv_fprop_algo": "fft", "conv_dgrad_algo": "winograd", "conv_wgrad_algo": "algo_3",
    "conv_allow_tf32": True, "matmul_allow_tf32": False,
}  # fmt: skip

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
LISTED = set(re.findall(r"^\| `([\w.]+)` \| (?:emulated|stored) \| \S", PAGE, re.M))


@pytest.fixture(autouse=True)
def _files():
    Path("empty.json").write_text("{}")
    Path("empty.ini").touch()


def test_every_name():
    for name in NAMES.split():
        assert operator.attrgetter(name)(ne.npu) is not None
        assert {name, name.partition(".")[0], name.rpartition(".")[2]} & LISTED, name


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_every_option():
    for key, value in (item.split("=") for item in OPTIONS.split()):
        ne.npu.set_option({key: value})
        assert key in LISTED


def test_every_context_key():
    ne.set_context(**CONTEXT, ascend_config=ASCEND)
    assert {key: ne.get_context(key) for key in CONTEXT} == CONTEXT
    assert ne.get_context("ascend_config") == ASCEND
    ne.set_context(device_target="GPU", gpu_config=GPU, disable_format_transform=True)
    assert ne.get_context("gpu_config") == GPU
    assert {*CONTEXT, *ASCEND, *GPU, "disable_format_transform"} <= LISTED
