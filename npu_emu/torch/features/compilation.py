"""`torch.compile`. Dynamo cannot trace our tensors, and need not: they fuse as operators arrive."""

import contextlib
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from npu_emu.npu.runtime import RUNTIME
from npu_emu.torch import private
from npu_emu.torch.execution import fusion, origins
from npu_emu.torch.tensors.tensor import NAME, Tensor, without_the_device

_compile = torch.compile
_FUSING = ("inductor", NAME)
_BACKENDS = (*_FUSING, "eager", "aot_eager")  # Those that we stand in for. Others need a graph.
_WENT_TO_DYNAMO = (
    "This call went to PyTorch's own compiler, as it took only CPU tensors and the device was not "
    "in use. To use the device inside it, move a tensor there beforehand."
)


def state_of(fn: Any, args: Any) -> Iterator[torch.Tensor]:
    """A program's arguments, and the state of its modules."""
    for x in (getattr(fn, "__self__", fn), *private.tree_leaves(args)):
        if isinstance(x, torch.nn.Module):
            yield from itertools.chain(x.parameters(), x.buffers())
        elif isinstance(x, torch.Tensor):
            yield x


@contextlib.contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """Fuse the vector operators of a `with` block."""
    try:
        with origins.compiled() if enabled else contextlib.nullcontext():
            yield
    finally:
        fusion.flush()


def compiled_function(fn: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """A function that fuses on a device, and is PyTorch's own in a program that uses none."""
    for_cpu = functools.cache(lambda: _compile(fn, **options))
    backend = "eager" if options.get("disable") else options.get("backend") or "inductor"

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = state_of(fn, (args, kwargs))
        if backend not in _BACKENDS:
            refusal = (
                f"npu-emu cannot hand npu tensors to the backend {backend!r}, for it makes no "
                f"graph of them. On a device torch.compile takes {', '.join(map(repr, _BACKENDS))}."
            )
            if any(isinstance(x, Tensor) for x in tensors):
                raise NotImplementedError(refusal)
            with without_the_device(refusal):
                return for_cpu()(*args, **kwargs)
        # Its arguments do not tell: it may move a batch to a model that it has closed over.
        uses_a_device = backend == NAME or any(device.has_allocated for device in RUNTIME.devices)
        if not uses_a_device and next(tensors, None) is not None:
            with without_the_device(_WENT_TO_DYNAMO):
                return for_cpu()(*args, **kwargs)
        with fusing(backend in _FUSING):
            return fn(*args, **kwargs)

    return run


@functools.wraps(_compile)
def compiled(model: Any = None, **options: Any) -> Any:
    """`torch.compile`."""
    inspect.signature(_compile).bind(model, **options)  # Refuse a keyword that PyTorch lacks.
    if options.get("backend") is None:
        options["backend"] = private.default_backend()
    if options["backend"] not in _BACKENDS:
        private.check_backend(options["backend"])
    if model is None:
        return functools.partial(compiled, **options)
    if not isinstance(model, torch.nn.Module):
        return functools.wraps(model)(compiled_function(model, options))
    return importlib.import_module("npu_emu.torch.features.compiled_module").CompiledModule(
        model, options
    )
