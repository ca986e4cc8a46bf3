"""torch_npu's way to save a checkpoint in the background."""

from typing import Any

import torch
from torch.types import FileLike

__all__ = ["save_async"]


def save_async(
    obj: object, f: FileLike, *args: Any, model: torch.nn.Module | None = None, **kwargs: Any
) -> None:
    """`torch.save(obj, f, *args, **kwargs)`. Unlike a device's, the file is complete on return.

    On a device, the backward pass of `model` waits for the copy. Here there is nothing to wait for.

    >>> torch_npu.utils.save_async(torch.ones(1).npu(), "x.pt"); torch.load("x.pt")
    tensor([1.], device='npu:0')
    """
    torch.save(obj, f, *args, **kwargs)
