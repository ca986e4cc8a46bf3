"""`transfer_to_npu`: code that asks for CUDA gets the NPU."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from npu_emu.npu.errors import warn_once
from npu_emu.torch.distributed.backend import HCCL
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME, Tensor, as_type


def is_asked_for() -> bool:
    """Whether `TORCH_TRANSFER_TO_NPU` is on."""
    value = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
    if value not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU should be 0 or 1, not {value!r}.")
    return value == "1"


def _renamed(x: object) -> object:
    is_cuda = isinstance(x, str | torch.device) and str(x).partition(":")[0] == "cuda"
    if not is_cuda:
        return x
    name = str(x).replace("cuda", NAME)
    return name if isinstance(x, str) else torch.device(name)


def redirected(function: Function, rename: Callable[[object], object] = _renamed) -> Function:
    """Wrap a function, so that its arguments pass through `rename`: "cuda" becomes "npu"."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        return function(*map(rename, args), **{name: rename(x) for name, x in kwargs.items()})

    return call


def on_hccl(function: Function) -> Function:
    """Wrap a maker of process groups, so that it gets "hccl" wherever its caller says "nccl"."""

    def renamed(x: object) -> object:
        is_nccl = isinstance(x, str) and re.search(r"(^|cuda:)nccl(,|$)", x.lower())
        return (
            str(x).lower().replace("nccl", HCCL).replace("cuda", NAME) if is_nccl else _renamed(x)
        )

    return redirected(function, renamed)


def set_default_tensor_type(legacy: str | type) -> None:
    """Set the default dtype and device from a type such as `torch.cuda.HalfTensor`."""
    pattern = as_type(torch.empty(0, device="cpu"), legacy)
    torch.set_default_dtype(pattern.dtype)
    torch.set_default_device(NAME if isinstance(pattern, Tensor) else None)


def unscripted(obj: object, *args: object, **kwargs: object) -> object:
    """Stands in for `torch.jit.script` and `script_method`, and returns `obj` as it is."""
    warn_once("transfer_to_npu switches torch.jit.script off: it returns its argument.")
    return obj


def counterparts() -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """`torch.cuda` and its modules, each with the members that it takes from `torch.npu`."""
    ours = _public(sys.modules["torch.npu"])
    shared = {name: x for name, x in ours.items() if name in vars(torch.cuda)}
    shared["DoubleTensor"] = ours["FloatTensor"]
    amp = _public(shared.pop("amp"))
    for name in ("autocast_mode", "grad_scaler"):
        yield getattr(torch.cuda.amp, name), _public(amp.pop(name))
    yield torch.cuda.amp, amp
    for name in ("memory", "random", "streams"):
        yield getattr(torch.cuda, name), _public(shared.pop(name))
    functions = {name: x for name, x in shared.items() if callable(x) and not isinstance(x, type)}
    yield torch.cuda, shared | {name: redirected(x) for name, x in functions.items()}


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: member for name, member in vars(module).items() if not name.startswith("_")}
