"""Where each of PyTorch's operators goes, once autograd and autocast have had their turn."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.distributed import operators as collectives
from npu_emu.torch.execution import (
    ai_cpu,
    cpu_fallback,
    generators,
    memory_check,
    origins,
    overflow_tracking,
)
from npu_emu.torch.execution.cpu_fallback import is_inexact
from npu_emu.torch.execution.shadows import following
from npu_emu.torch.kernels import data_movement, registry
from npu_emu.torch.kernels.casts import cast_overflows, converted
from npu_emu.torch.kernels.elementwise import numbers
from npu_emu.torch.private import DispatchKey, Operator
from npu_emu.torch.routing import device_rules, references
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors import storage_calls
from npu_emu.torch.tensors.host import on_host, on_host_deferred
from npu_emu.torch.tensors.tensor import Tensor, adopt, dtype_name, storage_of, tensors_in
from precision.adapter.refusals import Treatment
from precision.errors import UnsupportedOnChip

_META = torch.device("meta")
_COPY = torch.ops.aten.copy_.default  # It replaces every element of its first operand.
# Operators that PyTorch reduces in the dtype of `out`, as if that were given as `dtype=`.
_REDUCE_IN_OUT_DTYPE = frozenset(("sum", "nansum", "mean", "prod", "cumsum", "cumprod"))
_DEEPEST_DECOMPOSITION = 2  # Stops a decomposition that calls itself from recursing forever.
_decomposing: PerThread[list[Operator]] = PerThread([])


def route(cls: type, op: Operator, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    """Run one of PyTorch's operators on device tensors. This is `Tensor.__torch_dispatch__`."""
    if len(types) > 1 and any(map(private.is_dtensor_class, types)):
        return NotImplemented  # DTensor calls the operator again, on its local tensors.
    kwargs = kwargs or {}
    with private.without_functions():
        if kwargs.get("device") == _META:  # Forward-mode autograd infers shapes on "meta".
            with on_host_deferred():
                return op(*args, **kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if op.namespace in collectives.NAMESPACES:
            return collectives.run(op, args, kwargs, tensors)
        storage_calls.prepare(op, args)
        if data_movement.is_view(op):
            device = next(x for x in tensors if isinstance(x, Tensor)).get_device()
            with on_host_deferred():
                return _adopted(op(*args, **kwargs), device, tensors)
        if key := _composite_key(op):
            return _by_definition(op, key, args, kwargs, tensors)

        written = args[0] if op is _COPY else None
        origin = origins.of_operands(tensors, written, storage_calls.touches_memory(op))
        if references.arithmetic.value:
            with origins.running(origin):
                result = references.run(op, args, kwargs)
            if result is not NotImplemented:
                with on_host_deferred():
                    return _adopted(result, origin.device, tensors)
        memory_check.check_operator(origin.device, op, args, kwargs, tensors)
        host_rule = device_rules.check_operator(op, args, kwargs, tensors, origin)

        def run() -> object:
            if host_rule:
                result = cpu_fallback.run_as_device_does(op, *_seeded(op, args, kwargs), host_rule)
            else:
                result = _result(op, args, kwargs, tensors)
            with on_host_deferred():
                return _adopted(result, origin.device, tensors)

        with origins.running(origin):
            if following.is_on() and _needs_shadow(op, args, kwargs, tensors):
                run = functools.partial(following.operator, op, args, kwargs, run)
            result = overflow_tracking.operator(op, args, kwargs, run)
        if isinstance(written, Tensor):
            block = storage_of(written).block
            block.epoch = block.owner.epoch  # Rewritten, so no longer stale from a device restart.
        return result


def _needs_shadow(
    op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]
) -> bool:
    """Whether `op` may give other values in a report's float64 run than it does on the chip."""
    if data_movement.is_blank(op) or not storage_calls.touches_memory(op):
        return False
    return not data_movement.only_moves_values(op, args, kwargs) or following.differ(tensors)


def _adopted(result: object, device: int, operands: Sequence[torch.Tensor]) -> object:
    if isinstance(result, list | tuple):
        parts = [_adopted(x, device, operands) for x in result]
        return parts if isinstance(result, list) else tuple(parts)
    is_users = not isinstance(result, Tensor) and any(result is x for x in operands)
    if is_users or not isinstance(result, torch.Tensor):
        return result
    return adopt(result, device)


