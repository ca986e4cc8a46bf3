"""torch_npu's activations, norms and rotations."""

from typing import Any

import torch
from jax import Array

import npu_emu as ne
from npu_emu.dispatch.call import type_of
from npu_emu.ops.vector.elementary import ROTARY
from npu_emu.ops.vector.normalization import RMS_NORM_WITH_SCALE
from npu_emu.state.context import Context
from npu_emu.torch.api.operators.registry import check_operands, operator
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.schemas import Function
from precision.errors import choose
from precision.formats import FLOAT32


def _one_kernel(name: str, function: Function, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
    check_operands(name, *operands)
    return differentiable(function, *operands)


def _rms_norm(context: Context, x: Array, weight: Array, *, eps: float) -> object:
    if x.shape[x.ndim - weight.ndim :] != weight.shape or not weight.ndim:
        raise ValueError(f"npu_rms_norm: gamma's shape {weight.shape} is not the end of {x.shape}.")
    attributes = {"axes": tuple(range(-weight.ndim, 0)), "eps": eps}
    return RMS_NORM_WITH_SCALE.apply(context, [x, weight], attributes, [type_of(x), FLOAT32])


@operator
def npu_rms_norm(self: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6) -> Any:
    """RmsNorm over gamma's axes, and the reciprocal of each root mean square, in float32.

    >>> torch_npu.npu_rms_norm(torch.tensor([2.0, -2.0]).npu(), torch.ones(2).npu(), 0)
    (tensor([ 1., -1.], device='npu:0'), tensor([0.5000], device='npu:0'))
    """
    return _one_kernel("npu_rms_norm", dispatched(_rms_norm, eps=float(epsilon)), self, gamma)


@operator
def npu_swiglu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """SwiGlu: `silu(a) * b` for the two halves of an axis.

    >>> torch_npu.npu_swiglu(torch.tensor([50.0, 2.0]).npu())
    tensor([100.], device='npu:0')
    """
    return _one_kernel("npu_swiglu", bound(ne.swiglu, axis=dim), input)[0]


@operator
def npu_rotary_mul(
    input: torch.Tensor, r1: torch.Tensor, r2: torch.Tensor, rotary_mode: str = "half"
) -> torch.Tensor:
    """RotaryMul: `r1 * x + r2 * rotated(x)`, which pairs halves, or with "interleave" neighbours.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0]).npu()
    >>> torch_npu.npu_rotary_mul(x, torch.zeros_like(x), torch.ones_like(x))
    tensor([-3., -4.,  1.,  2.], device='npu:0')
    """
    interleaved = choose("rotary_mode", rotary_mode, {"half": False, "interleave": True})
    if not input.dim() or input.shape[-1] % 2:
        raise ValueError(f"npu_rotary_mul needs a last axis of even length, not {input.shape}.")
    function = dispatched(ROTARY, interleaved=interleaved)
    return _one_kernel("npu_rotary_mul", function, input, r1, r2)[0]
