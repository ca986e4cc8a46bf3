"""`send` and `recv` of device tensors, and what any tensor needs in order to leave its rank."""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from npu_emu.state import dry
from npu_emu.torch.distributed import rules, work
from npu_emu.torch.distributed.backend import HCCL
from npu_emu.torch.distributed.communicator import Communicator, as_bytes
from npu_emu.torch.distributed.movements import described
from npu_emu.torch.execution import overflow_tracking
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor
from precision.errors import UnsupportedOnChip


def dense(x: torch.Tensor, copy: bool) -> torch.Tensor:
    """A contiguous CPU tensor of the values of `x`: its own memory, if possible and not `copy`."""
    plain = x.detach().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format) if copy else plain.contiguous()


def note_use(inputs: Sequence[torch.Tensor]) -> None:
    """Count any overflowed element of `inputs` as used, for no mark follows it to another rank."""
    overflow_tracking.kernel(inputs, None, lambda: None)


def send(comm: Communicator, x: torch.Tensor, target: int, tag: int) -> dist.Work:
    """Start sending the present values of `x` to the rank `target`."""
    _check("send", comm, x, target)
    note_use([x])
    comm.announce(comm.rank, target)
    with on_host():
        message = torch.cat([as_bytes(dense(_travelling(x), copy=False)), _seal(comm, x)])
        transfer = comm.transport.send([message], target, tag)
    return work.work_for(work.run_apart(transfer.wait, outlives_script=True), [], [x])


def receive(comm: Communicator, x: torch.Tensor, source: int, tag: int) -> dist.Work:
    """Start filling `x` from the rank `source`."""
    _check("recv", comm, x, source)
    comm.announce(source, comm.rank)
    with on_host():
        target, seal = _travelling(x), _seal(comm, x)
        if target.shape != x.shape:
            placeholders.invent(x)
        message = torch.zeros(target.nbytes + len(seal), dtype=torch.uint8)
        transfer = comm.transport.recv([message], source, tag)

    def finish() -> None:
        transfer.wait()
        values, end = message.split([target.nbytes, len(seal)])
        if not torch.equal(end, seal):
            raise RuntimeError(
                f"recv expects {described([target])}, but the group's rank {source} sent another "
                "dtype or size."
            )
        target.copy_(values.view(target.dtype).view(target.shape))

    written = [x] if isinstance(x, Tensor) else []
    return work.work_for(work.run_apart(finish, outlives_script=False), written, [x])


def receive_any(comm: Communicator, x: torch.Tensor, tag: int) -> dist.Work:
    """Start filling `x` from whichever rank sends, unless the backend is "hccl"."""
    if comm.backend_name == HCCL:
        raise UnsupportedOnChip("HCCL cannot receive from any source. Give recv its src.")
    rules.check("recv", comm, [x])
    with on_host():  # Only the transport's own `Work` can tell who sent it.
        return comm.transport.recv_anysource([x.detach()], tag)


def _travelling(x: torch.Tensor) -> torch.Tensor:
    """The values of a message about `x`. In a dry run, one element stands for a large tensor."""
    return x.new_ones(1) if dry.is_on and placeholders.is_large(x) else x.detach()


def _check(name: str, comm: Communicator, x: torch.Tensor, peer: int) -> None:
    rules.check(name, comm, [x])
    if peer not in comm.others:
        raise ValueError(f"{name} needs another of its group's ranks, not {peer}.")


def _seal(comm: Communicator, x: torch.Tensor) -> torch.Tensor:
    """The bytes that end a message, by which its receiver knows that it has the dtype and size of
    `x`. Other backends than "hccl" get none, since their peers may have CPU tensors.
    """
    checksum = zlib.crc32(described([x]).encode()).to_bytes(4) if comm.backend_name == HCCL else b""
    return torch.tensor(list(checksum), dtype=torch.uint8)
