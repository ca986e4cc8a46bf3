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
    backend: object, soc_version: object = None, device_id: int | None = None, check: bool = True
) -> None:
    """Choose the SoC `soc_version`, as `ne.configure(chip=...)` does, and the card `device_id`.

    Every value of `backend` runs the emulator, and `check` is unused.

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
