"""In-place and `out=` operators: the plain operator, and then a Cast into the target."""

from collections.abc import Iterable

import torch

from npu_emu.torch import private, schemas
from npu_emu.torch.execution import memory_check
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import tensors_in

# Operators that PyTorch reduces in the dtype of `out`, as if that were given as `dtype=`.
_REDUCE_IN_OUT_DTYPE = frozenset(("sum", "nansum", "mean", "prod", "cumsum", "cumprod"))


def by_functional_form(compute: Function, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an in-place or `out=` operator: `compute` its functional form, and copy that."""
    if not (form := schemas.functional_form(op)):
        return NotImplemented
    outs = schemas.out_names(op)
    targets = list(tensors_in([kwargs[name] for name in outs] or args[:1]))
    given: Kwargs = {name: x for name, x in kwargs.items() if name not in outs}
    with on_host():
        if torch.Tag.pointwise in form.tags:
            _refuse_partial_overlap(targets[0], tensors_in(args))
    if outs and targets:
        args, given = _working_in(targets[0].dtype, schemas.aten_name(op), args, given)
    with memory_check.in_workspace.set(True):
        values = compute(form, args, given)

    for target, value in zip(targets, tensors_in([values]), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
            )
        if value.shape != target.shape and not outs:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(value.shape)}"
            )
        with on_host():
            if value.shape != target.shape:
                target.resize_(value.shape)
            target.copy_(converted(value, target.dtype))
    returned = len(private.schema(op).returns)
    return targets[0] if returned == 1 else tuple(targets) if returned else None


def _working_in(dtype: torch.dtype, name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A call's arguments, changed for the operators that compute in the `dtype` of `out`."""
    if dtype == torch.float64:  # The chip can store float64, but cannot compute in it.
        return args, kwargs
    if name in _REDUCE_IN_OUT_DTYPE and kwargs.get("dtype") is None:
        return args, {**kwargs, "dtype": dtype}
    if name in ("var", "std", "logsumexp") and args[0].is_floating_point():
        x = args[0]
        # `logsumexp` subtracts the maximum before it narrows.
        wanted = torch.promote_types(x.dtype, dtype) if name == "logsumexp" else dtype
        return (x.to(wanted) if dtype.is_floating_point else x, *args[1:]), kwargs
    if name == "normal":  # `normal` takes integer operands only because it draws into `out`.
        return private.tree_map_only(
            torch.Tensor, lambda x: x if x.is_floating_point() else x.to(dtype), args
        ), kwargs
    return args, kwargs


def _refuse_partial_overlap(target: torch.Tensor, operands: Iterable[torch.Tensor]) -> None:
    """Raise, as PyTorch does, if an operand shares only part of the target's memory."""
    start = target.data_ptr()
    for x in operands:
        is_shifted = -x.nbytes < x.data_ptr() - start < target.nbytes and (
            x.data_ptr() != start or x.nbytes != target.nbytes
        )
        if is_shifted and x.is_contiguous() and target.is_contiguous():
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to "
                "tensor refer to a single memory location. Please clone() the tensor first."
            )
