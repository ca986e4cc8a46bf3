"""Run by test_sharding.py: saves what a training step gives on several devices or processes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType

import npu_emu as ne

X, W = (np.random.default_rng(n).standard_normal((n, 20), np.float32) for n in (16, 20))


def loss(w, x):
    return jnp.exp(x @ w).sum()


def step(w, x):
    return jax.value_and_grad(ne.emulate(loss, chip="910A"))(w, x)


def sharded_step(kind, axis):
    """With the batch split, or with K."""
    mesh = jax.make_mesh((jax.device_count(),), ("d",), (kind,))
    spec = jax.P("d") if axis == 0 else jax.P(None, "d")
    x = jax.make_array_from_callback(X.shape, jax.NamedSharding(mesh, spec), X.__getitem__)
    with jax.set_mesh(mesh):
        return jax.jit(step)(W, x)


def product_stays_sharded():
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
    return not jax.jit(ne.emulate(jnp.matmul))(x, W).is_fully_replicated


def mapped_steps():
    """Each shard's loss and gradient, summed across the shards."""
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    def total(w, x):
        return jax.lax.psum(loss(w, x), "d")

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    def saturating(x):
        return jax.lax.psum(x, "d")

    return {
        "outside": jax.value_and_grad(ne.emulate(total, chip="910A"))(W, X),
        "inside": ne.emulate(jax.value_and_grad(total), chip="910A")(W, X),
        "psum": [ne.emulate(saturating, chip="910A")(np.float16([4e4, 4e4]))],
    }


if __name__ == "__main__":
    path, *cluster = sys.argv[1:]
    if cluster:
        jax.distributed.initialize(
            cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0]
        )
        results = {"batch": sharded_step(AxisType.Auto, 0)}
    else:
        assert product_stays_sharded()
        results = mapped_steps() | {
            "batch": sharded_step(AxisType.Auto, 0),
            "k": sharded_step(AxisType.Auto, 1),
            "explicit": sharded_step(AxisType.Explicit, 0),
        }
    results = multihost_utils.process_allgather(results, tiled=True)
    np.savez(path, **{f"{name}{i}": x for name in results for i, x in enumerate(results[name])})
