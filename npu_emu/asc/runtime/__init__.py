"""pyasc's configuration."""

from npu_emu.asc.runtime import config

__all__ = ["config"]
