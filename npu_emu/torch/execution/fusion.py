"""Under `torch.compile`: vector operators wait here, and then run as one program of `emulate`'s.

So kernels are fused, and checked, by the rules that JAX programs have. Their results are allocated
at once, and filled in as soon as anything else reads a tensor.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from npu_emu.dispatch import executors
from npu_emu.state.store import scoped
from npu_emu.torch import private
from npu_emu.torch.execution import origins, sites
from npu_emu.torch.tensors.arrays import as_array, empty_for
from npu_emu.torch.tensors.tensor import on_host
from npu_emu.transform.api import emulate


class _Earlier(NamedTuple):
    """A result of an earlier step, in a shape."""

    position: int
    shape: tuple[int, ...]


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[_Earlier | None, ...]  # None stands for the program's next argument.
    node: str | None
    source: str | None


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.overrides: dict[str, Any] = {}
        self.steps: list[_Step] = []
        self.arguments: list[Any] = []
        # Weak, because a result that nobody holds is only a value inside the kernel.
        self.results: list[tuple[weakref.ref[Any], torch.dtype]] = []


_waiting = _Waiting()


def defer(function: Callable[..., Any], *operands: Any) -> Any:
    """The results of a vector operator, whose values follow by the next `flush`."""
    site = sites.current()
    if site.overrides() != _waiting.overrides or not all(map(_is_traceable, operands)):
        flush()
    if not _waiting.steps and origins.in_backward():
        private.after_backward(flush)
    _waiting.overrides = site.overrides()

    arrays, earlier = list(map(as_array, operands)), tuple(map(_earlier, operands))
    with scoped(_waiting.overrides):
        results = jax.tree.map(
            lambda x: empty_for(x.shape, x.dtype), jax.eval_shape(function, *arrays)
        )
    _waiting.steps.append(_Step(function, earlier, site.origin.node, site.origin.source))
    _waiting.arguments += [
        x.copy() if isinstance(x, np.ndarray) else x
        for x, source in zip(arrays, earlier, strict=True)
        if source is None
    ]
    leaves = jax.tree.leaves(results)
    _waiting.results += [(weakref.ref(x.untyped_storage()), x.dtype) for x in leaves]
    return results


def _earlier(x: Any) -> _Earlier | None:
    storage = x.untyped_storage() if isinstance(x, torch.Tensor) else object()
    found = (i for i, (held, _) in enumerate(_waiting.results) if held() is storage)
    return next((_Earlier(position, tuple(x.shape)) for position in found), None)


def is_waiting(x: torch.Tensor) -> bool:
    """Whether a tensor's values come only with the next `flush`. Call it `on_host`."""
    return _earlier(x) is not None


def _is_traceable(x: Any) -> bool:
    """Whether an operand is either no waiting result, or the whole of one."""
    if (source := _earlier(x)) is None:
        return True
    is_whole = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
    return is_whole and x.dtype == _waiting.results[source.position][1]


def flush() -> None:
    """Run whatever is waiting."""
    if not _waiting.steps:
        return
    overrides, steps, arguments = _waiting.overrides, tuple(_waiting.steps), _waiting.arguments
    live = {
        i: storage
        for i, (held, _) in enumerate(_waiting.results)
        if (storage := held()) is not None
    }
    dtypes = [dtype for _, dtype in _waiting.results]
    _waiting.__init__()  # type: ignore[misc]
    with scoped(overrides), on_host(), private.without_transforms(), executors.for_numpy():
        results = _program(steps, tuple(live))(*arguments)
        for (position, storage), values in zip(live.items(), results, strict=True):
            as_array(torch.empty(0, dtype=dtypes[position]).set_(storage))[:] = np.ravel(values)
        jax.effects_barrier()


@functools.lru_cache(maxsize=1024)
def _program(steps: tuple[_Step, ...], kept: tuple[int, ...]) -> Callable[..., Any]:
    def compiled(*arguments: Any) -> list[Any]:
        remaining, values = iter(arguments), []  # type: ignore[var-annotated]
        for function, operands, node, source in steps:
            given = [
                values[x.position].reshape(x.shape) if x else next(remaining) for x in operands
            ]
            with scoped({"node": node, "source": source}):
                values += jax.tree.leaves(function(*given))
        return [values[position] for position in kept]

    return emulate(compiled, fuse=True, recognise=False)
