"""torch_npu's root-mean-square norms."""

import torch
from torch import Tensor

from npu_emu.ops.fused import layers
from npu_emu.torch.api.operators.arguments import number
from npu_emu.torch.api.operators.checks import FLOATS, check_dtype
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import (
    Tensors,
    also_for_cpu_tensors,
    forward_kernel,
    one_kernel,
)
from npu_emu.torch.execution.launch import dispatched


@operator
@also_for_cpu_tensors
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensors:
    """RmsNorm of `self` over the axes of `gamma`, and `1 / sqrt(mean square + epsilon)` in float32.

    >>> torch_npu.npu_rms_norm(torch.tensor([2.0, -2.0]).npu(), torch.ones(2).npu(), 0)
    (tensor([ 1., -1.], device='npu:0'), tensor([0.5000], device='npu:0'))
    """
    name = "npu_rms_norm"
    function = dispatched(layers.rms_norm, eps=number(name, "epsilon", epsilon))
    return one_kernel(name, function, self, gamma)


@operator
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensors:
    """AddRmsNorm: both results of `npu_rms_norm(x1 + x2, gamma, epsilon)`, and that sum.

    The normalised values are rounded to the operands' one dtype before `gamma` multiplies them.
    There is no gradient. 310P writes no second result, so there it is NaN.

    >>> x1, x2, gamma = torch.tensor([[1.0, 1.0], [1.0, -3.0], [1.0, 1.0]]).npu()
    >>> [y.tolist() for y in torch_npu.npu_add_rms_norm(x1, x2, gamma, 0)]
    [[1.0, -1.0], [0.5], [2.0, -2.0]]
    """
    name = "npu_add_rms_norm"
    check_dtype(name, FLOATS, x1=x1)
    check_dtype(name, [x1.dtype], x2=x2, gamma=gamma)
    if x1.shape != x2.shape or not x1.numel():
        shapes = f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        raise ValueError(f"{name} takes x1 and x2 of one shape that is not empty, not {shapes}.")
    function = dispatched(layers.add_rms_norm, eps=number(name, "epsilon", epsilon))
    return forward_kernel(name, function, x1, x2, gamma)


@operator
def npu_rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> Tensors:
    """RmsNormGrad: the gradient of `self`, and that of `gamma`, which is always float32.

    `dy` is the gradient of the first result of `npu_rms_norm(self, gamma)`, and `rstd` its second.

    >>> x, gamma, dy = torch.tensor([[2.0, -2.0], [1.0, 1.0], [1.0, 1.0]]).npu()
    >>> _, rstd = torch_npu.npu_rms_norm(x, gamma, 0)
    >>> [y.tolist() for y in torch_npu.npu_rms_norm_backward(dy, x, gamma, rstd)]
    [[0.5, 0.5], [1.0, -1.0]]
    """
    name = "npu_rms_norm_backward"
    check_dtype(name, FLOATS, self=self, gamma=gamma)
    check_dtype(name, [self.dtype], dy=dy)
    check_dtype(name, [torch.float32], rstd=rstd)
    if dy.shape != self.shape:
        raise ValueError(f"{name} needs dy of {tuple(self.shape)}, not {tuple(dy.shape)}.")
    return forward_kernel(name, dispatched(layers.rms_norm_gradient), dy, self, gamma, rstd)
