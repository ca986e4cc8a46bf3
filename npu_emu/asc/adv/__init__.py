"""pyasc's high-level API, of which the emulator has `Matmul`."""

from npu_emu.asc.adv.matmul import Matmul, MatmulConfig, MatmulType, register_matmul
from npu_emu.asc.adv.tiling import TCubeTiling
from npu_emu.asc.lacking import refusing

get_normal_config = get_mdl_config = MatmulConfig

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
