"""torch_npu's profiling on request, steered by a file while a job runs. It is not emulated."""

from npu_emu.npu.errors import warn_once

__all__ = ["init", "start", "step"]

_NOT_EMULATED = "npu-emu's dynamic_profile records nothing. Use torch_npu.profiler.profile."


def init(path: str) -> None:
    """Warn. On a device, this watches the folder `path` for requests to profile."""
    warn_once(_NOT_EMULATED)


def step() -> None:
    """Warn. On a device, this ends a training step."""
    warn_once(_NOT_EMULATED)


def start(config_path: str | None = None) -> None:
    """Warn. On a device, this begins the profile that the file `config_path` describes."""
    warn_once(_NOT_EMULATED)
