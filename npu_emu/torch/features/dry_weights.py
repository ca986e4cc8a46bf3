"""A model that is built on the CPU in a dry run: its large weights are never written.

The script's other work on the CPU is real. So a write is skipped only if its tensor is a large one
of floats, and is hollow already, or is written by code that builds or loads a model. A tensor
that is older than the dry run is written as ever, though never with placeholders.
"""

import functools
import inspect
from types import FrameType
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.placeholders import is_hollow
from npu_emu.torch.tensors.tensor import tensors_in

_LOADERS = ("transformers.core_model_loading", "transformers.modeling_utils")


def _is_plain(x: object) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not private.dispatch_mode()


def _is_large_on_cpu(x: torch.Tensor) -> bool:
    if not _is_plain(x) or private.is_wrapper(x):
        return False
    is_dense = x.is_cpu and x.layout is torch.strided
    return is_dense and x.is_floating_point() and placeholders.is_large(x)


def _builds_a_model(frame: FrameType) -> bool:
    if frame.f_code.co_name == "__init__":
        return isinstance(frame.f_locals.get("self"), torch.nn.Module)
    return frame.f_globals.get("__name__") in _LOADERS


def _is_building() -> bool:
    frame = inspect.currentframe()
    while frame and not _builds_a_model(frame):
        frame = frame.f_back
    return frame is not None


def writer(original: Function) -> Function:
    """Wrap a function that overwrites its first argument, such as `Tensor.normal_`."""

    @functools.wraps(original)
    def write(x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if _is_plain(x) and placeholders.is_spared(x):
            if any(map(placeholders.is_invented, tensors_in([*args, *kwargs.values()]))):
                return x
        elif _is_large_on_cpu(x) and (is_hollow(x) or _is_building()):
            if not is_hollow(x) and x.nbytes == x.untyped_storage().nbytes():
                private.swap_bytes(x.untyped_storage(), placeholders.zero_pages(x.nbytes))
            placeholders.mark_hollow(x)
            return x
        return original(x, *args, **kwargs)

    return write


def factory(original: Function) -> Function:
    """Wrap a function such as `torch.randn`, with which a module may make its weights."""

    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        if device.type == "cpu" and kwargs.keys() <= {"device", "dtype"} and _is_building():
            pattern = original(*args, **kwargs | {"device": "meta"})
            if pattern.is_floating_point() and placeholders.is_large(pattern):
                return placeholders.hollow_like(pattern)
        return original(*args, **kwargs)

    return make


def copier(original: Function) -> Function:
    """Wrap a method that may copy or cast a tensor, such as `Tensor.half`."""

    @functools.wraps(original)
    def copy(x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not (_is_large_on_cpu(x) and _is_weight(x)):
            return original(x, *args, **kwargs)
        given = [*args, *kwargs.values()]
        dtype = _DTYPES.get(original.__name__, x.dtype)
        dtype = next((y for y in given if isinstance(y, torch.dtype)), dtype)
        if dtype != x.dtype and dtype.is_floating_point:
            return original(placeholders.hollow_like(x, dtype), *args, **kwargs)
        if original.__name__ == "clone":
            return placeholders.hollow_like(x)
        return original(x, *args, **kwargs)

    return copy


_DTYPES = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}


def _is_weight(x: torch.Tensor) -> bool:
    """Whether `x` is a weight, whose copy needs no gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        return False
    return is_hollow(x) or isinstance(x, torch.nn.Parameter) or _is_building()
