"""Streams' ids, external streams, and the classes that make a stream or a device current."""

import pytest

import npu_emu as ne
from npu_emu import npu


def test_an_id_finds_its_stream_again():
    streams = npu.default_stream(1), npu.Stream(1), npu.Stream(1), npu.Stream(1, priority=-1)
    assert [(s.stream_id, s.device_index) for s in streams] == [(0, 1), (96, 1), (97, 1), (128, 1)]
    for s in (*streams, npu.ExternalStream(64, 1)):
        assert npu.Stream(stream_id=s.stream_id, device_index=1, device_type=s.device_type) == s
    with pytest.raises(RuntimeError, match="no stream with the id 5"):
        npu.Stream(stream_id=5)


def test_an_external_stream_has_its_own_memory_and_cannot_be_asked():
    outside = npu.ExternalStream(0x1000)
    assert outside == npu.ExternalStream(0x1000) != npu.ExternalStream(0x2000)
    with npu.stream(outside):
        assert npu.current_stream().npu_stream == 0x1000
        npu.caching_allocator_alloc(4)
    assert [segment["stream"] for segment in npu.memory_snapshot()] == [0x1000]
    for method in (outside.query, outside.synchronize):
        with pytest.raises(RuntimeError, match="an external stream"):
            method()


def test_a_stream_is_a_context_manager():
    with npu.Stream(2) as side, side:
        assert (npu.current_device(), npu.current_stream()) == (2, side)
    assert (npu.current_device(), npu.current_stream(2)) == (0, npu.default_stream(2))


def test_device_is_a_class_whose_blocks_can_be_entered_again():
    block = npu.device("npu:3")
    for _ in range(2):
        with block, block:
            assert npu.current_device() == block.idx == block.prev_idx == 3
        assert npu.current_device() == 0
    assert block(npu.current_device)() == 3
    assert npu.Stream(block).device_index == 3
    assert isinstance(npu.device_of(ne.tensor([1.0], device=2)), npu.device)
    assert npu.device_of([1.0]).idx == -1


def test_a_storage_moves_between_devices():
    storage = ne.tensor([1.0, 2.0], device=1).storage()
    assert storage.npu(1) is storage
    assert (storage.npu().device, storage.npu().tolist()) == ("npu:0", [1, 2])
