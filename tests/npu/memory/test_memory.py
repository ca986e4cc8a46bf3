import contextlib
import ctypes
import gc
import itertools
import random
import resource
import subprocess

import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HELD = []
alloc, free = npu.caching_allocator_alloc, npu.caching_allocator_delete


@pytest.fixture
def conf(monkeypatch):
    return lambda text: monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", text)


@pytest.mark.parametrize(
    ("size", "padded", "pool", "unpadded"),
    [
        (4, (512, 2 * MIB), "small", (512, 2 * MIB)),
        (480, (512, 2 * MIB), "small", (512, 2 * MIB)),
        (512, (1024, 2 * MIB), "small", (512, 2 * MIB)),
        (MIB - 32, (MIB, 2 * MIB), "small", (MIB, 2 * MIB)),
        (MIB, (1_049_088, 20 * MIB), "large", (MIB, 2 * MIB)),
        (10 * MIB, (10_486_272, 12 * MIB), "large", (10 * MIB, 10 * MIB)),
        (33 * MIB, (35_651_584, 34 * MIB), "large", (35_651_584, 34 * MIB)),
        (160 * MIB, (167_772_672, 162 * MIB), "large", (160 * MIB, 160 * MIB)),
    ],
)
def test_the_worked_figures(size, padded, pool, unpadded):
    alloc(size)
    assert (npu.memory_allocated(), npu.memory_reserved()) == padded
    assert npu.memory_stats()[f"requested_bytes.{pool}_pool.current"] == size
    with ne.settings(chip="950"):
        alloc(size, 1)
    assert (npu.memory_allocated(1), npu.memory_reserved(1)) == unpadded


def test_best_fit_lowest_address_and_merging():
    blocks = [alloc(size * KIB - 32) for size in (4, 1, 2, 1, 2, 1)]
    for index in (4, 2, 0):
        free(blocks[index])
    assert alloc(2 * KIB - 32) == blocks[2]
    free(blocks[1])
    assert alloc(5 * KIB - 32) == blocks[0]


def test_streams_have_their_own_pools_and_delay_reuse():
    side, x = npu.Stream(), ne.empty(4)
    address = x.data_ptr()
    x.record_stream(side)
    del x
    assert npu.memory_snapshot()[0]["blocks"][0]["state"] == "active_pending_free"
    assert (npu.memory_allocated(), npu.memory_stats()["active_bytes.all.current"]) == (0, 512)
    assert alloc(4, stream=side) != address == alloc(4)
    assert npu.memory_reserved() == 4 * MIB


def check_against_snapshot(live, expandable):
    """Recount every gauge from the snapshot, and see that blocks tile their segments."""
    segments, stats = npu.memory_snapshot(), npu.memory_stats()
    for first, second in itertools.pairwise(segments):
        assert first["address"] + first["total_size"] <= second["address"]
    for segment in segments:
        blocks = segment["blocks"]
        edges = list(itertools.accumulate((b["size"] for b in blocks), initial=segment["address"]))
        assert edges == [
            *(b["address"] for b in blocks),
            segment["address"] + segment["total_size"],
        ]
        assert not any(
            a["state"] == b["state"] == "inactive" for a, b in itertools.pairwise(blocks)
        )

    in_use = {
        b["address"]: b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"
    }
    assert in_use.keys() == live.keys()
    assert all(in_use[address]["size"] >= x.size + 32 for address, x in live.items())
    for pool, kinds in (
        ("all", ("small", "large")),
        ("small_pool", ("small",)),
        ("large_pool", ("large",)),
    ):
        mine = [s for s in segments if s["segment_type"] in kinds]
        blocks = [(b, len(s["blocks"]) > 1) for s in mine for b in s["blocks"]]
        sizes = {
            ("segment", "reserved_bytes"): [s["total_size"] for s in mine],
            ("allocation", "allocated_bytes"): [
                b["size"] for b, _ in blocks if b["state"] == "active_allocated"
            ],
            ("active", "active_bytes"): [b["size"] for b, _ in blocks if b["state"] != "inactive"],
            ("active", "requested_bytes"): [
                b["requested_size"] for b, _ in blocks if b["state"] != "inactive"
            ],
            ("inactive_split", "inactive_split_bytes"): [
                b["size"]
                for b, split in blocks
                if b["state"] == "inactive" and split and not expandable
            ],
        }
        for names, found in sizes.items():
            for name, expected in zip(names, (len(found), sum(found)), strict=True):
                gauge = {
                    part: stats[f"{name}.{pool}.{part}"]
                    for part in ("current", "peak", "allocated", "freed")
                }
                assert (
                    gauge["current"]
                    == gauge["allocated"] - gauge["freed"]
                    == expected
                    <= gauge["peak"]
                )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options",
    [
        "",
        "expandable_segments:True",
        "max_split_size_mb:32,garbage_collection_threshold:0.5",
        "roundup_power2_divisions:4",
    ],
)
def test_random_histories_never_overlap_or_drift(options, seed, conf):
    conf(options)
    choice, live, streams = random.Random(seed), {}, [npu.default_stream(), npu.Stream()]
    npu.set_per_process_memory_fraction(0.006)
    for _ in range(700):
        action = choice.random()
        if action < 0.52:
            with contextlib.suppress(npu.OutOfMemoryError), npu.stream(choice.choice(streams)):
                x = ne.empty(int(2 ** choice.uniform(8, 27)), "uint8")
                live[x.data_ptr()], x = x, None
        elif action < 0.9 and live:
            del live[choice.choice(list(live))]
        elif action < 0.97 and live:
            live[choice.choice(list(live))].record_stream(choice.choice(streams))
        else:
            npu.empty_cache()
        check_against_snapshot(live, "expandable" in options)
    assert npu.memory_stats()["num_ooms"] > 0
    live.clear()
    npu.empty_cache()
    assert not any(value for key, value in npu.memory_stats().items() if key.endswith("current"))


