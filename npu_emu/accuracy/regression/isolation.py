"""Keeping one test's settings and overflow flag from the next."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.store import DEFAULTS, Store, configure, restore, snapshot


def reset(store: Store = DEFAULTS) -> None:
    """Put the settings back, and lower every device's flag."""
    jax.effects_barrier()
    restore(store)
    RUNTIME.flags.clear()


@contextlib.contextmanager
def isolated(settings: Mapping[str, Any]) -> Iterator[None]:
    """Make settings for the whole process, as a script would, until the block ends."""
    before = snapshot()
    reset(before)
    try:
        if settings:
            configure(**settings)
        yield
    finally:
        reset(before)
