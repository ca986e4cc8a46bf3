"""Run by test_collectives.py on six devices: checks that sums across them follow the order."""

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType

import npu_emu as ne
from tests.oracles import collectives as twin
from tests.oracles import normal, same_bits

X = normal(6, 12, 5, dtype=np.float16)
GROUPS = [[4, 0, 2], [1, 5, 3]]


def check_pmap(order):
    def sums(x):
        return (
            lax.psum(x, "i"),
            lax.psum_scatter(x, "i", tiled=True),
            lax.psum(x, "i", axis_index_groups=GROUPS),
            lax.psum_scatter(x, "i", tiled=True, axis_index_groups=GROUPS),
            jax.vjp(lambda x: lax.psum(x, "i"), x)[1](x)[0],
        )

    results = jax.pmap(ne.emulate(sums, collective_order=order), "i")(X)
    total, shares, group_totals, group_shares, gradient = map(np.asarray, results)
    same_bits(total, np.stack([twin.all_reduce(X, order)] * 6))
    same_bits(gradient, total)
    same_bits(shares, np.stack(twin.reduce_scatter(X, order)))
    around = ne.emulate(jax.pmap(lambda x: lax.psum(x, "i"), "i"), collective_order=order)
    same_bits(around(X), total)
    same_bits(jax.vjp(around, X)[1](X)[0], total)
    for group in GROUPS:
        same_bits(group_totals[group], np.stack([twin.all_reduce(X[group], order)] * 3))
        same_bits(group_shares[group], np.stack(twin.reduce_scatter(X[group], order)))


def check_shard_map():
    mesh = jax.make_mesh((2, 3), ("a", "b"), (AxisType.Auto,) * 2)
    split, expected = jax.P(("a", "b")), twin.all_reduce(X, "ring")

    def emulated(function, in_specs, out_specs, **options):
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options
        )
        return ne.emulate(mapped, collective_order="ring")

    same_bits(emulated(lambda x: lax.psum(x[0], ("a", "b")), split, jax.P())(X), expected)
    scatter = emulated(lambda x: lax.psum_scatter(x[0], ("a", "b"), tiled=True), split, split)
    same_bits(scatter(X), np.concatenate(twin.reduce_scatter(X, "ring")))
    # The gradient of replicated weights is summed across the shards.
    biased = emulated(lambda w, x: (x[0] + w)[None], (jax.P(), split), split)
    same_bits(jax.vjp(biased, X[0], X)[1](X)[0], expected)
    # Three ranks within each shard, made by `vmap`.
    thirds = jax.vmap(lambda x: lax.psum(x, "i"), 0, None, "i")
    totals = emulated(lambda x: thirds(x.reshape(3, 20))[None], split, split, check_vma=False)(X)
    same_bits(totals, np.stack([twin.all_reduce(x.reshape(3, 20), "ring") for x in X]))


if __name__ == "__main__":
    check_pmap("ring")
    check_pmap("rhd")
    check_shard_map()
