"""`torch.compile` without Dynamo, which cannot trace NPU tensors: operators fuse as they run."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from npu_emu.npu.runtime import RUNTIME
from npu_emu.torch import private
from npu_emu.torch.execution import fusion
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME, Tensor, without_the_device

_compile = torch.compile
_FUSING = ("inductor", NAME)
_BACKENDS = (*_FUSING, "eager", "aot_eager")  # torch.compile backends that need no FX graph.
_WENT_TO_DYNAMO = (
    "This call went to PyTorch's own compiler, as it took only CPU tensors and the device was not "
    "in use. To use the device inside it, move a tensor there beforehand."
)


def state_of(fn: object, args: object) -> Iterator[torch.Tensor]:
    """The tensors in `args`, and the parameters and buffers of modules in `fn` or `args`."""
    for x in (getattr(fn, "__self__", fn), *private.tree_leaves(args)):
        if isinstance(x, torch.nn.Module):
            yield from itertools.chain(x.parameters(), x.buffers())
        elif isinstance(x, torch.Tensor):
            yield x


def compiled_function(fn: Function, options: Mapping[str, Any]) -> Function:
    """`torch.compile(fn)`: emulated operator fusion if an NPU is in use, else PyTorch's own."""
    for_cpu = functools.cache(lambda: _compile(fn, **options))
    backend = "eager" if options.get("disable") else options.get("backend") or "inductor"

    def run(*args: object, **kwargs: object) -> object:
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
        # Ask the devices, not the arguments: `fn` may move a CPU batch to a model in its closure.
        uses_a_device = backend == NAME or any(device.has_allocated for device in RUNTIME.devices)
        if not uses_a_device and next(tensors, None) is not None:
            with without_the_device(_WENT_TO_DYNAMO):
                return for_cpu()(*args, **kwargs)
        with fusion.fusing(backend in _FUSING):
            return fn(*args, **kwargs)

    return run


@functools.wraps(_compile)
def compiled(model: Function | None = None, **options: Any) -> Function:
    """The replacement for `torch.compile`, with the same arguments."""
    inspect.signature(_compile).bind(model, **options)  # Refuse a keyword that PyTorch lacks.
    if options.get("backend") is None:
        options["backend"] = private.default_backend()
    if options["backend"] not in _BACKENDS:
        private.check_backend(options["backend"])
    if model is None:
        return functools.partial(compiled, **options)
    if not isinstance(model, torch.nn.Module):
        return functools.wraps(model)(compiled_function(model, options))
    return _compiled_module_class()(model, options)


@functools.cache
def _compiled_module_class() -> type:
    """Dynamo's class for a compiled module, made at first use because Dynamo is slow to import."""

    class CompiledModule(private.compiled_module_base()):  # type: ignore[misc]
        """`torch.compile`'s module: keeps Dynamo's `state_dict` keys, but emulates NPU fusion."""

        __qualname__ = "CompiledModule"
        make_forward = staticmethod(compiled_function)

    return CompiledModule


def __getattr__(name: str) -> type:
    if name != "CompiledModule":  # pickle finds this lazily built class as a module attribute.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _compiled_module_class()
