"""What happens to a user's call on device tensors, before PyTorch's dispatcher sees it."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_emu.state.store import current_context
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import cpu_fallback, fusion, origins, sites
from npu_emu.torch.kernels.casts import transferring
from npu_emu.torch.kernels.composites import WHOLE
from npu_emu.torch.routing import autocast
from npu_emu.torch.tensors.tensor import Tensor, check_device_is_usable, npu_index, tensors_in
from npu_emu.torch.tensors.transfers import REPLACED, moved
from precision.errors import UnsupportedOnChip

# These only read or set a tensor's attributes.
_ATTRIBUTES = frozenset(
    """__get__ __set__ __delete__ size dim numel stride storage_offset is_contiguous element_size
    is_floating_point is_complex untyped_storage data_ptr requires_grad_
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
# These take CPU tensors beside the device's, as indices, lengths or patterns.
_MIXED = frozenset(
    """__getitem__ __setitem__ index_put index_put_ copy_ _foreach_copy_ new new_tensor view_as
    reshape_as expand_as resize_as_ is_same_size is_set_to tensor_split ctc_loss
    _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu result_type
    _foreach_addcdiv_ _foreach_addcmul_""".split()  # noqa: SIM905
)
_TRANSFERS = ("copy_", "__setitem__", "_foreach_copy_")
_SEEDS: dict[Any, str] = {
    torch.autograd.backward: "grad_tensors",
    torch.autograd.grad: "grad_outputs",
}
_FACTORIES = ("new", "new_tensor")  # To PyTorch's C++, their results are on the CPU.
_LENGTHS_AT = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1}  # Results that stay there.
_TENSOR_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def call(cls: type, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`Tensor.__torch_function__`."""
    check_device_is_usable()
    if torch.is_autocast_enabled("cpu"):  # Its lists would apply, for ours are CPU tensors to it.
        with private.set_key_excluded(private.DispatchKey.AutocastCPU, True):
            return call(cls, function, kinds, args, kwargs)
    function = REPLACED.get(function, function)  # C++ looks a method up by name, and finds ours.
    kwargs, name = kwargs or {}, getattr(function, "__name__", "")
    if is_made_of_calls(function):
        if key := _SEEDS.get(function):
            kwargs = kwargs | {key: _seeds(args[0], kwargs.get(key))}
        result = torch.overrides.redispatch_function(function, kinds, args, kwargs)
        return _beside(result, args[1]) if function is torch.autograd.grad else result
    with private.without_subclass_functions():
        if name in ("untyped_storage", "data_ptr"):
            fusion.flush()  # The caller may go on to read or resize the memory.
        if name in _ATTRIBUTES:
            return function(*args, **kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        first = next((x for x in tensors if isinstance(x, Tensor)), None)
        if first is None:  # It is inside an argument, such as a slice.
            return function(*args, **kwargs)
        if strays := [x for x in tensors if not isinstance(x, Tensor)]:
            args = _with_strays(name, args, first, strays)
        if kwargs.get("device") is not None or name in _FACTORIES:
            return _placed(function, args, kwargs, first)

        first_node = origins.next_node()
        if strays and name in _TRANSFERS:
            with transferring():
                result = function(*args, **kwargs)
        elif definition := _unknown_definition(function):
            run = functools.partial(_run, function, name, args, kwargs, tensors)
            writes = bool(schemas.written_names(definition))
            result = cpu_fallback.run_watched(private.schema(definition).name, run, tensors, writes)
        else:
            result = _run(function, name, args, kwargs, tensors)
        if not strays or name in _LENGTHS_AT:
            result = _on_device(result, first, _LENGTHS_AT.get(name))
        if origins.next_node() != first_node:
            origins.remember(tensors_in([first if result is None else result]), first_node)
        return result


@functools.lru_cache(maxsize=4096)
def is_made_of_calls(function: Any) -> bool:
    """Whether it is a Python function, whose inner calls we want to see."""
    if not isinstance(function, types.FunctionType) or function in WHOLE:
        return False
    # A method that wraps its C++ namesake would come back here, as itself, for ever.
    name = function.__name__
    return not (name in vars(private.TensorBase) and function is getattr(torch.Tensor, name))


@functools.lru_cache(maxsize=4096)
def _unknown_definition(function: Any) -> private.Operator | None:
    """Its operator, if autograd expands that unseen, and it may not be made of other operators."""
    name = getattr(function, "__name__", "")
    is_fbgemm = name.startswith("fbgemm_")  # Those in `aten` that hand memory to a library.
    overloads = private.overloads(
        getattr(torch.ops.aten, name, function) if is_fbgemm else function
    )
    unknown = (op for op in overloads if is_fbgemm or not schemas.aten_name(op))
    key = private.DispatchKey.CompositeImplicitAutograd
    return next((op for op in unknown if private.has_kernel(op, key)), None)


def _seeds(outputs: Any, gradients: Any) -> Any:
    """The gradients that a backward pass starts from. On the CPU, it would run there."""
    if gradients is None:
        return None
    listed = [gradients] if isinstance(gradients, torch.Tensor) else list(gradients)
    for position, (y, dy) in enumerate(zip(outputs, listed, strict=False)):
        if isinstance(y, Tensor) and isinstance(dy, torch.Tensor):
            if dy.dim() and dy.device != y.device:
                raise sites.mixed_devices(y, dy)
            listed[position] = moved(dy, y.get_device())
    return listed


def _beside(gradients: Any, inputs: Any) -> tuple[Any, ...]:
    """Each gradient on its input's device. PyTorch's C++ makes those of zeros on the CPU."""
    return tuple(
        moved(gradient, x.get_device())
        if gradient is not None and isinstance(x, Tensor)
        else gradient
        for gradient, x in zip(gradients, inputs, strict=True)
    )


def _with_strays(name: str, args: Any, first: Tensor, strays: list[torch.Tensor]) -> Any:
    """Refuse CPU tensors where a device would. Those with gradients move, so those return."""
    target = args[0] if args else None
    writes = name.endswith("_") and (name.startswith("__i") or not name.startswith("__"))
    for x in strays:
        is_read_by_index = x is target and name in ("__getitem__", "index_put", "index_put_")
        if is_read_by_index or (name not in _MIXED and (x.dim() or (x is target and writes))):
            raise sites.mixed_devices(first, x)
    if name in ("copy_", "__setitem__") and isinstance(args[-1], torch.Tensor):
        device = target.get_device() if isinstance(target, Tensor) else None
        return (*args[:-1], moved(args[-1], device) if args[-1].requires_grad else args[-1])

    def travels(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.requires_grad and name not in _MIXED

    return [moved(x, first.get_device()) if travels(x) else x for x in args]


def _placed(function: Callable[..., Any], args: Any, kwargs: Any, first: Tensor) -> Any:
    """Run a function that is told where its result goes."""
    fusion.flush()  # C++ reads the numbers in a list of tensors straight from their memory.
    kwargs = dict(kwargs)
    device, requires_grad = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
    index = first.get_device() if device is None else npu_index(device)
    if index is None and args and args[0] is first:
        args, kwargs = (first.cpu(), *args[1:]), kwargs | {"device": device}
    result = function(*args, **kwargs)
    result = result if index is None else moved(result, index)
    return result.requires_grad_() if requires_grad else result


def _run(function: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    casts = current_context().run.autocast_enabled
    if (whole := WHOLE.get(function)) and all(map(_suits_a_kernel, tensors)):
        given, named = autocast.cast_arguments(name, args, kwargs) if casts else (args, kwargs)
        try:
            if (result := whole(*given, **named)) is not NotImplemented:
                return result
        except UnsupportedOnChip:
            raise
        except (TypeError, ValueError):
            if _takes(whole, given, named):
                cpu_fallback.raise_pytorchs_error(function, given, named)
                raise  # PyTorch takes these arguments, so the fault is the kernel's.
    if not (casts or name == "lstm"):
        return function(*args, **kwargs)
    with autocast.only_ours(casts), _without_mkldnn(name == "lstm"):
        return function(*args, **kwargs)


def _takes(whole: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether a kernel has this spelling of a call. PyTorch has more, such as `out=`."""
    try:
        inspect.signature(whole).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _suits_a_kernel(x: torch.Tensor) -> bool:
    is_exact = not (x.is_floating_point() or x.is_complex())
    return isinstance(x, Tensor) and x.numel() > 0 and (is_exact or x.dtype in _TENSOR_DTYPES)


@contextlib.contextmanager
def _without_mkldnn(applies: bool) -> Iterator[None]:
    """PyTorch would hand a whole LSTM of CPU tensors to that library."""
    if not (applies and private.is_mkldnn_enabled()):
        yield
        return
    private.set_mkldnn_enabled(False)
    try:
        yield
    finally:
        private.set_mkldnn_enabled(True)


def _on_device(result: Any, first: Tensor, lengths_at: int | None) -> Any:
    """A constant that PyTorch's C++ has made, such as a result of zeros, belongs on the device."""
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
