"""Choosing a platform, and the types of kernel."""

import enum
from typing import Any

from npu_emu.asc.values.enums import KernelType
from npu_emu.state.store import configure, set_for_thread
from precision.chips.socs import SOCS

__all__ = ["Backend", "KernelType", "Platform", "set_platform"]

Backend = enum.Enum("Backend", {"Model": "Model", "NPU": "NPU"})
# pyasc compiles only for Atlas A2 and A3. The other chips' SoCs are our addition.
Platform: Any = enum.Enum("Platform", {name.replace("-", "_"): name for name in SOCS})  # type: ignore[misc]


def set_platform(
    backend: Any, soc_version: Any = None, device_id: int | None = None, check: bool = True
) -> None:
    """Choose a SoC, as `ne.configure(chip=...)` does. Both backends are the emulator.

    >>> config = asc.runtime.config
    >>> config.set_platform(config.Backend.Model, config.Platform.Ascend910B4_1)
    >>> ne.current_settings().soc
    'Ascend910B4-1'
    """
    Backend(backend)
    if soc_version is not None:
        configure(chip=Platform(soc_version).value)
    if device_id is not None:
        set_for_thread(device=device_id)
