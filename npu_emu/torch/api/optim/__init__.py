"""`torch_npu.optim`: optimisers that update all parameters of a dtype as one flat tensor."""

from npu_emu.torch.api.optim.adam import NpuFusedAdam, NpuFusedAdamW
from npu_emu.torch.api.optim.base import NpuFusedOptimizerBase
from npu_emu.torch.api.optim.sgd import NpuFusedSGD

__all__ = ["NpuFusedAdam", "NpuFusedAdamW", "NpuFusedOptimizerBase", "NpuFusedSGD"]
