"""How the allocator's options for divisions, pages and splitting bear on each other."""

import pytest

from npu_emu import npu

MIB = 1 << 20


@pytest.fixture
def conf(monkeypatch):
    return lambda options: monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", options)


@pytest.mark.parametrize(
    ("divisions", "size", "allocated"),
    [
        ("[8:1,64:4]", 33 * MIB, 34 * MIB),  # In a gap. Its segment has too little left to split.
        ("[8:1,64:4]", 65 * MIB, 80 * MIB),
        ("[8:1,64:4]", 130 * MIB, 130 * MIB + 512),
        ("[8:1,64:4,>:2]", 130 * MIB, 192 * MIB),
        ("[8:1,64:4,>:2]", 65 * MIB, 80 * MIB),
        ("[8:2,64:4]", 9 * MIB, 12 * MIB),
        ("[8:2,64:4]", 4100, 6144),  # The first key reaches down to the smallest sizes.
        ("[65536:4]", 33 << 30, 40 << 30),  # The last slot starts at 32 GiB.
    ],
)
def test_a_key_sets_only_the_sizes_that_start_at_it(divisions, size, allocated, conf):
    conf(f"roundup_power2_divisions:{divisions}")
    npu.caching_allocator_alloc(size)
    assert npu.memory_allocated() == allocated


@pytest.mark.parametrize(("large", "page"), [(50, 50), (20, 64)])
def test_the_large_segment_sets_the_page_unless_it_is_the_default(large, page, conf):
    conf(f"expandable_segments:True,segment_size_mb:64,large_segment_size_mb:{large}")
    with pytest.warns(UserWarning, match="overrides segment_size_mb"):
        npu.caching_allocator_alloc(30 * MIB)
    assert npu.memory_reserved() == page * MIB


@pytest.mark.parametrize("key", ["max_split_size_mb", "max_non_split_rounding_mb"])
@pytest.mark.parametrize("options", ["{}:19", "{}:49,{}:50", "{1}:50,{0}:49"])
def test_the_large_segment_is_a_floor(key, options, conf):
    conf(options.format(key, "large_segment_size_mb"))
    with pytest.raises(ValueError, match=f"{key} must be at least"):
        npu.init()


@pytest.mark.parametrize(("options", "limit"), [("", 20), (",large_segment_size_mb:12", 12)])
def test_the_floor_itself_is_legal(options, limit, conf):
    conf(f"max_split_size_mb:{limit}{options}")
    npu.init()
    assert npu.memory_stats()["max_split_size"] == limit * MIB


def test_the_slack_defaults_to_the_large_segment(conf):
    conf("large_segment_size_mb:50,max_split_size_mb:50")
    npu.caching_allocator_delete(cached := npu.caching_allocator_alloc(100 * MIB - 32))
    assert npu.caching_allocator_alloc(60 * MIB) == cached


def test_the_fraction_can_be_read(conf):
    conf("per_process_memory_fraction:0.5")
    npu.set_per_process_memory_fraction(0.25, 1)
    assert [npu.get_per_process_memory_fraction(i) for i in (0, 1)] == [0.5, 0.25]
