"""torch_npu's activations."""

from torch import Tensor

import npu_emu as ne
from npu_emu.ops.fused import layers
from npu_emu.ops.vector.activations import FAST_GELU, GELU
from npu_emu.torch.api.operators.arguments import axis_to_halve, self_or_input
from npu_emu.torch.api.operators.checks import FLOATS, check_dtype, check_limit
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import Tensors, also_for_cpu_tensors, one_kernel
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.schemas import Function
from precision.adapter.refusals import MOST_AXES
from precision.errors import choose


def _activation(name: str, function: Function, x: Tensor) -> Tensor:
    check_dtype(name, FLOATS, self=x)
    check_limit(name, "a rank", x.dim(), MOST_AXES.ascend, "Merge some axes with reshape.")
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
@also_for_cpu_tensors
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
