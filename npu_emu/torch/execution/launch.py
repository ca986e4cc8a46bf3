"""Calling `ne`'s operators on tensors. They run on the host executor, so no shape compiles."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.torch.execution import cpu_fallback, fusion, memory_check, sites
from npu_emu.torch.tensors.arrays import as_array, as_tensor

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Function
    leading: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...]

    def __call__(self, *operands: Any) -> Any:
        return self.function(*self.leading, *operands, **dict(self.attributes))


# So that `numbers.split` finds the floats among the attributes.
jax.tree_util.register_pytree_node(
    _Bound,
    lambda f: ([x for _, x in f.attributes], (f.function, f.leading, *dict(f.attributes))),
    lambda rest, values: _Bound(rest[0], rest[1], tuple(zip(rest[2:], values, strict=True))),
)


def bound(function: Function, /, *leading: Any, **attributes: Any) -> Function:
    """`functools.partial`, but equal to its like, so that it can be a key to compiled code."""
    frozen = ((name, tuple(x) if isinstance(x, list) else x) for name, x in attributes.items())
    return _Bound(function, leading, tuple(frozen))


def dispatched(body: Function, /, **attributes: Any) -> Function:
    """An operator, or a body of them, as a function of arrays."""
    return bound(dispatch, body, **attributes)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, for a kernel that may be given the result of a fused one."""
    if not x.is_contiguous():
        fusion.flush()
    return x.contiguous()


def launch(function: Function, *operands: Any) -> Any:
    """Run a function of arrays on tensors, numbers and Nones, at the current site."""
    fusion.flush()
    cpu_fallback.note_work()
    with sites.under_settings(), executors.for_numpy(), executors.checking_results(_check):
        results = jax.tree.map(np.asarray, function(*map(as_array, operands)))
    return jax.tree.map(as_tensor, results)


def _check(shape: tuple[int, ...], dtype: Any) -> None:
    memory_check.check_room(math.prod(shape) * dtype.itemsize)


def launch_or_defer(function: Function, *operands: Any, fuses: bool = True) -> Any:
    """The same for a vector operator, which under `torch.compile` waits to be fused."""
    waits = fuses and sites.current().origin.compiled
    return (fusion.defer if waits else launch)(function, *operands)
