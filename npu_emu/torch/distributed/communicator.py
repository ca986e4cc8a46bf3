"""Moving the bytes of CPU tensors between the ranks of one process group."""

import collections
import concurrent.futures
import weakref
import zlib
from collections.abc import Mapping

import torch
import torch.distributed as dist

from npu_emu.dispatch.observing import messages
from npu_emu.state import dry, observers
from npu_emu.torch.distributed import backend
from npu_emu.torch.tensors import placeholders

_TAG = 2**31 - 2  # Keeps a collective's messages apart from those of a script's own `send`.
_DESCRIPTION_BYTES = 256


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor's bytes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _small_ones(
    sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
    """The messages that a dry run moves. The receivers of the others get placeholders."""
    is_invented = any(map(placeholders.is_invented, sends.values()))
    for x in receives.values():
        if placeholders.is_large(x):
            placeholders.invent(x)
        elif is_invented:
            placeholders.mark_invented(x)
    small = {rank: x for rank, x in sends.items() if not placeholders.is_large(x)}
    return (
        {rank: placeholders.readable(x).contiguous() for rank, x in small.items()},
        {rank: x for rank, x in receives.items() if not placeholders.is_large(x)},
    )


class Communicator:
    """One rank's end of a process group. A rank here is a position in that group.

    Attributes:
        transport: The backend that carries the bytes.
        others: Every rank but this one.
        stream: The thread that runs the group's asynchronous collectives, one after another.
        last_queued: The latest of those.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self.name = group.rank(), group.size(), group.group_name
        self.backend_name, self.transport = backend.name_of(group), backend.transport_of(group)
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.stream = concurrent.futures.ThreadPoolExecutor(1, f"hccl-{self.name}")
        self.last_queued: concurrent.futures.Future[None] | None = None
        self._global_ranks = dist.get_process_group_ranks(group)
        self._issued: collections.Counter[str] = collections.Counter()

    def exchange(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> None:
        """Send contiguous tensors to some ranks, and fill others from some. Both may have ours."""
        if dry.is_on:
            sends, receives = _small_ones(sends, receives)
        transfers = [
            start([as_bytes(x)], rank, _TAG)
            for start, tensors in ((self.transport.recv, receives), (self.transport.send, sends))
            for rank, x in tensors.items()
            if rank != self.rank and x.numel()
        ]
        if self.rank in sends and self.rank in receives:
            as_bytes(receives[self.rank]).copy_(as_bytes(sends[self.rank]))
        for transfer in transfers:
            transfer.wait()

    def to_all(self, x: torch.Tensor) -> dict[int, torch.Tensor]:
        """The `sends` that give every rank `x`."""
        return dict.fromkeys(range(self.size), x)

    def gathered(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's small tensor `x`, stacked."""
        stacked = torch.stack([x] * self.size)
        self.exchange(self.to_all(x), dict(enumerate(stacked)))
        return stacked

    def meet(self, description: str) -> None:
        """Begin a collective: wait for all ranks, and raise unless all give one `description`.

        A device would hang, or mix up bytes, if its ranks disagreed.
        """
        encoded = description.encode()
        if len(encoded) > _DESCRIPTION_BYTES:  # The checksum stands for what is cut off.
            end = f"... ({zlib.crc32(encoded):08x})".encode()
            encoded = encoded[: _DESCRIPTION_BYTES - len(end)] + end
        encoded = encoded.ljust(_DESCRIPTION_BYTES)
        found = self.gathered(torch.tensor(list(encoded), dtype=torch.uint8))
        if (found != found[0]).any():
            calls = (bytes(row).decode(errors="replace").rstrip() for row in found.tolist())
            listed = "; ".join(map("rank {} calls {}".format, self._global_ranks, calls))
            raise RuntimeError(f"The ranks of a group must make the same call, but {listed}.")

    def announce(self, *sender_and_receiver: int) -> None:
        """Tell reports that the script has issued a collective, or a transfer between two ranks."""
        channel = ">".join(map(str, (self.name, *sender_and_receiver)))
        number, self._issued[channel] = self._issued[channel], self._issued[channel] + 1
        observers.publish(messages.RanksMet(channel, number, self._global_ranks[self.rank]))


_communicators: weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator] = (
    weakref.WeakKeyDictionary()
)


def communicator_of(group: dist.ProcessGroup) -> Communicator:
    """This rank's end of `group`."""
    if group not in _communicators:
        _communicators[group] = Communicator(group)
    return _communicators[group]