def test_running_out_retries_and_then_says_why():
    free(alloc(40 * GIB))
    kept = alloc(50 * GIB)
    assert (npu.memory_stats()["num_alloc_retries"], npu.memory_stats()["num_ooms"]) == (1, 0)
    npu.set_per_process_memory_fraction(0.9)
    with pytest.raises(RuntimeError) as caught:
        alloc(5 * GIB)
    assert str(caught.value).startswith(
        "NPU out of memory. Tried to allocate 5.00 GiB (NPU 0; 60.96 GiB total capacity; "
        "50.00 GiB already allocated; 50.00 GiB current active; 10.96 GiB free; "
        "54.86 GiB allowed; 50.00 GiB reserved in total by PyTorch)"
    )
    assert (npu.memory_stats()["num_alloc_retries"], npu.memory_stats()["num_ooms"]) == (2, 1)
    with pytest.raises(npu.OutOfMemoryError, match="1EB"):
        alloc(1 << 60)
    free(kept)


def test_a_whole_device_takes_no_host_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tensors = [ne.empty(GIB // 4 - 8) for _ in range(60)]
    assert "nan" in repr(tensors[0])
    assert npu.memory_allocated() == 60 * GIB
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000


def test_a_tensor_in_a_cycle_is_freed_by_the_collector():
    cycle = [ne.empty(4)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert npu.memory_allocated() == 0


@pytest.mark.parametrize(
    ("options", "size", "allocated", "reserved"),
    [
        ("roundup_power2_divisions:4", 1100 * KIB, 1280 * KIB, 20 * MIB),
        ("roundup_power2_divisions:[256:1, 512:2, >:8]", 300 * MIB, 300 * MIB + 512, 302 * MIB),
        (
            " expandable_segments:True, pinned_mem_register:True ,",
            30 * MIB,
            30 * MIB + 512,
            40 * MIB,
        ),
        ("expandable_segments:True,segment_size_mb:64", 30 * MIB, 30 * MIB + 512, 64 * MIB),
        ("expandable_segments:True", 20 * MIB - 32, 20 * MIB, 20 * MIB),
        ("large_segment_size_mb:50", 2 * MIB, 2 * MIB + 512, 50 * MIB),
        ("page_size:1g", 2 * MIB, 2 * MIB + 512, GIB),
        ("max_split_size_mb:21", 30 * MIB, 32 * MIB, 32 * MIB),
    ],
)
def test_options_that_change_sizes(options, size, allocated, reserved, conf):
    conf(options)
    alloc(size)
    assert (npu.memory_allocated(), npu.memory_reserved()) == (allocated, reserved)


def test_oversize_blocks_are_kept_for_requests_near_their_size(conf):
    conf("max_split_size_mb:32")
    free(large := alloc(100 * MIB - 32))
    assert large not in (alloc(20 * MIB), alloc(80 * MIB - 32))
    assert alloc(81 * MIB) == large
    assert npu.memory_stats()["oversize_allocations.current"] == 2


def test_garbage_collection_frees_the_longest_idle_segments(conf):
    conf("garbage_collection_threshold:0.5,per_process_memory_fraction:0.1")
    older, newer = alloc(2 * GIB), alloc(2 * GIB)
    free(older)
    free(newer)
    alloc(4)
    assert [s["address"] for s in npu.memory_snapshot() if s["segment_type"] == "large"] == [newer]


def test_throwing_skips_the_retry(conf):
    conf("throw_on_npumalloc_oom:True")
    free(alloc(40 * GIB))
    with pytest.raises(npu.OutOfMemoryError):
        alloc(50 * GIB)
    assert (npu.memory_stats()["num_oom_rejections"], npu.memory_stats()["num_alloc_retries"]) == (
        1,
        0,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("colour:red", "Unrecognized key"),
        ("max_split_size_mb:19", "at least large_segment_size_mb"),
        ("roundup_power2_divisions:3", "power of two"),
        ("expandable_segments:yes", "True or False"),
        ("expandable_segments:True,max_split_size_mb:32", "cannot be set with"),
    ],
)
def test_a_bad_configuration_makes_no_devices(options, message, conf):
    conf(options)
    with pytest.raises(ValueError, match=message):
        npu.init()
    assert not npu.is_initialized()


def test_before_initialisation_there_is_nothing_to_report():
    npu.empty_cache()
    assert (npu.memory_stats(), npu.memory_allocated(), npu.memory_snapshot()) == ({}, 0, [])
    assert not npu.is_initialized()


def test_the_summary():
    alloc(900 * KIB)
    lines = npu.memory_summary().splitlines()
    assert {len(line) for line in lines} == {77}
    assert "| Allocated memory      |     900 KB |     900 KB |     900 KB |       0 B  |" in lines
    assert "|       from small pool |    2048 KB |    2048 KB |    2048 KB |       0 B  |" in lines
    assert len(lines) - len(npu.memory_summary(abbreviated=True).splitlines()) == 16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: free(12345),
            RuntimeError,
            r"invalid device pointer.*\n.*ERR00004 PTA invalid pointer",
        ),
        (lambda: alloc(4, stream=npu.SyncLaunchStream()), TypeError, "Invalid type"),
        (lambda: npu.set_per_process_memory_fraction(1), TypeError, "Invalid type"),
        (lambda: npu.set_per_process_memory_fraction(1.5), ValueError, "Invalid fraction value"),
        (lambda: free(HELD[0].data_ptr()), RuntimeError, "invalid device pointer"),
        (lambda: npu.memory_stats(99), RuntimeError, "Invalid device argument"),
        (lambda: npu.mem_get_info(99), AssertionError, "Invalid device id"),
    ],
)
def test_bad_input_leaves_the_state_whole(call, error, message):
    HELD[:] = [ne.empty(4)]
    before = npu.memory_stats()
    with pytest.raises(error, match=message):
        call()
    assert npu.memory_stats() == before


