"""Where each of PyTorch's operators goes, once autograd and autocast have had their turn."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch._decomp
from torch.utils._pytree import tree_map_only

from npu_emu.ops import observers
from npu_emu.settings import scoped
from npu_emu.torch import fusion, generators, sites
from npu_emu.torch.kernels import registry
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.movers import is_defined, is_mover, is_view, overwrites
from npu_emu.torch.tensor import (
    Tensor,
    adopt,
    dtype_name,
    on_host,
    storage_of,
    tensors_in,
    without_functions,
)
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, FLOATS

Operator = Any  # PyTorch's `OpOverload`.
Args = Sequence[Any]
Kwargs = Mapping[str, Any]

_Key = torch._C.DispatchKey
_DEEPEST_DECOMPOSITION = 2  # Deeper than this within itself, it goes round in a circle.
_FORMATS = {format.dtype.name: format for format in FLOATS if format.dtype}


class HostFallbackWarning(UserWarning):
    """An operator is not emulated, and ran in PyTorch's CPU arithmetic.

    >>> with pytest.warns(npu_emu.torch.HostFallbackWarning, match="aten::lgamma"):
    ...     _ = torch.ones(1).npu().lgamma()
    """

    __module__ = "npu_emu.torch"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.decomposing: list[Operator] = []


_thread = _Thread()


def route(cls: type, op: Operator, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    """`Tensor.__torch_dispatch__`."""
    kwargs = kwargs or {}
    with without_functions():
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if is_view(op):
            first = next(x for x in tensors if isinstance(x, Tensor))
            return _adopted(_on_host(op, args, kwargs), first.get_device(), tensors)
        if key := _composite_key(op):
            if op.name().startswith("aten::_foreach_") and op._opname.endswith("_"):
                torch.autograd.graph.increment_version(args[0])  # Its loop is below autograd here.
            return op._op_dk(key, *args, **kwargs)

        written = args[0] if overwrites(op) else None
        with sites.at(site := sites.site_of(tensors, written)):
            result = _adopted(_result(op, args, kwargs, tensors), site.device, tensors)
        if isinstance(written, Tensor):
            block = storage_of(written).block
            block.epoch = block.owner.epoch  # It is safe again after a restart.
        return result


def _adopted(result: Any, device: int, operands: Sequence[torch.Tensor]) -> Any:
    if isinstance(result, list | tuple):
        parts = [_adopted(x, device, operands) for x in result]
        return parts if isinstance(result, list) else tuple(parts)
    is_users = not isinstance(result, Tensor) and any(result is x for x in operands)
    if is_users or not isinstance(result, torch.Tensor):
        return result
    with on_host():
        return adopt(result, device)


def _on_host(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    with on_host():
        return op(*args, **kwargs)


@functools.cache
def _composite_key(op: Operator) -> Any:
    """The key of PyTorch's own definition, if that only calls other operators."""
    is_loop = op.name().startswith("aten::_foreach_")
    is_random_like = op._opname.endswith("_like") and torch.Tag.nondeterministic_seeded in op.tags
    keys = [_Key.CompositeImplicitAutograd]  # Autograd expands these, unless it is off.
    if is_loop or is_random_like or op.namespace != "aten":
        keys.append(_Key.CompositeExplicitAutograd)
    if op.namespace != "aten":
        keys.insert(0, _Key.PrivateUse1)  # A user's own kernel for "npu".
    return None if registry.find(op) else next((key for key in keys if is_defined(op, key)), None)


