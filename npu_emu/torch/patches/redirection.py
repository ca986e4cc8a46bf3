"""The patches of `transfer_to_npu`, which runs a script for CUDA on the device."""

import torch

from npu_emu import npu
from npu_emu.torch import private
from npu_emu.torch.api import cuda, distributed
from npu_emu.torch.patches.changes import Owner, Reasons, each, replaced_by
from npu_emu.torch.patches.device import FACTORIES
from npu_emu.torch.tensors import transfers
from npu_emu.torch.tensors.tensor import NAME

_AUTOCAST_QUERIES = ("is_autocast_enabled", "get_autocast_dtype")


def reasons() -> Reasons:
    """The patches, under the reason for each."""
    pytorchs_factories = {f.__name__ for f in private.factories() if hasattr(torch, f.__name__)}
    take_a_device: dict[Owner, str] = {
        torch: " ".join({*FACTORIES.split(), *pytorchs_factories, *_AUTOCAST_QUERIES}),
        torch.Tensor: f"{transfers.FACTORY_METHODS} new_tensor",
        torch.fft: "fftfreq rfftfreq",
        npu.device: "__init__",
        npu.Stream: "__init__",
        npu.ExternalStream: "__init__",
        torch.autocast: "__init__",
        torch.amp.GradScaler: "__init__",
        private.DeviceContext: "__init__",
        torch.nn.Module: "to to_empty",
        torch.amp: "custom_fwd custom_bwd",
        torch.distributed.device_mesh.DeviceMesh: "__init__",
    }
    return {
        "A device named 'cuda' is the NPU.": {
            owner: each(names, cuda.redirected) for owner, names in take_a_device.items()
        },
        "A backend named 'nccl' is 'hccl'.": {
            torch.distributed: each("init_process_group new_group", cuda.on_hccl)
            | replaced_by(is_nccl_available=distributed.is_hccl_available)
        },
        "With no argument, `is_autocast_enabled` asks about CUDA.": {
            torch: {"is_autocast_enabled": lambda ask: lambda device_type=NAME: ask(device_type)}
        },
        "PyTorch's C++ would start CUDA for a type such as 'torch.cuda.FloatTensor'.": {
            torch: replaced_by(set_default_tensor_type=cuda.set_default_tensor_type)
        },
        "torch_npu switches TorchScript off.": {
            torch.jit: replaced_by(script=cuda.unscripted, script_method=cuda.unscripted)
        },
        "`.cuda()` is `.npu()`.": {
            owner: replaced_by(cuda=cuda.redirected(getattr(owner, NAME)))
            for owner in (torch.Tensor, torch.nn.Module)
        },
        "`torch.cuda` is `torch.npu`.": {
            owner: replaced_by(**members) for owner, members in cuda.counterparts()
        },
    }
