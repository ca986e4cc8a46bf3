"""Saving and copying device tensors. A file holds only PyTorch's own types."""

import collections
import copy
from typing import Any

import torch

from npu_emu.torch import fusion
from npu_emu.torch.tensor import (
    NAME,
    Tensor,
    UntypedStorage,
    npu_index,
    on_host,
    storage_of,
    storage_on,
)

_PRIORITY = 5  # Before PyTorch's own packages, which would ask a C++ allocator.
_storage_to, _is_storage = torch.UntypedStorage.to, torch.is_storage


def _reduce(self: Tensor, protocol: Any) -> Any:
    storage_of(self).block.check_readable()
    fusion.flush()
    state = {name: x for name, x in vars(self).items() if name != "_is_param"}
    if isinstance(self, torch.nn.Parameter):
        parts: Any = (self.detach(), self.requires_grad, collections.OrderedDict())
        if not state:
            return torch._utils._rebuild_parameter, parts
        return torch._utils._rebuild_parameter_with_state, (*parts, state)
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
    fusion.flush()
    storage = copy.deepcopy(storage_of(self), memo)
    with on_host():
        plain = self.detach().set_(storage, self.storage_offset(), self.size(), self.stride())
        result = torch.Tensor._make_subclass(type(self), plain, self.requires_grad)
    if not isinstance(self, torch.nn.Parameter):
        result.grad = copy.deepcopy(self.grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result


def _restore(storage: Any, location: str) -> Any:
    index = npu_index(location)
    return None if index is None else storage_on(index, storage)


def _to(self: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
    if (index := npu_index(device)) is None:
        return _storage_to(self, device=device, non_blocking=non_blocking)
    return self if self.device == torch.device(NAME, index) else storage_on(index, self)


def _npu(self: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
    return _to(self, device=NAME if device is None else device)


def install() -> None:
    """Teach `torch.save`, `torch.load` and `copy` the device."""
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _restore)
    for owner, name, member in (
        (torch, "is_storage", lambda x: _is_storage(x) or isinstance(x, UntypedStorage)),
        (Tensor, "__reduce_ex__", _reduce),
        (Tensor, "__deepcopy__", _deepcopy),
        (torch.UntypedStorage, "to", _to),
        (torch.UntypedStorage, "npu", _npu),
    ):
        setattr(owner, name, member)
