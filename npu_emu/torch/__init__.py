"""Importing this gives PyTorch the device "npu", with `torch.npu` and `torch_npu`.

Each of these imports only the ones before it: `tensors`, `execution`, `kernels`, `routing`,
`features`, `api`, `patches`. To add an operator, read `kernels/__init__.py`.

>>> import torch, npu_emu.torch
>>> with ne.settings(chip="910A"):
...     torch.tensor([12.0], dtype=torch.float16, device="npu").exp()
tensor([65504.], device='npu:0', dtype=torch.float16)
"""

import npu_emu.torch.requirements  # noqa: F401  # isort: skip  (it must come first)

import sys

from npu_emu.torch import patches, private, programs
from npu_emu.torch.api import cuda, namespaces, scaler
from npu_emu.torch.execution import generators
from npu_emu.torch.execution.cpu_fallback import HostFallbackWarning
from npu_emu.torch.features import compilation, refusals
from npu_emu.torch.routing import autocast, factories, function_calls, operator_calls
from npu_emu.torch.tensors import forks, storages, tensor

__all__ = ["HostFallbackWarning"]

_redirects_cuda = cuda.is_asked_for()
private.register_backend(tensor.NAME, namespaces.device_module())
tensor.Tensor.route_calls(function_calls.call, operator_calls.route)
for _part in (factories, autocast, refusals, forks, programs):
    _part.register()
patches.apply()
sys.meta_path.append(patches.CudaRedirector())
if _redirects_cuda:
    patches.redirect_cuda()

# The names by which existing checkpoints know these modules.
sys.modules |= {
    "npu_emu.torch.compiled_module": compilation,
    "npu_emu.torch.fused": sys.modules["torch_npu"],
    "npu_emu.torch.generators": generators,
    "npu_emu.torch.scaler": scaler,
    "npu_emu.torch.storages": storages,
    "npu_emu.torch.tensor": tensor,
}
