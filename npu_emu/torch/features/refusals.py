"""Errors and warnings for the parts of PyTorch that would mistake NPU tensors for CPU tensors."""

import functools
import warnings
from typing import NoReturn

import torch

from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.features.compilation import state_of
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import Tensor, no_such_tensors

NO_GRAPHS = (
    "npu-emu cannot make a graph of work on npu tensors, as Dynamo, make_fx and "
    "torch.func.linearize do. Run the model as it is, or trace a copy of it on the CPU."
)
_INEXACT = (
    "npu-emu cannot see the calls inside {}, so autocast and the operators that a device keeps "
    "whole are missed, and the numbers may not be a device's. Run the Python module instead."
)
_NO_DATA_PARALLEL = "npu-emu has no DataParallel. Run the module itself, on one device."
_is_exporting = PerThread(False)
_library = torch.library.Library("aten", "IMPL")


def _uses_the_device(args: object, kwargs: object) -> bool:
    return any(isinstance(x, Tensor) for x in state_of(None, (args, kwargs)))


def _refusing(message: str, original: Function) -> Function:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        if _uses_the_device(args, kwargs):
            raise NotImplementedError(message)
        return original(*args, **kwargs)

    return call


data_parallel = functools.partial(_refusing, _NO_DATA_PARALLEL)
nested = functools.partial(_refusing, no_such_tensors("nested"))


def graphs(original: Function) -> Function:
    """Wrap a function of graph tracing, to refuse device tensors outside `torch.export`."""
    refusing = _refusing(NO_GRAPHS, original)
    return functools.wraps(original)(
        lambda *args, **kwargs: (original if _is_exporting.value else refusing)(*args, **kwargs)
    )


def export(original: Function) -> Function:
    """Wrap `torch.export.export`, to warn that its graph will not run as a device would."""

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        if _uses_the_device(args, kwargs):
            warnings.warn(_INEXACT.format("an exported program"), stacklevel=2)
        with _is_exporting.set(True):
            return original(*args, **kwargs)

    return call


def torchscript(original: Function) -> Function:
    """Wrap a scripted function's call: on device tensors, run its Python source, or warn."""

    @functools.wraps(original)
    def call(self: object, /, *args: object, **kwargs: object) -> object:
        if _uses_the_device(args, kwargs):
            if source := private.scripted_from(self):
                return source(*args, **kwargs)
            warnings.warn(_INEXACT.format("TorchScript"), stacklevel=1)
        return original(self, *args, **kwargs)

    return call


def _refuse(message: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(message)


def register() -> None:
    """Make creating a sparse, quantised or file-mapped tensor on the NPU raise a clear error."""
    for kind, key in (("sparse", "Sparse"), ("sparse", "SparseCsr"), ("quantised", "Quantized")):
        refuse = functools.partial(_refuse, no_such_tensors(kind))
        _library.impl("empty.memory_format", refuse, f"{key}PrivateUse1")
    message = "npu-emu cannot map a file on a device. Map it on the CPU, and call .npu()."
    _library.impl("from_file", functools.partial(_refuse, message), "PrivateUse1")
