"""The switch of a dry run, in which PyTorch's device tensors have shapes and no values."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from npu_emu.state import observers

is_on = False  # For the whole process. Read it as `dry.is_on`, and change it with `switch`.


class Switched(NamedTuple):
    """Published when a dry run has begun or ended."""

    is_on: bool


def switch(on: bool) -> None:
    """Begin or end a dry run."""
    global is_on
    if on != is_on:
        is_on = on
        observers.publish(Switched(on))


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Run PyTorch's device operators in a `with` block with shapes only, on every thread.

    The allocator, the lowerings and the refusals work as ever, but weights and activations take no
    host memory. A float that depends on a parameter or on a large tensor reads as 1. Other small
    tensors, such as tokens and masks, are real. Checkpoints are not written. `ne`'s own functions,
    `ne.Tensor` and `emulate` still compute. Make the model in the block: an older one keeps its
    weights, so moving or casting it there is an error.

    >>> import torch, npu_emu.torch
    >>> with ne.dry_run():
    ...     layer = torch.nn.Linear(32768, 32768, bias=False).npu()
    ...     loss = layer(torch.ones(8, 32768, device="npu")).sum()
    ...     loss.item(), torch.npu.memory_allocated() // 2**30
    (1.0, 4)
    >>> del layer, loss
    """
    before = is_on
    switch(True)
    try:
        yield
    finally:
        switch(before)


observers.subscribe(observers.Reset, lambda _: switch(False))
