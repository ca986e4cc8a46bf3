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
    """Run PyTorch's device operators in a `with` block with shapes only, on every thread."""
    before = is_on
    switch(True)
    try:
        yield
    finally:
        switch(before)


observers.subscribe(observers.Reset, lambda _: switch(False))
