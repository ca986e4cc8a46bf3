"""FSDP's CPU offload, which moves a parameter off the device between forward and backward pass.

For other tensors, assigning `data` from another device replaces the C++ tensor inside, so that
autograd's graph loses sight of it. An offloaded parameter keeps its own, and changes only class.
"""

import functools
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.schemas import Args, Function
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import NAME, Tensor


def _set_data(self: torch.Tensor, data: torch.Tensor) -> None:
    with on_host_deferred():
        private.TensorBase.data.__set__(self, data)
    self.__class__ = _OnDevice if isinstance(data, Tensor) else _OnHost


class _OnHost(torch.nn.Parameter):
    """A CPU parameter whose C++ tensor asks Python about each operator, as a device's must."""

    data = property(private.TensorBase.data.__get__, _set_data)

    def tolist(self) -> Any:
        return self.detach().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        with on_host_deferred():
            return op(*args, **kwargs or {})


class _OnDevice(Tensor, torch.nn.Parameter):
    data = property(private.TensorBase.data.__get__, _set_data)

    def _unmoved_gradient(self) -> torch.Tensor | None:
        with private.without_functions():
            return private.TensorBase.grad.__get__(self)

    grad = property(_unmoved_gradient, private.TensorBase.grad.__set__)  # It may be on the CPU.


def preparing(prepare: Function) -> Function:
    """Wrap FSDP's last step before a flat parameter is used, so that an offloaded one can move."""

    @functools.wraps(prepare)
    def call(self: Any) -> None:
        x = self.flat_param
        if self.device.type == NAME and type(x) is torch.nn.Parameter and x.is_cpu:
            with on_host_deferred():
                replacement: Any = private.make_subclass(_OnHost, x.detach(), x.requires_grad)
                private.swap_contents(x, replacement)
                x.__class__, replacement.__class__ = _OnHost, type(x)
        prepare(self)

    return call
