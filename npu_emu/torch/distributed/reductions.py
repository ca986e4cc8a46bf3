"""The collectives that reduce. They take contiguous CPU tensors.

Each rank receives all ranks' values for one slice of the tensor, and reduces them in the chip's
order. So a rank needs room for about one more tensor, however many ranks there are.
"""

import itertools

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.torch.distributed.arithmetic import ReduceOp, Reducer
from npu_emu.torch.distributed.communicator import Communicator
from npu_emu.torch.distributed.movements import Tensors, check_parts, described
from precision.collectives import slices

# Up to this many bytes over all ranks, each rank reduces the whole tensor, to save two exchanges.
_MOST_GATHERED = 1 << 18


class _Flags:
    """Counts how often a device's overflow flag has been raised, even if it was up already."""

    raised = 0

    @classmethod
    def count(cls, _: messages.FlagRaised) -> None:
        cls.raised += 1


observers.subscribe(messages.FlagRaised, _Flags.count)


def all_reduce(comm: Communicator, x: torch.Tensor, op: ReduceOp, root: int | None = None) -> None:
    """Replace `x` by the reduction of every rank's: on all ranks, or only on `root` if given."""
    x, is_for_all = x.view(-1), root is None
    reducer = Reducer("HcclAllReduce" if is_for_all else "HcclReduce", op, comm.size, x.dtype)
    _meet(comm, reducer, [x], "all_reduce" if is_for_all else f"reduce to {root}")
    reducer.prepare(x)
    receivers = range(comm.size) if root is None else range(root, root + 1)
    is_small = x.nbytes * comm.size <= _MOST_GATHERED
    (_reduce_whole if is_small else _reduce_slices)(comm, reducer, x, receivers)
    if comm.rank in receivers:
        reducer.finish(x)


def reduce_scatter(comm: Communicator, total: torch.Tensor, parts: Tensors, op: ReduceOp) -> None:
    """Fill `total` with the reduction of the part that each rank has for this one."""
    check_parts("reduce_scatter", comm, parts, total)
    reducer = Reducer("HcclReduceScatter", op, comm.size, total.dtype)
    _meet(comm, reducer, parts, "reduce_scatter")
    for x in parts:
        reducer.prepare(x)
    total.view(-1).copy_(reducer.reduce(_own_slices(comm, parts), comm.rank))
    reducer.finish(total)


def _meet(comm: Communicator, reducer: Reducer, parts: Tensors, name: str) -> None:
    comm.meet(f"{name} of {described(parts)} by {reducer.op.name} in the order {reducer.tree(0)}")


def _own_slices(comm: Communicator, parts: Tensors) -> list[torch.Tensor]:
    """Send each rank its one of `parts`, and return the one that each rank has for us."""
    own = parts[comm.rank].view(-1)
    received = {rank: torch.empty_like(own) for rank in comm.others}
    comm.exchange(dict(enumerate(parts)), received)
    return [received.get(rank, own) for rank in range(comm.size)]


def _reduce_whole(comm: Communicator, reducer: Reducer, x: torch.Tensor, receivers: range) -> None:
    """Reduce a small `x` by giving each of the `receivers` all of every rank's."""
    if comm.rank not in receivers:
        comm.exchange(dict.fromkeys(receivers, x), {})
        return
    stacked = x.new_empty(comm.size, len(x))
    comm.exchange(dict.fromkeys(receivers, x), dict(enumerate(stacked)))
    spans = slices(len(x), comm.size)
    for _, alike in itertools.groupby(range(comm.size), reducer.tree):
        owners = list(alike)
        span = slice(spans[owners[0]].start, spans[owners[-1]].stop)
        x[span] = reducer.reduce(stacked[:, span].unbind(), owners[0])


def _reduce_slices(comm: Communicator, reducer: Reducer, x: torch.Tensor, receivers: range) -> None:
    """Reduce `x` a slice on each rank, and send the slices to the `receivers`."""
    parts = [x[span] for span in slices(len(x), comm.size)]
    terms, flags = _own_slices(comm, parts), _Flags.raised
    total = reducer.reduce(terms, comm.rank)
    is_suspect = _Flags.raised != flags or not _is_finite(total)

    # A receiver repeats the reduction of a slice that may have overflowed, for its flag and report.
    for owner in comm.gathered(torch.tensor([is_suspect])).nonzero()[:, 0].tolist():
        if owner == comm.rank:
            for term in terms:
                comm.exchange(dict.fromkeys(receivers, term), {})
        elif comm.rank in receivers:
            theirs = [torch.empty_like(parts[owner]) for _ in terms]
            for term in theirs:
                comm.exchange({}, {owner: term})
            reducer.reduce(theirs, owner)

    filled = dict(enumerate(parts)) if comm.rank in receivers else {}
    comm.exchange(dict.fromkeys(receivers, total), filled)


def _is_finite(x: torch.Tensor) -> bool:
    if not (x.is_floating_point() and x.numel()):
        return True
    return all(extreme.isfinite() for extreme in torch.aminmax(x))  # Quicker than `x.isfinite()`.
