"""The backend's registration with PyTorch, and the names by which operators know its groups."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from npu_emu.state.store import read_hccl_variables
from npu_emu.torch import private
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME

HCCL = "hccl"
_COMMUNICATOR = "group_name_"  # What a communicator's name has before its group's.


def _create(asked: Any, options: object) -> object:
    """Make the gloo backend of one process group. HCCL's `options` only tune its speed."""
    read_hccl_variables()
    gloo: Any = dist.ProcessGroupGloo(
        asked.store, asked.group_rank, asked.group_size, timeout=asked.timeout
    )
    gloo.options.global_ranks_in_group = asked.global_ranks_in_group
    gloo.options.group_name = asked.group_id
    return gloo


def register() -> None:
    """Make "hccl" a backend, and the default one for the device."""
    dist.Backend.register_backend(HCCL, _create, extended_api=True, devices=[NAME])


def with_default_backend(make_group: Function) -> Function:
    """Wrap PyTorch's maker of groups, so that each group's default backend is one that it has."""

    @functools.wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> tuple[Any, object]:
        group, store = make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            names, kinds = set(_backends(group).values()), dist.ProcessGroup.BackendType
            if names <= {HCCL, "gloo"}:
                private.set_default_backend(group, kinds.CUSTOM if HCCL in names else kinds.GLOO)
        return group, store

    return make


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of a group's backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def name_of(group: dist.ProcessGroup) -> str:
    """The name of the backend that a group has for device tensors, or else for CPU tensors."""
    backends = _backends(group)
    return backends.get(NAME) or backends["cpu"]


def transport_of(group: dist.ProcessGroup) -> Any:
    """The object of the backend that `name_of` names, which sends and receives CPU tensors."""
    return private.backend_of(group, torch.device(NAME if NAME in _backends(group) else "cpu"))


def get_hccl_comm_name(self: Any, rankid: int, init_comm: bool = True) -> str:
    """The name that torch_npu's operators take as `hcom`. It is the same for every `rankid`."""
    return f"{_COMMUNICATOR}{self.options.group_name}"


def group_named(hcom: str) -> dist.ProcessGroup:
    """The process group for whose backend `get_hccl_comm_name` gave `hcom`."""
    try:
        return private.group_named(hcom.removeprefix(_COMMUNICATOR))
    except (AttributeError, RuntimeError):
        raise ValueError(
            f"No process group has the communicator {hcom!r}. Take its name from "
            "group._get_backend(torch.device('npu')).get_hccl_comm_name(rank)."
        ) from None
