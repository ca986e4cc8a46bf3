"""Gated activations, norms and rotations that a chip runs as one kernel."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.dispatch.arguments import Axes
from npu_emu.dispatch.call import Arrays, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator, unbroadcast
from npu_emu.ops.vector.activations import GELU, GELU_ERF
from npu_emu.ops.vector.elementary import ROTARY
from npu_emu.ops.vector.normalization import RMS_NORM_WITH_SCALE
from npu_emu.state.context import Context
from precision.adapter.fused import ADD_RMS_NORM_KERNEL
from precision.formats import FLOAT32, Format
from precision.policy import has_kernel

_NPU_GELU = dataclasses.replace(GELU_ERF, name="NpuGelu")


def exact_gelu(context: Context, x: Array) -> Array:
    """GELU in its erf form, on every chip."""
    operator = GELU_ERF if has_kernel(GELU_ERF.name, context.settings.hardware) else _NPU_GELU
    return operator(context, x)


def _value_and_gate(x: Array, axis: int, gate_first: bool) -> Arrays:
    halves = jnp.split(x, 2, axis)
    return halves[::-1] if gate_first else halves


def _geglu(x: Array, *, gelu: VectorOperator, axis: int, gate_first: bool) -> Arrays:
    value, gate = _value_and_gate(x, axis, gate_first)
    activated = gelu.formula(gate)
    return value * activated, activated


def _geglu_gradient(
    dy: Array, y: Array, x: Array, *, gelu: VectorOperator, axis: int, gate_first: bool
) -> Arrays:
    assert gelu.gradient
    value, gate = _value_and_gate(x, axis, gate_first)
    activated = gelu.formula(gate)
    (d_gate,) = gelu.gradient(dy * value, activated, gate)
    halves = [dy * activated, d_gate]
    return [jnp.concatenate(halves[::-1] if gate_first else halves, axis)]


GEGLU = VectorOperator("GeGluV2", _geglu, gradient=_geglu_gradient)
GEGLU_FORMS = (GELU_ERF, GELU)  # By the number that `npu_geglu` takes as `approximate`.


def _gamma_axes(name: str, x: Array, gamma: Array) -> Axes:
    if x.shape[x.ndim - gamma.ndim :] != gamma.shape or not gamma.ndim:
        raise ValueError(f"{name}: gamma's shape {gamma.shape} is not the end of {x.shape}.")
    return tuple(range(-gamma.ndim, 0))


def rms_norm(context: Context, x: Array, gamma: Array, *, eps: float) -> Arrays:
    """RmsNorm over the axes of `gamma`, and each root mean square's reciprocal, in float32."""
    attributes = {"axes": _gamma_axes("npu_rms_norm", x, gamma), "eps": eps}
    return RMS_NORM_WITH_SCALE.apply(context, [x, gamma], attributes, [type_of(x), FLOAT32])


def _add_rms(a: Array, b: Array, gamma: Array, *, axes: Axes, eps: float) -> Arrays:
    total = a + b
    return *RMS_NORM_WITH_SCALE.formula(total, gamma, axes=axes, eps=eps), total


def _add_rms_kernel(
    runner: FormulaRunner, a: Array, b: Array, gamma: Array, *, axes: Axes, eps: float
) -> Arrays:
    machine, format = runner.machine, runner.lowering.input
    assert isinstance(format, Format)
    kernel, total = ADD_RMS_NORM_KERNEL.on(machine.chip), runner.run(jnp.add, a, b)
    if format in kernel.rounds_sum_in:
        total = machine.convert(total, format)
    unit, scale = runner.run(
        lambda x: RMS_NORM_WITH_SCALE.formula(x, 1.0, axes=axes, eps=eps), total
    )
    if kernel.rounds_before_gamma:
        unit = machine.convert(unit, format)
    return runner.run(jnp.multiply, unit, gamma), scale, total


_ADD_RMS_NORM = VectorOperator("AddRmsNorm", _add_rms, data=2, kernels={None: _add_rms_kernel})


def add_rms_norm(context: Context, a: Array, b: Array, gamma: Array, *, eps: float) -> Arrays:
    """`rms_norm` of `a + b`, and that sum. A chip that writes no reciprocals gives NaN for them."""
    attributes = {"axes": _gamma_axes("npu_add_rms_norm", a, gamma), "eps": eps}
    types = [type_of(a), FLOAT32, type_of(a)]
    y, scale, total = _ADD_RMS_NORM.apply(context, [a, b, gamma], attributes, types)
    gives_scale = ADD_RMS_NORM_KERNEL.on(context.settings.hardware).gives_rstd
    return y, scale if gives_scale else jnp.full_like(scale, jnp.nan), total


def _rms_gradient(dy: Array, x: Array, gamma: Array, scale: Array, *, axes: Axes) -> Arrays:
    unit, weighted = x * scale, dy * gamma
    mean = jnp.sum(weighted * unit * (1 / max(gamma.size, 1)), axes, keepdims=True)
    return (weighted - unit * mean) * scale, unbroadcast(dy * unit, gamma.shape)


_RMS_NORM_GRADIENT = VectorOperator("RmsNormGrad", _rms_gradient, data=2)


def rms_norm_gradient(context: Context, dy: Array, x: Array, gamma: Array, scale: Array) -> Arrays:
    """The gradients of `x` and, in float32, of `gamma`. `scale` is `rms_norm`'s second result."""
    axes = _gamma_axes("npu_rms_norm_backward", x, gamma)
    rows = x.shape[: -gamma.ndim]
    if scale.size != math.prod(rows):
        raise ValueError(
            f"npu_rms_norm_backward needs an rstd for each of {rows} rows, not {scale.shape}."
        )
    operands = [dy, x, gamma, scale.reshape(rows + (1,) * gamma.ndim)]
    return _RMS_NORM_GRADIENT.apply(context, operands, {"axes": axes}, [type_of(x), FLOAT32])


_BY_MATRIX = VectorOperator(
    "RotaryPositionEmbeddingV2", lambda x, cos, sin, matrix: x * cos + (x @ matrix) * sin
)
ROTATES_BY_MATRIX = _BY_MATRIX.name


def rotary_mul(
    context: Context, x: Array, cos: Array, sin: Array, matrix: Array | None, *, interleaved: bool
) -> Array:
    """`x * cos + rotated(x) * sin` in the dtype of `x`. A `matrix`, if given, rotates."""
    cos, sin = (convert(context, factor, type_of(x)) for factor in (cos, sin))
    if matrix is None:
        return ROTARY(context, x, cos, sin, interleaved=interleaved)
    return _BY_MATRIX(context, x, cos, sin, matrix)


def _rotary_pair(query: Array, key: Array, cos: Array, sin: Array, *, mode: str) -> Arrays:
    def rotated(x: Array) -> Array:
        # The mode "quarter" is the mode "half" within each half.
        parts = 2 if mode == "quarter" else 1
        split = (y.reshape(*y.shape[:-1], parts, y.shape[-1] // parts) for y in (x, cos, sin))
        return ROTARY.formula(*split, interleaved=mode == "interleave").reshape(x.shape)

    return rotated(query), rotated(key)


ROTARY_PAIR = VectorOperator("ApplyRotaryPosEmb", _rotary_pair)
