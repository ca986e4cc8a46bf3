"""An `Origin` holds a forward operator's settings, device, module and line for its gradient."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from npu_emu.dispatch import refusals
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.sources import calling_line
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state import activity
from npu_emu.state.context import Context, RunState
from npu_emu.state.store import Overrides, current_context, scoped, snapshot
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.tensors.tensor import Tensor, check_device_is_usable, layers, storage_of
from precision.policy.settings import Settings

_KEY = "npu_emu.origin"
_ModuleNames = weakref.WeakKeyDictionary[torch.nn.Module, str]
_paths: weakref.WeakKeyDictionary[torch.nn.Module, _ModuleNames] = weakref.WeakKeyDictionary()


class Origin(NamedTuple):
    """A call's device, `torch.nn` module, source line and the settings of its `with` blocks.

    Autograd keeps this, not the resolved settings: a backward pass inherits its forward operator's
    `ne.settings` blocks, but takes the process-wide settings and switches as they are when it runs.
    """

    scope: Overrides = frozenset()  # The numerical settings of the enclosing `ne.settings` blocks.
    node: str | None = None  # The calling `nn.Module`'s path, for reports and per-module settings.
    source: str | None = None  # The user's "file:line", if a per-module rule or a report is active.
    compiled: bool = False  # Whether the call is inside `torch.compile`.
    device: int = 0
    fractal_operand: bool = False  # Whether the first operand is tiled (NZ), where that matters.

    def overrides(self) -> dict[str, object]:
        """Settings to override for this operator call, except its layer name and source line."""
        return {
            **dict(self.scope),
            "device": self.device,
            "fractal_operand": self.fractal_operand,
            "autocast_enabled": None,  # PyTorch's dispatcher has done the autocasting.
            "autocast_format": None,
            "backward": in_backward(),
        }

    def context(self) -> Context:
        """An operator call's settings, device, `nn.Module` path, source line and backward flag."""
        with scoped(self.overrides()) as context:
            return context.at(self.node, self.source)

    @property
    def settings(self) -> Settings:
        """The operator call's settings, less its `nn.Module`'s name. Quicker than `context()`."""
        return _within(self.scope).settings


_NOWHERE = Origin()
_current = PerThread(_NOWHERE)
running = _current.set  # A `with` block in which `current()` returns the given `Origin`.
is_compiled = PerThread(False)  # Whether this thread is inside a function of `torch.compile`.
# The number of the running kernel, by which a report's rows get their error against a float64 run.
# These are negative, to differ from those of the operators in `emulate`.
serial, serials = PerThread[int | None](None), itertools.count(-1, -1)


def context_of_row() -> Context:
    """The context for a report's row on the running operator, if that is no emulated kernel."""
    return current().context()._replace(serial=serial.value)


def current() -> Origin:
    """The settings, device, module and source line of the operator that this thread is running."""
    return _current.value


def in_backward() -> bool:
    """Whether autograd is running one of its nodes, or the callbacks that follow the last."""
    return private.backward_pass_number() != -1


def owes_float64_gradient() -> bool:
    """Whether autograd is running a node that must give the gradient of a float64 tensor."""
    node = private.current_node()
    return node is not None and torch.float64 in private.gradient_dtypes(node)


def here(device: int = 0) -> Origin:
    """The current settings, `nn.Module` path and source line; in backward, the forward call's."""
    if node := private.current_node():
        origin: Origin = node.metadata.get(_KEY, _NOWHERE)
        # Activation checkpointing reruns modules inside the first autograd node that needs them.
        if origin.source is not None and (path := _module_path(recomputing=True)):
            return origin._replace(node=path, source=calling_line(), device=device)
        return origin if origin.device == device else origin._replace(device=device)
    context, scope = current_context(), _numerical(snapshot()[2])
    if not (context.run.is_watched or context.settings.has_rules_by_name):
        return Origin(scope, None, None, is_compiled.value, device)
    name = "/".join(filter(None, (context.settings.node, _module_path()))) or None
    return Origin(scope, name, calling_line(), is_compiled.value, device)


