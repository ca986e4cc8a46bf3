"""What happens to a user's call on device tensors, before PyTorch's dispatcher sees it."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from npu_emu.dispatch.observing.messages import BackwardRan
from npu_emu.state import observers
from npu_emu.state.store import current_context
from npu_emu.torch import private, schemas
from npu_emu.torch.distributed import operators as collectives
from npu_emu.torch.execution import cpu_fallback, origins
from npu_emu.torch.kernels.casts import in_transfer
from npu_emu.torch.kernels.elementwise import fills
from npu_emu.torch.kernels.registry import REPLACEMENTS
from npu_emu.torch.routing import autocast, device_rules, references
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors import tensor
from npu_emu.torch.tensors.host import synchronize
from npu_emu.torch.tensors.tensor import (
    Tensor,
    index_of,
    is_on_device,
    moved,
    npu_index,
    tensors_in,
)
from npu_emu.torch.tensors.transfers import REPLACED
from precision.adapter.refusals import WHOLE_FUNCTIONS
from precision.errors import UnsupportedOnChip

# Functions that only read or set a tensor's attributes.
_ATTRIBUTES = frozenset(
    """__get__ __set__ __delete__ size dim numel stride storage_offset is_contiguous element_size
    is_floating_point is_complex untyped_storage data_ptr requires_grad_
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
# Functions that accept CPU tensors beside device tensors, as indices, lengths or a shape to match.
_MIXED = frozenset(
    """__getitem__ __setitem__ index_put index_put_ copy_ _foreach_copy_ new new_tensor view_as
    reshape_as expand_as resize_as_ is_same_size is_set_to tensor_split ctc_loss
    _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu result_type
    _foreach_addcdiv_ _foreach_addcmul_""".split()  # noqa: SIM905
)
_TRANSFERS = ("copy_", "__setitem__", "_foreach_copy_")
_INITIAL_GRADIENTS: dict[object, str] = {
    torch.autograd.backward: "grad_tensors",
    torch.autograd.grad: "grad_outputs",
}
_FACTORIES = ("new", "new_tensor")  # Methods whose results PyTorch's C++ puts on the CPU.
_LENGTHS_AT = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1}  # Result left on the CPU.
# For each name of a function that a device runs as one operator, that operator.
_WHOLE = {name: name for name in WHOLE_FUNCTIONS} | dict.fromkeys(
    ("__matmul__", "linalg_matmul"), "matmul"
)
_TENSOR_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def call(
    cls: type,
    function: Any,
    kinds: Any,
    args: Any = (),
    kwargs: Any = None,
    kernels: Mapping[object, Function] = REPLACEMENTS,
) -> Any:
    """Run a user's call on device tensors. This is `Tensor.__torch_function__`.

    `kernels` are what runs in place of some of PyTorch's functions. DTensors have their own.
    """
    if len(kinds) > 1 and kernels is REPLACEMENTS and any(map(private.is_dtensor_class, kinds)):
        return NotImplemented
    tensor.check_device_is_usable()
    if torch.is_autocast_enabled("cpu"):  # CPU autocast must not apply to device tensors.
        with private.set_key_excluded(private.DispatchKey.AutocastCPU, True):
            return call(cls, function, kinds, args, kwargs, kernels)
    function = REPLACED.get(function, function)  # Unpatched, as C++ looks methods up by name.
    kwargs, name = kwargs or {}, getattr(function, "__name__", "")
    if is_made_of_calls(function):
        if key := _INITIAL_GRADIENTS.get(function):
            kwargs = kwargs | {key: _initial_gradients(args[0], kwargs.get(key))}
        if "async_op" in kwargs:
            with collectives.asked.set(kwargs):
                return torch.overrides.redispatch_function(function, kinds, args, kwargs)
        result = torch.overrides.redispatch_function(function, kinds, args, kwargs)
        if function is torch.autograd.backward:
            observers.publish(BackwardRan(args[0]))
        return _on_inputs_devices(result, args[1]) if function is torch.autograd.grad else result
    with private.without_subclass_functions():
        is_placed = name in _FACTORIES or kwargs.get("device") is not None
        # Run operators queued for fusion first: PyTorch's C++ or the caller may read raw memory.
        if is_placed or name in ("untyped_storage", "data_ptr"):
            synchronize()
        if name in _ATTRIBUTES:
            return function(*args, **kwargs)
        if name in fills.ROUND_EARLY:
            args, kwargs = fills.with_lost_numbers_filled(name, args, kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        first = next(filter(is_on_device, tensors), None)
        if first is None:  # Our tensor is nested in an argument, such as a `slice` object.
            return function(*args, **kwargs)
        if on_cpu := [x for x in tensors if not is_on_device(x)]:
            args = _with_cpu_operands(name, args, first, on_cpu)
        if "memory_format" in kwargs:
            device_rules.check_memory_format(name, first, kwargs["memory_format"])
        if is_placed:
            return _placed(function, args, kwargs, first)

        first_node = private.next_node_number()
        if on_cpu and name in _TRANSFERS:
            with in_transfer.set(True):
                result = function(*args, **kwargs)
        elif definition := _unknown_definition(function):
            run = functools.partial(_run, function, None, name, args, kwargs, tensors)
            writes = bool(schemas.written_names(definition))
            result = cpu_fallback.run_watched(private.schema(definition).name, run, tensors, writes)
        elif whole := _WHOLE.get(name):
            device_rules.check_function(whole, function, args, kwargs, tensors)
            with device_rules.within_operator.set(True):
                result = _run(function, kernels.get(function), name, args, kwargs, tensors)
        else:
            result = _run(function, kernels.get(function), name, args, kwargs, tensors)
        if not on_cpu or name in _LENGTHS_AT:
            result = _on_device(result, first, _LENGTHS_AT.get(name))
        if private.next_node_number() != first_node:
            origins.remember(tensors_in([first if result is None else result]), first_node)
        return result


@functools.lru_cache(maxsize=4096)
def is_made_of_calls(function: object) -> bool:
    """Whether `function` is Python code whose inner calls each reach `__torch_function__`."""
    if not isinstance(function, types.FunctionType) or function in REPLACEMENTS:
        return False
    # A method that wraps its C++ namesake would re-enter `__torch_function__` forever: exclude it.
    name = function.__name__
    return not (name in vars(private.TensorBase) and function is getattr(torch.Tensor, name))


@functools.lru_cache(maxsize=4096)
def _unknown_definition(function: object) -> private.Operator | None:
    """`function`'s custom or fbgemm CompositeImplicit operator, if any: it may evade emulation."""
    name = getattr(function, "__name__", "")
    is_fbgemm = name.startswith("fbgemm_")  # These `aten` operators compute in a CPU library.
    overloads = private.overloads(
        getattr(torch.ops.aten, name, function) if is_fbgemm else function
    )
    unknown = (op for op in overloads if is_fbgemm or not schemas.aten_name(op))
    key = private.DispatchKey.CompositeImplicitAutograd
    return next((op for op in unknown if private.has_kernel(op, key)), None)


def _initial_gradients(outputs: Args, gradients: torch.Tensor | Args | None) -> Args | None:
    """Move the gradients given to `backward` or `grad` to the devices of their `outputs`."""
    if gradients is None:
        return None
    listed = [gradients] if isinstance(gradients, torch.Tensor) else list(gradients)
    for position, (y, dy) in enumerate(zip(outputs, listed, strict=False)):
        if isinstance(y, Tensor) and isinstance(dy, torch.Tensor):
            if dy.dim() and dy.device != y.device:
                raise origins.mixed_devices(y, dy)
            listed[position] = moved(dy, y.get_device())
    return listed


def _on_inputs_devices(gradients: Args, inputs: Args) -> tuple[torch.Tensor | None, ...]:
    """Move each gradient to its input's device, for PyTorch's C++ makes zeros on the CPU."""
    return tuple(
        moved(gradient, x.get_device())
        if gradient is not None and isinstance(x, Tensor)
        else gradient
        for gradient, x in zip(gradients, inputs, strict=True)
    )


def _with_cpu_operands(
    name: str, args: Args, first: torch.Tensor, on_cpu: list[torch.Tensor]
) -> Args:
    """Raise for CPU operands that an NPU refuses. Move accepted ones that need gradients to it."""
    target = args[0] if args else None
    writes = name.endswith("_") and (name.startswith("__i") or not name.startswith("__"))
    for x in on_cpu:
        is_read_by_index = x is target and name in ("__getitem__", "index_put", "index_put_")
        if is_read_by_index or (name not in _MIXED and (x.dim() or (x is target and writes))):
            raise origins.mixed_devices(first, x)
    if name in ("copy_", "__setitem__") and isinstance(args[-1], torch.Tensor):
        device = index_of(target)
        return (*args[:-1], moved(args[-1], device) if args[-1].requires_grad else args[-1])

    def travels(x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.requires_grad and name not in _MIXED

    return [moved(x, first.get_device()) if travels(x) else x for x in args]


def _placed(function: Function, args: Args, kwargs: Kwargs, first: torch.Tensor) -> Any:
    """Run a function that has a `device=` argument, or a factory such as `new_tensor`."""
    kwargs = dict(kwargs)
    device, requires_grad = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
    index = first.get_device() if device is None else npu_index(device)
    if index is None and args and args[0] is first:
        args, kwargs = (first.cpu(), *args[1:]), kwargs | {"device": device}
    result = function(*args, **kwargs)
    result = result if index is None else moved(result, index)
    return result.requires_grad_() if requires_grad else result


def _run(
    function: Function,
    kernel: Function | None,
    name: str,
    args: Args,
    kwargs: Kwargs,
    tensors: list[torch.Tensor],
) -> Any:
    casts = current_context().run.autocast_enabled
    if kernel and not references.is_on_cpu() and all(map(_suits_a_kernel, tensors)):
        given, named = autocast.cast_arguments(name, args, kwargs) if casts else (args, kwargs)
        try:
            if (result := kernel(*given, **named)) is not NotImplemented:
                return result
        except UnsupportedOnChip:
            raise
        except (TypeError, ValueError):
            if _takes(kernel, given, named):
                cpu_fallback.raise_pytorchs_error(function, given, named)
                raise  # PyTorch accepts these arguments, so the error is a bug in `kernel`.
    if not (casts or name == "lstm"):
        return function(*args, **kwargs)
    with autocast.only_ours(casts), _without_mkldnn(name == "lstm"):
        return function(*args, **kwargs)


def _takes(kernel: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether the kernel's signature fits these arguments. PyTorch takes more, such as `out=`."""
    try:
        inspect.signature(kernel).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _suits_a_kernel(x: torch.Tensor) -> bool:
    is_exact = not (x.is_floating_point() or x.is_complex())
    return is_on_device(x) and x.numel() > 0 and (is_exact or x.dtype in _TENSOR_DTYPES)


@contextlib.contextmanager
def _without_mkldnn(applies: bool) -> Iterator[None]:
    """Turn MKL-DNN off if `applies`: PyTorch would hand it an entire LSTM to compute."""
    if not (applies and private.is_mkldnn_enabled()):
        yield
        return
    private.set_mkldnn_enabled(False)
    try:
        yield
    finally:
        private.set_mkldnn_enabled(True)


def _on_device(result: object, first: torch.Tensor, lengths_at: int | None) -> object:
    """Move the CPU tensors in a result, which PyTorch's C++ has made, to `first`'s device."""
    if type(result) is torch.Tensor:
        return moved(result, first.get_device())
    if not isinstance(result, tuple | list) or (
        lengths_at is None and not any(type(x) is torch.Tensor for x in result)
    ):
        return result
    parts = (
        x.cpu() if i == lengths_at else _on_device(x, first, None) for i, x in enumerate(result)
    )
    return type(result)(list(parts))
