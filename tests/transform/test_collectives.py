"""`psum` and its kin follow `collective_order` if it is set. Here `vmap` makes the ranks."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npu_emu as ne
from tests.oracles import collectives as twin
from tests.oracles import differs, normal, same_bits

X, DY = (normal(4, 8, 5, dtype=np.float16, seed=seed) for seed in range(2))
RING = {"collective_order": "ring"}


def psum(x):
    return lax.psum(x, "i")


def psum_scatter(x):
    return lax.psum_scatter(x, "i", tiled=True)


def inside(function, out_axes=0, **settings):
    return ne.emulate(jax.vmap(function, 0, out_axes, "i"), **settings)


def outside(function, out_axes=0, **settings):
    return jax.vmap(ne.emulate(function, **settings), 0, out_axes, "i")


either_nesting = pytest.mark.parametrize("mapped", [inside, outside])


@either_nesting
@pytest.mark.parametrize("order", twin.ORDERS)
def test_sums_follow_the_order(mapped, order):
    total, shares = mapped(
        lambda x: (psum(x[1:]), psum_scatter(x)), (None, 0), collective_order=order
    )(X)
    same_bits(total, twin.all_reduce(X[:, 1:], order))
    same_bits(shares, np.stack(twin.reduce_scatter(X, order)))


@either_nesting
def test_by_default_a_sum_is_in_float32(mapped):
    wide = X.astype(np.float32)
    expected = ((wide[0] + wide[1]) + (wide[2] + wide[3])).astype(np.float16)
    assert differs(expected, twin.all_reduce(X, "ring"))
    same_bits(mapped(psum, None, chip="A3")(X), expected)


def test_plain_jax_is_left_alone():
    before = jax.make_jaxpr(jax.vmap(psum, axis_name="i"))(X)
    inside(psum, **RING)(X)
    with ne.settings(**RING):
        assert str(jax.make_jaxpr(jax.vmap(psum, axis_name="i"))(X)) == str(before)


@either_nesting
def test_a_block_sets_the_order_of_a_mean(mapped):
    def mean(x):
        with ne.settings(**RING):
            return jax.jit(lambda x: lax.pmean(x, "i"))(x)

    same_bits(mapped(mean, None)(X[:3]), twin.all_reduce(X[:3], "ring") / np.float16(3))


@either_nesting
def test_a_scatter_along_another_axis_that_is_not_tiled(mapped):
    x = normal(3, 20, 3, dtype=np.float16)
    shares = mapped(lambda x: lax.psum_scatter(x, "i", scatter_dimension=1), **RING)(x)
    same_bits(shares, np.concatenate(twin.reduce_scatter(x.swapaxes(1, 2), "ring")))


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (psum, np.stack([twin.all_reduce(DY, "ring")] * 4)),
        (lambda x: lax.all_gather(x, "i", tiled=True), np.stack(twin.reduce_scatter(DY, "ring"))),
    ],
)
def test_the_backward_pass_follows_it(collective, expected):
    def gradient(function):
        return lambda dy: jax.vjp(function, jnp.zeros_like(expected[0]))[1](dy)[0]

    same_bits(inside(gradient(collective), **RING)(DY), expected)
    same_bits(jax.vmap(gradient(ne.emulate(collective, **RING)), axis_name="i")(DY), expected)


@either_nesting
def test_a_gradient_of_all_ranks_together(mapped):
    pullback = jax.vjp(mapped(psum, None, **RING), X)[1]
    same_bits(pullback(DY[0])[0], np.stack([DY[0]] * 4))


def test_two_axes_and_another_batch():
    x = normal(2, 3, 30, dtype=np.float16)

    def sums(x):
        return lax.psum(x, "i"), lax.psum(x, ("j", "i")), lax.psum(x, ("i", "j"))

    both = jax.vmap(jax.vmap(sums, 0, None, "i"), 0, (0, None, None), "j")
    rows, *totals = ne.emulate(both, **RING)(x)
    same_bits(rows, np.stack([twin.all_reduce(row, "ring") for row in x]))
    for total, ranks in zip(totals, (x, x.swapaxes(0, 1)), strict=True):
        same_bits(total, twin.all_reduce(ranks.reshape(6, 30), "ring"))


@pytest.mark.parametrize("mode", ["force_fp16", "allow_mix_precision"])
def test_no_precision_mode_applies(mode):
    x = normal(3, 16)
    same_bits(inside(psum, None, precision_mode=mode, **RING)(x), twin.all_reduce(x, "ring"))


def test_fusion_stops_at_a_collective():
    fused = inside(lambda x: psum(x * x + x) * 2, None, fuse=True, collective_order="mesh")
    wide = X.astype(np.float32)
    parts = (wide * wide + wide).astype(np.float16)
    same_bits(fused(X), twin.all_reduce(parts, "mesh") * np.float16(2))


@either_nesting
def test_one_row_names_an_overflow(mapped):
    with ne.record() as report:
        total = mapped(psum, None, chip="910A", **RING)(np.float16([[-4e4], [4e4], [4e4]]))
    assert total == 65504 - 40000
    assert [(row.operator, row.verdict) for row in report.ops] == [("HcclAllReduce", "overflow")]
    assert "test_collectives.py" in report.ops[0].source


def test_integers_and_a_single_rank():
    assert inside(psum, None, **RING)(np.arange(4)) == 6
    same_bits(inside(psum, None, **RING)(X[:1]), X[0])


@pytest.mark.slow
def test_pmap_and_shard_map(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "6")
    monkeypatch.setenv("PYTHONPATH", str(Path(ne.__file__).parent.parent))
    command = [sys.executable, "-m", "tests.transform.ordered_shards"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert finished.returncode == 0, finished.stderr