LIBRARY = """
#include <stdlib.h>
long live_bytes, last_device;
void *take(size_t size, int device, void *stream) {
    if (size > 1000) return NULL;
    live_bytes += size; last_device = device;
    return malloc(size);
}
void give(void *pointer, size_t size, int device, void *stream) {
    live_bytes -= size;
    free(pointer);
}
"""


def test_a_pluggable_allocator(tmp_path):
    library = str(tmp_path / "allocator.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=LIBRARY, text=True, check=True
    )
    live_bytes, last_device = (
        ctypes.c_long.in_dll(ctypes.CDLL(library), name) for name in ("live_bytes", "last_device")
    )
    with pytest.raises(AttributeError, match="nothing"):
        npu.NPUPluggableAllocator(library, "nothing", "give")

    npu.manual_seed(1)
    npu.change_current_allocator(allocator := npu.NPUPluggableAllocator(library, "take", "give"))
    y = ne.tensor(np.ones(10, np.float32), device=2) + 1
    assert (npu.get_allocator_backend(), live_bytes.value, last_device.value, y.tolist()) == (
        "pluggable",
        40,
        2,
        [2] * 10,
    )
    del y
    assert live_bytes.value == 0
    with pytest.raises(npu.OutOfMemoryError):
        ne.empty(1000)
    with pytest.warns(UserWarning, match="no statistics"):
        assert npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="already initialized"):
        npu.change_current_allocator(allocator)
