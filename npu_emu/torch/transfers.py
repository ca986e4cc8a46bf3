"""Moving tensors to a device and back, and making them there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device

from npu_emu.npu.state import RUNTIME
from npu_emu.torch import fusion, tensor
from npu_emu.torch.tensor import (
    Tensor,
    adopt,
    device_class,
    index_of,
    npu_index,
    on_host,
    storage_of,
    without_functions,
)

_Base: Any = torch._C.TensorBase
_library = torch.library.Library("aten", "IMPL")
on_copy: list[Callable[[torch.Tensor], None]] = []  # Each is given the tensor that is copied.


class CopyToDevice(torch.autograd.Function):
    """A copy between the host and a device, or between two devices."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: int | None) -> torch.Tensor:
        ctx.source = index_of(x)
        if ctx.source is not None:
            storage_of(x).block.check_readable()
            RUNTIME.note_synchronizing() if index is None else None
        fusion.flush()
        for listen in on_copy:
            listen(x)
        with on_host():
            if x.is_meta:
                raise NotImplementedError("Cannot copy out of meta tensor; no data!")
            copy = x.detach().clone()
            return copy if index is None else adopt(copy, index)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return moved(gradient, ctx.source), None


def moved(x: torch.Tensor, index: int | None) -> torch.Tensor:
    """`x` on a device, or with None on the host."""
    return x if index_of(x) == index else CopyToDevice.apply(x, index)  # type: ignore[no-untyped-call]


def _may_name_a_device(x: object) -> bool:
    return isinstance(x, str | int | torch.device | Tensor) and not isinstance(x, bool)


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's `Tensor.to`, which also knows the device "npu"."""
    if torch.compiler.is_dynamo_compiling():
        return self._host_to(*args, **kwargs)  # type: ignore[attr-defined]
    given = [*args, *kwargs.values()]
    named = next(filter(_may_name_a_device, given), None)
    other = next((x for x in given if isinstance(x, torch.Tensor)), None)
    device = named if other is None else other.device
    index, source = npu_index(device), index_of(self)
    if device is None or index is source is None:
        return _Base.to(self, *args, **kwargs)

    dtype = next((x for x in given if isinstance(x, torch.dtype)), getattr(other, "dtype", None))
    switches = [x for x in args if isinstance(x, bool)]  # `non_blocking`, then `copy`.
    copies = kwargs.get("copy", any(switches[1:])) and index == source
    rest = {"dtype": dtype, "copy": copies, "memory_format": kwargs.get("memory_format")}
    if source is None:  # The host converts, so nothing saturates.
        return moved(_Base.to(self, **rest), index)
    return _Base.to(moved(self, index), **rest, **({"device": device} if index is None else {}))


def _type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}."
    if any(name.startswith(f"torch.{kind}.") for kind in tensor.device_types):
        return tensor.as_type(self, dtype)
    return _Base.type(self, *([] if dtype is None else [dtype]), *args, **kwargs)


