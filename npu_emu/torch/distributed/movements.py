"""The collectives that only move values. They take contiguous CPU tensors."""

from collections.abc import Sequence

import torch

from npu_emu.torch.distributed.communicator import Communicator
from npu_emu.torch.tensors.tensor import dtype_name

Tensors = Sequence[torch.Tensor]


def described(parts: Tensors) -> str:
    """The dtype and lengths of `parts`, on which a collective's ranks must agree."""
    lengths = [x.numel() for x in parts]
    return f"{dtype_name(parts[0].dtype)}{lengths if len(set(lengths)) > 1 else lengths[:1]}"


def check_parts(name: str, comm: Communicator, parts: Tensors, own: torch.Tensor) -> None:
    """Raise unless there is a part for each rank, of the dtype of `own`, and ours has its size."""
    if len(parts) != comm.size:
        raise ValueError(f"{name} needs a tensor for each of {comm.size} ranks, not {len(parts)}.")
    if any(x.dtype != own.dtype for x in parts) or parts[comm.rank].numel() != own.numel():
        raise ValueError(
            f"{name} needs each rank's part to have the dtype and size of that rank's tensor, but "
            f"the parts are {described(parts)}, and this rank's tensor is {described([own])}."
        )


def equal_parts(name: str, comm: Communicator, whole: torch.Tensor) -> Tensors:
    """`whole`, cut into a part for each rank."""
    if whole.numel() % comm.size:
        raise ValueError(f"{name} cannot share {whole.numel()} values among {comm.size} ranks.")
    return whole.view(comm.size, whole.numel() // comm.size).unbind()


def broadcast(comm: Communicator, x: torch.Tensor, root: int) -> None:
    """Give every rank's `x` the values of rank `root`'s."""
    comm.meet(f"broadcast of {described([x])} from {root}")
    if comm.rank == root:
        comm.exchange(comm.to_all(x), {})
    else:
        comm.exchange({}, {root: x})


def all_gather(comm: Communicator, parts: Tensors, x: torch.Tensor) -> None:
    """Fill each of `parts` with the `x` of its rank."""
    check_parts("all_gather", comm, parts, x)
    comm.meet(f"all_gather of {described(parts)}")
    comm.exchange(comm.to_all(x), dict(enumerate(parts)))


def gather(comm: Communicator, parts: Tensors, x: torch.Tensor, root: int) -> None:
    """Fill each of `parts`, which only rank `root` has, with the `x` of its rank."""
    if comm.rank == root:
        check_parts("gather", comm, parts, x)
    comm.meet(f"gather of {described(parts or [x])} to {root}")
    comm.exchange({root: x}, dict(enumerate(parts)))


def scatter(comm: Communicator, x: torch.Tensor, parts: Tensors, root: int) -> None:
    """Fill each rank's `x` with its one of `parts`, which only rank `root` has."""
    if comm.rank == root:
        check_parts("scatter", comm, parts, x)
    comm.meet(f"scatter of {described(parts or [x])} from {root}")
    comm.exchange(dict(enumerate(parts)), {root: x})


def all_to_all(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    """Send each rank its one of `inputs`, and fill each of `outputs` from its rank."""
    for parts in (outputs, inputs):
        check_parts("all_to_all", comm, parts, inputs[min(comm.rank, len(inputs) - 1)])
    comm.meet(f"all_to_all of {dtype_name(inputs[0].dtype)}")
    lengths = torch.tensor([[x.numel() for x in parts] for parts in (inputs, outputs)])
    sent, expected = comm.gathered(lengths).unbind(1)
    if mismatches := (sent != expected.T).nonzero().tolist():
        source, target = mismatches[0]
        raise RuntimeError(
            f"In all_to_all, the group's rank {source} sends {sent[source, target]} values to its "
            f"rank {target}, which expects {expected[target, source]}."
        )
    # Scripts pass one tensor as input and output, so what arrives could overwrite what is to go.
    comm.exchange({rank: x.clone() for rank, x in enumerate(inputs)}, dict(enumerate(outputs)))


def split_rows(comm: Communicator, x: torch.Tensor, counts: Sequence[int]) -> Tensors:
    """`x`, cut into a part for each rank, of `counts` rows, or if none of equally many."""
    x = torch.atleast_1d(x)
    if not counts and len(x) % comm.size:
        raise ValueError(f"all_to_all_single cannot share {len(x)} rows among {comm.size} ranks.")
    return x.split(list(counts) or [len(x) // comm.size] * comm.size)
