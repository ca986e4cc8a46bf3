"""Forked children, such as a DataLoader's workers. They can read device tensors, and no more."""

import os
import warnings

import torch

from npu_emu.npu.runtime import RUNTIME


def _in_child() -> None:
    # Our copies have started OpenMP's threads, which a child lacks and would wait for.
    if RUNTIME.devices:
        torch.set_num_threads(1)


def register() -> None:
    """Keep a forked child from deadlocking, and silence JAX's warning that it might."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_child)
    # JAX warns of a deadlock, which our operators prevent by refusing the child.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
