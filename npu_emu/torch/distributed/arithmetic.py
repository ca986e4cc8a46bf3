"""The arithmetic of a reduction across ranks, on what one rank holds. It takes CPU tensors."""

from typing import NamedTuple, cast

import jax
import numpy as np
import torch

from npu_emu.dispatch.observing import messages
from npu_emu.ops.collectives import reduce_parts
from npu_emu.state import observers
from npu_emu.torch.distributed.movements import Tensors
from npu_emu.torch.execution import cpu_fallback, memory_check, origins
from npu_emu.torch.execution.launch import dispatched, launch
from npu_emu.torch.kernels import registry
from npu_emu.torch.private import Operator
from npu_emu.torch.tensors.tensor import as_array, as_tensor, dtype_name
from precision.collectives import Tree, combine, tree_for
from precision.errors import UnsupportedOnChip
from precision.modes import Collective, Reduction, Unit
from precision.policy import TENSOR_FORMATS_BY_NAME
from precision.policy.steps import amend, in_one_type

BITWISE = {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}
_IN_NUMPY = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_OTHER_THAN_SUMS = {"PRODUCT": "prod", "MIN": "min", "MAX": "max"}


class ReduceOp(NamedTuple):
    """A member of `torch.distributed.ReduceOp`, by its `name`, and PREMUL_SUM's `factor`."""

    name: str
    factor: float | torch.Tensor | None = None

    @property
    def reduction(self) -> Reduction:
        """What combines two ranks' values. A bitwise operator takes a sum's order."""
        return cast(Reduction, _OTHER_THAN_SUMS.get(self.name, "sum"))

    def check_takes(self, dtype: torch.dtype) -> None:
        """Raise if the operator has no meaning for `dtype`, or npu-emu no arithmetic."""
        is_float = dtype.is_floating_point
        if dtype.is_complex or (is_float and dtype.itemsize == 1):
            remedy = "Reduce its values in float16, bfloat16 or float32."
        elif self.name in (BITWISE if is_float else ["PREMUL_SUM"]):
            remedy = f"It is for {'integers' if is_float else 'floats'}."
        elif self.name == "AVG" and dtype == torch.bool:
            remedy = "Convert the tensor to floats."
        else:
            return
        raise UnsupportedOnChip(f"ReduceOp.{self.name} cannot take {dtype_name(dtype)}. {remedy}")


class Reducer(NamedTuple):
    """Reduces the slices of one call of `collective`, among `ranks` ranks, in `dtype`."""

    collective: Collective
    op: ReduceOp
    ranks: int
    dtype: torch.dtype

    def tree(self, owner: int) -> Tree:
        """The order of the ranks' values in the slice that the rank `owner` owns."""
        settings, type = origins.current().settings, cpu_fallback.element_format(self.dtype)
        return tree_for(settings, self.collective, self.ranks, owner, type, self.op.reduction)

    def prepare(self, x: torch.Tensor) -> None:
        """Multiply this rank's input in place, if the operator is PREMUL_SUM."""
        if self.op.factor is not None and x.numel():
            self._apply(torch.ops.aten.mul.Tensor, x, self.op.factor)

    def reduce(self, parts: Tensors, owner: int) -> torch.Tensor:
        """The reduction of `parts`, which are all ranks' values in the slice of rank `owner`."""
        if self.ranks == 1 or not parts[0].numel():
            return parts[0]
        if dtype_name(self.dtype) not in TENSOR_FORMATS_BY_NAME:
            return self._in_numpy(parts, owner)
        named = {"collective": self.collective, "reduction": self.op.reduction, "owner": owner}
        with memory_check.in_workspace.set(True):  # HCCL has buffers of its own.
            total = launch(dispatched(reduce_parts, **named), *parts)
        jax.effects_barrier()
        return total

    def finish(self, total: torch.Tensor) -> None:
        """Divide a sum in place, if the operator is AVG."""
        if self.op.name != "AVG" or not total.numel():
            return
        if self.dtype.is_floating_point:
            self._apply(torch.ops.aten.div.Tensor, total, self.ranks)
        else:
            total.div_(self.ranks, rounding_mode="trunc")

    def _apply(self, op: Operator, x: torch.Tensor, other: object) -> None:
        """Replace `x` by `op(x, other)`, as the device computes that."""
        kernel = registry.find(op)
        assert kernel
        function = kernel.function if dtype_name(self.dtype) in TENSOR_FORMATS_BY_NAME else op
        with memory_check.in_workspace.set(True):
            x.copy_(function(x, other))

    def _in_numpy(self, parts: Tensors, owner: int) -> torch.Tensor:
        """Reduce integers, which wrap, or float64, for which a device has IEEE arithmetic."""
        function = BITWISE.get(self.op.name) or _IN_NUMPY[self.op.reduction]
        faults: list[str] = []
        with np.errstate(all="call", under="ignore", call=lambda kind, _: faults.append(kind)):
            total = combine(list(map(as_array, parts)), function, self.tree(owner))
        if self.dtype.is_floating_point:
            context, type = origins.current().context(), cpu_fallback.element_format(self.dtype)
            reason = "HCCL reduces it in float64"
            lowering = in_one_type(self.collective, type, context.settings, Unit.VECTOR, reason)
            verdict = "overflow" if faults else "ok"
            row = messages.UnmeasuredCall(context, amend(lowering, "hccl.reducible"), verdict)
            observers.publish(row)
        return as_tensor(total)
