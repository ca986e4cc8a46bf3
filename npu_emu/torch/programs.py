"""Whole PyTorch programs: under `torch.compile`, and for the accuracy tools."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_emu import npu
from npu_emu.accuracy.programs import FrontEnd, front_ends
from npu_emu.ops.operands import host_readers
from npu_emu.settings import settings
from npu_emu.torch import fusion, origins
from npu_emu.torch.arrays import as_array
from npu_emu.torch.tensor import NAME, Tensor, on_host
from precision.options import check_flag

_compile = torch.compile


def _tensors(fn: Any, args: Any) -> Iterator[torch.Tensor]:
    """A program's arguments, and the state of its modules."""
    for x in (getattr(fn, "__self__", fn), *tree_leaves(args)):
        if isinstance(x, torch.nn.Module):
            yield from itertools.chain(x.parameters(), x.buffers())
        elif isinstance(x, torch.Tensor):
            yield x


@contextlib.contextmanager
def _fusing() -> Iterator[None]:
    try:
        with origins.compiled():
            yield
    finally:
        fusion.flush()


@functools.wraps(_compile)
def _compiled(model: Any = None, **options: Any) -> Any:
    """Dynamo cannot trace our tensors, and need not: fusion happens as the operators arrive."""
    if model is None:
        return functools.partial(_compiled, **options)
    for_cpu = functools.cache(lambda: _compile(model, **options))
    fuses = not options.get("disable") and options.get("backend") not in ("eager", "aot_eager")

    def run(*args: Any, **kwargs: Any) -> Any:
        on_device = [isinstance(x, Tensor) for x in _tensors(model, (args, kwargs))]
        if on_device and not any(on_device):
            return for_cpu()(*args, **kwargs)
        with _fusing() if fuses else contextlib.nullcontext():
            return model(*args, **kwargs)

    if not isinstance(model, torch.nn.Module):
        return functools.wraps(model)(run)
    shell: Any = _compile(model, backend="eager")  # It has the names that checkpoints expect.
    shell.forward = run
    return shell


def _runnable(fn: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Callable[[], Any] | None:
    if not isinstance(fn, torch.nn.Module) and next(_tensors(fn, args), None) is None:
        return None
    changes = dict(options)
    fuses = check_flag("fuse", changes.pop("fuse", False))
    device = next((x.device for x in _tensors(fn, args) if isinstance(x, Tensor)), NAME)

    def placed(x: Any) -> Any:
        is_there = all(isinstance(t, Tensor) for t in _tensors(x, ()))
        if isinstance(x, torch.Tensor) or is_there:
            return x if is_there else x.to(device)
        return copy.deepcopy(x).to(device)  # The user's module stays where it is.

    with settings(**changes):
        fn, args = tree_map_only((torch.Tensor, torch.nn.Module), placed, (fn, args))
    state = npu.get_rng_state_all()

    def run() -> Any:
        npu.set_rng_state_all(state)  # Every run drops out the same elements.
        with settings(**changes), _fusing() if fuses else contextlib.nullcontext():
            return _plain(fn(*args))

    return run


def _plain(result: Any) -> Any:
    """Such as `transformers` returns: a mapping of tensors, among caches that are no results."""
    if isinstance(result, torch.Tensor):
        return result.detach()
    if isinstance(result, tuple) and type(result).__module__ == "torch.return_types":
        return tuple(map(_plain, result))
    if isinstance(result, Mapping) and any(isinstance(x, torch.Tensor) for x in result.values()):
        kept = (torch.Tensor, tuple, list, Mapping, int, float)
        return {key: _plain(x) for key, x in result.items() if isinstance(x, kept)}
    return result


def _read(x: torch.Tensor) -> Any:
    copied = x.detach().to("cpu", copy=True)
    with on_host():
        return as_array(copied)


def install() -> None:
    """Take over `torch.compile` for device tensors, and make the accuracy tools know PyTorch."""
    torch.compile = _compiled
    front_ends.append(FrontEnd(_runnable, _plain))
    host_readers[torch.Tensor] = _read
