"""How compiled kernels reach the layers above: they report here, and those layers subscribe.

What is reported is decided by the settings when a kernel is traced. Who hears it is looked up when
it runs, perhaps on another thread. `jax.effects_barrier()` waits for a thread's reports.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from npu_emu.core.machine.events import Events
from npu_emu.core.machine.state import Variation
from npu_emu.dispatch.call import Call
from npu_emu.dispatch.observing.measures import Measured
from precision.formats import DataType
from precision.modes import Overflow
from precision.policy.runtime_options import RuntimeOptions
from precision.policy.settings import Settings

Host = np.ndarray[Any, Any]


class Spoilt(NamedTuple):
    """A result in which an overflow began, and the `Damage` of each element."""

    values: Host
    damage: Host


class ScaledStep(NamedTuple):
    """A training step that a loss scaler has ended. `scaler` tells that one from any other."""

    scaler: int
    scale: float
    skipped: bool


class Execution(NamedTuple):
    """One run of an operator. Times are `time.perf_counter_ns`."""

    call: Call
    operands: list[Host]
    results: list[Host]
    overflowed: bool
    start: int
    end: int


on_overflow: list[Callable[[int], None]] = []  # It is given the device.
on_counts: list[Callable[[Call, Sequence[int]], None]] = []
on_execution: list[Callable[[Execution], None]] = []
on_measures: list[Callable[[Call, Sequence[float], Spoilt | None], None]] = []
# An emulated program has found the worst `Damage` that the uses of each element of a result
# tolerate. It is given the operator's call, the result, and that array.
on_uses: list[Callable[[Call, Host, Host], None]] = []
# A function of `ne` has been called on arrays, while a report is being recorded. It is given the
# function's body and attributes, the operands and the results.
on_direct_call: list[Callable[[Any, Mapping[str, Any], Sequence[Any], Any], None]] = []
on_accumulated: list[Callable[[Call, float], None]] = []
# An operator has no rule, and ran in the host's arithmetic. It is given its name and dtype.
on_fallback: list[Callable[[Settings, str, DataType], None]] = []
on_step: list[Callable[[ScaledStep], None]] = []

seeds: dict[int, int] = {}  # The seed of each channel's variation.

# An exception inside a callback would poison JAX's runtime, so it waits here for the host.
_pending: dict[int, Exception] = {}

# A call with this for its source is named by `naming`, so that all layers share its compiled code.
NAMED_LATER = "(named when it runs)"
_name: dict[str, Any] = {}
_name_lock = threading.RLock()


@contextlib.contextmanager
def naming(node: str | None, source: str) -> Iterator[None]:
    """Name the calls that run to their end within a `with` block."""
    with _name_lock:
        _name.update(node=node, source=source)
        try:
            yield
        finally:
            jax.effects_barrier()


def _named(call: Call) -> Call:
    if call.context.settings.source != NAMED_LATER:
        return call
    settings = dataclasses.replace(call.context.settings, **_name)
    return dataclasses.replace(call, context=call.context._replace(settings=settings))


def raise_pending(device: int) -> None:
    """Raise the error that compiled code has met on a device, if it has met one."""
    if error := _pending.pop(device, None):
        raise error


def raise_any_pending() -> None:
    """The same for every device."""
    for device in list(_pending):
        raise_pending(device)


def clock(call: Call, operands: Sequence[Array]) -> Array | None:
    """From traced code: the time at which operands are ready, if anybody wants it."""
    if "timeline" not in call.context.settings.runtime.watchers:
        return None
    return jax.pure_callback(_now, jax.ShapeDtypeStruct((2,), np.uint32), operands)


def report(
    call: Call,
    operands: Any,
    results: Any,
    events: Events,
    started: Array | None,
    measured: Measured | None,
) -> None:
    """From traced code: pass on what the settings ask for. A replayed call has done so already."""
    if call.is_replayed:
        return
    settings = call.context.settings
    flag = events.flag if settings.overflow is Overflow.SATURATION else None
    counts = None if settings.runtime.event_channel is None else events.counts
    if measured is not None:
        send = functools.partial(jax.debug.callback, functools.partial(_deliver_measures, call))
        # Arrays are copied to the host only after an overflow.
        lax.cond(
            measured.overflowed,
            lambda: send(measured.measures, results[0], measured.damage),
            lambda: send(measured.measures),
        )
    if wanted := [part for part in (counts, flag) if part is not None]:
        deliver = functools.partial(_deliver_events, call)
        # A callback costs far more than the test that usually skips it.
        happened = wanted[0].any() | wanted[-1].any()
        lax.cond(happened, lambda: jax.debug.callback(deliver, counts, flag), lambda: None)
    if settings.runtime.watchers and call.is_news:
        deliver = functools.partial(_deliver_execution, call)
        ordered = call.context.in_order
        jax.debug.callback(deliver, operands, results, events.flag, started, ordered=ordered)


def report_accumulated(call: Call, error: Array) -> None:
    """From traced code: pass on a result's distance from its float64 twin."""
    jax.debug.callback(functools.partial(_deliver_accumulated, call), error)


