"""The calls to a process group that a device refuses. npu-emu reports them, and runs them."""

import warnings
from collections.abc import Iterator, Sequence

import torch

from npu_emu.dispatch.refusals import refuse
from npu_emu.dispatch.sources import calling_line
from npu_emu.torch.distributed.arithmetic import BITWISE, ReduceOp
from npu_emu.torch.distributed.communicator import Communicator
from npu_emu.torch.execution import cpu_fallback, origins
from npu_emu.torch.tensors.tensor import dtype_name
from precision.adapter import hccl
from precision.chips import Chip

Refusal = tuple[str, str, str]  # The problem, its remedy, and the key of the fact behind it.


def check(
    name: str, comm: Communicator, tensors: Sequence[torch.Tensor], op: ReduceOp | None = None
) -> None:
    """Report what a device would refuse in the call `name`, which reduces by `op` if given."""
    if op:
        op.check_takes(tensors[0].dtype)
    chip = origins.current().settings.hardware
    for refusal in (
        *_of_tensors(name, comm, tensors),
        *(_of_reduction(name, chip, tensors[0].dtype, op) if op else ()),
    ):
        _refuse(name, tensors[0], refusal)


def check_gather(x: torch.Tensor, is_through_dist: bool) -> None:
    """Warn, as torch_npu does, of `dist.gather`, and report a call of the backend's own."""
    context = origins.current().context()
    chip, rule = context.settings.hardware, hccl.GATHERS_IF_COMPATIBLE
    if chip.is_reference or (context.run.is_compatible and rule.on(chip)):
        return
    if not is_through_dist:
        _refuse("gather", x, ("HCCL has no gather.", "Call torch.distributed.gather.", rule.fact))
    elif x.dtype != torch.uint8:  # Those are `gather_object`'s bytes, of which it does not warn.
        file, _, line = (calling_line() or "").rpartition(":")
        message = "HCCL has no gather, so a device runs all_gather in its place."
        warnings.warn_explicit(message, UserWarning, file, int(line or 0), registry=_shown)


_shown: dict[str | tuple[str, type[Warning], int], int] = {}


def _refuse(name: str, x: torch.Tensor, refusal: Refusal) -> None:
    refuse(origins.current().context(), name, *refusal, cpu_fallback.element_format(x.dtype))


def _of_tensors(
    name: str, comm: Communicator, tensors: Sequence[torch.Tensor]
) -> Iterator[Refusal]:
    if comm.backend_name == "gloo":
        yield "gloo takes no device tensors.", 'Make the group with "hccl".', "hccl.tensors"
    if not all(x.is_contiguous() for x in tensors):
        yield "HCCL takes only contiguous tensors.", "Call .contiguous() first.", "hccl.tensors"
    if any(x.is_complex() for x in tensors):
        yield "HCCL has no complex dtype.", "Pass torch.view_as_real of it.", "hccl.tensors"
    if name == "all_to_all_single" and not all(x.dim() for x in tensors):
        yield "A device needs tensors with an axis.", "Use .view(1).", "hccl.refused_forms"


def _of_reduction(name: str, chip: Chip, dtype: torch.dtype, op: ReduceOp) -> Iterator[Refusal]:
    own, wider = dtype_name(dtype), "float32" if dtype.is_floating_point else "int32"
    through_int32 = () if name.startswith("reduce_scatter") else hccl.THROUGH_INT32
    remedy = f"Convert the tensor to {wider}."
    if own not in hccl.REDUCIBLE.on(chip) and own not in through_int32:
        yield f"HCCL cannot reduce {own} here.", remedy, hccl.REDUCIBLE.fact
    elif op.name == "PRODUCT" and own in hccl.LACK_PRODUCT:
        yield f"HCCL has no PRODUCT of {own}.", remedy, "hccl.library_types"
    if op.name in BITWISE:
        yield f"HCCL has no {op.name}.", "For flags, use MIN or MAX.", "hccl.reductions"
    if op.name == "AVG" and not (dtype.is_floating_point or hccl.AVERAGES_INTEGERS.on(chip)):
        yield f"A device has no AVG of {own}.", "Use SUM, and then divide.", "hccl.reductions"
