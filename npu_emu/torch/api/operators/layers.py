"""torch_npu's activations and norms."""

import torch
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.fused import layers
from npu_emu.ops.vector.activations import FAST_GELU, GELU
from npu_emu.torch.api.operators.fused_calls import (
    FLOATS,
    Tensors,
    axis_to_halve,
    check_dtype,
    check_limit,
    forward_kernel,
    one_kernel,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.schemas import Function
from precision.errors import choose

_MOST_AXES = 8


def _activation(name: str, function: Function, x: Tensor) -> Tensor:
    check_dtype(name, FLOATS, self=x)
    check_limit(name, "a rank", x.dim(), _MOST_AXES, "Merge some axes with reshape.")
    return one_kernel(name, dispatched(function), x)[0]


@operator
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    """GELU of `self`. Unlike `F.gelu`, it heeds `approximate` on every chip: "none" or "tanh".

    >>> x = torch.tensor(-2.7).npu()
    >>> [f"{torch_npu.npu_gelu(x, approximate=form):.5f}" for form in ("none", "tanh")]
    ['-0.00936', '-0.00889']
    """
    forms: dict[str, Function] = {"none": layers.exact_gelu, "tanh": GELU}
    return _activation("npu_gelu", choose("approximation", approximate, forms), self)


@operator
def npu_fast_gelu(self: Tensor) -> Tensor:
    """FastGelu: `self / (1 + exp(-1.702 * self))`.

    >>> torch_npu.npu_fast_gelu(torch.ones(1).half().npu()).item()
    0.845703125
    """
    return _activation("npu_fast_gelu", FAST_GELU, self)


@operator
def fast_gelu(self: Tensor) -> Tensor:
    """`npu_fast_gelu` of `self`, under its older name.

    >>> torch_npu.fast_gelu(torch.ones(1).half().npu()).item()
    0.845703125
    """
    return _activation("fast_gelu", FAST_GELU, self)


@operator
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> Tensors:
    """GeGluV2: `a * gelu(b)` and `gelu(b)`. Only the first result has a gradient.

    Args:
        self: Holds `a` and then `b`.
        dim: The axis whose halves they are.
        approximate: 0 for GELU's erf form, or 1 for its tanh form.
        activate_left: Whether `b` comes first.

    >>> [y.item() for y in torch_npu.npu_geglu(torch.tensor([2.0, 50.0]).npu())]
    [100.0, 50.0]
    """
    check_dtype("npu_geglu", FLOATS, self=self)
    if approximate not in (0, 1):
        raise ValueError(f"npu_geglu's approximate is 0 (erf) or 1 (tanh), not {approximate!r}.")
    function = dispatched(
        layers.GEGLU,
        gelu=layers.GEGLU_FORMS[approximate],
        axis=axis_to_halve("npu_geglu", self, dim),
        gate_first=bool(activate_left),
    )
    return one_kernel("npu_geglu", function, self)


@operator
def npu_swiglu(self: Tensor | None = None, dim: int = -1, *, input: Tensor | None = None) -> Tensor:
    """SwiGlu: `silu(a) * b` for the halves of `self` along `dim`. `input` is `self`'s other name.

    >>> torch_npu.npu_swiglu(torch.tensor([50.0, 2.0]).npu())
    tensor([100.], device='npu:0')
    """
    x = self_or_input("npu_swiglu", self, input)
    return one_kernel("npu_swiglu", bound(ne.swiglu, axis=dim), x)[0]


def self_or_input(name: str, self: Tensor | None, input: Tensor | None) -> Tensor:
    """The first operand of the operator `name`, which may be given under either keyword."""
    given = [x for x in (self, input) if x is not None]
    if len(given) != 1:
        raise TypeError(f"{name} takes its first operand once, as self or as input.")
    return given[0]


@operator
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensors:
    """RmsNorm of `self` over the axes of `gamma`, and `1 / sqrt(mean square + epsilon)` in float32.

    >>> torch_npu.npu_rms_norm(torch.tensor([2.0, -2.0]).npu(), torch.ones(2).npu(), 0)
    (tensor([ 1., -1.], device='npu:0'), tensor([0.5000], device='npu:0'))
    """
    return one_kernel("npu_rms_norm", dispatched(layers.rms_norm, eps=float(epsilon)), self, gamma)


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
    return forward_kernel(name, dispatched(layers.add_rms_norm, eps=float(epsilon)), x1, x2, gamma)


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
