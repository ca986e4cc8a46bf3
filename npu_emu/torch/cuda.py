"""`transfer_to_npu`: code that asks for CUDA gets the NPU."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from npu_emu.torch.tensor import NAME, Tensor, as_type, device_types
from npu_emu.torch.transfers import replace_builtin

_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal"
_NEW = "new_empty new_zeros new_ones new_full new_tensor new_empty_strided"


def is_asked_for() -> bool:
    """Whether `TORCH_TRANSFER_TO_NPU` is on."""
    value = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
    if value not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU should be 0 or 1, not {value!r}.")
    return value == "1"


def _renamed(x: Any) -> Any:
    is_cuda = isinstance(x, str | torch.device) and str(x).partition(":")[0] == "cuda"
    if not is_cuda:
        return x
    name = str(x).replace("cuda", NAME)
    return name if isinstance(x, str) else torch.device(name)


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{name: _renamed(x) for name, x in kwargs.items()})

    return call


def _set_default_tensor_type(legacy: Any) -> None:
    pattern = as_type(torch.empty(0, device="cpu"), legacy)
    torch.set_default_dtype(pattern.dtype)
    torch.set_default_device(NAME if isinstance(pattern, Tensor) else None)


def redirect() -> None:
    """Send devices named "cuda", `.cuda()` and `torch.cuda` to the NPU, for good."""
    if "cuda" in device_types:
        return
    device_types.add("cuda")
    factories = {f.__name__ for f in torch.utils._device._device_constructors()}
    for name in (name for name in (*factories, *_LIKE.split()) if hasattr(torch, name)):
        replace_builtin(name, _redirected(getattr(torch, name)))
    for owner, names in (
        (torch.Tensor, _NEW),
        (torch.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        (torch.utils._device.DeviceContext, "__init__"),
        (torch.nn.Module, "to to_empty"),
        (torch.amp, "custom_fwd custom_bwd"),
        (torch, "is_autocast_enabled get_autocast_dtype"),
    ):
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))

    torch.set_default_tensor_type = _set_default_tensor_type
    is_enabled = torch.is_autocast_enabled
    torch.is_autocast_enabled = lambda device_type=NAME: is_enabled(device_type)

    module = sys.modules["torch.npu"]
    for name, member in vars(module).items():
        # PyTorch's own code asks for a capability, which it then compares.
        if (
            not name.startswith("_")
            and name in vars(torch.cuda)
            and name != "get_device_capability"
        ):
            if name in ("amp", "memory", "random", "streams"):
                vars(getattr(torch.cuda, name)).update(_public(vars(member)))
            else:
                is_function = callable(member) and not isinstance(member, type)
                setattr(torch.cuda, name, _redirected(member) if is_function else member)
    vars(torch.cuda).update(get_device_capability=_redirected(module.get_device_capability))
    for owner in (torch.Tensor, torch.nn.Module):
        setattr(owner, "cuda", _redirected(getattr(owner, NAME)))  # noqa: B010
    setattr(Tensor, "is_cuda", True)  # noqa: B010


def _public(members: dict[str, Any]) -> dict[str, Any]:
    return {name: member for name, member in members.items() if not name.startswith("_")}
