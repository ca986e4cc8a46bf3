"""Telling reports, traces and the line of progress that an optimiser has taken its step."""

import functools

import torch

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers
from npu_emu.torch.schemas import Function


def announcing(original: Function) -> Function:
    """Wrap the method that PyTorch calls on an optimiser after each `step`."""

    @functools.wraps(original)
    def announce(self: torch.optim.Optimizer) -> None:
        original(self)
        if not torch.compiler.is_compiling():
            observers.publish(messages.OptimiserStepped(self))

    return announce
