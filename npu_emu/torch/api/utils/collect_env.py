"""`torch_npu.utils.collect_env`: what a bug report says of the installation."""

from npu_emu.npu import utils

__all__ = ["get_cann_version"]


def get_cann_version() -> str:
    """CANN's version, or "not known".

    >>> isinstance(torch_npu.utils.collect_env.get_cann_version(), str)
    True
    """
    return utils.get_cann_version() or "not known"
