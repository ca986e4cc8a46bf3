"""`range_events`: counting overflows, new NaNs and underflows."""

import collections
import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.state.store import scoped


class Counts(NamedTuple):
    """How many overflows, new NaNs and underflows an operator's arithmetic gave."""

    overflow: int = 0
    invalid: int = 0
    underflow: int = 0


class RangeEvents:
    """Counts of overflows, new NaNs and underflows, final when the `range_events` block ends.

    Attributes:
        overflow: Operations that took finite operands beyond the format's range, or x / 0.
        invalid: Operations that made a NaN from operands that were not NaN.
        underflow: Non-zero values that were rounded or flushed to zero.
        by_operator: The same three counts for each operator that had any.

    >>> with ne.range_events() as events:
    ...     _ = ne.log([0.0, -1.0, 1.0])
    >>> events.by_operator
    {'Log': Counts(overflow=1, invalid=1, underflow=0)}
    """

    def __init__(self) -> None:
        self._counts: dict[str, Counts] = {}

    def __repr__(self) -> str:
        counts = ", ".join(f"{kind}={getattr(self, kind)}" for kind in Counts._fields)
        return f"RangeEvents({counts})"

    @property
    def by_operator(self) -> dict[str, Counts]:
        """The overflows, new NaNs and underflows of each operator that had any, by its name."""
        jax.effects_barrier()
        with _lock:
            return dict(self._counts)

    @property
    def overflow(self) -> int:
        """The number of overflows."""
        return sum(counts.overflow for counts in self.by_operator.values())

    @property
    def invalid(self) -> int:
        """The number of new NaNs."""
        return sum(counts.invalid for counts in self.by_operator.values())

    @property
    def underflow(self) -> int:
        """The number of values lost to zero."""
        return sum(counts.underflow for counts in self.by_operator.values())


_lock = threading.Lock()
_listeners: dict[int | None, list[RangeEvents]] = collections.defaultdict(list)


@contextlib.contextmanager
def range_events() -> Iterator[RangeEvents]:
    """Count this thread's overflows, new NaNs and underflows, under `jit` and `grad` too.

    They are detected before saturation, which therefore hides none. Outside the `with` block they
    are not computed.

    >>> with ne.settings(chip="910A"), ne.range_events() as events:
    ...     y = ne.exp(np.float16([1, 12]))
    >>> y.tolist(), events.overflow
    ([2.71875, 65504.0], 1)
    """
    # Compiled code holds only the thread's id, so that a later `with` block needs no compilation.
    channel, events = threading.get_ident(), RangeEvents()
    jax.effects_barrier()
    with _lock:
        _listeners[channel].append(events)
    try:
        with scoped({"event_channel": channel}):
            yield events
    finally:
        jax.effects_barrier()
        with _lock:
            _listeners[channel].remove(events)


def _deliver(counted: messages.EventsCounted) -> None:
    call, counts = counted.call, counted.counts[: len(Counts._fields)]
    with _lock:
        for events in _listeners[call.context.run.event_channel]:
            before = events._counts.get(call.operator.name, Counts())
            events._counts[call.operator.name] = Counts(*map(operator.add, before, counts))


observers.subscribe(messages.EventsCounted, _deliver)
