"""The host's side of pyasc."""

from npu_emu.asc.lib import host, runtime

__all__ = ["host", "runtime"]
