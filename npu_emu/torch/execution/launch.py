"""Calling `ne`'s operators on tensors. They run in NumPy, so a new shape costs no compilation."""

import dataclasses
from typing import Any

import jax
import numpy as np
import torch

from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.state import dry
from npu_emu.torch.execution import cpu_fallback, dry_launch, fusion, memory_check, origins
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array, as_tensor


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Function
    leading: tuple[object, ...]
    attributes: tuple[tuple[str, object], ...]

    def __call__(self, *operands: object) -> Any:
        return self.function(*self.leading, *operands, **dict(self.attributes))


# As pytree leaves, an operator's float options can be run-time arguments, which avoids recompiles.
jax.tree_util.register_pytree_node(
    _Bound,
    lambda f: ([x for _, x in f.attributes], (f.function, f.leading, *dict(f.attributes))),
    lambda rest, values: _Bound(rest[0], rest[1], tuple(zip(rest[2:], values, strict=True))),
)


def bound(function: Function, /, *leading: object, **attributes: object) -> Function:
    """Like `functools.partial`, but compared by value, so that it can be a key to compiled code."""
    frozen = ((name, tuple(x) if isinstance(x, list) else x) for name, x in attributes.items())
    return _Bound(function, leading, tuple(frozen))


def dispatched(body: Function, /, **attributes: object) -> Function:
    """Make `body(context, *arrays)` a function of arrays that runs as an emulated operator."""
    return bound(dispatch, body, **attributes)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, which runs the operators queued for fusion only if `x` must be copied."""
    if x.is_contiguous():
        return x
    with on_host():
        return x.contiguous()


def launch(function: Function, *operands: object) -> Any:
    """Run `function` now on `operands`, with tensors passed as arrays; return CPU tensors."""
    cpu_fallback.write_count.value += 1
    checking_room = executors.checking_results(memory_check.check_room)
    with on_host(), origins.under_settings(), executors.for_numpy(), checking_room:
        if dry.is_on:
            return dry_launch.launch(function, operands)
        results = jax.tree.map(np.asarray, function(*map(as_array, operands)))
    return jax.tree.map(as_tensor, results)


def launch_or_defer(function: Function, *operands: object, fuses: bool = True) -> Any:
    """Run a vector operator now, or, if `fuses` and under `torch.compile`, queue it for fusion."""
    waits = fuses and origins.current().compiled and not dry.is_on
    return (fusion.defer if waits else launch)(function, *operands)
