"""The device that an operator runs on, and the settings that it runs under."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from npu_emu.dispatch.observing import callbacks
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.context import Context
from npu_emu.state.store import current_context, scoped
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.tensor import Tensor, check_device_is_usable, storage_of


class Site(NamedTuple):
    """Where the running operator is. `fractal` says whether its first operand is stored as NZ."""

    device: int
    fractal: bool
    origin: origins.Origin

    def overrides(self) -> dict[str, Any]:
        """What it changes in the store. PyTorch's dispatcher has done the autocasting."""
        return {
            **dict(self.origin.scope),
            "device": self.device,
            "fractal_operand": self.fractal,
            "autocast_enabled": None,
            "autocast_format": None,
            "backward": origins.in_backward(),
        }


_thread = threading.local()


def site_of(
    tensors: Sequence[torch.Tensor], overwritten: object = None, touches_memory: bool = True
) -> Site:
    """The site of an operator on these tensors, if all but `overwritten` can be read there."""
    check_device_is_usable()
    ours = [x for x in tensors if isinstance(x, Tensor)]
    storages = list(map(storage_of, ours))
    first = storages[0].block
    for x, storage in zip(ours, storages, strict=True):
        if touches_memory:
            storage.check_holds(x)
        if x is not overwritten:
            storage.block.check_readable()
            if storage.block.owner is not first.owner and overwritten is None:
                raise mixed_devices(ours[0], x)
    return Site(first.owner.index, first.layout.is_nz, origins.here())


def mixed_devices(first: torch.Tensor, second: torch.Tensor) -> RuntimeError:
    """PyTorch's error for operands on two devices."""
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first.device} and {second.device}!"
    )


class at:
    """Make a site the current one within a `with` block."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def __enter__(self) -> None:
        self._before, _thread.site = getattr(_thread, "site", None), self._site

    def __exit__(self, *_: object) -> None:
        _thread.site = self._before


def current() -> Site:
    """The site of the running operator."""
    return _thread.site


def context_for(origin: origins.Origin) -> Context:
    """The context that an operator of this origin has."""
    if not origin.scope:
        return current_context()
    with scoped(dict(origin.scope)) as context:
        return context


@contextlib.contextmanager
def under_settings() -> Iterator[None]:
    """Within it, `ne`'s operators run as the current site's."""
    site = current()
    origin, context = site.origin, context_for(site.origin)
    node = origin.node if context.settings.has_rules_by_name else None
    overrides = site.overrides() | {"node": node}
    naming: Any = contextlib.nullcontext
    if context.run.is_watched:
        overrides["source"] = callbacks.NAMED_LATER
        naming = functools.partial(callbacks.naming, origin.node, origin.source or "")
    with scoped(overrides), naming():
        try:
            yield
        except KeyboardInterrupt:
            RUNTIME.synchronize()  # A kernel may still be reading the operands' memory.
            raise
