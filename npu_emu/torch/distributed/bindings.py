"""PyTorch's `c10d` operators, each in terms of `movements.py` and `reductions.py`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from npu_emu.torch.distributed import movements, reductions
from npu_emu.torch.distributed.arithmetic import ReduceOp
from npu_emu.torch.distributed.communicator import Communicator
from npu_emu.torch.distributed.movements import Tensors, equal_parts, split_rows

Collective = Callable[..., None]


class Binding(NamedTuple):
    """One of `c10d`'s collectives.

    Attributes:
        name: What `torch.distributed` calls it.
        run: `run(communicator, *lists, **options)`. `lists` are the operator's leading arguments,
            with contiguous CPU tensors: those that it writes, then any that it only reads.
    """

    name: str
    run: Collective


BINDINGS: dict[str, Binding] = {}  # By the operator's name.


def _binding(name: str, *operators: str) -> Callable[[Collective], Collective]:
    def register(function: Collective) -> Collective:
        BINDINGS.update(dict.fromkeys(operators, Binding(name, function)))
        return function

    return register


def _one(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(tensors) != 1:
        raise ValueError(f"The hccl backend takes one tensor for each call, not {len(tensors)}.")
    return tensors[0]


def _roots(lists: Sequence[Tensors]) -> Tensors:
    """The list of tensors that only the root of a gather or scatter gives."""
    return lists[0] if lists else []


@_binding("barrier", "barrier")
def _barrier(comm: Communicator, unused: Tensors) -> None:
    comm.meet("barrier")


@_binding("broadcast", "broadcast_")
def _broadcast(comm: Communicator, tensors: Tensors, root_rank: int) -> None:
    movements.broadcast(comm, _one(tensors), root_rank)


@_binding("all_gather", "allgather_")
def _all_gather(comm: Communicator, lists: Sequence[Tensors], inputs: Tensors) -> None:
    movements.all_gather(comm, lists[0], _one(inputs))


@_binding("all_gather_coalesced", "allgather_coalesced_")
def _all_gather_each(comm: Communicator, by_rank: Sequence[Tensors], inputs: Tensors) -> None:
    for parts, x in zip(zip(*by_rank, strict=True), inputs, strict=True):
        movements.all_gather(comm, parts, x)


@_binding("all_gather_into_tensor", "_allgather_base_", "allgather_into_tensor_coalesced_")
def _all_gather_into(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    for whole, x in zip(outputs, inputs, strict=True):
        movements.all_gather(comm, equal_parts("all_gather_into_tensor", comm, whole), x)


@_binding("gather", "gather_")
def _gather(comm: Communicator, lists: Sequence[Tensors], inputs: Tensors, root_rank: int) -> None:
    movements.gather(comm, _roots(lists), _one(inputs), root_rank)


@_binding("scatter", "scatter_")
def _scatter(
    comm: Communicator, outputs: Tensors, lists: Sequence[Tensors], root_rank: int
) -> None:
    movements.scatter(comm, _one(outputs), _roots(lists), root_rank)


_binding("all_to_all", "alltoall_")(movements.all_to_all)


@_binding("all_to_all_single", "alltoall_base_")
def _all_to_all_single(
    comm: Communicator,
    outputs: Tensors,
    inputs: Tensors,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
) -> None:
    receiving = split_rows(comm, _one(outputs), output_split_sizes)
    movements.all_to_all(comm, receiving, split_rows(comm, _one(inputs), input_split_sizes))


@_binding("all_reduce", "allreduce_", "allreduce_coalesced_")
def _all_reduce(comm: Communicator, tensors: Tensors, reduce_op: ReduceOp) -> None:
    for x in tensors:
        reductions.all_reduce(comm, x, reduce_op)


@_binding("reduce", "reduce_")
def _reduce(comm: Communicator, tensors: Tensors, reduce_op: ReduceOp, root_rank: int) -> None:
    reductions.all_reduce(comm, _one(tensors), reduce_op, root_rank)


@_binding("reduce_scatter", "reduce_scatter_")
def _reduce_scatter(
    comm: Communicator, outputs: Tensors, lists: Sequence[Tensors], reduce_op: ReduceOp
) -> None:
    reductions.reduce_scatter(comm, _one(outputs), lists[0], reduce_op)


@_binding("reduce_scatter_tensor", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
def _reduce_scatter_from(
    comm: Communicator, outputs: Tensors, inputs: Tensors, reduce_op: ReduceOp
) -> None:
    for total, whole in zip(outputs, inputs, strict=True):
        parts = equal_parts("reduce_scatter_tensor", comm, whole)
        reductions.reduce_scatter(comm, total, parts, reduce_op)
