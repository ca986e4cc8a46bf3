"""`torch.compile`. Dynamo cannot trace our tensors, and need not: they fuse as operators arrive."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from npu_emu.npu.state import RUNTIME
from npu_emu.torch import fusion, origins
from npu_emu.torch.tensor import thread

_compile = torch.compile


def state_of(fn: Any, args: Any) -> Iterator[torch.Tensor]:
    """A program's arguments, and the state of its modules."""
    for x in (getattr(fn, "__self__", fn), *tree_leaves(args)):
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


@contextlib.contextmanager
def _in_dynamo() -> Iterator[None]:
    before, thread.in_dynamo = thread.in_dynamo, True
    try:
        yield
    finally:
        thread.in_dynamo = before


def compiled_function(fn: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """A function that fuses on a device, and is PyTorch's own in a program that uses none."""
    for_cpu = functools.cache(lambda: _compile(fn, **options))
    fuses = not options.get("disable") and options.get("backend") not in ("eager", "aot_eager")

    def run(*args: Any, **kwargs: Any) -> Any:
        # Its arguments do not tell: it may move a batch to a model that it has closed over.
        uses_a_device = any(device.has_allocated for device in RUNTIME.devices)
        if not uses_a_device and next(state_of(fn, (args, kwargs)), None) is not None:
            with _in_dynamo():
                return for_cpu()(*args, **kwargs)
        with fusing(fuses):
            return fn(*args, **kwargs)

    return run


@functools.wraps(_compile)
def _compiled(model: Any = None, **options: Any) -> Any:
    if model is None:
        return functools.partial(_compiled, **options)
    if not isinstance(model, torch.nn.Module):
        return functools.wraps(model)(compiled_function(model, options))
    return importlib.import_module("npu_emu.torch.compiled_module").CompiledModule(model, options)


def install() -> None:
    """Take over `torch.compile`."""
    torch.compile = _compiled