def _type_as(self: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    on_any = isinstance(self, Tensor) or isinstance(other, Tensor)
    return _to(self, other) if on_any else _Base.type_as(self, other)


def _npu(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if npu_index(device := tensor.NAME if device is None else device) is None:
        raise RuntimeError(f"Invalid device, must be npu device: {device}")
    return _to(self, device, **kwargs)


REPLACED: dict[Any, Any] = {_to: _Base.to, _type: _Base.type, _type_as: _Base.type_as}


def _set_data(self: torch.Tensor, data: torch.Tensor) -> None:
    """`x.data = y`, which is how a module moves. `x` stays the same object, so ties hold."""
    if isinstance(self, Tensor) == isinstance(data, Tensor) or not isinstance(data, torch.Tensor):
        _Base.data.__set__(self, data)
        return
    own = type(self)
    is_parameter = vars(self).pop("_is_param", False)
    host = torch.nn.Parameter if is_parameter else getattr(own, "_host_class", torch.Tensor)
    new = device_class(own) if isinstance(data, Tensor) else host
    gradient, hooks = self.grad, (self._backward_hooks, self._post_accumulate_grad_hooks)
    with on_host():
        twin = torch.Tensor._make_subclass(new, data.detach(), self.requires_grad)
        torch._C._swap_tensor_impl(self, twin)
        self.__class__, twin.__class__ = new, own
    if gradient is not None and gradient.shape == data.shape:
        self.grad = gradient.to(data)
    if hooks[0]:
        self._backward_hooks = hooks[0]
    if hooks[1]:
        self._post_accumulate_grad_hooks = hooks[1]


def _gradient(self: Tensor) -> torch.Tensor | None:
    """`x.grad`. A gradient of zeros, which PyTorch's C++ makes on the CPU, moves to the device."""
    with without_functions():
        gradient = _Base.grad.__get__(self)
    if gradient is not None and not isinstance(gradient, Tensor):
        self.grad = gradient = moved(gradient, self.get_device())
    return gradient


def _constructor(original: Callable[..., torch.Tensor], copies: bool) -> Callable[..., Any]:
    """`torch.tensor` and its kin, whose C++ takes "npu" for "npu:0", and a tensor's for "cpu"."""

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        fusion.flush()  # C++ reads the numbers in a list of tensors straight from their memory.
        kwargs.pop("pin_memory", None)
        data = args[0] if args else None
        device = kwargs.get("device", next(filter(_may_name_a_device, args[2:]), None))
        if not isinstance(data, Tensor) and npu_index(device) is None:
            return original(*args, **kwargs)
        rest = {name: x for name, x in kwargs.items() if name not in ("device", "requires_grad")}
        if isinstance(data, Tensor):
            dtype, copy = kwargs.get("dtype", [*args, None][1]), copies or kwargs.get("copy")
            source = data.detach() if copies else data
            result = source.to(data.device if device is None else device, dtype, copy=bool(copy))
        else:
            result = original(*args[:2], **rest, device="cpu").to(device)
        return result.requires_grad_() if kwargs.get("requires_grad") else result

    return construct


def _unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """A factory that would ask the device's C++ for an allocator of pinned memory."""

    @functools.wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs)

    return make


def _lazy(new: Callable[..., torch.Tensor]) -> Any:
    """`__new__` of a lazy parameter or buffer, whose C++ cannot change a device tensor's class."""

    @functools.wraps(new)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = inspect.signature(new).bind(*args, **kwargs).arguments
        device = given.get("device") or torch.get_default_device()
        if npu_index(device) is None:
            return new(**given)
        x = new(**given | {"device": "cpu"})
        x.data = x.data.to(device)
        return x

    return staticmethod(make)


def _empty_strided(size: Any, stride: Any, *, dtype: Any = None, device: Any, **_: Any) -> Any:
    index = npu_index(device)
    assert index is not None
    return tensor.empty(size, stride, dtype or torch.get_default_dtype(), index)


def _empty(size: Any, *, memory_format: Any = None, **options: Any) -> Any:
    with without_functions():
        pattern = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, pattern.stride(), **options)


def _made_on_host(factory: Callable[..., Any], *args: Any, device: Any, **options: Any) -> Any:
    return factory(*args, dtype=options.get("dtype", torch.long), device="cpu").to(device)


def install() -> None:
    """Teach PyTorch's tensors and factories the device."""
    _library.impl("empty.memory_format", _empty, "PrivateUse1")
    _library.impl("empty_strided", _empty_strided, "PrivateUse1")
    for name in ("tril_indices", "triu_indices"):  # The other factories start from `empty`.
        _library.impl(name, functools.partial(_made_on_host, getattr(torch, name)), "PrivateUse1")
    for_every_tensor = {
        "to": _to,
        # Dynamo knows a C++ method only if a tensor has it under some name.
        **{f"_host_{original.__name__}": original for original in REPLACED.values()},
        "npu": _npu,
        "type": _type,
        "type_as": _type_as,
        "data": property(_Base.data.__get__, _set_data),
        # The device's memory is the host's already, so there is nothing to pin.
        "pin_memory": lambda self, device=None: self.clone(),
    }
    for name, member in for_every_tensor.items():
        setattr(torch.Tensor, name, member)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(_to)  # type: ignore[attr-defined]
    for lazy in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
        setattr(lazy, "__new__", _lazy(lazy.__new__))  # noqa: B010
    for_ours = {
        "cpu": lambda self, *args, **kwargs: _Base.cpu(moved(self, None), *args, **kwargs),
        "grad": property(_gradient, _Base.grad.__set__, _Base.grad.__delete__),
    }
    for name, member in for_ours.items():
        setattr(Tensor, name, member)

    torch.utils._device._device_constructors()  # It must remember the originals.
    for name in ("tensor", "as_tensor", "asarray"):
        replace_builtin(name, _constructor(getattr(torch, name), copies=name == "tensor"))
    for name in ("empty", "zeros", "ones", "full", "empty_like", "zeros_like"):
        replace_builtin(name, _unpinned(getattr(torch, name)))


def replace_builtin(name: str, function: Callable[..., Any]) -> None:
    """Replace a function of `torch`, and keep it known to TorchScript."""
    if builtin := torch.jit._builtins._find_builtin(getattr(torch, name)):
        torch.jit._builtins._register_builtin(function, builtin)
    function.__module__, function.__qualname__ = "torch", name  # For pickle.
    setattr(torch, name, function)
