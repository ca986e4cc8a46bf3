"""The host's memory beside a large `ne.Tensor`, and results that will not fit the device."""

import contextlib
import random
import tracemalloc

import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu
from npu_emu.npu.runtime import RUNTIME
from tests.oracles import draws

MIB = 1 << 20
# A square of this side takes terabytes, so a host that tried to hold one would refuse at once.
SIDE = 1 << 21


def column(dtype):
    return ne.empty((SIDE, 1), dtype)


SQUARES = {  # Each result has SIDE**2 elements of four bytes.
    "transfer": lambda: ne.tensor(np.broadcast_to(np.float32(1), (SIDE, SIDE))),
    "integer add": lambda: column("int32") + column("int32").T,
    "add": lambda: column("float32") + column("float32").T,
    "matmul": lambda: column("float32") @ column("float32").T,
    "index": lambda: column("float32")[:, np.zeros(SIDE, int)],
}


@pytest.mark.parametrize("make", SQUARES.values(), ids=SQUARES)
def test_a_result_that_will_not_fit_raises_before_it_is_made(make):
    with pytest.raises(npu.OutOfMemoryError, match=r"Tried to allocate 16384\.00 GiB"):
        make()
    assert (npu.memory_stats()["num_ooms"], npu.memory_stats()["num_alloc_retries"]) == (1, 1)


@contextlib.contextmanager
def host_peak_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", [lambda x: x + 1, lambda x: -x, lambda x: x.long()])
def test_a_second_tensor_that_will_not_fit_takes_no_host_memory(make):
    x = ne.empty(40 * MIB, "int8")
    npu.set_per_process_memory_fraction(0.001)
    with host_peak_under(MIB), pytest.raises(npu.OutOfMemoryError):
        make(x)


@pytest.mark.parametrize(
    "options",
    ["", "expandable_segments:True", "max_split_size_mb:32,garbage_collection_threshold:0.5"],
)
def test_checking_for_room_changes_no_outcome_and_no_statistic(options, monkeypatch):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", options)

    def history(index, checks):
        choice, live, seen = random.Random(0), [], []
        npu.set_per_process_memory_fraction(0.004, index)
        for _ in range(400):
            size = int(2 ** choice.uniform(19, 27))
            try:
                if checks:
                    RUNTIME.device(index).check_room(size)
            except npu.OutOfMemoryError:
                seen.append(None)
            else:
                # After a check has passed, only a small request may still fail.
                with contextlib.suppress(*[npu.OutOfMemoryError] * (not checks or size <= MIB)):
                    live.append(ne.empty(size, "uint8", index))
            if live and choice.random() < 0.7:
                del live[choice.randrange(len(live))]
        return npu.memory_stats(index), len(seen)

    (plain, _), (checked, refusals) = history(0, False), history(1, True)
    assert checked == plain
    assert min(refusals, plain["num_device_free"]) > 10


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (40_001,), (3, 7001), (2, 3, 16_385)])
def test_draws_are_those_of_one_unbroken_stream(shape):
    x = ne.empty(shape)
    npu.manual_seed(5)
    expected = 1 + 2 * draws.normal(5, 0, x.size)
    np.testing.assert_array_equal(x.normal_(1, 2).numpy().ravel(), expected.astype(np.float32))
    offset = -(-2 * x.size // 4) * 4
    assert npu.get_rng_state().view("<u8").tolist() == [5, offset]
    np.testing.assert_array_equal(x.uniform_().numpy().ravel(), draws.uniform(5, offset, x.size))


def test_draws_and_copies_need_little_beside_the_tensor():
    x, integers = ne.empty((1024, 1024)), np.zeros(MIB, np.int64)
    x[:1].normal_()
    for work in (x.normal_, x.uniform_, x.T[1].zero_, lambda: ne.tensor(integers, "int32")):
        with host_peak_under(6 * MIB):
            work()


def test_a_write_through_a_view_that_numpy_must_copy():
    x = ne.tensor(np.asfortranarray(np.zeros((2, 3), np.float32)))
    x.T.reshape(6).copy_(np.arange(6))
    assert x.tolist() == [[0, 2, 4], [1, 3, 5]]
