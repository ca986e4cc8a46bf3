"""Keeping one test's settings and overflow flag from the next."""

import contextlib
from collections.abc import Iterator, Mapping

import jax

from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.store import DEFAULTS, Store, configure, restore, snapshot


def restore_settings_and_flags(store: Store = DEFAULTS) -> None:
    """Restore `store` and clear overflow flags. Unlike `state.reset`, leave all other state be."""
    jax.effects_barrier()
    restore(store)
    RUNTIME.flags.clear()


@contextlib.contextmanager
def isolated(settings: Mapping[str, object]) -> Iterator[None]:
    """Apply `settings` to the whole process, as a script would, until the block ends."""
    before = snapshot()
    restore_settings_and_flags(before)
    try:
        if settings:
            configure(**settings)
        yield
    finally:
        restore_settings_and_flags(before)
