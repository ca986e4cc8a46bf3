"""PyTorch's CPU kernels on device tensors, and the naming of those that do arithmetic."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.state.store import scoped
from npu_emu.torch import private
from npu_emu.torch.execution import fusion, sites
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.tensor import Tensor, dtype_name, on_host, storage_of, tensors_in
from precision.formats import FLOAT32, FLOATS

FORMATS = {format.dtype.name: format for format in FLOATS if format.dtype}


class HostFallbackWarning(UserWarning):
    """An operator is not emulated, and ran in PyTorch's CPU arithmetic.

    >>> with pytest.warns(npu_emu.torch.HostFallbackWarning, match="aten::lgamma"):
    ...     _ = torch.ones(1).npu().lgamma()
    """

    __module__ = "npu_emu.torch"


class _Thread(threading.local):
    seen = 0  # How many times an operator of ours has written values, or been named a fallback.


_thread = _Thread()


def is_inexact(x: torch.Tensor) -> bool:
    """Whether a tensor holds floating-point values, real or complex."""
    return x.is_floating_point() or x.is_complex()


def run(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call one of PyTorch's functions on the CPU tensors that device tensors are underneath."""
    fusion.flush()
    with on_host():
        return function(*args, **kwargs)


def raise_pytorchs_error(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    """If PyTorch refuses a call on a CPU, raise its error. No argument is changed."""
    fusion.flush()
    with on_host(), torch.no_grad():
        copies, named = private.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        function(*copies, **named)


def name_fallback(name: str, tensors: Sequence[torch.Tensor]) -> None:
    """Warn, and tell the reports, that an operator at the current site ran on the host."""
    note_work()
    site = sites.current()
    dtype = next((dtype_name(x.dtype) for x in tensors if is_inexact(x)), "")
    overrides = site.overrides() | {"node": site.origin.node, "source": site.origin.source}
    with scoped(overrides) as here:
        observers.publish(messages.HostFallback(here, name, FORMATS.get(dtype, FLOAT32)))
    warnings.warn(
        f"The operator {name} is not emulated, and falls back to the host. Its results are "
        "PyTorch's on a CPU.",
        HostFallbackWarning,
        stacklevel=1,  # One line for all, so that Python shows each operator once.
    )


def note_work() -> None:
    """Record, for `run_watched`, that the device has seen values being written."""
    _thread.seen += 1


def run_watched(
    name: str, function: Callable[[], Any], tensors: Sequence[torch.Tensor], writes: bool
) -> Any:
    """Run a definition that should only call other operators, but might compute by itself.

    C++ can read a device tensor's memory. It has done so, and is named as a fallback, if it gives
    a CPU tensor, or gives or `writes` values although no operator has made any.
    """
    fusion.flush()
    before, result = _thread.seen, function()
    with private.without_functions():
        given = [storage_of(x) for x in tensors]
        made = [
            x
            for x in tensors_in([result])
            if is_inexact(x) and x.numel() and not any(storage_of(x) is old for old in given)
        ]
        is_unexplained = _thread.seen == before and (made or writes)
        if is_unexplained or not all(isinstance(x, Tensor) for x in made):
            with sites.at(sites.site_of(tensors)):
                name_fallback(name, [*tensors, *made])
    return result
