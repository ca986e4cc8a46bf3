"""JAX's threads, which a forked child lacks. JAX has no public way to ask about them."""

import ctypes

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir


def settle() -> list[object]:
    """Wait for JAX's work, and return the objects that own its threads. It may have none yet."""
    if not xla_bridge.backends_are_initialized():
        return []
    jax.effects_barrier()
    return [*xla_bridge.backends().values(), mlir.global_thread_pool]


def abandon(owners: list[object]) -> None:
    """In a child, never free those objects. At exit they would join their threads, and crash."""
    for owner in owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
