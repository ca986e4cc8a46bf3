"""The operator that reduces one slice of a collective."""

import functools
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16

import npu_emu as ne
from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.collectives import reduce_parts
from tests.oracles import collectives as twin
from tests.oracles import differs, every, normal, same_bits


def reduced(parts, owner=0, collective="HcclAllReduce", reduction="sum"):
    return dispatch(reduce_parts, *parts, collective=collective, reduction=reduction, owner=owner)


def shares(arrays, collective="HcclAllReduce"):
    """Every rank's result, joined. Each array has one row for each rank."""
    parts = np.swapaxes(arrays, 0, 1)
    return np.stack([reduced(own, owner, collective) for owner, own in enumerate(parts)])


def of_ranks(ranks, dtype=np.float16, scale=1.0):
    return normal(ranks, ranks, 64, dtype=dtype, scale=scale)


@pytest.mark.parametrize("order", twin.ORDERS)
@pytest.mark.parametrize(
    ("ranks", "dtype"),
    [
        *((2, np.float16), (3, bfloat16), (4, np.float16)),
        *(pytest.param(n, bfloat16, marks=pytest.mark.slow) for n in (2, 4, 6, 8)),
        *(pytest.param(n, np.float16, marks=pytest.mark.slow) for n in (3, 5, 7)),
        pytest.param(11, np.float32, marks=pytest.mark.slow),
    ],
)
def test_each_order_gives_the_twins_bits(order, ranks, dtype):
    arrays = of_ranks(ranks, dtype)
    with ne.settings(collective_order=order):
        same_bits(shares(arrays), twin.all_reduce(arrays, order))
        scattered = shares(arrays, "HcclReduceScatter")
    same_bits(scattered, np.concatenate(twin.reduce_scatter(arrays, order)))


@pytest.mark.parametrize(("order", "depends"), [("ring", True), ("strict", False)])
def test_only_the_ring_depends_on_a_values_place(order, depends):
    repeated = np.tile(normal(4, 1, 64, dtype=np.float16), (1, 4, 1))
    with ne.settings(collective_order=order):
        first, *others = shares(repeated)
    assert [differs(first, other) for other in others] == [depends] * 3


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])
def test_both_executors_round_every_value_correctly(dtype, overflow):
    values = every(dtype)
    others = [np.roll(values, 1), np.random.default_rng(0).permutation(values), values]
    parts = [np.tile(values, 3), np.concatenate(others)]
    for executor in ("host", "xla"):
        with ne.settings(overflow=overflow), executors.only(executor):
            same_bits(reduced(parts), twin.all_reduce(parts, "mesh", overflow == "saturation"))


def test_each_addition_saturates_and_raises_the_flag():
    ne.configure(chip="910A", collective_order="mesh")
    assert reduced(np.float16([[1], [2], [3]])) == 6
    assert not ne.npu.get_npu_overflow_flag()
    with ne.record() as report:
        assert reduced(np.float16([[4e4], [4e4], [-4e4]])) == 65504 - 40000
    assert ne.npu.get_npu_overflow_flag()
    assert [(row.operator, row.verdict) for row in report.ops] == [("HcclAllReduce", "overflow")]


def test_no_precision_mode_or_autocast_applies():
    arrays = of_ranks(3, np.float32)
    with ne.settings(precision_mode="force_fp16"), ne.npu.amp.autocast():
        same_bits(shares(arrays), twin.all_reduce(arrays, "mesh"))


@pytest.mark.parametrize(
    ("reduction", "function"), [("prod", np.multiply), ("min", np.minimum), ("max", np.maximum)]
)
def test_the_other_reductions(reduction, function):
    parts = normal(3, 64, dtype=np.float16)
    same_bits(reduced(parts, 2, "HcclReduce", reduction), functools.reduce(function, parts))


def test_a_lone_rank_changes_nothing_and_unequal_parts_are_refused():
    with ne.settings(chip="910A"):
        assert reduced(np.float16([[np.inf]])) == np.inf
    with pytest.raises(ValueError, match="one dtype and shape"):
        reduced([np.float16([1]), np.float32([1])])


def test_a_row_has_the_error_against_float64_and_passes_despite_cancellation(tmp_path):
    parts = normal(8, 4096, dtype=bfloat16)
    with ne.settings(collective_order="rhd"), ne.record() as report:
        total = np.asarray(reduced(parts), np.float64)
    (row,), exact = report.ops, parts.astype(np.float64).sum(0)
    assert row.passed
    assert row.error == pytest.approx(np.linalg.norm(total - exact) / np.linalg.norm(exact))
    report.save(tmp_path / "report.json")
    (saved,) = ne.Report.load(tmp_path / "report.json").ops
    assert saved.lowering == row.lowering
    assert "rhd order" in str(saved.lowering)


def test_a_band_holds_every_order_and_no_missing_rank():
    arrays = of_ranks(4)
    band = ne.rounding_band(lambda parts: reduced(list(parts)), arrays)
    assert all(twin.all_reduce(arrays, order) in band for order in twin.ORDERS)
    assert twin.all_reduce(arrays[:3], "mesh") not in band
    cancelling = ne.rounding_band(lambda parts: reduced(list(parts)), np.float16([2048, 1, -2048]))
    assert np.float16(1) in cancelling


def test_memory_is_that_of_the_result():
    parts = [np.ones(1 << 21, np.float16)] * 4
    with executors.for_numpy():
        reduced(parts)
        tracemalloc.start()
        reduced(parts)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 3 * parts[0].nbytes
