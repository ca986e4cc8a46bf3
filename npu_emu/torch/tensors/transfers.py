"""Moving tensors to a device and back, and making them there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.npu.runtime import RUNTIME
from npu_emu.torch import private
from npu_emu.torch.execution import fusion, memory_check
from npu_emu.torch.tensors import tensor
from npu_emu.torch.tensors.storages import check_room_on
from npu_emu.torch.tensors.tensor import (
    Tensor,
    adopt,
    check_readable,
    device_class,
    index_of,
    npu_index,
    on_host,
    without_functions,
)

_Base = private.TensorBase
_library = torch.library.Library("aten", "IMPL")
on_copy: list[Callable[[torch.Tensor], None]] = []  # Each is given the tensor that is copied.


def note_copy(x: torch.Tensor) -> None:
    """Get ready to copy a tensor's values past the dispatcher."""
    fusion.flush()
    for listen in on_copy:
        listen(x)


class CopyToDevice(torch.autograd.Function):
    """A copy between the host and a device, or between two devices."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: int | None) -> torch.Tensor:
        if private.is_batched_by_autograd(x):
            raise NotImplementedError(
                "npu-emu has no is_grads_batched=True or vectorize=True. Use torch.func.jacrev."
            )
        ctx.source, ctx.target = index_of(x), index
        if ctx.source is not None:
            check_readable(x)
            if index is None:
                RUNTIME.note_synchronizing()
        note_copy(x)
        with on_host():
            if x.is_meta:
                raise NotImplementedError("Cannot copy out of meta tensor; no data!")
            if index is not None and x.layout is torch.strided:
                check_room_on(index, x.nbytes)
            copy = x.detach().clone()
            return copy if index is None else adopt(copy, index)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return moved(gradient, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, _: None) -> Any:
        return moved(tangent, ctx.target)


def moved(x: torch.Tensor, index: int | None) -> torch.Tensor:
    """`x` on a device, or with None on the host."""
    return x if index_of(x) == index else CopyToDevice.apply(x, index)  # type: ignore[no-untyped-call]


def _may_name_a_device(x: object) -> bool:
    return isinstance(x, str | int | torch.device | Tensor) and not isinstance(x, bool)


def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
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


def to_type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.type`."""
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}."
    if any(name.startswith(f"torch.{kind}.") for kind in tensor.device_types):
        return tensor.as_type(self, dtype)
    return _Base.type(self, *([] if dtype is None else [dtype]), *args, **kwargs)


def to_type_of(self: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`Tensor.type_as`."""
    on_any = isinstance(self, Tensor) or isinstance(other, Tensor)
    return to(self, other) if on_any else _Base.type_as(self, other)


def to_device(
    self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Any:
    """`Tensor.npu`."""
    if npu_index(device := tensor.NAME if device is None else device) is None:
        raise RuntimeError(f"Invalid device, must be npu device: {device}")
    return to(self, device, **kwargs)


def _to_host(self: Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _Base.cpu(moved(self, None), *args, **kwargs)


REPLACED: dict[Any, Any] = {to: _Base.to, to_type: _Base.type, to_type_of: _Base.type_as}
FACTORY_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full"
HOST_METHODS = {
    f"_host_{name}": getattr(_Base, name) for name in f"to type type_as {FACTORY_METHODS}".split()
}


def set_data(self: torch.Tensor, data: torch.Tensor) -> None:
    """`x.data = y`, which is how a module moves. `x` stays the same object, so ties hold."""
    if isinstance(self, Tensor) == isinstance(data, Tensor) or not isinstance(data, torch.Tensor):
        _Base.data.__set__(self, data)
        return
    own = type(self)
    is_parameter = vars(self).pop(private.IS_PARAMETER, False)
    host = torch.nn.Parameter if is_parameter else getattr(own, "_host_class", torch.Tensor)
    new = device_class(own) if isinstance(data, Tensor) else host
    gradient, hooks = self.grad, {name: getattr(self, name) for name in private.HOOKS}
    with on_host():
        twin = private.make_subclass(new, data.detach(), self.requires_grad)
        private.swap_contents(self, twin)
        self.__class__, twin.__class__ = new, own
    if gradient is not None and gradient.shape == data.shape:
        self.grad = gradient.to(data)
    for name, registered in hooks.items():
        if registered:
            setattr(self, name, registered)


def _gradient(self: Tensor) -> torch.Tensor | None:
    """`x.grad`. A gradient of zeros, which PyTorch's C++ makes on the CPU, moves to the device."""
    with without_functions():
        gradient = _Base.grad.__get__(self)
    if gradient is not None and not isinstance(gradient, Tensor):
        self.grad = gradient = moved(gradient, self.get_device())
    return gradient


def constructor(original: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """`torch.tensor`, `as_tensor` or `asarray`."""
    copies = original.__name__ == "tensor"

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        fusion.flush()  # C++ reads the numbers in a list of tensors straight from their memory.
        kwargs.pop("pin_memory", None)
        data = args[0] if args else None
        device = kwargs.get("device", next(filter(_may_name_a_device, args[2:]), None))
        if index_of(data) is None and npu_index(device) is None:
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


def unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """A factory that takes `pin_memory`, and pins nothing."""

    @functools.wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs)

    return make


def lazy_constructor(new: Callable[..., torch.Tensor]) -> Any:
    """`__new__` of a lazy parameter or buffer."""

    @functools.wraps(new)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = inspect.signature(new).bind(*args, **kwargs).arguments
        device = torch.get_default_device() if given.get("device") is None else given["device"]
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


def _made_on_host(factory: private.Operator, *args: Any, device: Any, **options: Any) -> Any:
    index, typed = npu_index(device), {"dtype": options.get("dtype", torch.long)}
    assert index is not None
    memory_check.check_operator(index, factory, args, typed, ())
    return factory(*args, **typed, device="cpu").to(device)


def register() -> None:
    """Give PyTorch the device's factories, and device tensors their way back."""
    _library.impl("empty.memory_format", _empty, "PrivateUse1")
    _library.impl("empty_strided", _empty_strided, "PrivateUse1")
    for name in ("tril_indices", "triu_indices"):  # The other factories start from `empty`.
        factory = getattr(torch.ops.aten, name).default
        _library.impl(name, functools.partial(_made_on_host, factory), "PrivateUse1")
    Tensor.cpu = _to_host  # type: ignore[method-assign, assignment]
    Tensor.grad = property(_gradient, _Base.grad.__set__, _Base.grad.__delete__)  # type: ignore[assignment]
