"""Element-wise operators, and their backward kernels."""

import functools
from typing import Any

import torch
from jax import lax
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.vector import activations, elementary
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import Pullback
from npu_emu.torch.execution.launch import bound, dispatched, launch_or_defer
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.registry import composite, fusing
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor as DeviceTensor
from precision.adapter.numbers import HEEDS_APPROXIMATE
from precision.policy import has_kernel

Operand = Tensor | float


def common_dtype(*operands: object) -> torch.dtype:
    """The floating-point dtype that PyTorch promotes these operands to."""
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.dim()] or [x.dtype for x in floats]
    return functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])


def as_number(x: Operand) -> float:
    """A number or one-element tensor as a Python float, which a kernel gets in float32."""
    if isinstance(x, DeviceTensor) and x.dtype == torch.float64:
        x = converted(x, torch.float32)
    with on_host():  # `float(x)` warns if `x` requires a gradient, so use `item`.
        return float(x.item() if isinstance(x, Tensor) else x)


def pointwise(function: Function, *operands: Operand) -> Tensor:
    """Run an element-wise function on operands promoted to one dtype. Scalars become floats."""
    dtype = common_dtype(*operands)
    has_dtype = any(getattr(x, "dtype", None) == dtype for x in operands)

    def promoted(x: Operand) -> Operand:
        if not isinstance(x, Tensor):
            return float(x)
        if x.dtype != dtype and has_dtype and not x.dim():
            return as_number(x)
        return x if x.is_floating_point() and x.dim() else converted(x, dtype, fuses=True)

    return launch_or_defer(function, *map(promoted, operands))


# Functions of arrays that each implement the PyTorch operator of the same name.
_SAME_NAME: tuple[Function, ...] = (
    ne.abs, ne.neg, ne.sqrt, ne.rsqrt, ne.reciprocal, ne.exp, ne.expm1, ne.log, ne.log1p, ne.sin,
    ne.cos, ne.erf, ne.tanh, ne.sigmoid, ne.relu, ne.silu, ne.mish, ne.maximum, ne.minimum,
)  # fmt: skip
_ELEMENTARY = "tan asin acos atan sinh cosh asinh acosh atanh floor ceil erfc atan2"
DIRECT: dict[str, Function] = {
    **{function.__name__: function for function in _SAME_NAME},
    **{name: dispatched(elementary.FUNCTIONS[name]) for name in _ELEMENTARY.split()},
    "erfinv": dispatched(elementary.FUNCTIONS["erf_inv"]),
    "fmod": dispatched(elementary.FUNCTIONS["rem"]),
    "remainder": dispatched(elementary.FLOOR_MOD),
    "log2": dispatched(elementary.LOG2),
    "log10": dispatched(elementary.LOG10),
    "trunc": dispatched(elementary.TRUNC),
    "round.default": dispatched(elementary.ROUND, method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "clamp_min": ne.maximum,
    "clamp_max": ne.minimum,
}
for _names, _function in DIRECT.items():
    fusing(_names)(functools.partial(pointwise, _function))


fusing("exp2")(lambda x: pointwise(ne.pow, 2, x))


@fusing("clamp")
def _clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    if low is high is None:
        raise ValueError("clamp needs a limit.")
    if not x.is_floating_point():
        x = converted(x, common_dtype(low, high), fuses=True)
    x = x if low is None else pointwise(ne.maximum, x, low)
    return x if high is None else pointwise(ne.minimum, x, high)


@fusing("hardtanh")
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return pointwise(ne.relu6, x) if (low, high) == (0, 6) else _clamp(x, low, high)


def _gelu(approximate: str = "none") -> Function:
    context = origins.current().context()
    chip = context.settings.hardware
    is_heeded = HEEDS_APPROXIMATE.on(chip) or context.run.is_compatible
    has_erf_form = is_heeded and has_kernel(activations.GELU_ERF.name, chip)
    is_ignored = approximate == "none" and not has_erf_form
    return bound(ne.gelu, approximate="tanh" if is_ignored else approximate)


def _leaky_relu(slope: float = 0.01, is_result: bool = False) -> Function:
    return NotImplemented if is_result and slope < 0 else bound(ne.leaky_relu, negative_slope=slope)


def _elu(alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Function:
    return bound(ne.elu, alpha=alpha) if scale == input_scale == 1 else NotImplemented


def _softplus(beta: float = 1, threshold: float = 20) -> Function:
    return bound(ne.softplus, beta=beta, threshold=threshold)


def _forward(choose: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    function = choose(*args, **kwargs)
    return function if function is NotImplemented else pointwise(function, x)


def _backward(choose: Function, dy: Tensor, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    function = choose(*args, **kwargs)
    if function is NotImplemented or dy.dtype != x.dtype:
        return NotImplemented
    return launch_or_defer(Pullback(function), *torch.broadcast_tensors(x, dy))[0]


# By activation: a function from its options, such as `negative_slope`, to a function of arrays.
_CHOOSERS: dict[str, Function] = {"gelu": _gelu, "leaky_relu": _leaky_relu, "softplus": _softplus}
for _name, _choose in _CHOOSERS.items():
    fusing(_name)(functools.partial(_forward, _choose))
    fusing(f"{_name}_backward")(functools.partial(_backward, _choose))
fusing("elu")(functools.partial(_forward, _elu))
fusing("silu_backward")(functools.partial(_backward, lambda: ne.silu))
fusing("mish_backward")(functools.partial(_backward, lambda: ne.mish))


@fusing("elu_backward")
def _elu_backward(
    dy: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    return NotImplemented if is_result else _backward(_elu, dy, x, alpha, scale, input_scale)


def _from_result(operator: Any, dy: Tensor, y: Tensor) -> Tensor:
    return pointwise(dispatched(operator.gradient_from_result), *torch.broadcast_tensors(dy, y))


fusing("tanh_backward")(functools.partial(_from_result, activations.TANH))
fusing("sigmoid_backward")(functools.partial(_from_result, activations.SIGMOID))


@fusing("threshold_backward")
def _threshold_backward(dy: Tensor, y: Tensor, threshold: float) -> Tensor:
    return _from_result(activations.RELU, dy, y) if threshold == 0 else NotImplemented


@composite("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    # Dividing by the larger magnitude keeps the squares from overflowing or underflowing.
    x, y = a.float().abs(), b.float().abs()
    large, small = torch.maximum(x, y), torch.minimum(x, y)
    is_plain = (large == 0) | large.isinf()
    ratio = torch.where(is_plain, 0.0, small) / torch.where(is_plain, 1.0, large)
    return (large * (1 + ratio * ratio).sqrt()).to(common_dtype(a, b))


composite("allclose")(lambda *args: bool(torch.isclose(*args).all()))
composite("softshrink_backward hardshrink_backward")(
    lambda dy, x, limit: dy.masked_fill(x.abs() <= limit, 0)
)
