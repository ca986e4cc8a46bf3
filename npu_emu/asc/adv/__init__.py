"""pyasc's high-level API, of which the emulator has `Matmul`."""

from npu_emu.asc.adv.config import MatmulConfig as MatmulConfig
from npu_emu.asc.adv.config import get_mdl_config as get_mdl_config
from npu_emu.asc.adv.config import get_normal_config as get_normal_config
from npu_emu.asc.adv.matmul import Matmul as Matmul
from npu_emu.asc.adv.matmul import MatmulType as MatmulType
from npu_emu.asc.adv.matmul import register_matmul as register_matmul
from npu_emu.asc.adv.tiling import TCubeTiling as TCubeTiling
from npu_emu.asc.lacking import refusing as _refusing

__all__ = [k for k, x in globals().items() if k[0] != "_" and callable(x)]
__getattr__ = _refusing("asc.adv", lambda: __all__)
