"""pyasc's high-level API, of which the emulator has `Matmul`."""

from npu_emu.asc.adv.config import MatmulConfig, get_mdl_config, get_normal_config
from npu_emu.asc.adv.matmul import Matmul, MatmulType, register_matmul
from npu_emu.asc.adv.tiling import TCubeTiling
from npu_emu.asc.lacking import refusing

__all__ = [
    "Matmul",
    "MatmulConfig",
    "MatmulType",
    "TCubeTiling",
    "get_mdl_config",
    "get_normal_config",
    "register_matmul",
]
__getattr__ = refusing("asc.adv", lambda: __all__)
