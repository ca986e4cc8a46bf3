"""Keeping a fork safe from JAX's threads, which the child lacks. It uses JAX's private names."""

import ctypes

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir


def settle() -> list[object]:
    """Wait for JAX's work, and return the objects that own its threads, if it has started any."""
    if not xla_bridge.backends_are_initialized():
        return []
    jax.effects_barrier()
    return [*xla_bridge.backends().values(), mlir.global_thread_pool]


def abandon(owners: list[object]) -> None:
    """In a forked child, never free `owners`. At exit they would join missing threads and crash."""
    for owner in owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
