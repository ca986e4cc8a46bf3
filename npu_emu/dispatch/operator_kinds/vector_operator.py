"""Operators that are defined by a formula, and the derivatives that follow from it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from npu_emu.core.formulas import numbers
from npu_emu.core.formulas.evaluation import FormulaRunner
from npu_emu.core.machine import carriers
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import (
    Arrays,
    Call,
    Operator,
    Partials,
    is_float,
    retyped,
    scattered,
    selected,
    type_of,
)
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.measures import as_float64
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.state.context import Context
from precision.formats import FLOAT32, DataType, Format, codes
from precision.modes import Rounding
from precision.policy import TENSOR_FORMATS
from precision.policy.lowering import Lowering, Variant

Formula = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class VectorOperator(Operator):
    """An operator of the table that is not a matmul or a convolution.

    Attributes:
        name: Its type in the operator table.
        formula: Its definition, `formula(*operands, **attributes)`, on float64 arrays.
        data: How many leading operands decide its dtype. The rest, such as weights, keep theirs.
        kernels: Replacements for the formula, `kernel(Kernel, *operands, **attributes)`, by
            variant. They are never differentiated.
        gradient: The formula of its one backward kernel, `gradient(dy, y, *operands)`, with an
            entry for each operand. By default JAX derives it from `formula`.
        gradient_kernel: A replacement for that, `kernel(Kernel, wanted, dy, y, *operands)`, which
            gives the wanted gradients in their operands' shapes, or None where the formula serves.
        backward: Its backward pass as other operators, `backward(context, dy, y, *operands)`, with
            a function for each operand's gradient.
        gradient_type: The backward kernel's row in the table, if it has one.
        valid: Whether traced indices are in range, `valid(*operands, **attributes)`. If not, the
            results and gradients are NaN, which no overflow mode may turn into a number.
        moves_data: Whether it only moves values, so that nothing saturates.
        widens_late: Whether its kernels widen their operands themselves, a piece at a time.
    """

    name: str
    formula: Formula
    _: dataclasses.KW_ONLY
    data: int | None = None
    kernels: Mapping[Variant | None, Formula] = dataclasses.field(default_factory=dict)
    gradient: Formula | None = None
    gradient_kernel: Formula | None = None
    backward: Formula | None = None
    gradient_type: str | None = None
    valid: Formula | None = None
    moves_data: bool = False
    widens_late: bool = False
    broadcasts: bool = False
    pointwise: bool = False
    linear_in: tuple[set[int], ...] = ()

    def __call__(self, context: Context, *operands: Array, **attributes: Any) -> Any:
        """Apply the operator. Every floating-point result has the dtype of the data."""
        return self.apply(context, operands, attributes)

    def apply(
        self,
        context: Context,
        operands: Sequence[Array],
        attributes: Mapping[str, Any],
        result_types: Sequence[DataType] | None = None,
        **traits: Any,
    ) -> Any:
        """As a call, with the types of the floating-point results, and more for the policy."""
        if any(x is None for x in operands):
            raise TypeError(f"{self.name} got None where it needs an array.")
        context, operands = autocast(context, self.name, *operands)
        data, rest = list(operands[: self.data]), operands[len(operands[: self.data]) :]
        origin = self._origin(data)
        lowering = context.lower(self.name, origin, **traits)
        for x in filter(is_float, operands):
            context.settings.hardware.require(type_of(x), self.name)
        if self.broadcasts and self.data is None:
            check_broadcast(self.name, *(x.shape for x in data))
        data = [
            x if is_float(x) else retyped(convert(context, x, FLOAT32), jnp.float32, weak=True)
            for x in data
        ]
        static, words = numbers.split(dict(attributes), floats=False)
        call = Call(self, context, lowering, tuple(result_types or [origin]), tuple(static.items()))
        results = call(*data, *map(_widened_index, rest), *words)
        return results[0] if len(results) == 1 else tuple(results)

    def _origin(self, data: Sequence[Array]) -> DataType:
        typed = [x for x in data if not x.weak_type]
        types = {type_of(x) for x in typed or data if is_float(x)}
        if not types:
            raise TypeError(
                f"{self.name} takes float32, float16 or bfloat16, not {typed[0].dtype}. "
                "Convert the operand with ne.cast or astype."
            )
        unsupported = [found for found in types if found not in TENSOR_FORMATS]
        return unsupported[0] if unsupported else types.pop() if len(types) == 1 else FLOAT32

    def compute(self, call: Call, machine: Machine, *arrays: Array) -> Arrays:
        kernel = FormulaRunner(machine, call.lowering)
        options, operands = numbers.joined(call.options, arrays)
        values = [_take(machine, call.lowering, x) if is_float(x) else x for x in operands]
        special = self.kernels.get(call.lowering.variant)
        values = values if special and self.widens_late else list(map(as_float64, values))
        if special:
            results = special(kernel, *values, **options)
        else:
            results = kernel.run(functools.partial(self.formula, **options), *values)

        results = jax.tree.leaves(results)
        floats = list(map(is_float, results))
        types = (
            call.result_types * sum(floats) if len(call.result_types) == 1 else call.result_types
        )
        saturate = False if self.moves_data else None
        stored = (
            _give(machine, call.lowering, jnp.asarray(result), type, saturate)
            for result, type in zip(selected(results, floats), types, strict=True)
        )
        if self.valid:
            valid = self.valid(*values, **options)
            callbacks.check_indices(self.name, call.context.run, valid)
            stored = (jnp.where(valid, result, jnp.nan) for result in stored)
        return scattered(list(stored), floats, results)

    def definition(self, call: Call) -> Callable[..., Arrays]:
        def exact(*arrays: Array) -> Arrays:
            options, operands = numbers.joined(call.options, arrays)
            return jax.tree.leaves(self.formula(*operands, **options))

        return exact

    def pushforward(self, call: Call, operands: Arrays, tangents: Partials) -> Arrays:
        moving = tuple(tangent is not None for tangent in call.tensors(tangents))
        derived = _derive(
            call, _tangent_operator(self, moving), call.lowering.operator, call.result_types
        )
        tensors, words = operands[: len(moving)], operands[len(moving) :]
        return derived(*tensors, *selected(tangents[: len(moving)], moving), *words)

    def pullback(
        self,
        call: Call,
        operands: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: Sequence[bool],
    ) -> Partials:
        options, tensors = numbers.joined(call.options, operands)
        words, own = operands[len(tensors) :], tuple(wanted[: len(tensors)])
        if self.backward:
            parts = self.backward(call.context, cotangents[0], results[0], *tensors, **options)
            pairs = zip(selected(parts, own), selected(tensors, own), strict=True)
            return scattered([fit(call.context, part(), x) for part, x in pairs], wanted)
        operator = _gradient_operator(self, own)
        types = tuple(type_of(x) for x in selected(tensors, own))
        derived = _derive(call, operator, self.gradient_type or call.lowering.operator, types)
        gradients = derived(*tensors, *results[: bool(self.gradient)], *cotangents, *words)
        return scattered(gradients, wanted)

    def gradient_from_result(self, context: Context, dy: Array, y: Array, **attributes: Any) -> Any:
        """The backward kernel by itself, for an operator whose gradient does not read its input."""
        lowering = context.lower(self.name, type_of(y))
        call = Call(self, context, lowering, (type_of(y),), tuple(attributes.items()))
        return self.pullback(call, [y], [y], [dy], [True])[0]


def variant(formula: Formula) -> Formula:
    """A kernel that is just another formula."""
    return lambda kernel, *operands, **attributes: kernel.run(
        functools.partial(formula, **attributes), *operands
    )


def _widened_index(x: Array) -> Array:
    """Indices as int32. Narrow ones would wrap when compared, and wide ones must not wrap here."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return x
    if x.dtype.itemsize >= 4 and x.dtype != jnp.int32:
        x = jnp.clip(x, -(2**31) if jnp.issubdtype(x.dtype, jnp.signedinteger) else 0, 2**31 - 1)
    return x.astype(jnp.int32)