def _result(op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> Any:
    kernel = registry.find(op)
    if not (kernel and kernel.fuses):
        fusion.flush()
    if kernel and kernel.takes_any_dtype:
        with on_host():
            return kernel.function(*args, **kwargs)
    if generators.takes_generator(op) and not _is_computed(op):
        return _on_host(op, *generators.seeded_arguments(op, args, kwargs))
    if is_mover(op, args, kwargs):
        return _on_host(op, args, kwargs)

    floats = list(filter(_is_inexact, tensors))
    if _is_idle(op, args, kwargs, floats):
        fusion.flush()
        return _on_host(op, args, kwargs)
    if not floats or not (op._schema.is_mutable or all(x.numel() for x in tensors)):
        # Integers are exact anywhere, and so is an empty result. Only running it tells.
        fusion.flush()
        result = _on_host(op, args, kwargs)
        if not any(_is_inexact(x) and x.numel() for x in tensors_in([result])):
            return result
    _refuse_float64(op, floats, kwargs)

    if not any(x.is_complex() for x in floats) and not _has_complex_number(args, kwargs):
        for attempt in (_by_kernel, _by_functional_form, _by_decomposition):
            if (result := attempt(op, args, kwargs)) is not NotImplemented:
                return result
    return _fallen_back(op, args, kwargs, floats)


def _is_computed(op: Operator) -> bool:
    """Whether we have a kernel for it, or for its functional form."""
    form = _functional_form(op)
    return bool(registry.find(op) or (form and registry.find(form)))


def _is_idle(op: Operator, args: Args, kwargs: Kwargs, floats: Sequence[torch.Tensor]) -> bool:
    """Whether a call has no element to round."""
    outs = [kwargs[x.name] for x in op._schema.arguments if x.is_out]
    read = [x for x in floats if not any(x is out for out in outs)]
    is_written = op._schema.is_mutable and not outs
    return not any(x.numel() for x in (tensors_in(args[:1]) if is_written else read)) and bool(read)


def _is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _has_complex_number(args: Args, kwargs: Kwargs) -> bool:
    return any(isinstance(x, complex) for x in (*args, *kwargs.values()))


def _refuse_float64(op: Operator, floats: Sequence[torch.Tensor], kwargs: Kwargs) -> None:
    deciding = [x for x in floats if x.dim()] or floats  # Others are as Python numbers are.
    if {torch.float64, torch.complex128} & {kwargs.get("dtype"), *(x.dtype for x in deciding)}:
        chip = sites.settings_for(sites.current().origin).chip
        raise UnsupportedOnChip(
            f"{op.name()} cannot take float64 on {chip}: the chip has no such arithmetic. "
            "Convert the operands with .float(), or compute on .cpu() copies."
        )


def _by_kernel(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    if not (kernel := registry.find(op)) or kernel.is_composite:
        return NotImplemented
    try:
        with on_host():
            return kernel.function(*args, **kwargs)
    except UnsupportedOnChip:
        raise
    except (TypeError, ValueError):
        # Either PyTorch refuses these arguments too, in its own words, or the kernel lacks a case.
        fusion.flush()
        with on_host():
            copies, named = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            op(*copies, **named)
        return NotImplemented


@functools.cache
def _functional_form(op: Operator) -> Operator | None:
    """For an in-place or `out=` operator, the one that returns its result instead."""

    def inputs(op: Operator) -> list[str]:
        return [str(a.type) for a in op._schema.arguments if not a.is_out]

    if not op._schema.is_mutable or op.namespace != "aten" or not op._schema.returns:
        return None
    packet = getattr(torch.ops.aten, op._opname.removesuffix("_"), None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    pure = (x for x in forms if not x._schema.is_mutable and inputs(x) == inputs(op))
    return next((x for x in pure if torch._C._dispatch_has_kernel(x.name())), None)


def _by_functional_form(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    if not (form := _functional_form(op)):
        return NotImplemented
    outs = [a.name for a in op._schema.arguments if a.is_out]
    targets = list(tensors_in([kwargs[name] for name in outs] or args[:1]))
    given = {name: x for name, x in kwargs.items() if name not in outs}
    if torch.Tag.pointwise in form.tags:
        _refuse_partial_overlap(targets[0], tensors_in(args))
    if key := _composite_key(form):
        values = form._op_dk(key, *args, **given)
    else:  # Not through the dispatcher, which would reserve device memory for the result.
        values = _result(form, args, given, list(tensors_in([*args, *given.values()])))
    fusion.flush()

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
            target.resize_(value.shape) if value.shape != target.shape else None
            target.copy_(converted(value, target.dtype))
    return targets[0] if len(op._schema.returns) == 1 else tuple(targets)


def _refuse_partial_overlap(target: torch.Tensor, operands: Iterable[torch.Tensor]) -> None:
    """As PyTorch does, for the result would depend on the order of the elements."""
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


def _by_decomposition(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    kernel = registry.find(op)
    ours = [kernel.function] if kernel and kernel.is_composite else []
    theirs: Callable[..., Any] | None = torch._decomp.decomposition_table.get(op)
    if _thread.decomposing.count(op) >= _DEEPEST_DECOMPOSITION:
        return NotImplemented

    def placed(x: torch.Tensor) -> torch.Tensor:
        # PyTorch's C++ makes its constants on the CPU, and its decompositions check the device.
        with on_host():
            stays = isinstance(x, Tensor) or op._schema.is_mutable
            return x if stays else adopt(x.clone(), sites.current().device)

    args, kwargs = tree_map_only(torch.Tensor, placed, (args, kwargs))
    _thread.decomposing.append(op)
    try:
        results = (f(*args, **kwargs) for f in (*ours, theirs) if f)
        return next((x for x in results if x is not NotImplemented), NotImplemented)
    finally:
        _thread.decomposing.pop()


def _fallen_back(op: Operator, args: Args, kwargs: Kwargs, floats: Sequence[torch.Tensor]) -> Any:
    fusion.flush()
    result, site = _on_host(op, args, kwargs), sites.current()
    name = op.name().partition(".")[0]
    with scoped(
        site.overrides() | {"node": site.origin.node, "source": site.origin.source}
    ) as here:
        format = _FORMATS.get(dtype_name(floats[0].dtype) if floats else "", FLOAT32)
        for listen in observers.on_fallback:
            listen(here, name, format)
    warnings.warn(
        f"The operator {name} is not emulated, and falls back to the host. Its results are "
        "PyTorch's on a CPU.",
        HostFallbackWarning,
        stacklevel=1,  # One line for all, so that Python shows each operator once.
    )
    return result
