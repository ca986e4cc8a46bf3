"""The entry to torch_npu's detector of silent data corruption, which is not emulated."""

import os

import torch

from npu_emu.npu.errors import warn_once

__all__ = ["register_asd_hook"]


def register_asd_hook(x: torch.Tensor, weight: torch.Tensor) -> None:
    """Ask for checks on the gradient of `x`, the input of a norm whose scale is `weight`.

    A device checks only if the variable `NPU_ASD_ENABLE` is set. The emulator then warns instead.

    >>> torch_npu.utils.register_asd_hook(torch.ones(2).npu(), torch.ones(2).npu())
    """
    if os.environ.get("NPU_ASD_ENABLE", "0") != "0":
        warn_once(
            "register_asd_hook checks nothing: npu-emu does not emulate the detector of silent "
            "data corruption that NPU_ASD_ENABLE switches on."
        )
