"""`torch.npu` and `torch_npu`: `ne.npu`'s functions, adapted where they take torch's types."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from npu_emu import npu
from npu_emu.npu import backends, random, streams
from npu_emu.npu.memory import api as memory
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor import typed
from npu_emu.npu.tensor.rules import TYPE_NAMES
from npu_emu.torch import api, distribution, private
from npu_emu.torch.api import dtypes, formats
from npu_emu.torch.api.operators.registry import OPERATORS
from npu_emu.torch.api.scaler import GradScaler, ShardedGradScaler
from npu_emu.torch.execution import generators
from npu_emu.torch.routing import autocast
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import synchronize
from npu_emu.torch.tensors.storages import OutOfMemoryError, UntypedStorage
from npu_emu.torch.tensors.tensor import NAME, Tensor
from precision.errors import suggestion

_FORMATS = (formats.npu_format_cast, formats.npu_format_cast_, formats.get_npu_format)
FUNCTIONS = OPERATORS | {function.__name__: function for function in _FORMATS}
_SUBMODULES = ("distributed", "optim", "profiler", "utils")  # In `api/`, imported on first use.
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
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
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


def _synchronizing(function: Function) -> Function:
    """Wrap a function that reads or clears the overflow flag, to run deferred operators first."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        synchronize()
        return function(*args, **kwargs)

    return call


def _typed_tensor(kind: typed.TypedClass, args: tuple[Any, ...], device: Any) -> torch.Tensor:
    options = {"dtype": kind.dtype, "device": NAME if device is None else device}
    if all(isinstance(arg, int) for arg in args) or isinstance(args[0], torch.Size):
        return torch.empty(*args or (0,), **options)
    return torch.as_tensor(*args, **options)


_TYPED = typed.FrontEnd(
    module="torch.npu",
    advice="torch.tensor(device='npu')",
    layout=torch.strided,
    dtype=lambda name: getattr(torch, name),
    make=_typed_tensor,
    storage_of=private.typed_storage,
    is_tensor=lambda x: isinstance(x, Tensor),
    is_storage=lambda x: (
        isinstance(x, torch.TypedStorage) and isinstance(private.untyped_storage(x), UntypedStorage)
    ),
)
_WITH_TORCH_TYPES = {
    **{kind.__name__: kind for name in TYPE_NAMES for kind in typed.classes(name, _TYPED)},
    **{function.__name__: function for function in _FORMATS},
    "OutOfMemoryError": OutOfMemoryError,
    "get_rng_state": _get_rng_state,
    "get_rng_state_all": lambda: list(map(_get_rng_state, range(npu.device_count()))),
    "get_amp_supported_dtype": lambda: [
        getattr(torch, dtype.name) for dtype in npu.get_amp_supported_dtype()
    ],
    "get_autocast_dtype": autocast.get_autocast_dtype,
    "set_autocast_dtype": lambda dtype: torch.set_autocast_dtype(NAME, dtype),
    "set_autocast_enabled": lambda enable: torch.set_autocast_enabled(NAME, enable),
    "npu_check_overflow": _synchronizing(_check_overflow),
    "get_npu_overflow_flag": _synchronizing(npu.get_npu_overflow_flag),
    "clear_npu_overflow_flag": _synchronizing(npu.clear_npu_overflow_flag),
    "default_generators": _DefaultGenerators(),
    "is_bf16_supported": lambda including_emulation=True: npu.is_bf16_supported(),
    # PyTorch looks up the next three names on every device backend's module.
    "is_current_stream_capturing": lambda: False,
    private.IS_IN_BAD_FORK: lambda: RUNTIME.forked,
    private.IS_INITIALIZED: True,
}


def _module(name: str, members: Mapping[str, object]) -> types.ModuleType:
    """Make a module with these members, and enter it in `sys.modules` to be importable."""
    spec = importlib.machinery.ModuleSpec(name, None, origin=api.__file__, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    sys.modules[name] = module
    return module


class SubmoduleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `torch_npu.optim` and its like from `api/`, and finds `torch_npu`'s metadata."""

    find_distributions = staticmethod(distribution.find_distributions)

    def find_spec(self, name: str, *unused: object) -> importlib.machinery.ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "torch_npu" or rest.partition(".")[0] not in _SUBMODULES:
            return None
        ours = importlib.util.find_spec(f"{api.__name__}.{rest}")
        return ours and importlib.machinery.ModuleSpec(name, self, origin=ours.origin)

    def exec_module(self, module: types.ModuleType) -> None:
        ours = module.__name__.replace("torch_npu", api.__name__, 1)
        sys.modules[module.__name__] = importlib.import_module(ours)


def _missing_attribute(name: str) -> types.ModuleType:
    """`torch_npu`'s `__getattr__`: import the submodule `name`, or say that there is none."""
    if name in _SUBMODULES:
        return importlib.import_module(f"torch_npu.{name}")
    if name == "transfer_to_npu" or name.startswith("_"):
        raise AttributeError(name)
    raise AttributeError(f"npu-emu does not emulate torch_npu.{name}.{suggestion(name, FUNCTIONS)}")


def _npu_module(name: str, members: Mapping[str, object]) -> types.ModuleType:
    """Make the module `torch_npu.npu.NAME`, which is `torch.npu.NAME` too."""
    module = sys.modules[f"torch.npu.{name}"] = _module(f"torch_npu.npu.{name}", members)
    return module


def _amp_module() -> types.ModuleType:
    casting = {
        "autocast": _Autocast,
        "custom_fwd": functools.partial(torch.amp.custom_fwd, device_type=NAME),
        "custom_bwd": functools.partial(torch.amp.custom_bwd, device_type=NAME),
    }
    scaling = {"GradScaler": GradScaler, "OptState": torch.amp.grad_scaler.OptState}
    sharded = {"ShardedGradScaler": ShardedGradScaler}
    inner = {
        "sharded_grad_scaler": _npu_module("amp.sharded_grad_scaler", sharded),
        "autocast_mode": _npu_module("amp.autocast_mode", casting),
        "grad_scaler": _npu_module("amp.grad_scaler", scaling),
    }
    return _npu_module("amp", {**casting, **sharded, **inner, "GradScaler": GradScaler})


def device_module() -> types.ModuleType:
    """Make the module `torch_npu`, and return `torch_npu.npu`, which becomes `torch.npu`."""
    names = {name: getattr(npu, name) for name in npu.__all__} | _WITH_TORCH_TYPES
    inner = {
        "backends": backends,
        "memory": memory,
        "random": random,
        "streams": streams,
        "utils": npu.utils,
    }
    modules = {
        name: _npu_module(name, {key: names[key] for key in vars(module) if key in names})
        for name, module in inner.items()
    }
    version = {"__version__": distribution.version_for(torch.__version__)}
    top = {
        **FUNCTIONS,
        **dtypes.CONSTANTS,
        **version,
        "npu": _module("torch_npu.npu", {**names, **modules, "amp": _amp_module()}),
        "contrib": _module("torch_npu.contrib", {}),
        "version": _module("torch_npu.version", version),
        "Format": npu.Format,
        "__file__": api.__file__,
        "__getattr__": _missing_attribute,
    }
    return _module("torch_npu", top).npu
