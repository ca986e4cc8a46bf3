"""Telling what a new block is for, from the pass and the functions that are running."""

import sys
from types import FrameType

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from npu_emu.accuracy.memory import account
from npu_emu.accuracy.memory.profile import Kind
from npu_emu.dispatch.sources import calling_line
from npu_emu.state import observers
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.memory import owners
from npu_emu.torch.routing.autocast import WeightCast
from npu_emu.torch.tensors.tensor import CopyToDevice

# Functions, by qualified name, within which every new block is of one kind. The outermost decides.
_KINDS = {
    **dict.fromkeys(private.MOVES_WEIGHTS, Kind.WEIGHTS),
    **dict.fromkeys(private.GATHERS_WEIGHTS, Kind.WEIGHT_COPIES),
    **dict.fromkeys(private.FILLS_COLLECTIVE_BUFFERS, Kind.COMMUNICATION),
    # Those of transformers.
    **dict.fromkeys(("Cache.update", "DynamicCache.update", "StaticCache.update"), Kind.CACHE),
    **dict.fromkeys(("Cache.early_initialization", "Cache.reorder_cache"), Kind.CACHE),
}
_MODULE_CALL, _TRANSFER = private.MODULE_CALL.co_qualname, CopyToDevice.forward.__qualname__
_TELLING = {*_KINDS, _MODULE_CALL, _TRANSFER, private.RUNS_BACKWARD, private.RUNS_OPTIMIZER}
_IS_WATCHED = "npu_emu.memory"  # A key of an autograd node's metadata.
_VIEWS_OF_A_WEIGHT = 2  # The nodes, such as a cast and a transpose, between a weight and its use.


def _telling_frames() -> dict[str, FrameType]:
    """The outermost frame of each function in `_TELLING`, within this backward pass or update."""
    found = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if (name := frame.f_code.co_qualname) in _TELLING:
            found[name] = frame
            if name in (private.RUNS_BACKWARD, private.RUNS_OPTIMIZER):
                break
        frame = frame.f_back
    return found


def _label_gradients(gradients: tuple[torch.Tensor | None, ...]) -> None:
    if account.is_kept():
        owners.label(gradients, Kind.GRADIENTS)


def _watch_weights_after(node: private.Node, depth: int = _VIEWS_OF_A_WEIGHT) -> None:
    """Label the gradients that `node` gives to weights, which FSDP frees before any survey."""
    for after, _ in node.next_functions:
        if isinstance(getattr(after, "variable", None), torch.nn.Parameter):
            if _IS_WATCHED not in after.metadata:
                after.metadata[_IS_WATCHED] = True
                after.register_prehook(_label_gradients)
        elif after and depth and len(after.next_functions) == 1:
            _watch_weights_after(after, depth - 1)


def _before_update(optimiser: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        owners.optimisers[id(optimiser)] = optimiser


def _after_update(*_: object) -> None:
    if not torch.compiler.is_compiling():
        owners.survey()


class _PyTorch(account.Framework):
    """Labels a block by where it is made, and surveys the owners whenever the pass changes."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._phase = ""  # The latest, not counting what ran between the passes.
        self._model = self._node = -1  # The id of the latest model, and the latest node's number.

    def begin(self) -> None:
        self._phase, self._model = "", -1
        self._hooks = self._hooks or [
            register_optimizer_step_pre_hook(_before_update),
            register_optimizer_step_post_hook(_after_update),
            modules.register_module_parameter_registration_hook(
                lambda _, __, x: owners.label([x], Kind.WEIGHTS)
            ),
            modules.register_module_buffer_registration_hook(
                lambda _, __, x: owners.label([x], Kind.BUFFERS)
            ),
        ]

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def survey(self) -> None:
        owners.survey()

    def request(self) -> account.Request:
        frames, origin = _telling_frames(), origins.current()
        if origin.source is None:
            origin = origins.here()
        call = frames.get(_MODULE_CALL)
        if origins.in_backward():  # A module that runs here is recomputed, after checkpointing.
            phase, kind = "backward", self._in_backward(recomputes=call is not None)
        elif call:
            phase, kind = "forward", Kind.ACTIVATIONS
            self._in_model(call)
        elif private.RUNS_OPTIMIZER in frames:
            phase, kind = "optimiser", Kind.TEMPORARIES
        elif _TRANSFER in frames:
            phase, kind = "", Kind.INPUTS
        else:
            is_loss = self._phase == "forward" and torch.is_grad_enabled()
            phase, kind = "", Kind.ACTIVATIONS if is_loss else Kind.OTHER
        if phase and phase != self._phase:
            self._phase, self._model = phase, self._model if phase == "forward" else -1
            if phase == "backward":
                private.after_backward(owners.survey)
        for name in frames:
            kind = _KINDS.get(name, kind)
        return account.Request(kind, phase, origin.node or "", origin.source or calling_line())

    def _in_model(self, call: FrameType) -> None:
        """Learn of the model, and of the inputs, of the frame of a module's `call`."""
        variables = call.f_locals
        if id(model := variables["self"]) != self._model or self._model not in owners.models:
            self._model = id(model)
            if id(model) not in owners.models or not self._phase:
                owners.models[id(model)] = model
                owners.survey()
            owners.label_inputs((variables["args"], variables["kwargs"]))

    def _in_backward(self, recomputes: bool) -> Kind:
        if recomputes:
            return Kind.ACTIVATIONS
        node = private.current_node()
        if hasattr(node, "variable"):
            return Kind.GRADIENTS
        if node and (number := private.node_number(node)) != self._node:
            self._node = number
            _watch_weights_after(node)
        return Kind.TEMPORARIES


def _on_cast(cast: WeightCast) -> None:
    if account.is_kept():
        owners.label([cast.copy], Kind.WEIGHT_COPIES)


def register() -> None:
    """Tell every account of memory what PyTorch uses its blocks for."""
    account.use(_PyTorch())
    observers.subscribe(WeightCast, _on_cast)
