"""The configuration under which kernels are traced, and the reading of what tracing gives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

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


def opened(body: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr of an open or closed one, and the values of its constants."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def scan_layout(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are shared by all steps, and how many are carried."""
    body, _ = opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried
