"""Telling reports that an optimiser has taken its step."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_emu.dispatch.observing import messages
from npu_emu.state import observers


def register() -> None:
    """Have every optimiser publish a message after its `step`."""
    register_optimizer_step_post_hook(_announce)


def _announce(*_: object) -> None:
    if not torch.compiler.is_compiling():
        observers.publish(messages.OptimiserStepped())
