"""Choosing who runs an eager call: NumPy, which starts at once, or XLA, which is quicker warm.

Both give the same bits. Calls from PyTorch always run in NumPy. A direct `npu_emu` call does so
until the work done with those operand shapes is worth compiling for.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state

from npu_emu.core import numpy_executor
from npu_emu.core.tracing.compiling import compiled
from npu_emu.state.context import Context
from npu_emu.state.store import is_emulating
from npu_emu.state.threads import PerThread
from precision.errors import choose
from precision.modes import Accumulate

VARIABLE = "NPU_EMU_EXECUTOR"
_CHOICES = {name: name for name in ("auto", "host", "xla")}
# In array elements processed: the least that a call is charged, and the total that merits `jit`.
_LEAST_WORK, _WORTH_COMPILING = 1 << 16, 1 << 20
_MOST_PLANS = 1024
_config: Any = jax.config

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


_wants_numpy = PerThread(False)
_instead_of_running = PerThread[Callable[[ClosedJaxpr], None] | None](None)
_chosen_executor = PerThread[str | None](None)
_result_check = PerThread[Callable[[tuple[int, ...], Any], None] | None](None)


def for_numpy() -> contextlib.AbstractContextManager[None]:
    """A `with` block in which operators run uncompiled and return NumPy arrays, for PyTorch."""
    return _wants_numpy.set(True)


def shapes_only(look: Callable[[ClosedJaxpr], None]) -> contextlib.AbstractContextManager[None]:
    """Within `checking_results`, a block in which no program runs: `look` gets each instead.

    Its results are zeros that take no memory.
    """
    return _instead_of_running.set(look)


def checking_results(
    check: Callable[[tuple[int, ...], Any], None],
) -> contextlib.AbstractContextManager[None]:
    """A `with` block in which `check(shape, dtype)` may refuse a result before it is computed."""
    return _result_check.set(check)


def check_results(results: Iterable[Any]) -> None:
    """Give each planned result's shape and dtype to the `checking_results` callback, if any."""
    if check := _result_check.value:
        for result in results:
            check(result.shape, result.dtype)


def only(executor: str) -> contextlib.AbstractContextManager[None]:
    """A `with` block in which this thread runs as if NPU_EMU_EXECUTOR were `executor`."""
    return _chosen_executor.set(choose("executor", executor, _CHOICES))


@functools.cache
def _from_environment() -> str:
    return choose(VARIABLE, os.environ.get(VARIABLE, "").strip().lower() or "auto", _CHOICES)


@dataclasses.dataclass
class _Signature:
    """A function, and the types of one call's operands."""

    function: Callable[..., Any]
    types: tuple[Any, ...]
    x64: bool
    pointwise: bool
    work: int = 0

    @functools.cached_property
    def work_of_a_call(self) -> int:
        return max(sum(x.size for x in self.types if x is not None), _LEAST_WORK)

    @functools.cached_property
    def planned(self) -> tuple[numpy_executor.Plan, Any]:
        """The function translated into NumPy calls, and the pytree structure of its results."""
        if self.pointwise and (shape := _broadcast_shape(self.types)):
            # An element-wise function traced on length-2 vectors can usually run on any shape.
            types = tuple(x.update(shape=(2,)) if x.ndim else x for x in self.types)
            plan, structure = _signature(self.function, types, self.x64, False).planned
            if plan.takes_any_shape:
                return plan.for_shape(shape), structure
        program, results = self._trace()
        return numpy_executor.Plan.of(program), jax.tree.structure(results)

    @functools.cached_property
    def traced(self) -> tuple[ClosedJaxpr, Any]:
        """The function's program, and the shapes and dtypes of its results."""
        return self._trace()

    def _trace(self) -> tuple[ClosedJaxpr, Any]:
        # JAX keeps a trace for as long as the function lives, so it gets a short-lived lambda.
        trace = jax.make_jaxpr(lambda *operands: self.function(*operands), return_shape=True)
        return trace(*self.types)

    @functools.cached_property
    def compiled_results(self) -> list[Any]:
        return jax.tree.leaves(compiled(self.function, self.types).eval_shape(*self.types))


_signature = functools.lru_cache(_MOST_PLANS)(_Signature)


def _broadcast_shape(types: Sequence[Any]) -> tuple[int, ...] | None:
    """The operands' broadcast shape. None if one is missing or empty, or they do not broadcast."""
    if any(x is None or not x.size for x in types):
        return None
    try:
        return np.broadcast_shapes(*(x.shape for x in types))
    except ValueError:
        return None


def execute(
    function: Callable[..., Any],
    operands: Sequence[Any],
    context: Context,
    *,
    only_operators: bool = True,
    pointwise: bool = False,
) -> Any:
    """`jax.jit(function)(*operands)`, for operands that are arrays or None.

    Args:
        function: It is traced once for each signature.
        operands: Its arguments.
        context: The context that its operators run in.
        only_operators: Whether only emulated operators compute in it, so that NumPy and XLA agree.
        pointwise: Whether it is element-wise, with operands that broadcast.
    """
    is_traced = get_opaque_trace_state() != _NOT_TRACING
    if is_traced and _wants_numpy.value and not is_emulating():
        return function(*operands)  # The NumPy executor would inline a `jit` anyway.
    types = tuple(x if x is None else jax.typeof(x) for x in operands)
    if is_traced:
        return compiled(function, types)(*operands)

    is_general = pointwise and not context.run.is_watched  # Reports need the true shapes.
    call = _signature(function, types, _config.jax_enable_x64, is_general)
    call.work += call.work_of_a_call
    executor = _chosen_executor.value or _from_environment()
    # With accumulate="host", NumPy's and XLA's sums differ, so a function must stay on one of them.
    may_change = only_operators and context.settings.accumulate is Accumulate.CUBE
    is_cold = may_change and (call.work <= _WORTH_COMPILING or executor == "host")
    wants_numpy = _wants_numpy.value or (is_cold and _is_plain_jax() and _is_strongly_typed(call))
    # Randomised rounding is seeded by the bits of float64 results, where NumPy may differ from XLA.
    needs_xla = executor == "xla" or context.run.varying is not None
    in_numpy = wants_numpy and not needs_xla and numpy_executor.keeps_subnormals()
    if _result_check.value:
        if look := _instead_of_running.value:
            return _outlined(call, look)
        check_results(call.planned[0].results if in_numpy else call.compiled_results)
    if not in_numpy:
        return compiled(function, types)(*operands)
    plan, structure = call.planned
    results = plan(*(x for x in operands if x is not None))
    return structure.unflatten(results if _wants_numpy.value else map(_for_jax, results))


def _outlined(call: _Signature, look: Callable[[ClosedJaxpr], None]) -> Any:
    program, results = call.traced
    check_results(jax.tree.leaves(results))
    look(program)
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), results)


def _is_plain_jax() -> bool:
    """Whether JAX has one CPU device, and no debugging or caching option that needs XLA."""
    asks_more = (
        _config.jax_debug_nans or _config.jax_debug_infs or _config.jax_compilation_cache_dir
    )
    return not asks_more and jax.default_backend() == "cpu" and jax.device_count() == 1


def _is_strongly_typed(call: _Signature) -> bool:
    return not any(result.weak_type for result in call.planned[0].results)


def _for_jax(result: np.ndarray) -> jax.Array:
    return jax.device_put(result.copy())  # `result` may be a view of the user's array.
