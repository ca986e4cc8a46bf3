"""Following a script's modules, backward passes and optimisers, for `npu-emu run --against`.

PyTorch's global hooks do it, and only in a run that asks. Nothing here runs an operator, draws a
number or keeps a tensor alive, so the script computes and allocates as it would unwatched.
"""

import collections
import dataclasses
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import Optimizer

from npu_emu.accuracy.against import tracer
from npu_emu.accuracy.against.traces import Role, Site
from npu_emu.dispatch.observing import messages
from npu_emu.dispatch.sources import calling_line
from npu_emu.state import observers
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor, as_array, check_readable, is_on_device

_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()


def noting_optimizer(add_param_group: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Optimizer.add_param_group`, which every optimiser calls as it is made."""

    @functools.wraps(add_param_group)
    def add(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if tracer.current:
            _optimizers[self] = None

    return add


def _values(x: torch.Tensor) -> np.ndarray | None:
    """A view of a tensor's values on this rank, or None if it has none that can be read."""
    x = private.local_part(x)
    if private.is_wrapper(x) or torch.nn.parameter.is_lazy(x):
        return None
    try:
        if isinstance(x, Tensor):
            check_readable(x)
        with on_host():
            return None if x.is_meta or x.layout is not torch.strided else as_array(x)
    except (RuntimeError, TypeError):  # FSDP has freed its memory, or NumPy lacks its dtype.
        return None


def _tensors(nested: object) -> list[torch.Tensor]:
    leaves = private.tree_leaves(nested)
    # PyTorch leaves whole the mapping that a tokenizer gives, and a dataclass that a model gives.
    inner = [dict(x) for x in leaves if isinstance(x, Mapping)]
    inner += [getattr(x, "__dict__", {}) for x in leaves if dataclasses.is_dataclass(x)]
    return [x for x in (*leaves, *private.tree_leaves(inner)) if isinstance(x, torch.Tensor)]


def _keywords() -> object:
    """The keyword arguments of the module that is being called, which global hooks do not get."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not private.MODULE_CALL:
        frame = frame.f_back
    return frame.f_locals.get("kwargs")


@dataclasses.dataclass
class _Call:
    """A running module. It has no `site` if it is not compared."""

    module: torch.nn.Module
    site: Site | None
    saturated: Site | None = None


class _Follower:
    """Gives `trace` each module's results, the loss, the gradients and the weights."""

    def __init__(self, trace: tracer.Tracer) -> None:
        self._trace = trace
        self._calls = PerThread[tuple[_Call, ...]](())
        self._sites = weakref.WeakKeyDictionary[torch.nn.Module, Site]()
        self._roots = weakref.WeakKeyDictionary[torch.nn.Module, None]()
        self._classes = collections.Counter[str]()
        self._weighed_roots = 0
        self._has_paths = False  # Whether an outermost module with children has been named.
        self._has_trained = False

    def _add(self, role: Role, site: Site, part: object, x: torch.Tensor, **how: Any) -> None:
        if (values := _values(x)) is not None:
            self._trace.add(role, site, str(part), values, **how)

    def enter(self, module: torch.nn.Module, args: object) -> None:
        calls = self._calls.value
        self._calls.value = (*calls, call := _Call(module, None))
        if origins.in_backward():  # Checkpointing runs a forward pass again.
            return
        if origins.is_compiled.value or private.is_transforming():
            # Reading a value would end a fused kernel early, and so change the result.
            self._trace.summary.hides_modules = True
        elif outer := next((x.site for x in reversed(calls) if x.site), None):
            unnamed = Site(f"{outer.name}.<{type(module).__name__}>", type(module).__name__)
            site = self._sites.get(module, unnamed)
            call.site = site._replace(source=calling_line(), root=outer.root or outer.name)
        else:
            call.site = self._enter_outermost(module, _tensors((args, _keywords())))

    def _enter_outermost(self, module: torch.nn.Module, inputs: list[torch.Tensor]) -> Site | None:
        parameters = list(module.parameters())
        if not any(map(is_on_device, (*inputs, *parameters))):
            return None
        self._trace.stop_watching_nodes()
        is_training = self._has_trained or bool(_optimizers)
        # A module without parameters, such as a loss, belongs to the step of the model before it.
        if not is_training and (parameters or not self._weighed_roots):
            self._trace.end_step()
        self._trace.resume()
        if module not in self._sites:
            self._name(module, bool(parameters))
            for site, name, x in self._parameters_of(module):
                self._add(Role.WEIGHT, site, name, x, is_key=True)
        site = self._sites[module]._replace(source=calling_line(), root="")
        self._sites[module] = self._sites[module]._replace(source=site.source)
        for i, x in enumerate(inputs):
            self._add(Role.INPUT, site, i, x, is_key=True)
        return site

    def _name(self, root: torch.nn.Module, has_parameters: bool) -> None:
        """Name a new outermost module by its class. The paths of all but the first begin so too."""
        label = type(getattr(root, private.COMPILED_CHILD, root)).__name__
        is_first = not self._has_paths
        self._has_paths |= any(True for _ in root.children())
        self._weighed_roots += has_parameters
        self._classes[label] += has_parameters
        label += f"#{self._classes[label]}" * (self._classes[label] > 1)
        self._roots[root] = None
        for path, module in root.named_modules(prefix="" if is_first else label):
            name = ".".join(x for x in path.split(".") if x != private.COMPILED_CHILD) or label
            self._sites.setdefault(module, Site(name, type(module).__name__, root=label))

    def leave(self, module: torch.nn.Module, args: object, result: object) -> None:
        calls = self._calls.value
        if not calls or calls[-1].module is not module:  # An earlier hook raised before ours ran.
            return
        self._calls.value, site, saturated = calls[:-1], calls[-1].site, calls[-1].saturated
        if site:
            if module in self._sites:
                self._sites[module] = self._sites[module]._replace(source=site.source)
            for i, x in enumerate(_tensors(result)):
                self._add(Role.OUTPUT, site, i, x, is_key=not site.root, saturated=saturated)
            if not site.root:
                self._trace.summarize()

    def saturate(self, _: messages.FlagRaised) -> None:
        calls = [x for x in self._calls.value if x.site]
        for call in calls:
            call.saturated = call.saturated or calls[-1].site

    def _parameters_of(self, root: torch.nn.Module) -> Iterator[tuple[Site, str, torch.Tensor]]:
        for module in root.modules():
            if site := self._sites.get(module):
                for name, x in module.named_parameters(recurse=False):
                    yield site, name, x

    def _parameters(self) -> list[tuple[Site, str, torch.Tensor]]:
        """Each parameter once, with its module and name. Those of no module are numbered."""
        found = {id(x[2]): x for root in list(self._roots) for x in self._parameters_of(root)}
        groups = (group for optimizer in list(_optimizers) for group in optimizer.param_groups)
        for i, x in enumerate(x for group in groups for x in group["params"]):
            found.setdefault(id(x), (Site(f"parameter {i}"), "", x))
        return list(found.values())

    def after_backward(self, ran: messages.BackwardRan) -> None:
        if origins.in_backward():  # Reentrant checkpointing has passes within a pass.
            return
        self._trace.resume()
        summary, site = self._trace.summary, Site("", source=calling_line())
        for i, x in enumerate(_tensors(ran.outputs)):
            if (loss := _values(x)) is not None and loss.size == 1:
                summary.loss = (summary.loss or 0.0) + float(loss.item())
                self._trace.add(Role.LOSS, site, str(i), loss, is_key=True)
        for site, name, x in reversed(self._parameters()):  # Much as autograd reached them.
            if x.is_leaf and x.grad is not None:
                self._add(Role.GRADIENT, site, name, x.grad)
        self._trace.summarize()

    def after_update(self, stepped: messages.OptimiserStepped) -> None:
        self._has_trained = True
        updated = {id(x) for group in stepped.optimiser.param_groups for x in group["params"]}
        for site, name, x in self._parameters():
            if id(x) in updated:
                self._add(Role.UPDATED, site, name, x)
        self._trace.end_step()


def register() -> None:
    """Set the hooks that this process's trace needs, if it has one."""
    if tracer.current:
        follower = _Follower(tracer.current)
        modules.register_module_forward_pre_hook(follower.enter)
        modules.register_module_forward_hook(follower.leave, always_call=True)
        observers.subscribe(messages.OptimiserStepped, follower.after_update)
        observers.subscribe(messages.BackwardRan, follower.after_backward)
        observers.subscribe(messages.FlagRaised, follower.saturate)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
