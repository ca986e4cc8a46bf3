"""Under `torch.compile`, vector operators are queued, then run as one `ne.emulate` program.

So they are fused, and checked, by the same rules as in a JAX program. Their results are allocated
at once, and filled in when `tensors/host.py` runs the queue.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from npu_emu.dispatch import executors, refusals
from npu_emu.dispatch.observing import callbacks
from npu_emu.state import observers
from npu_emu.state.store import current_context, scoped
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host, queued, synchronize
from npu_emu.torch.tensors.tensor import as_array, empty_for
from npu_emu.transform.api import emulate

_StorageRef = weakref.ref[torch.UntypedStorage]


class Fused(NamedTuple):
    """Message: a recorded fused kernel, whose rows have `serial`, has written `results`."""

    serial: int
    results: list[torch.UntypedStorage]


class _Earlier(NamedTuple):
    """A result of an operator awaiting fusion, as an operand: its index, and the shape to read."""

    position: int
    shape: tuple[int, ...]


class _Step(NamedTuple):
    function: Function
    operands: tuple[_Earlier | None, ...]  # Earlier results; None is the fused group's next input.
    node: str | None
    source: str | None


@dataclasses.dataclass
class _Group:
    """The queue of operators that will run as one fused program, all under the same settings."""

    overrides: dict[str, object]
    steps: list[_Step] = dataclasses.field(default_factory=list)
    arguments: list[object] = dataclasses.field(default_factory=list)
    # Weak references: a result that no tensor holds is only a temporary of the fused program.
    results: list[tuple[_StorageRef, torch.dtype]] = dataclasses.field(default_factory=list)

    def find(self, x: object) -> _Earlier | None:
        """Which queued operator's result `x` is or views, if any."""
        if isinstance(x, torch.Tensor):
            storage = x.untyped_storage()
            for position, (held, _) in enumerate(self.results):
                if held() is storage:
                    return _Earlier(position, tuple(x.shape))
        return None

    def accepts(self, overrides: dict[str, object], operands: Sequence[torch.Tensor]) -> bool:
        """Whether an operator may join this fusion: same settings, and fused results read whole."""
        return overrides == self.overrides and all(
            x.is_contiguous()
            and x.nbytes == x.untyped_storage().nbytes()
            and x.dtype == self.results[source.position][1]
            for x in operands
            if (source := self.find(x))
        )

    def __call__(self) -> None:
        """Run the queued operators as one fused program, and write the results still referenced."""
        live = {
            position: (storage, dtype)
            for position, (held, dtype) in enumerate(self.results)
            if (storage := held()) is not None
        }
        with scoped(self.overrides), on_host(), private.without_transforms(), executors.for_numpy():
            with _recorded([storage for storage, _ in live.values()]):
                results = _program(tuple(self.steps), tuple(live))(*self.arguments)
                for (storage, dtype), values in zip(live.values(), results, strict=True):
                    as_array(torch.empty(0, dtype=dtype).set_(storage))[:] = np.ravel(values)
            jax.effects_barrier()


@contextlib.contextmanager
def _recorded(results: list[torch.UntypedStorage]) -> Iterator[None]:
    """A block in which a fused kernel writes `results`, and after which a report hears of that."""
    if (recording := current_context().run.recording) is None:
        yield
        return
    serial = next(origins.serials)
    # The float64 run of `emulate` would start at this kernel, and forget the error of its operands.
    alone = scoped({"recording": recording._replace(accumulated=False)})
    with alone, callbacks.naming(None, "", serial):
        yield
    observers.publish(Fused(serial, results))


@contextlib.contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """A block whose vector operators are fused, if `enabled`. All have run when it ends."""
    try:
        with origins.is_compiled.set(enabled or origins.is_compiled.value):
            yield
    finally:
        synchronize()


def defer(function: Function, *operands: Any) -> Any:
    """Queue a vector operator, and return its results: CPU tensors that hold no values yet."""
    origin, group = origins.current(), queued.value
    overrides = origin.overrides()
    if not (isinstance(group, _Group) and group.accepts(overrides, operands)):
        synchronize()
        group = _Group(overrides)
        if origins.in_backward():
            private.after_backward(synchronize)

    arrays, earlier = list(map(as_array, operands)), tuple(map(group.find, operands))
    with scoped(overrides), refusals.is_checked.set(True):
        shapes = jax.eval_shape(function, *arrays)
        results = jax.tree.map(lambda x: empty_for(x.shape, x.dtype), shapes)
    group.steps.append(_Step(function, earlier, origin.node, origin.source))
    group.arguments += [
        x.copy() if isinstance(x, np.ndarray) else x
        for x, source in zip(arrays, earlier, strict=True)
        if source is None
    ]
    group.results += [(weakref.ref(x.untyped_storage()), x.dtype) for x in jax.tree.leaves(results)]
    queued.value = group
    return results


def is_waiting(x: torch.Tensor) -> bool:
    """Whether the operator making `x` is queued for fusion. Use in `with on_host_deferred()`."""
    return isinstance(queued.value, _Group) and queued.value.find(x) is not None


@functools.lru_cache(maxsize=1024)
def _program(steps: tuple[_Step, ...], kept: tuple[int, ...]) -> Function:
    def compiled(*arguments: object) -> list[jax.Array]:
        remaining = iter(arguments)
        values: list[jax.Array] = []
        for function, operands, node, source in steps:
            given = [
                values[x.position].reshape(x.shape) if x else next(remaining) for x in operands
            ]
            with scoped({"node": node, "source": source}):
                values += jax.tree.leaves(function(*given))
        return [values[position] for position in kept]

    return emulate(compiled, fuse=True, recognise=False)
