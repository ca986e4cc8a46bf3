"""The state of a run: the user's settings, the device's switches, observers and threads' variables.

`reset` returns all of it, throughout the package, to what a new process has.
"""

import jax

from npu_emu.state import observers, store


def reset() -> None:
    """Forget every setting, device, dump and option, and tell other modules to reset too."""
    jax.effects_barrier()
    store.restore(store.DEFAULTS)
    observers.publish(observers.Reset())
