"""Overflows that may yet be excused, because a `where` or a softmax drops what they spoilt.

An overflow fails until it is shown to be harmless. So wherever a front end loses sight of a
spoilt element, the verdict errs towards failing.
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

# An emulated program claims its overflows only as it ends, so those of every layer must fit.
_MOST_UNCLAIMED, _MOST_BYTES = 1024, 1 << 28


class Overflow:
    """The overflow in one run of an operator.

    Attributes:
        is_mask: Whether only masks overflowed.
        is_dropped: Whether every spoilt element has reached something that drops it.
        did_harm: Whether a spoilt element has been used. That is for good.
        followers: Whatever still knows of spoilt elements, and so may change those two.
    """

    def __init__(self, is_mask: bool) -> None:
        self.is_mask, self.is_dropped, self.did_harm = is_mask, False, False
        self.followers: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def is_excused(self) -> bool:
        """Whether it has been harmless so far."""
        return self.is_dropped and not self.did_harm

    @property
    def is_final(self) -> bool:
        """Whether nothing can change `is_excused` any more."""
        return self.did_harm or not self.followers


class Claim:
    """An overflow, with the `Damage` of each element of the result in which it began."""

    def __init__(self, damage: np.ndarray) -> None:
        self.damage = damage
        self.overflow = Overflow(is_mask=damage.max(initial=0) == Damage.MASK)
        self.overflow.followers.add(self)


class _Entry(NamedTuple):
    number: int
    node: tuple[str | None, ...]
    digest: bytes
    claim: Claim


class Unclaimed:
    """The latest overflows, until a front end recognises the results that they spoilt.

    A kernel reports from inside compiled code, so only its result's values can identify it.
    """

    def __init__(self) -> None:
        self.count = 0  # Of all that there have been.
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=_MOST_UNCLAIMED)
        self._lock = threading.Lock()

    def add(self, call: Call, spoilt: messages.Spoilt) -> Overflow:
        """Take note of an overflow that a kernel has reported."""
        claim = Claim(spoilt.damage.copy())
        if claim.damage.any():
            with self._lock:
                self.count += 1
                self._entries.append(_Entry(self.count, _node(call), _digest(spoilt.values), claim))
                while sum(entry.claim.damage.nbytes for entry in self._entries) > _MOST_BYTES:
                    self._entries.popleft()
        return claim.overflow

    def claim(self, values: np.ndarray, after: int = 0, call: Call | None = None) -> Claim | None:
        """The latest whose result had these values, among those `after` a count or of a call."""
        with self._lock:
            entries = [
                entry
                for entry in reversed(self._entries)
                if entry.number > after and (call is None or entry.node == _node(call))
            ]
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
if hasattr(os, "register_at_fork"):  # Another thread may have held its lock.
    os.register_at_fork(after_in_child=lambda: Unclaimed.__init__(UNCLAIMED))


def _on_uses(uses: messages.UsesFound) -> None:
    if claim := UNCLAIMED.claim(uses.result, call=uses.call):
        claim.overflow.is_dropped = bool((claim.damage <= uses.tolerated).all())


observers.subscribe(messages.UsesFound, _on_uses)
