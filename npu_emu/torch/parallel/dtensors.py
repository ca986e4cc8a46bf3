"""DTensors whose local tensors are on a device.

Like a device tensor, such a DTensor is a CPU tensor to PyTorch's C++, and says "npu" in Python.
DTensor's own dispatch calls each operator on the local tensors, which `routing/` then runs.
"""

import functools
from typing import Any

import torch
from torch.types import Device

from npu_emu.torch import private
from npu_emu.torch.parallel.local_kernels import KERNELS
from npu_emu.torch.routing import function_calls
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import (
    NAME,
    Tensor,
    device_types,
    is_on_device,
    moved,
    npu_index,
    tensors_in,
)
from npu_emu.torch.tensors.transfers import REPLACED, to_type


def call(cls: type, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run a user's call on DTensors. This is `DTensor.__torch_function__`."""
    kwargs = kwargs or {}
    if any(map(is_on_device, tensors_in([*args, *kwargs.values()]))):
        return function_calls.call(cls, function, kinds, args, kwargs, KERNELS)
    function = REPLACED.get(function, function)
    if function_calls.is_made_of_calls(function):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    with private.without_subclass_functions():
        return function(*args, **kwargs)


def below_autograd(original: Function) -> Function:
    """Wrap DTensor's call of an operator on local tensors, which is not to count as a user's."""

    @functools.wraps(original)
    def run(*args: object) -> object:
        with private.without_subclass_functions():
            return original(*args)

    return run


def _is_of(kind: str) -> property:
    """A property such as `is_cuda`, for the type of device `kind`."""
    return property(lambda x: kind in (device_types if x.device.type == NAME else [x.device.type]))


def _cpu(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return private.TensorBase.cpu(moved(self, None), *args, **kwargs)


def _type(self: Any, *args: Any, **kwargs: Any) -> Any:
    return (Tensor.type if is_on_device(self) else to_type)(self, *args, **kwargs)


def _shards_to_device(self: torch.Tensor, device: Device = None, **options: Any) -> torch.Tensor:
    if (index := npu_index(NAME if device is None else device)) is None:
        raise RuntimeError(f"Invalid device, must be npu device: {device}")
    return self.to(device=torch.device(NAME, index), **options)


# What each class says of its device, and how it changes that.
_QUERIES = {f"is_{kind}": _is_of(kind) for kind in ("cpu", "cuda", NAME)}
DTENSOR_MEMBERS = {
    **_QUERIES,
    "device": property(lambda x: private.local_part(x).device),
    "get_device": lambda x: private.local_part(x).get_device(),
    "cpu": _cpu,
    "type": _type,
}
SHARDED_TENSOR_MEMBERS = {**_QUERIES, NAME: _shards_to_device}


def rebuilder(original: Function) -> Function:
    """Wrap the function that unpickles a tensor's wrapper, to make a DTensor's on the CPU."""

    @functools.wraps(original)
    def rebuild(cls: type, *arguments: Any) -> Any:
        dtype, size, strides, offset, layout, device, requires_grad = arguments
        if not private.is_dtensor_class(cls) or torch.device(device).type == "meta":
            return original(cls, *arguments)
        options = {"dtype": dtype, "layout": layout, "requires_grad": requires_grad}
        return private.make_wrapper(
            cls, size, strides, offset, device=torch.device("cpu"), **options
        )

    return rebuild
