"""`torch_npu.utils`."""

from npu_emu.npu.utils import get_cann_version
from npu_emu.torch.api.utils import collect_env
from npu_emu.torch.api.utils.affinity import reset_thread_affinity, set_thread_affinity
from npu_emu.torch.api.utils.asd_detector import register_asd_hook
from npu_emu.torch.api.utils.combine_tensors import npu_combine_tensors
from npu_emu.torch.api.utils.flops_count import FlopsCounter
from npu_emu.torch.api.utils.serialization import save_async

__all__ = [
    "FlopsCounter",
    "collect_env",
    "get_cann_version",
    "npu_combine_tensors",
    "register_asd_hook",
    "reset_thread_affinity",
    "save_async",
    "set_thread_affinity",
]
