"""Keeping the account of every device's memory while a report is open."""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from npu_emu.accuracy.memory.books import Books
from npu_emu.accuracy.memory.profile import Kind, MemoryProfile, Place
from npu_emu.dispatch.sources import calling_line
from npu_emu.npu.memory.caching import CachingAllocator
from npu_emu.npu.memory.watching import watchers
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor.storage import Storage
from npu_emu.state import observers
from npu_emu.state.rank import current_rank


class Request(NamedTuple):
    """What a block seems to be as it is asked for, and the fields of its `Place` but the step."""

    kind: Kind
    phase: str
    module: str
    source: str


class Framework:
    """Says what blocks are for. This one knows nothing; PyTorch's takes its place when imported."""

    def begin(self) -> None:
        """An account has opened."""

    def end(self) -> None:
        """The last open account has closed."""

    def request(self) -> Request:
        """Describe the allocation that this thread is making."""
        return Request(Kind.OTHER, "", "", calling_line())

    def survey(self) -> None:
        """Call `label` on every block whose use can be seen now."""


_framework = Framework()
_open: list["Account"] = []
_lock = threading.RLock()  # Taken after an allocator's lock, and never before it.


class Account:
    """Follows the devices' memory, on every thread, from now until `close`.

    Args:
        step: Gives the number of the current training step.

    Attributes:
        goes_on: Whether requests beyond a device's capacity are granted, to learn the whole need.
    """

    def __init__(self, step: Callable[[], int]) -> None:
        self.goes_on = False
        self._books: dict[int, Books] = collections.defaultdict(lambda: Books({}, 0))
        self._step = step
        self._thread = threading.get_ident()
        for device in RUNTIME.devices if RUNTIME.initialized else ():
            if device.has_allocated and isinstance(device.allocator, CachingAllocator):
                self._books[device.index] = Books(*device.allocator.holdings())
        _open.append(self)
        watchers.append(self)
        _framework.begin()

    def close(self) -> None:
        """Stop following. The profiles stay."""
        if self in _open:
            _framework.survey()
            watchers.remove(self)
            _open.remove(self)
            if not _open:
                _framework.end()

    def profiles(self) -> list[MemoryProfile]:
        """A profile of each device that has been asked for memory."""
        # A survey holds tensors for a moment, which on another thread could raise the peak.
        if self in _open and threading.get_ident() == self._thread:
            _framework.survey()
        rank = current_rank()
        with _lock:
            used = [(i, books) for i, books in sorted(self._books.items()) if books.capacity]
            return [books.profile(i, rank.number if rank else None) for i, books in used]

    def _place(self, request: Request) -> Place:
        return Place(self._step(), *request[1:])

    def allocated(self, device: int, address: int, size: int, capacity: int) -> None:
        request = _framework.request()
        module = request.module if request.kind is Kind.ACTIVATIONS else ""
        with _lock:
            books = self._books[device]
            books.capacity = capacity
            books.add(address, size, (request.kind, module), self._place(request))

    def freed(self, device: int, address: int) -> None:
        with _lock:
            self._books[device].remove(address)

    def reserved(self, device: int, total: int) -> None:
        with _lock:
            self._books[device].reserve(total)

    def ran_out(self, device: int, size: int, capacity: int, limit: int) -> bool:
        request = _framework.request()
        if not self.goes_on:  # The error may take the model with it.
            _framework.survey()
        with _lock:
            books = self._books[device]
            books.capacity = capacity
            books.run_out(size, limit, self._place(request), self.goes_on)
        return self.goes_on


def use(framework: Framework) -> None:
    """Have `framework` say what blocks are for, in the open accounts too."""
    global _framework
    _framework = framework
    if _open:
        framework.begin()


def is_kept() -> bool:
    """Whether any account is open."""
    return bool(_open)


def label(blocks: Iterable[Storage], kind: Kind, unless: frozenset[Kind] = frozenset()) -> None:
    """Count `blocks` as `kind` in every open account, `unless` their kind is among those."""
    with _lock:
        for block in blocks:
            for account in _open:
                account._books[block.owner.index].relabel(block.data_ptr(), kind, unless)


def _close_all(_: observers.Reset) -> None:
    for account in list(_open):
        account.close()


observers.subscribe(observers.Reset, _close_all)
