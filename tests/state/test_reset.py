"""After `state.reset()`, everything that a user can read is what it is in a new process."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu, state
from npu_emu.state.threads import PerThread


def readings():
    """What the public API says, by topic. Reading the devices creates them, so that comes first."""
    was_initialized = npu.is_initialized()
    with ne.settings(chip="910A"):
        flag = npu.get_npu_overflow_flag()
    settings = ne.current_settings()
    keys = ("mode", "device_target", "max_call_depth", "max_device_memory", "deterministic")
    with npu.profile():
        range_id = npu.mstx.range_start("first")
    found = {
        "initialized": was_initialized,
        "flag": flag,
        "settings": (settings.chip, settings.precision_mode, settings.matmul_allow_hf32),
        "device": npu.current_device(),
        "memory": (npu.memory_reserved(), npu.mem_get_info()),
        "stream": npu.current_stream() == npu.default_stream(),
        "seed": npu.initial_seed() == 7,
        "switches": (npu.get_mm_bmm_format_nd(), npu.get_sync_debug_mode()),
        "cache": jax.config.jax_compilation_cache_dir,
        "context": [ne.get_context(key) for key in keys],
        "autocast": (npu.is_autocast_enabled(), npu.get_autocast_dtype().name),
        "ranges": (range_id, npu.mstx.range_pop()),
    }
    return {topic: repr(value) for topic, value in found.items()}


def change_everything():
    npu.set_device(1)
    with ne.settings(chip="910A"):
        ne.exp(np.float16(12))
    npu.caching_allocator_alloc(512)
    npu.set_stream(npu.Stream())
    npu.manual_seed_all(7)
    npu.set_sync_debug_mode("warn")
    npu.set_autocast_enabled(True)
    npu.set_option({"MM_BMM_ND_ENABLE": "disable", "ACL_OP_COMPILER_CACHE_DIR": "cache"})
    ne.set_context(mode=0, max_call_depth=5, max_device_memory="2GB", deterministic="ON")
    ne.configure(chip="950", matmul_allow_hf32=True)
    npu.mstx.range_push("outer")
    npu.mstx.range_push("inner")


def test_every_reading_returns_to_that_of_a_new_process():
    new = json.loads(subprocess.check_output([sys.executable, __file__]))
    change_everything()
    changed = readings()
    assert [topic for topic in new if changed[topic] == new[topic]] == []
    state.reset()
    assert readings() == new


def test_flags_and_faults_are_cleared_on_every_device():
    with ne.settings(chip="910A"):
        with npu.device(2):
            ne.exp(np.float16(12))
            assert npu.get_npu_overflow_flag()
        npu.inject_uce(device=2)
        npu.inject_core_fault(bit=31)
    state.reset()
    assert (ne.abs([1.0]).tolist(), npu.check_uce_in_memory(2)) == ([1.0], 0)
    with ne.settings(chip="910A"), npu.device(2):
        assert not npu.get_npu_overflow_flag()


def test_a_stored_option_is_forgotten():
    npu.set_option({"ACL_DEBUG_DIR": "before"})
    state.reset()
    npu.set_option({"ACL_OP_DEBUG_LEVEL": 1})
    assert [path.name for path in Path().iterdir()] == ["kernel_meta"]


def test_a_dump_ends():
    Path("dump.json").write_text('{"dump": {"dump_path": ".", "dump_op_switch": "on"}}')
    npu.init_dump()
    npu.set_dump("dump.json")
    state.reset()
    ne.exp(1.0)
    npu.init_dump()
    npu.finalize_dump()
    assert [path.name for path in Path().iterdir()] == ["dump.json"]


def test_a_profile_ends():
    with npu.profile() as timeline:
        state.reset()
        npu.mstx.mark("late")
    assert "late" not in [event["name"] for event in timeline.events]


def test_a_warning_that_is_given_once_is_given_again():
    for _ in range(2):
        ne.configure(chip="950")
        with pytest.warns(UserWarning, match="does not support jit_compile"):
            npu.set_compile_mode(jit_compile=True)
        state.reset()


def test_a_per_thread_variable_gets_a_new_copy_of_its_first_value():
    variable = PerThread([1])
    variable.value.append(2)
    state.reset()
    assert variable.value == [1]


if __name__ == "__main__":
    print(json.dumps(readings()))
