"""The parts of PyTorch that cannot use the device, for they take its tensors for the CPU's."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from npu_emu.torch import private
from npu_emu.torch.compilation import state_of
from npu_emu.torch.tensor import NO_TORCHSCRIPT, Tensor, no_such_tensors, without_the_device

Function = Callable[..., Any]

NO_GRAPHS = (
    "npu-emu cannot make a graph of work on npu tensors, as torch.export, Dynamo, make_fx and "
    "torch.func.linearize do. Run the model as it is, or trace a copy of it on the CPU."
)
_NO_DATA_PARALLEL = "npu-emu has no DataParallel. Run the module itself, on one device."
_library = torch.library.Library("aten", "IMPL")


def _uses_the_device(args: Any, kwargs: Any) -> bool:
    return any(isinstance(x, Tensor) for x in state_of(None, (args, kwargs)))


def _refusing(message: str, original: Function) -> Function:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _uses_the_device(args, kwargs):
            raise NotImplementedError(message)
        return original(*args, **kwargs)

    return call


graphs = functools.partial(_refusing, NO_GRAPHS)
data_parallel = functools.partial(_refusing, _NO_DATA_PARALLEL)
nested = functools.partial(_refusing, no_such_tensors("nested"))


def torchscript(original: Function) -> Function:
    """The call of a scripted function or method. Given device tensors, its Python source runs."""

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _uses_the_device(args, kwargs):
            with without_the_device(NO_TORCHSCRIPT):
                return original(self, *args, **kwargs)
        if source := private.scripted_from(self):
            return source(*args, **kwargs)
        raise NotImplementedError(NO_TORCHSCRIPT)

    return call


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(message)


def register() -> None:
    """Refuse the factories that have no kernel for the device."""
    for kind, key in (("sparse", "Sparse"), ("sparse", "SparseCsr"), ("quantised", "Quantized")):
        refuse = functools.partial(_refuse, no_such_tensors(kind))
        _library.impl("empty.memory_format", refuse, f"{key}PrivateUse1")
    message = "npu-emu cannot map a file on a device. Map it on the CPU, and call .npu()."
    _library.impl("from_file", functools.partial(_refuse, message), "PrivateUse1")
