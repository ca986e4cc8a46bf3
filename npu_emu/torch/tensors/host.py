"""The gate to a device tensor's memory, which is that of a CPU tensor underneath.

Under `torch.compile`, a tensor may exist before its values do, because its operator waits in a
queue to be fused. Entering `on_host` runs that queue, so code inside never sees unwritten values.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from npu_emu.state import dry
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.tensors.shapes_only import skipping_large_tensors

# The operators queued for fusion, if any. Calling this runs them and fills their result tensors.
queued: PerThread[Callable[[], None] | None] = PerThread(None)


def synchronize() -> None:
    """Run the operators queued for fusion. Call it before other code reads a tensor's memory."""
    if (queue := queued.value) is not None:
        queued.value = None
        queue()


class on_host_deferred:
    """A block in which NPU tensors act as CPU ones. Fusion's queue is not run: read no values."""

    _dispatch: Any

    def __enter__(self) -> None:
        self._functions, self._dispatch = private.without_functions(), private.without_dispatch()
        self._functions.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *error: object) -> None:
        self._dispatch.__exit__(*error)
        self._functions.__exit__(*error)


class on_host(on_host_deferred):
    """A `with` block in which device tensors act as plain CPU tensors, with up-to-date values."""

    def __enter__(self) -> None:
        synchronize()
        super().__enter__()
        if dry.is_on:
            both = contextlib.ExitStack()
            both.callback(self._dispatch.__exit__, None, None, None)
            both.enter_context(skipping_large_tensors())
            self._dispatch = both