def _take(machine: Machine, lowering: Lowering, x: Array) -> Array:
    """An operand, after the Cast that a precision mode puts before the kernel."""
    format = lowering.input
    assert isinstance(format, Format)
    if format == lowering.origin or format.holds(codes.format_of(x)):
        return x
    return machine.convert(as_float64(x), format)


def _give(
    machine: Machine, lowering: Lowering, x: Array, type: DataType, saturate: bool | None
) -> Array:
    """Narrow a result, and apply the Cast that a precision mode puts after the kernel."""
    output, rounding = lowering.output, lowering.output_rounding
    assert isinstance(output, Format)
    assert isinstance(type, Format)
    if output not in (lowering.origin, FLOAT32):
        x = machine.convert(x, output, rounding, saturate=saturate)
        return carriers.store(x if type.holds(output) else machine.convert(x, type), type)
    rounding = rounding if output == lowering.origin else Rounding.NEAREST_EVEN
    return carriers.store(machine.convert(x, type, rounding, saturate=saturate), type)


def _derive(call: Call, operator: VectorOperator, row: str, types: tuple[DataType, ...]) -> Call:
    lowering = call.context.lower(row, call.lowering.origin, derivative=True)
    return Call(operator, call.context, lowering, types, call.attributes)


def _along(formula: Formula, operands: Arrays, flags: Sequence[bool], attributes: Any) -> Formula:
    """The formula's floating-point results, as a function of the flagged operands."""

    def partial(*changing: Array) -> list[Array]:
        results = formula(*scattered(changing, flags, operands), **attributes)
        return list(filter(is_float, jax.tree.leaves(results)))

    return partial


