"""`torch_npu.distributed`: what torch_npu adds to `torch.distributed`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

__all__ = [
    "all_gather_into_tensor_uneven",
    "is_available",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
]


def is_hccl_available() -> bool:
    """Whether there is a "hccl" backend, as there always is.

    >>> torch.distributed.is_hccl_available()
    True
    """
    return True


is_available = is_hccl_available


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Fill `output` with the `input` of each rank of `group`, of `output_split_sizes` rows each.

    Without sizes, the ranks have equally many rows. With `async_op`, it returns a `Work`.

    >>> dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    >>> whole, own = torch.zeros(3, device="npu"), torch.arange(3.0, device="npu")
    >>> torch_npu.distributed.all_gather_into_tensor_uneven(whole, own, [3])
    >>> whole
    tensor([0., 1., 2.], device='npu:0')
    >>> dist.destroy_process_group()
    """
    if not output_split_sizes:
        return dist.all_gather_single(output, input, group, async_op)
    return dist.all_gather(list(output.split(list(output_split_sizes))), input, group, async_op)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce `input` over `group` by `op`, and fill each rank's `output` with its rows.

    The ranks get `input_split_sizes` rows each, or equally many. With `async_op`, it returns a
    `Work`.

    >>> dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    >>> own, whole = torch.zeros(3, device="npu"), torch.arange(3.0, device="npu")
    >>> torch_npu.distributed.reduce_scatter_tensor_uneven(own, whole, [3])
    >>> own
    tensor([0., 1., 2.], device='npu:0')
    >>> dist.destroy_process_group()
    """
    if not input_split_sizes:
        return dist.reduce_scatter_single(output, input, op, group, async_op)
    return dist.reduce_scatter(
        output, list(input.split(list(input_split_sizes))), op, group, async_op
    )
