import concurrent.futures
import subprocess
import sys
import threading

import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu


@pytest.mark.parametrize(
    ("soc", "code", "cores", "memory", "l2"),
    [
        ("Ascend910ProA", 101, (32, 0, 32), 32768, 32),
        ("Ascend310P3", 202, (8, 7, 7), 44280, 16),
        ("Ascend910B2C", 222, (24, 48, 48), 62420, 192),
        ("Ascend910B4", 224, (20, 40, 40), 29.5 * 1024, 96),
        ("Ascend910_9382", 253, (24, 48, 48), 62740, 192),
        ("Ascend950DT_9582", 260, (32, 64, 64), 96 * 1024, 128),
    ],
)
def test_each_socs_properties(soc, code, cores, memory, l2):
    with ne.settings(chip=soc):
        found = npu.get_device_properties("npu:1")
        assert (npu.utils.get_soc_version(), npu.is_bf16_supported()) == (code, code >= 220)
    assert (found.cube_core_num, found.vector_core_num, found.multi_processor_count) == cores
    assert (found.name, found.total_memory, found.L2_cache_size, found.major) == (
        soc,
        memory * 2**20,
        l2 * 2**20,
        None,
    )


@pytest.mark.parametrize(
    ("text", "count"),
    [("2,5", 2), ("1, 2,3", 1), ("1,3,8", 2), ("", 0), ("3,1", 0), ("1,1", 0), ("0,,1", 1)],
)
def test_visible_devices(text, count, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", text)
    assert (npu.device_count(), npu.is_available()) == (count, count > 0)


def test_the_count_is_fixed_by_initialisation(monkeypatch):
    monkeypatch.setenv("NPU_EMU_DEVICE_COUNT", "2")
    npu.init()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0")
    assert npu.device_count() == 2


def test_a_forked_child_cannot_use_the_devices():
    program = "import os, npu_emu as ne; ne.npu.init(); os.wait() if os.fork() else ne.npu.init()"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "Cannot re-initialize NPU in forked subprocess" in result.stderr


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: npu.set_device(8), RuntimeError, "Invalid device ID"),
        (lambda: npu.set_device("cuda:0"), ValueError, "npu device"),
        (lambda: npu.get_device_name(8), AssertionError, "Invalid device id"),
        (lambda: npu.can_device_access_peer(0, -1), AssertionError, "Invalid device id"),
        (lambda: npu.set_sync_debug_mode("loud"), RuntimeError, "debug_mode"),
        (lambda: npu.Stream().priority, RuntimeError, "ERR00007"),
        (
            lambda: npu.Event(True).elapsed_time(npu.Event(True)),
            RuntimeError,
            "Both events must be recorded",
        ),
        (lambda: npu.set_rng_state(np.zeros(9, np.uint8)), RuntimeError, "RNG state is wrong size"),
        (
            lambda: npu.set_rng_state(np.uint8([0] * 8 + [2] + [0] * 7)),
            RuntimeError,
            "multiple of 4",
        ),
    ],
)
def test_bad_input(call, error, message):
    npu.set_device(1)
    with pytest.raises(error, match=message):
        call()
    npu.set_device(-1)
    assert npu.current_device() == 1


@pytest.mark.parametrize(("variable", "count"), [("8", 8), ("32", 32)])
def test_streams_are_used_in_turn(variable, count, monkeypatch):
    monkeypatch.setenv("STREAMS_PER_DEVICE", variable)
    normal, high = ({npu.Stream(priority=priority) for _ in range(40)} for priority in (0, -5))
    assert (len(normal), len(high), len(normal | high)) == (count, count, 2 * count)
    assert not isinstance(npu.SyncLaunchStream(), npu.Stream)


def test_a_stream_scope_switches_device_and_restores_it():
    with npu.stream(side := npu.Stream(2)):
        assert (npu.current_device(), npu.current_stream()) == (2, side)
    assert (npu.current_device(), npu.current_stream(2)) == (0, npu.default_stream(2))


def test_a_sync_launch_stream_returns_finished_results():
    x = ne.tensor(np.ones((300, 300), np.float32))
    with npu.stream(npu.SyncLaunchStream()):
        assert all((x @ x).array.is_ready() for _ in range(3))


def test_random_state_repeats_per_device():
    def draw(device):
        return ne.empty(5, device=device).normal_().tolist()

    npu.manual_seed_all(3)
    first, saved = draw(0), npu.get_rng_state_all()
    second = draw(0)
    assert first != second
    assert draw(1) == first
    npu.set_rng_state_all(saved)
    assert (draw(0), draw(1)) == (second, first)
    npu.set_rng_state(saved[0][:8])
    assert draw(0) == first


def test_a_stored_random_state_gives_philoxs_numbers():
    npu.set_rng_state(np.uint8([7, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0]))
    words = np.random.Philox(key=7).random_raw(7)[4:]
    assert ne.empty(3).uniform_().tolist() == [(int(word) >> 40) / 2**24 for word in words]
    sample = np.asarray(ne.empty(50_000).normal_(2, 3))
    assert (sample.mean(), sample.std()) == pytest.approx((2, 3), abs=0.05)


def test_eight_threads_with_their_own_settings_share_one_allocator():
    barrier = threading.Barrier(8, timeout=60)
    cases = [
        ({}, np.inf),
        ({"chip": "910A"}, 65504),
        ({"overflow": "saturation"}, 65504),
        ({"chip": "950"}, np.inf),
    ] * 2

    def work(index):
        with ne.settings(**cases[index][0]), npu.amp.autocast(enabled=index < 4):
            barrier.wait()
            x = ne.tensor([300.0], "float16")
            return {(x * x).item() for _ in range(100)}, npu.is_autocast_enabled()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    assert results == [({expected}, index < 4) for index, (_, expected) in enumerate(cases)]
    stats = npu.memory_stats()
    assert (
        stats["allocation.all.allocated"],
        stats["allocation.all.freed"],
        npu.memory_allocated(),
    ) == (808, 808, 0)