def report_uses(call: Call, result: Array, tolerated: Array) -> None:
    """From traced code: pass on the worst damage that each element's uses tolerate."""
    jax.debug.callback(functools.partial(_deliver_uses, call), result, tolerated)


def variation(runtime: RuntimeOptions) -> Variation | None:
    """From traced code: how to vary rounding. A new seed needs no new kernel."""
    if (varying := runtime.varying) is None:
        return None
    result = jax.ShapeDtypeStruct((), np.uint32)
    seed = jax.pure_callback(lambda: np.uint32(seeds[varying.channel]), result)
    return Variation(seed, varying.sequential)


def check_indices(operator: str, runtime: RuntimeOptions, valid: Array) -> None:
    """From traced code: make indices that are out of range an error, if the settings ask."""
    if runtime.check_indices:
        jax.debug.callback(functools.partial(_deliver_index_check, operator, runtime.device), valid)


def _now(_: object) -> Host:
    return np.array([time.perf_counter_ns()], np.uint64).view(np.uint32)


def _deliver_measures(call: Call, measures: Array, *arrays: Array) -> None:
    spoilt = Spoilt(*map(np.asarray, arrays)) if arrays else None
    for listen in on_measures:
        listen(_named(call), np.asarray(measures).tolist(), spoilt)


def _deliver_accumulated(call: Call, error: Array) -> None:
    for listen in on_accumulated:
        listen(_named(call), np.asarray(error).item())


def _deliver_uses(call: Call, result: Array, tolerated: Array) -> None:
    for listen in on_uses:
        listen(call, np.asarray(result), np.asarray(tolerated))


def _deliver_events(call: Call, counts: Any, flag: Any) -> None:
    if flag is not None and np.asarray(flag):
        for raise_flag in on_overflow:
            raise_flag(call.context.settings.runtime.device)
    if counts is not None and np.asarray(counts).any():
        for count in on_counts:
            count(call, np.asarray(counts).tolist())


def _deliver_execution(call: Call, operands: Any, results: Any, flag: Any, started: Any) -> None:
    end = time.perf_counter_ns()
    start = end if started is None else int(np.array(started).view(np.uint64)[0])
    arrays = ([np.asarray(x) for x in part] for part in (call.tensors(operands), results))
    overflowed = flag is not None and bool(np.asarray(flag))
    execution = Execution(_named(call), next(arrays), next(arrays), overflowed, start, end)
    for watch in on_execution:
        try:
            watch(execution)
        except OSError as error:
            _pending[call.context.settings.runtime.device] = error


def _deliver_index_check(operator: str, device: int, valid: Any) -> None:
    if not np.asarray(valid):
        _pending[device] = IndexError(f"{operator} has an index out of range (the oom check).")