@functools.cache
def _composite_key(op: Operator) -> Any:
    """The dispatch key of PyTorch's own definition of `op`, if it only calls other operators."""
    name = schemas.aten_name(op)
    is_random_like = name.endswith("_like") and torch.Tag.nondeterministic_seeded in op.tags
    keys = [DispatchKey.CompositeImplicitAutograd]  # Such ops arrive whole only with autograd off.
    if name.startswith("_foreach_") or is_random_like or not name:
        keys.append(DispatchKey.CompositeExplicitAutograd)
    if not name:
        keys.insert(0, DispatchKey.PrivateUse1)  # A user's own kernel for "npu".
    defined = (key for key in keys if private.has_kernel(op, key))
    return None if registry.find(op) else next(defined, None)


def _by_definition(
    op: Operator, key: Any, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]
) -> Any:
    call = functools.partial(private.call_kernel, op, key, *args, **kwargs)
    name, is_mutable = schemas.aten_name(op), bool(schemas.written_names(op))
    if name.startswith("_foreach_") and is_mutable and not schemas.out_names(op):
        torch.autograd.graph.increment_version(args[0])  # `_foreach_` writes bump no version.
    if name or key == DispatchKey.PrivateUse1:
        return call()
    return cpu_fallback.run_watched(private.schema(op).name, call, tensors, is_mutable)