def of_operands(
    tensors: Sequence[torch.Tensor], overwritten: object = None, touches_memory: bool = True
) -> Origin:
    """Where a call was made. `tensors`, except `overwritten`, must be readable on one device."""
    check_device_is_usable()
    ours = [x for x in tensors if isinstance(x, Tensor)]
    if len(ours) < len(tensors) and any(private.is_dtensor_class(type(x)) for x in tensors):
        raise NotImplementedError(
            "npu-emu has no sharding rule for this operator. Call it on .to_local() of each "
            "DTensor, or through torch.distributed.tensor.experimental.local_map."
        )
    storages = list(map(storage_of, ours))
    first = storages[0].block
    for x, storage in zip(ours, storages, strict=True):
        if touches_memory:
            storage.check_holds(x)
        if x is not overwritten:
            storage.block.check_readable()
            if storage.block.owner is not first.owner and overwritten is None:
                raise mixed_devices(ours[0], x)
    origin = here(first.owner.index)
    if activity.wants_module:
        activity.wants_module = False
        activity.module = "backward pass" if in_backward() else _module_path()
    if first.layout.is_nz and origin.settings.may_depend_on_layout:
        return origin._replace(fractal_operand=True)
    return origin


def mixed_devices(first: torch.Tensor, second: torch.Tensor) -> RuntimeError:
    """PyTorch's error for operands on two devices."""
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first.device} and {second.device}!"
    )


def _within(scope: Overrides) -> Context:
    if not scope:
        return current_context()
    with scoped(dict(scope)) as context:
        return context


@contextlib.contextmanager
def under_settings() -> Iterator[None]:
    """A block in which `ne`'s operators use the running PyTorch operator's settings and device."""
    origin = current()
    context, overrides = _within(origin.scope), origin.overrides()
    overrides["node"] = origin.node if context.settings.has_rules_by_name else None
    naming: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if context.run.is_watched:
        overrides["source"] = callbacks.NAMED_LATER
        naming = callbacks.naming(origin.node, origin.source or "", serial.value)
    with scoped(overrides), naming, refusals.is_checked.set(True):
        try:
            yield
        except KeyboardInterrupt:
            RUNTIME.synchronize()  # XLA may still be reading the operands' memory.
            raise


def remember(results: Iterable[torch.Tensor], first: int) -> None:
    """Save the caller's `Origin` on `results`' autograd nodes of sequence number >= `first`."""
    nodes: list[private.Node] = [
        x.grad_fn for y in results for x in layers(y) if x.grad_fn is not None
    ]
    if not nodes or (origin := here()) == _NOWHERE:
        return
    seen = set()
    while nodes:
        if (node := nodes.pop()) and node not in seen and private.node_number(node) >= first:
            seen.add(node)
            node.metadata[_KEY] = origin
            nodes += [before for before, _ in node.next_functions]


@functools.lru_cache(maxsize=256)
def _numerical(scope: Overrides) -> Overrides:
    return frozenset(
        item for item in scope if item[0] not in (*RunState.__annotations__, "backward")
    )


def _module_path(recomputing: bool = False) -> str:
    """The innermost running `nn.Module`'s name in the outermost, read from Python's stack."""
    modules, frame = [], sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is private.MODULE_CALL:
            modules.append(frame.f_locals["self"])
    if not modules:
        return ""
    root = modules[-1]
    if recomputing:
        holders = (known for known, names in _paths.items() if root in names)
        root = max(holders, key=lambda known: len(_paths[known]), default=root)
    if modules[0] not in _paths.get(root, ()):
        _paths[root] = weakref.WeakKeyDictionary({m: name for name, m in root.named_modules()})
    path = next(_paths[root][module] for module in modules if module in _paths[root])
    return ".".join(part for part in path.split(".") if part != private.COMPILED_CHILD)


def settings_here() -> Settings:
    """The settings for a call made now; in backward, the forward call's. Quicker than `here()`."""
    return here().settings if in_backward() else current_context().settings
