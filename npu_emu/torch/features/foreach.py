"""Lets PyTorch's optimisers and gradient clipping take their foreach forms, as on a device."""

import collections
import functools
from collections.abc import Callable, Sequence

import torch

from npu_emu.state.store import current_settings
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME, device_class, is_on_device
from precision.adapter.frontend import FOREACH_BY_DEFAULT

_Lists = Sequence[Sequence[torch.Tensor | None]]
_Groups = dict[tuple[torch.device, torch.dtype], tuple[_Lists, list[int]]]


def with_device_classes(classes: list[type]) -> list[type]:
    """The tensor classes that PyTorch gives to foreach operators, and theirs on a device."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return [*classes, *(device_class(kind) for kind in classes if kind in plain)]


def devices_by_chip(original: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Wrap the list of devices where optimisers default to foreach, to follow the chip."""

    def devices() -> list[str]:
        by_default = FOREACH_BY_DEFAULT.on(current_settings().hardware)
        return [name for name in original() if by_default or name != NAME]

    return devices


def grouping(original: Function) -> Function:
    """Wrap PyTorch's grouping of tensors by device and dtype, whose C++ sees only the CPU."""

    @functools.wraps(original)
    def group(tensorlistlist: _Lists, with_indices: bool = False) -> _Groups:
        firsts = tensorlistlist[0] if tensorlistlist else ()
        if not any(map(is_on_device, firsts)):
            return original(tensorlistlist, with_indices)
        positions = collections.defaultdict(list)
        for position, x in enumerate(firsts):
            positions[x is not None and x.device].append(position)
        groups: _Groups = {}
        for device, chosen in positions.items():
            lists = [[tensors[i] for i in chosen if tensors] for tensors in tensorlistlist]
            for (_, dtype), (grouped, indices) in original(lists, with_indices).items():
                groups[torch.device(device), dtype] = grouped, [chosen[i] for i in indices]
        return groups

    return group
