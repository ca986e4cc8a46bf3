"""The configuration under which kernels are traced."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def kernel_config() -> Iterator[None]:
    """The JAX configuration that kernels are written for, whatever the caller's is."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield
