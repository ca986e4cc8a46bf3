"""`torch.npu` and `torch_npu`: `ne.npu`'s own functions, but for those with torch's types."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from npu_emu import npu
from npu_emu.npu.runtime import RUNTIME
from npu_emu.torch import private
from npu_emu.torch.api import fused, typed
from npu_emu.torch.api.scaler import GradScaler
from npu_emu.torch.execution import fusion, generators
from npu_emu.torch.routing import autocast
from npu_emu.torch.tensors.storages import OutOfMemoryError, UntypedStorage
from npu_emu.torch.tensors.tensor import NAME, Tensor

_FUNCTIONS = """npu_fusion_attention npu_rms_norm npu_swiglu npu_rotary_mul npu_format_cast
npu_format_cast_ get_npu_format"""
_AS_IN_THE_ACCELERATOR = """synchronize current_stream set_stream empty_cache memory_stats
memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats
reset_accumulated_memory_stats"""
ACCELERATOR = {  # The members of `torch.accelerator`.
    **{name: getattr(npu, name) for name in _AS_IN_THE_ACCELERATOR.split()},
    "current_device_index": npu.current_device,
    "set_device_index": npu.set_device,
    "device_index": npu.device,
    "get_memory_info": npu.mem_get_info,
}


class _Autocast(torch.autocast):
    """`torch.autocast("npu")`."""

    def __init__(
        self, enabled: bool = True, dtype: Any = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(NAME, dtype, enabled, cache_enabled)


class _DefaultGenerators:
    def __len__(self) -> int:
        return npu.device_count()

    def __getitem__(self, index: int) -> generators.DefaultGenerator:
        return generators.DefaultGenerator(range(len(self))[index])


def _get_rng_state(device: Any = NAME) -> torch.Tensor:
    return torch.from_numpy(npu.get_rng_state(device))


def _check_overflow(grad: Any) -> bool:
    if isinstance(grad, torch.Tensor) and npu.is_support_inf_nan():
        grad = grad.detach().float().sum().item()
    return npu.npu_check_overflow(grad)


def _settled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that first runs what `torch.compile` has left waiting."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        fusion.flush()
        return function(*args, **kwargs)

    return call


def _device_of(x: Any) -> contextlib.AbstractContextManager[None]:
    return npu.device(x.device) if isinstance(x, Tensor | UntypedStorage) else npu.device_of(x)


_WITH_TORCH_TYPES = {
    **typed.CLASSES,
    **{name: getattr(fused, name) for name in _FUNCTIONS.split() if "format" in name},
    "OutOfMemoryError": OutOfMemoryError,
    "get_rng_state": _get_rng_state,
    "get_rng_state_all": lambda: list(map(_get_rng_state, range(npu.device_count()))),
    "get_amp_supported_dtype": lambda: [
        getattr(torch, dtype.name) for dtype in npu.get_amp_supported_dtype()
    ],
    "get_autocast_dtype": autocast.get_autocast_dtype,
    "set_autocast_dtype": lambda dtype: torch.set_autocast_dtype(NAME, dtype),
    "set_autocast_enabled": lambda enable: torch.set_autocast_enabled(NAME, enable),
    "npu_check_overflow": _settled(_check_overflow),
    "get_npu_overflow_flag": _settled(npu.get_npu_overflow_flag),
    "clear_npu_overflow_flag": _settled(npu.clear_npu_overflow_flag),
    "device_of": _device_of,
    "default_generators": _DefaultGenerators(),
    "is_bf16_supported": lambda including_emulation=True: npu.is_bf16_supported(),
    # PyTorch asks a backend's module for these.
    "is_current_stream_capturing": lambda: False,
    private.IS_IN_BAD_FORK: lambda: RUNTIME.forked,
    private.IS_INITIALIZED: True,
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `torch_npu.contrib.transfer_to_npu`, whose import is what redirects CUDA code."""

    def __init__(self, redirect_cuda: Callable[[], None]) -> None:
        self._redirect_cuda = redirect_cuda

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_ours = name == "torch_npu.contrib.transfer_to_npu"
        return importlib.machinery.ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: types.ModuleType) -> None:
        self._redirect_cuda()


def _module(name: str, members: Mapping[str, Any]) -> Any:
    """A module that can be imported, with the modules among its members."""
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None, is_package=True)
    )
    vars(module).update(members)
    sys.modules[name] = module
    return module


def _lacking(name: str) -> Any:
    if name == "transfer_to_npu" or name.startswith("_"):
        raise AttributeError(name)
    raise AttributeError(
        f"npu-emu does not emulate torch_npu.{name}. It has {', '.join(_FUNCTIONS.split())}."
    )


def device_module(redirect_cuda: Callable[[], None]) -> Any:
    """Make `torch_npu`, and return its `npu`."""
    names = {name: getattr(npu, name) for name in npu.__all__} | _WITH_TORCH_TYPES
    amp = {
        "autocast": _Autocast,
        "GradScaler": GradScaler,
        "custom_fwd": functools.partial(torch.amp.custom_fwd, device_type=NAME),
        "custom_bwd": functools.partial(torch.amp.custom_bwd, device_type=NAME),
    }

    def defined_in(module: Any) -> dict[str, Any]:
        return {name: names[name] for name in vars(module) if name in names}

    inner = {
        "amp": amp,
        "utils": defined_in(npu.utils),
        "memory": defined_in(sys.modules["npu_emu.npu.memory.api"]),
        "random": defined_in(sys.modules["npu_emu.npu.random"]),
        "streams": defined_in(sys.modules["npu_emu.npu.streams"]),
    }
    for name, members in inner.items():
        names[name] = sys.modules[f"torch.npu.{name}"] = _module(f"torch_npu.npu.{name}", members)
    top = {
        **{name: getattr(fused, name) for name in _FUNCTIONS.split()},
        "npu": _module("torch_npu.npu", names),
        "contrib": _module("torch_npu.contrib", {}),
        "Format": npu.Format,
        "__version__": f"{torch.__version__.partition('+')[0]}+emulated",
        "__getattr__": _lacking,
    }
    sys.meta_path.append(_Finder(redirect_cuda))
    return _module("torch_npu", top).npu
