"""Per-thread variables. Those that affect tracing go in `store.py`, to be in `jit`'s cache key."""

import copy
import threading
from typing import Generic, TypeVar

from npu_emu.state import observers

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    """A thread-local `value`, first a copy of `initial`. `Reset` restores it in the sender only."""

    def __new__(cls, initial: T) -> "PerThread[T]":
        """Have an emulator reset restore `initial`. Not in `__init__`, which runs per thread."""
        variable = super().__new__(cls, initial)  # type: ignore[call-arg]
        observers.subscribe(observers.Reset, lambda _: PerThread.__init__(variable, initial))
        return variable

    def __init__(self, initial: T) -> None:
        self.value = copy.deepcopy(initial)

    def set(self, value: T) -> "_Assignment[T]":
        """A `with` block in which this thread sees `value`."""
        return _Assignment(self, value)


class _Assignment(Generic[T]):
    """Sets a `PerThread` for a `with` block. Quicker than `contextmanager`: calls enter several."""

    def __init__(self, variable: PerThread[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._before, self._variable.value = self._variable.value, self._value

    def __exit__(self, *_: object) -> None:
        self._variable.value = self._before
