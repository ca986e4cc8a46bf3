"""Importing this gives PyTorch the device "npu", with `torch.npu` and `torch_npu`.

Each of these imports only the ones before it: `tensors`, `execution`, `kernels`, `distributed`,
`routing`, `features` and `parallel`, `memory`, `api`, `patches`. To add an operator, read
`kernels/__init__.py`.

>>> import torch, npu_emu.torch
>>> with ne.settings(chip="910A"):
...     torch.tensor([12.0], dtype=torch.float16, device="npu").exp()
tensor([65504.], device='npu:0', dtype=torch.float16)
"""

import npu_emu.torch.requirements  # noqa: F401  # isort: skip  (it must come first)

import sys

from npu_emu.state import dry, observers
from npu_emu.torch import patches, private, programs
from npu_emu.torch.api import cuda, namespaces
from npu_emu.torch.distributed import backend
from npu_emu.torch.drift import subject
from npu_emu.torch.execution.cpu_fallback import HostFallbackWarning
from npu_emu.torch.features import refusals, training_loop
from npu_emu.torch.memory import requests
from npu_emu.torch.routing import autocast, factories, function_calls, operator_calls
from npu_emu.torch.tensors import tensor
from npu_emu.torch.tensors.shapes_only import DryRunWarning

__all__ = ["DryRunWarning", "HostFallbackWarning"]

_redirects_cuda = cuda.is_asked_for()
private.register_backend(tensor.NAME, namespaces.device_module())
tensor.Tensor.__torch_function__ = classmethod(function_calls.call)  # type: ignore[assignment]
tensor.Tensor.__torch_dispatch__ = classmethod(operator_calls.route)  # type: ignore[assignment]
for _part in (factories, autocast, refusals, programs, subject, requests, backend):
    _part.register()
patches.apply()
observers.subscribe(dry.Switched, patches.dry_run.follow)
if dry.is_on:
    patches.dry_run.follow(dry.Switched(True))
training_loop.register()
sys.meta_path.insert(0, namespaces.SubmoduleFinder())
sys.meta_path.append(patches.CudaRedirector())
if _redirects_cuda:
    patches.redirect_cuda()
