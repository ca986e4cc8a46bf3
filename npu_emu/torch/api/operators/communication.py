"""The matmuls with communication: a product on each rank, and one collective before or after it.

A device overlaps the two. Here they run in turn, as the operators that a script could call itself.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from npu_emu.torch.api.dtypes import DtypeArgument
from npu_emu.torch.api.operators.arguments import values_of
from npu_emu.torch.api.operators.checks import HALVES, check_dtype, check_operands, current_chip
from npu_emu.torch.api.operators.quantisation.products import (
    npu_quant_matmul,
    npu_weight_quant_batchmatmul,
)
from npu_emu.torch.api.operators.quantisation.tensors import named_type
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import without_gradient
from npu_emu.torch.distributed.backend import group_named
from npu_emu.torch.tensors.tensor import NAME, dtype_name
from precision.adapter.hccl import SCATTERED_INNER_SIZES
from precision.errors import NoRule, UnsupportedOnChip


@operator
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: DtypeArgument = None,
    x1_dtype: DtypeArgument = None,
    x2_dtype: DtypeArgument = None,
    dequant_scale_dtype: DtypeArgument = None,
    pertoken_scale_dtype: DtypeArgument = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """MatmulAllReduce: the sum over all ranks of `x1 @ x2 + bias + x3`. Every rank's bias counts.

    Args:
        x1: `[M, K]` or `[B, S, K]` of float16 or bfloat16, or with `dequant_scale` of int8.
        x2: `[K, N]` of the same dtype, or with `antiquant_scale` of int8.
        hcom: The group's name, from its backend's `get_hccl_comm_name`.
        reduce_op: Only "sum".
        bias: `[N]`.
        antiquant_scale: With `antiquant_offset` and `antiquant_group_size`, what turns `x2` into
            floats, as in `npu_weight_quant_batchmatmul`.
        x3: Added to the rank's product, whose shape and dtype it has.
        dequant_scale: With `pertoken_scale`, what scales an int8 product, as in `npu_quant_matmul`.
        comm_quant_scale_1: Not emulated, nor are `comm_quant_scale_2` and `comm_quant_mode`.
        comm_turn: Only 0.
        group_sizes: As in `npu_quant_matmul`. So are `x1_dtype`, `x2_dtype`, `dequant_scale_dtype`
            and `pertoken_scale_dtype`.
        y_dtype: A scaled product's dtype: by default bfloat16 if its scale's is, or else float16.
        comm_mode: Which unit communicates. It changes no result.

    >>> dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    >>> hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0)
    >>> x = torch.ones(2, 256, dtype=torch.float16, device="npu")
    >>> torch_npu.npu_mm_all_reduce_base(x, x.T, hcom).tolist()
    [[256.0, 256.0], [256.0, 256.0]]
    >>> dist.destroy_process_group()
    """
    name = "npu_mm_all_reduce_base"
    limits = current_chip().hccl
    group = _checked_group(
        name, hcom, None, limits.matmul_all_reduce_ranks if limits else None, comm_turn
    )
    _check_operands(name, x1, x2, (2, 3), reduce_op)
    if comm_quant_scale_1 is not None or comm_quant_scale_2 is not None or comm_quant_mode:
        raise NoRule(f"{name}: npu-emu does not emulate comm_quant_*. Leave them out.")
    if pertoken_scale is not None and dequant_scale is None:
        raise ValueError(f"{name} takes pertoken_scale only with dequant_scale.")
    if antiquant_scale is None and (antiquant_offset is not None or antiquant_group_size):
        raise ValueError(f"{name} takes antiquant_* only with antiquant_scale.")

    def product(rows: Tensor) -> Tensor:
        if dequant_scale is not None:
            is_bfloat16 = dequant_scale.dtype == torch.bfloat16
            return npu_quant_matmul(
                rows,
                x2,
                dequant_scale,
                pertoken_scale=pertoken_scale,
                bias=bias,
                output_dtype=y_dtype or (torch.bfloat16 if is_bfloat16 else torch.float16),
                x1_dtype=x1_dtype,
                x2_dtype=x2_dtype,
                pertoken_scale_dtype=pertoken_scale_dtype,
                scale_dtype=dequant_scale_dtype,
                group_sizes=group_sizes,
            )
        if antiquant_scale is None:
            return _half_product(name, rows, x2, bias, y_dtype)
        # That operator takes a bfloat16 product's bias in float32.
        is_widened = bias is not None and rows.dtype == torch.bfloat16
        return npu_weight_quant_batchmatmul(
            rows,
            x2,
            antiquant_scale,
            antiquant_offset,
            bias=bias.float() if bias is not None and is_widened else bias,
            antiquant_group_size=antiquant_group_size,
            weight_dtype=x2_dtype,
        )

    def run() -> list[Tensor]:
        y = product(x1.flatten(0, -2)).unflatten(0, x1.shape[:-1])
        if x3 is not None:
            check_dtype(name, [y.dtype], x3=x3)
            if x3.shape != y.shape:
                raise ValueError(f"{name} needs x3 of shape {list(y.shape)}, not {list(x3.shape)}.")
            y += x3
        dist.all_reduce(y, group=group)
        return [y]

    return _forward_only(name, run, x1, x2, bias, x3)[0]


@operator
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: DtypeArgument = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """AllGatherMatmul: `(G @ x2, G)`, where `G` is all ranks' `self`, one below another.

    Args:
        self: `[M, K]` of float16 or bfloat16, or with `x2_scale` of int8.
        x2: `[K, N]` of the same dtype.
        hcom: The group's name, from its backend's `get_hccl_comm_name`.
        world_size: The group's size.
        bias: Only zeros.
        x1_scale: For int8, a float32 scale for each row of `self`.
        x2_scale: For int8, a scale for each column of `x2`.
        gather_index: Only 0, which gathers `self`.
        gather_output: If False, an empty tensor stands for `G`.
        comm_turn: Only 0.
        output_dtype: An int8 product's dtype: float16 by default, or bfloat16.
        comm_mode: "aiv" for int8. Otherwise it changes no result.

    >>> dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    >>> hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0)
    >>> x = torch.ones(2, 256, dtype=torch.float16, device="npu")
    >>> with ne.settings(chip="A100"):  # An Ascend chip needs at least two ranks.
    ...     y, rows = torch_npu.npu_all_gather_base_mm(x, x.T, hcom, 1)
    >>> y.tolist(), rows.shape
    ([[256.0, 256.0], [256.0, 256.0]], torch.Size([2, 256]))
    >>> dist.destroy_process_group()
    """
    name = "npu_all_gather_base_mm"
    group = _scattering_group(name, hcom, world_size, comm_turn)
    _check_scattered(name, self, x2, bias, "sum", comm_mode)
    if gather_index:
        raise UnsupportedOnChip(f"{name} takes only gather_index=0, not {gather_index}.")

    def gathered(x: Tensor) -> Tensor:
        whole = x.new_empty(world_size * len(x), *x.shape[1:])
        dist.all_gather_single(whole, x.contiguous(), group)
        return whole

    def run() -> list[Tensor]:
        rows, scales = gathered(self), None if x1_scale is None else gathered(x1_scale)
        y = _scaled_product(name, rows, x2, scales, x2_scale, output_dtype)
        return [y, rows if gather_output else rows.new_empty(0)]

    y, rows = _forward_only(name, run, self, x2)
    return y, rows


@operator
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: DtypeArgument = None,
    comm_mode: str | None = None,
) -> Tensor:
    """MatmulReduceScatter: this rank's share of the rows of the sum over ranks of `self @ x2`.

    `reduce_op` is "sum", and `world_size` must divide the rows. `self`, `x2`, `hcom`, `bias`,
    `x1_scale`, `x2_scale`, `comm_turn`, `output_dtype` and `comm_mode` are as in
    `npu_all_gather_base_mm`.

    >>> dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    >>> hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0)
    >>> x = torch.ones(2, 256, dtype=torch.float16, device="npu")
    >>> with ne.settings(chip="A100"):  # An Ascend chip needs at least two ranks.
    ...     torch_npu.npu_mm_reduce_scatter_base(x, x.T, hcom, 1).tolist()
    [[256.0, 256.0], [256.0, 256.0]]
    >>> dist.destroy_process_group()
    """
    name = "npu_mm_reduce_scatter_base"
    group = _scattering_group(name, hcom, world_size, comm_turn)
    _check_scattered(name, self, x2, bias, reduce_op, comm_mode)
    if len(self) % world_size:
        raise ValueError(f"{name} cannot share {len(self)} rows among {world_size} ranks.")

    def run() -> list[Tensor]:
        y = _scaled_product(name, self, x2, x1_scale, x2_scale, output_dtype)
        share = y.new_empty(len(y) // world_size, y.shape[1])
        dist.reduce_scatter_single(share, y, group=group)
        return [share]

    return _forward_only(name, run, self, x2)[0]


def _forward_only(
    name: str, run: Callable[[], list[Tensor]], *operands: Tensor | None
) -> tuple[Tensor, ...]:
    """The results of `run()`, which has no gradient and ignores autocast."""
    with torch.autocast(NAME, enabled=False):
        return without_gradient(name, run, *operands)


def _half_product(
    name: str, x1: Tensor, x2: Tensor, bias: Tensor | None, dtype: DtypeArgument
) -> Tensor:
    check_dtype(name, HALVES, x1=x1)
    check_dtype(name, [x1.dtype], x2=x2, bias=bias)
    if dtype is not None and named_type(dtype, "The result's dtype").name != dtype_name(x1.dtype):
        raise UnsupportedOnChip(f"{name} gives {x1.dtype} for these operands, not {dtype}.")
    return torch.nn.functional.linear(x1, x2.T, bias)


def _scaled_product(
    name: str,
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    dtype: DtypeArgument,
) -> Tensor:
    if x2_scale is None:
        if x1_scale is not None:
            raise ValueError(f"{name} takes x1_scale only with x2_scale.")
        return _half_product(name, x1, x2, None, dtype)
    by_row = None if x1_scale is None else x1_scale.flatten()
    return npu_quant_matmul(
        x1, x2, x2_scale.flatten(), pertoken_scale=by_row, output_dtype=dtype or torch.float16
    )


def _checked_group(
    name: str, hcom: str, size: int | None, sizes: Sequence[int] | None, comm_turn: int
) -> dist.ProcessGroup:
    """The group `hcom`. Raise unless its size is `size` and among `sizes`, where given."""
    group, chip = group_named(hcom), current_chip()
    if size not in (None, group.size()):
        raise ValueError(f"{name} got world_size={size} for a group of {group.size()} ranks.")
    if sizes is not None and group.size() not in sizes:
        takes = f"takes {' or '.join(map(str, sizes))} ranks" if sizes else "does not exist"
        raise UnsupportedOnChip(
            f"{name} on {chip.name} {takes}, and this group has {group.size()}. "
            "Call the matmul and the collective one after the other."
        )
    if comm_turn:
        raise UnsupportedOnChip(f"{name} takes only comm_turn=0, not {comm_turn}.")
    return group


def _scattering_group(name: str, hcom: str, size: int, comm_turn: int) -> dist.ProcessGroup:
    limits = current_chip().hccl
    return _checked_group(
        name, hcom, size, limits.scattered_matmul_ranks if limits else None, comm_turn
    )


def _check_operands(name: str, x1: Tensor, x2: Tensor, axes: Sequence[int], reduce_op: str) -> None:
    check_operands(name, x1, x2)
    if x1.dim() not in axes or x2.dim() != 2 or x1.shape[-1] != len(x2):
        raise ValueError(
            f"{name} cannot multiply the shapes {list(x1.shape)} and {list(x2.shape)}."
        )
    if reduce_op != "sum":
        raise UnsupportedOnChip(f"{name} takes only reduce_op='sum', not {reduce_op!r}.")
    if x1.mT.is_contiguous() and not x1.is_contiguous():
        raise UnsupportedOnChip(f"{name} takes no transposed left operand. Call .contiguous().")


def _check_scattered(
    name: str, x1: Tensor, x2: Tensor, bias: Tensor | None, reduce_op: str, comm_mode: str | None
) -> None:
    """Check the operands of a matmul whose left operand or result is shared out among ranks."""
    _check_operands(name, x1, x2, (2,), reduce_op)
    check_operands(name, x1, bias)
    sizes, chip = SCATTERED_INNER_SIZES, current_chip()
    if len(x2) not in sizes and not chip.is_reference:
        raise UnsupportedOnChip(
            f"{name} on {chip.name} needs {sizes.start} <= K < {sizes.stop}, not K = {len(x2)}. "
            "Call the matmul and the collective one after the other."
        )
    if bias is not None and values_of(bias).any():
        raise UnsupportedOnChip(f"{name} takes no bias but zeros. Add it to the result.")
    if x1.dtype == torch.int8 and comm_mode != "aiv":
        raise UnsupportedOnChip(f"{name} takes int8 only with comm_mode='aiv'.")
