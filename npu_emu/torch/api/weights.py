"""Moving a module to the device, where torch_npu stores some weights in the Cube's formats."""

import functools
from typing import Any

import torch
from torch import nn

from npu_emu.core.layouts import Layout
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.store import current_settings
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import Tensor, lay_out, npu_index, storage_of
from npu_emu.torch.tensors.transfers import may_name_a_device
from precision.adapter.frontend import ROUNDS_CONV3D_WEIGHTS


def module_npu(original: Function) -> Function:
    """Wrap `Module.npu`, to prepare the weights that it has moved."""

    @functools.wraps(original)
    def move(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return _prepared(original(self, *args, **kwargs))

    return move


def module_to(original: Function) -> Function:
    """Wrap `Module.to`, to prepare the weights if it is told to move them to an NPU."""

    @functools.wraps(original)
    def move(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if args and isinstance(args[0], Tensor):  # PyTorch's C++ would read its device as the CPU.
            args = (args[0].device, args[0].dtype, *args[1:])
        moved = original(self, *args, **kwargs)
        device = next(filter(may_name_a_device, (*args, *kwargs.values())), None)
        return moved if npu_index(device) is None else _prepared(moved)

    return move


def _formats(layer: nn.Module, jit_compile: bool) -> tuple[str, Layout]:
    """The names of those of `layer`'s tensors that a device stores tiled, and their format."""
    match layer:
        case nn.Linear() if not RUNTIME.matmul_nd:
            return "weight", Layout.FRACTAL_NZ
        case nn.MultiheadAttention() if not RUNTIME.matmul_nd:
            return "q_proj_weight k_proj_weight v_proj_weight", Layout.FRACTAL_NZ
        case nn.BatchNorm1d() | nn.BatchNorm2d() if jit_compile:
            return "weight bias running_mean running_var", Layout.NC1HWC0
        case nn.Conv2d(groups=1) if jit_compile:
            return "weight", Layout.FRACTAL_Z
        case nn.Conv3d() if jit_compile:
            return "weight", Layout.FRACTAL_Z_3D
    return "", Layout.UNDEFINED


def _prepared(module: nn.Module) -> nn.Module:
    """Give a module's weights their formats, and round those that a device rounds."""
    settings = current_settings()
    for layer in module.modules():
        names, layout = _formats(layer, settings.jit_compile)
        own = dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))
        for x in map(own.get, names.split()):
            if not isinstance(x, Tensor) or nn.parameter.is_lazy(x) or not x.is_floating_point():
                continue
            if layout is Layout.FRACTAL_Z_3D and ROUNDS_CONV3D_WEIGHTS.on(settings.hardware):
                x.data.copy_(x.data.half())
            if settings.allow_internal_format and _can_be_tiled(x, layout):
                lay_out(x, x.get_device(), layout)
    return module


def _can_be_tiled(x: torch.Tensor, layout: Layout) -> bool:
    """Whether `x` has a storage to itself, which can take the format `layout` and lacks it."""
    storage = storage_of(x)
    is_whole = x.is_contiguous() and storage.nbytes() == x.nbytes
    return is_whole and x.dtype != torch.float64 and storage.block.layout is not layout
