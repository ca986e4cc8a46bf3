"""Saving and copying device tensors. A file holds only PyTorch's own types."""

import collections
import copy
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.tensors.storages import storage_on
from npu_emu.torch.tensors.tensor import Tensor, check_readable, npu_index, on_host, storage_of
from npu_emu.torch.tensors.transfers import note_copy

_PRIORITY = 5  # Before PyTorch's own packages, which would ask a C++ allocator.


def _reduce(self: Tensor, protocol: Any) -> Any:
    check_readable(self)
    note_copy(self)
    state = {name: x for name, x in vars(self).items() if name != private.IS_PARAMETER}
    if isinstance(self, torch.nn.Parameter):
        parts: Any = (self.detach(), self.requires_grad, collections.OrderedDict())
        if not state:
            return private.rebuild_parameter, parts
        return private.rebuild_parameter_with_state, (*parts, state)
    with on_host():  # The storage still knows its device.
        plain = self.detach().requires_grad_(self.requires_grad)
        vars(plain).update(state)
        return plain.__reduce_ex__(protocol)


def _deepcopy(self: Tensor, memo: dict[Any, Any]) -> Any:
    if not self.is_leaf:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
            "protocol at the moment."
        )
    storage_of(self).check_holds(self)
    note_copy(self)
    storage = copy.deepcopy(storage_of(self), memo)
    with on_host():
        plain = self.detach().set_(storage, self.storage_offset(), self.size(), self.stride())
        result = private.make_subclass(type(self), plain, self.requires_grad)
    if not isinstance(self, torch.nn.Parameter):
        result.grad = copy.deepcopy(self.grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result


def _restore(storage: Any, location: str) -> Any:
    index = npu_index(location)
    return None if index is None else storage_on(index, storage)


def register() -> None:
    """Teach `torch.save`, `torch.load` and `copy` the device."""
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _restore)
    Tensor.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
    Tensor.__deepcopy__ = _deepcopy  # type: ignore[method-assign, assignment]