def _result(op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> object:
    """Run `op` by our kernel, an exact CPU kernel or a decomposition, or else the CPU fallback."""
    name = schemas.aten_name(op)
    if not data_movement.is_blank(op):
        cpu_fallback.write_count.value += 1
    kernel = registry.find(op)

    if not name:
        result = _by_decomposition(op, args, kwargs)
    elif kernel and kernel.takes_any_dtype:
        result = _by_kernel(op, args, kwargs)
    elif generators.takes_generator(op) and not _has_kernel(op):
        result = cast_overflows(cpu_fallback.run(op, *_seeded(op, args, kwargs)))
    elif data_movement.only_moves_values(op, args, kwargs):
        result = data_movement.move(op, args, kwargs, _by_functional_form)
    else:
        result = _computed(op, args, kwargs, tensors)
    if result is NotImplemented:
        result = cpu_fallback.run(op, *_seeded(op, args, kwargs))
        # A sparse result has no place on a device, so the caller raises for it instead.
        if all(x.layout is torch.strided for x in tensors_in([result])):
            cpu_fallback.name_fallback(private.schema(op).name, tensors)
    return result


def _seeded(op: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A call's arguments for PyTorch's CPU kernel, with a CPU generator if it draws from one."""
    draws = generators.takes_generator(op)
    return generators.seeded_arguments(op, args, kwargs) if draws else (args, kwargs)


def _computed(op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> object:
    floats = list(filter(is_inexact, tensors))
    if _rounds_nothing(op, args, kwargs, floats):
        return cpu_fallback.run(op, args, kwargs)
    placed = device_rules.placement(op, args, kwargs, tensors)
    if placed and placed.treatment in ai_cpu.UNITS:
        return _in_own_dtype(op, args, kwargs, placed)
    if not floats or _may_give_nothing(op, tensors):
        # An integer or empty result needs no emulation, so run on the CPU and see if it is one.
        result = cpu_fallback.run(op, args, kwargs)
        if not any(is_inexact(x) and x.numel() for x in tensors_in([result])):
            return result
    if placed and placed.treatment is Treatment.UNSUPPORTED:
        raise device_rules.unsupported(op, placed)
    if placed and placed.treatment is Treatment.IN_FLOAT32:
        return _in_float32(op, args, kwargs)

    has_complex_number = any(isinstance(x, complex) for x in (*args, *kwargs.values()))
    if not (has_complex_number or any(x.is_complex() for x in floats)):
        has_formats = all(
            dtype_name(x.dtype) in cpu_fallback.FORMATS for x in floats if x.itemsize == 1
        )
        if has_formats and (result := _by_kernel(op, args, kwargs)) is not NotImplemented:
            return result
        for attempt in (_by_functional_form, _by_decomposition):
            if (result := attempt(op, args, kwargs)) is not NotImplemented:
                return result
    return NotImplemented


def _has_kernel(op: Operator) -> bool:
    """Whether npu-emu has an emulated kernel for `op`, or for its out-of-place form."""
    form = schemas.functional_form(op)
    return bool(registry.find(op) or (form and registry.find(form)))


def _rounds_nothing(
    op: Operator, args: Args, kwargs: Kwargs, floats: Sequence[torch.Tensor]
) -> bool:
    """Whether `op`'s in-place target is empty, or if it has none, all its float inputs are."""
    outs = list(tensors_in(kwargs[name] for name in schemas.out_names(op)))
    read = [x for x in floats if not any(x is out for out in outs)]
    is_written = schemas.written_names(op) and not outs
    return not any(x.numel() for x in (tensors_in(args[:1]) if is_written else read)) and bool(read)


def _may_give_nothing(op: Operator, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `op` has an empty operand and writes to no argument, so its result may be empty."""
    # The last tensor of `batch_norm_backward` is a workspace, which is always empty: ignore it.
    operands = tensors[:-1] if schemas.aten_name(op) == "batch_norm_backward" else tensors
    return not schemas.written_names(op) and not all(x.numel() for x in operands)


def _in_own_dtype(
    op: Operator, args: Args, kwargs: Kwargs, placed: device_rules.Placement
) -> object:
    """Run an operator in a dtype that has no emulated kernel. A narrower target gets a Cast."""
    if (result := _by_functional_form(op, args, kwargs)) is not NotImplemented:
        return result
    fact = placed.rule.treatment.fact
    return ai_cpu.run(op, *_seeded(op, args, kwargs), placed.dtype, placed.treatment, fact)


def _in_float32(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run a float64 reduction of `args[0]` in float32, and widen its result."""
    if (result := _by_functional_form(op, args, kwargs)) is not NotImplemented:
        return result
    named = {**kwargs, "dtype": torch.float32} if kwargs.get("dtype") else kwargs
    with device_rules.within_operator.set(True):
        return converted(op(args[0].float(), *args[1:], **named), torch.float64)


def _on_host_for(kernel: registry.Kernel | None) -> on_host_deferred:
    return on_host_deferred() if kernel and kernel.fuses else on_host()


def _by_kernel(op: Operator, args: Args, kwargs: Kwargs) -> object:
    if not (kernel := registry.find(op)) or kernel.is_composite:
        return NotImplemented
    try:
        with _on_host_for(kernel):
            return kernel.function(*args, **kwargs)
    except UnsupportedOnChip:
        raise
    except (TypeError, ValueError):
        cpu_fallback.raise_pytorchs_error(op, args, kwargs)
        raise  # PyTorch accepts these arguments, so the error is a bug in our kernel.


def _by_decomposition(op: Operator, args: Args, kwargs: Kwargs) -> object:
    kernel = registry.find(op)
    ours = kernel.function if kernel and kernel.is_composite else None
    theirs: Function | None = private.decompositions.get(op)
    if not (ours or theirs) or _decomposing.value.count(op) >= _DEEPEST_DECOMPOSITION:
        return NotImplemented

    def placed(x: torch.Tensor) -> torch.Tensor:
        # Move CPU constants made by PyTorch's C++ to the NPU, as decompositions check devices.
        stays = isinstance(x, Tensor) or schemas.written_names(op)
        return x if stays else adopt(x.clone(), origins.current().device)

    with _on_host_for(kernel):
        args, kwargs = private.tree_map_only(torch.Tensor, placed, (args, kwargs))
    _decomposing.value.append(op)
    try:
        with device_rules.within_operator.set(True):
            if ours and (result := ours(*args, **kwargs)) is not NotImplemented:
                return result
            with numbers.within_kernel():  # On a device, the operator is one kernel.
                return theirs(*args, **kwargs) if theirs else NotImplemented
    finally:
        _decomposing.value.pop()


def _by_functional_form(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an in-place or `out=` operator: its functional form, then a Cast into the target."""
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
        if key := _composite_key(form):
            values = private.call_kernel(form, key, *args, **given)
        else:  # Bypass PyTorch's dispatcher, which would reserve device memory for the result.
            values = _result(form, args, given, list(tensors_in([*args, *given.values()])))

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
    if name in _REDUCE_IN_OUT_DTYPE and kwargs.get("dtype") is None:
        return args, {**kwargs, "dtype": dtype}
    if dtype == torch.float64:  # A device's `to` would give float32.
        return args, kwargs
    if name in ("var", "std", "logsumexp") and args[0].is_floating_point():
        x = args[0]
        # PyTorch's `logsumexp` subtracts the maximum of `x` before narrowing to `dtype`.
        wanted = torch.promote_types(x.dtype, dtype) if name == "logsumexp" else dtype
        return (x.to(wanted) if dtype.is_floating_point else x, *args[1:]), kwargs
    if name == "normal":  # `normal` accepts integer operands only when given `out`: cast them.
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