@functools.cache
def _tangent_operator(operator: VectorOperator, moving: tuple[bool, ...]) -> VectorOperator:
    def tangent(*arrays: Array, **attributes: Any) -> Any:
        operands, tangents = arrays[: len(moving)], list(arrays[len(moving) :])
        partial = _along(operator.formula, operands, moving, attributes)
        return jax.jvp(partial, selected(operands, moving), tangents)[1]

    return _derived_operator(operator, f"{operator.name}Tangent", tangent, len(moving))


@functools.cache
def _gradient_operator(operator: VectorOperator, wanted: tuple[bool, ...]) -> VectorOperator:
    def gradient(*arrays: Array, **attributes: Any) -> Any:
        operands, rest = arrays[: len(wanted)], list(arrays[len(wanted) :])
        inputs = selected(operands, wanted)
        if operator.gradient is None:
            return jax.vjp(_along(operator.formula, operands, wanted, attributes), *inputs)[1](rest)
        parts = selected(operator.gradient(rest[1], rest[0], *operands, **attributes), wanted)
        return [unbroadcast(part, x.shape) for part, x in zip(parts, inputs, strict=True)]

    def special(kernel: FormulaRunner, *arrays: Array, **attributes: Any) -> Any:
        assert operator.gradient_kernel
        operands, (y, dy, *_) = arrays[: len(wanted)], arrays[len(wanted) :]
        found = operator.gradient_kernel(kernel, wanted, dy, y, *operands, **attributes)
        return found or variant(gradient)(kernel, *map(as_float64, arrays), **attributes)

    name = operator.gradient_type or f"{operator.name}Grad"
    return dataclasses.replace(
        _derived_operator(operator, name, gradient, len(wanted)),
        kernels={None: special} if operator.gradient_kernel else {},
        widens_late=operator.widens_late,
    )


def _derived_operator(
    operator: VectorOperator, name: str, formula: Formula, count: int
) -> VectorOperator:
    """An operator whose first `count` operands are its parent's."""
    check = operator.valid
    valid = check and (lambda *arrays, **attributes: check(*arrays[:count], **attributes))
    pointwise = operator.pointwise and count == 1  # With more, gradients are summed to shape.
    return VectorOperator(
        name, formula, valid=valid, moves_data=operator.moves_data, pointwise=pointwise
    )


def _sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.sum(x, axes)


REDUCE_SUM = VectorOperator("ReduceSum", _sum, linear_in=({0},))
BIAS_ADD_GRAD = VectorOperator("BiasAddGrad", _sum, linear_in=({0},))


def _broadcast_axes(shape: tuple[int, ...], original: tuple[int, ...]) -> tuple[int, ...]:
    padded = (None,) * (len(shape) - len(original)) + original
    return tuple(axis for axis, size in enumerate(shape) if padded[axis] != size)


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting inside a formula."""
    return jnp.sum(gradient, _broadcast_axes(gradient.shape, shape)).reshape(shape)


def sum_to_shape(
    context: Context, gradient: Array, shape: tuple[int, ...], reducer: VectorOperator = REDUCE_SUM
) -> Array:
    """Undo broadcasting with an emulated sum. JAX's own would be the host's."""
    if axes := _broadcast_axes(gradient.shape, shape):
        tensor = type_of(gradient) in TENSOR_FORMATS
        total = reducer(
            context, gradient if tensor else convert(context, gradient, FLOAT32), axes=axes
        )
        gradient = convert(context, total, type_of(gradient))
    return gradient.reshape(shape)


def fit(
    context: Context, gradient: Array, operand: Array, reducer: VectorOperator = REDUCE_SUM
) -> Array:
    """Give a gradient its operand's shape and dtype."""
    wider = type_of(operand) == FLOAT32
    gradient = convert(context, gradient, FLOAT32) if wider else gradient
    return convert(
        context, sum_to_shape(context, gradient, jnp.shape(operand), reducer), type_of(operand)
    )


def check_broadcast(operator: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that operands broadcast to, or an error that names the operator."""
    try:
        return tuple(jnp.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{operator} cannot broadcast the shapes {listed} together.") from None
