"""Automatic mixed precision: autocast and loss scaling."""

from npu_emu.npu.amp.autocast_mode import autocast
from npu_emu.npu.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast"]
