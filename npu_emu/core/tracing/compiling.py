"""The configuration that kernels are traced in, and `jax.jit` with bounded caches."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.stages import Wrapped

MOST_COMPILED = 512  # Each executable keeps megabytes and memory mappings.
_MOST_TRACES = 256


@contextlib.contextmanager
def kernel_config() -> Iterator[None]:
    """Set the JAX options that emulated operators assume, such as x64, over the caller's."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@functools.lru_cache(MOST_COMPILED)
def compiled(function: Callable[..., object], signature: Hashable = None) -> Any:
    """`jax.jit(function)`, cached per `signature`, so that eviction frees the compiled code."""
    return jax.jit(functools.wraps(function)(lambda *operands: function(*operands)))


def on_cpu(function: Callable[..., object], operands: Sequence[object]) -> Any:
    """Call a jitted function on the CPU under `kernel_config`, and return NumPy arrays."""
    with kernel_config(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, function(*operands))


class Jitted:
    """`jax.jit(function, static_argnums=0)`, except that it keeps only its latest traces.

    JAX keeps every trace of a function for as long as the function lives.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        @functools.lru_cache(_MOST_TRACES)
        def for_one_signature(static: Hashable, shapes: Hashable) -> Wrapped:
            def bound(*operands: object) -> object:
                return function(static, *operands)

            bound.__name__ = function.__name__
            return jax.jit(bound)

        self._for_one_signature = for_one_signature

    def __call__(self, static: Hashable, *operands: object) -> Any:
        return self._for(static, operands)(*operands)

    def trace(self, static: Hashable, *operands: object) -> Any:
        """The closed jaxpr of the function, for this static argument and these operands' types."""
        return self._for(static, operands).trace(*operands).jaxpr

    def _for(self, static: Hashable, operands: Sequence[Any]) -> Wrapped:
        return self._for_one_signature(static, tuple(map(np.shape, operands)))
