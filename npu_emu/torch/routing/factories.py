"""Making tensors on a device: `torch.tensor`, the other factories, and `torch.load`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.execution import memory_check
from npu_emu.torch.routing import device_rules, references
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import tensor
from npu_emu.torch.tensors.host import synchronize
from npu_emu.torch.tensors.storages import UntypedStorage, storage_on
from npu_emu.torch.tensors.tensor import index_of, is_on_device, npu_index
from npu_emu.torch.tensors.transfers import may_name_a_device

_LOADER_PRIORITY = 5  # Ahead of `torch.load`'s own loaders, which need a C++ allocator.
_library = torch.library.Library("aten", "IMPL")


def constructor(original: Callable[..., torch.Tensor]) -> Function:
    """Wrap `torch.tensor`, `as_tensor` or `asarray`, so that it can make a device tensor."""
    copies = original.__name__ == "tensor"

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        synchronize()  # Run queued operators: C++ reads a list of tensors straight from memory.
        kwargs.pop("pin_memory", None)
        data = args[0] if args else None
        device = kwargs.get("device", next(filter(may_name_a_device, args[2:]), None))
        if index_of(data) is None and npu_index(device) is None:
            return original(*args, **kwargs)
        rest = {name: x for name, x in kwargs.items() if name not in ("device", "requires_grad")}
        if isinstance(data, torch.Tensor) and is_on_device(data):
            dtype, copy = kwargs.get("dtype", [*args, None][1]), copies or kwargs.get("copy")
            source = data.detach() if copies else data
            result = source.to(data.device if device is None else device, dtype, copy=bool(copy))
        else:
            result = original(*args[:2], **rest, device="cpu").to(device)
        return result.requires_grad_() if kwargs.get("requires_grad") else result

    return construct


def unpinned(factory: Callable[..., torch.Tensor]) -> Function:
    """Wrap a factory, so that it accepts `pin_memory` and ignores it."""

    @functools.wraps(factory)
    def make(*args: object, pin_memory: bool = False, **kwargs: object) -> torch.Tensor:
        return factory(*args, **kwargs)

    return make


def lazy_constructor(new: Callable[..., torch.Tensor]) -> Function:
    """Wrap `__new__` of a lazy parameter or buffer, so that it takes `device="npu"`."""

    @functools.wraps(new)
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        given = inspect.signature(new).bind(*args, **kwargs).arguments
        device = torch.get_default_device() if given.get("device") is None else given["device"]
        if npu_index(device) is None:
            return new(**given)
        x = new(**given | {"device": "cpu"})
        x.data = x.data.to(device)
        return x

    return staticmethod(make)


def _empty_strided(size: Any, stride: Any, *, dtype: Any = None, device: str, **_: object) -> Any:
    index = npu_index(device)
    assert index is not None
    return tensor.empty(size, stride, references.held_as(dtype or torch.get_default_dtype()), index)


def _empty(size: list[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    device_rules.check_memory_format("empty", None, memory_format)
    with private.without_functions():
        pattern = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, pattern.stride(), **options)


def _made_on_host(factory: private.Operator, *args: int, device: str, **options: object) -> Any:
    index, typed = npu_index(device), {"dtype": options.get("dtype", torch.long)}
    assert index is not None
    memory_check.check_operator(index, factory, args, typed, ())
    return factory(*args, **typed, device="cpu").to(device)


def _loaded(storage: Any, location: str) -> UntypedStorage | None:
    index = npu_index(location)
    return None if index is None else storage_on(index, storage)


def register() -> None:
    """Give PyTorch the device's factories, and teach `torch.load` to put storages there."""
    _library.impl("empty.memory_format", _empty, "PrivateUse1")
    _library.impl("empty_strided", _empty_strided, "PrivateUse1")
    for name in ("tril_indices", "triu_indices"):  # Other tensor factories call `empty`.
        factory = getattr(torch.ops.aten, name).default
        _library.impl(name, functools.partial(_made_on_host, factory), "PrivateUse1")
    torch.serialization.register_package(_LOADER_PRIORITY, lambda storage: None, _loaded)
