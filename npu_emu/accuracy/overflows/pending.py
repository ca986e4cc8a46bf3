"""Overflows that may yet prove harmless, if a `where` or a softmax drops the affected elements.

An overflow fails the accuracy report until it is shown to be harmless. So wherever the tracking
loses sight of an affected element, the verdict errs towards failing.
"""

import collections
import hashlib
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from npu_emu.dispatch.call import Call
from npu_emu.dispatch.observing import messages
from npu_emu.dispatch.observing.damage import Damage
from npu_emu.state import observers

# Limits (count, bytes) on overflowed results not yet matched to a user's array. They are large
# because `emulate` matches them only when its program ends.
_MOST_UNCLAIMED, _MOST_BYTES = 1024, 1 << 28


class TrackedOverflow:
    """The overflow in one run of an operator, and what became of the elements it made wrong."""

    def __init__(self, is_mask: bool) -> None:
        self.is_mask = is_mask  # Whether only masks (stand-ins for -Inf, such as -1e9) overflowed.
        self.is_dropped = False  # Whether every element that overflowed has been discarded.
        self.did_harm = False  # Whether a later operator used an overflowed element. Never reset.
        # The objects that still track overflowed elements, and may set `is_dropped` or `did_harm`.
        self.followers: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def is_harmless(self) -> bool:
        """Whether every element that the overflow made wrong was discarded, and none was used."""
        return self.is_dropped and not self.did_harm

    @property
    def is_final(self) -> bool:
        """Whether it is settled if this overflow is harmless: it did harm, or no array holds it."""
        return self.did_harm or not self.followers


class Claim:
    """An overflow's severity in each element, held until the array that overflowed is known."""

    def __init__(self, damage: np.ndarray) -> None:
        self.damage = damage
        self.overflow = TrackedOverflow(is_mask=damage.max(initial=0) == Damage.MASK)
        self.overflow.followers.add(self)


class _Entry(NamedTuple):
    number: int
    node: tuple[str | None, ...]
    digest: bytes
    claim: Claim


class Unclaimed:
    """Recent overflows that have not yet been matched to the array in which they occurred.

    Compiled code reports an overflow by callback, so only the result's values identify the array.
    """

    def __init__(self) -> None:
        self.count = 0  # How many overflows have ever been added.
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=_MOST_UNCLAIMED)
        self._lock = threading.Lock()

    def add(self, call: Call, damaged: messages.DamagedResult) -> TrackedOverflow:
        """Store an overflow that the operator `call` reported, until it is matched to an array."""
        claim = Claim(damaged.damage.copy())
        if claim.damage.any():
            with self._lock:
                self.count += 1
                self._entries.append(
                    _Entry(self.count, _node(call), _digest(damaged.values), claim)
                )
                while sum(entry.claim.damage.nbytes for entry in self._entries) > _MOST_BYTES:
                    self._entries.popleft()
        return claim.overflow

    def claim(self, values: np.ndarray, after: int = 0, call: Call | None = None) -> Claim | None:
        """Remove and return the latest overflow whose result equalled `values`, if there is one.

        Skip the first `after` overflows ever added and, if `call` is given, other operators'.
        """
        with self._lock:
            entries = [entry for entry in reversed(self._entries) if entry.number > after]
            if call is not None:
                entries = [entry for entry in entries if entry.node == _node(call)]
            digest = _digest(values) if entries else None
            for entry in entries:
                if entry.digest == digest:
                    self._entries.remove(entry)
                    return entry.claim
        return None


def _node(call: Call) -> tuple[str | None, ...]:
    return call.operator.name, call.context.settings.node, call.context.source


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.tobytes()).digest()


UNCLAIMED = Unclaimed()
if hasattr(os, "register_at_fork"):  # At a fork, another thread may have held the lock.
    os.register_at_fork(after_in_child=lambda: Unclaimed.__init__(UNCLAIMED))


def _on_uses(uses: messages.UsesFound) -> None:
    if claim := UNCLAIMED.claim(uses.result, call=uses.call):
        claim.overflow.is_dropped = bool((claim.damage <= uses.tolerated).all())


observers.subscribe(messages.UsesFound, _on_uses)
