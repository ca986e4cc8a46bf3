"""A small language for finding a formula in a graph.

A pattern is tried on a value, and yields each way in which it fits. Broadcasts are looked through,
but every value is followed along the axes of the formula's result: a mean that is spread along the
wrong axis of a square matrix is no LayerNorm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Node, Value
from precision.formats.codes import format_of

Spans = tuple[int | None, ...]  # Per axis of a value, the axis it broadcasts to; None if length 1.
Found = dict[str, Any]  # A pattern match's captures by name, plus the matched value's "shape".
Pattern = Callable[[Value, Spans, Found], Iterator[Found]]


def matches(pattern: Pattern, root: Value) -> Iterator[Found]:
    """For each way in which `pattern` matches the computation of `root`, its captured values."""
    return pattern(root, _own_axes(root.shape), {"shape": root.shape})


def _own_axes(shape: tuple[int, ...]) -> Spans:
    return _where_long(range(len(shape)), shape)


def _where_long(spans: Sequence[int | None], shape: tuple[int, ...]) -> Spans:
    return tuple(None if n == 1 else axis for axis, n in zip(spans, shape, strict=False))


def without_copies(value: Value) -> Value:
    """The value from which `value` comes by copies and by casts to the same dtype."""
    while (node := value.made_by("copy", "convert_element_type")) and (
        node.inputs[0].dtype == value.dtype
    ):
        value = node.inputs[0]
    return value


def cast_from(value: Value, *, widening: bool) -> Value | None:
    """The source of `value`, if it is a cast to a wider float (or narrower, if not `widening`)."""
    node = without_copies(value).made_by("convert_element_type")
    if not (node and value.is_float and (source := node.inputs[0]).is_float):
        return None
    gain = value.dtype.itemsize - source.dtype.itemsize
    return source if gain and (gain > 0) == widening else None


def without_broadcasts(value: Value, spans: Spans) -> tuple[Value, Spans]:
    """Trace `value` back past broadcasts and no-ops. `spans` maps its axes to a formula's axes."""
    while node := (value := without_copies(value)).node:
        source = node.inputs[0] if node.inputs else value
        if node.name == "broadcast_in_dim":
            spans = tuple(spans[axis] for axis in node.params["broadcast_dimensions"])
        elif _only_adds_or_drops_axes(node, source, value):
            long = (axis for axis, n in zip(spans, value.shape, strict=True) if n != 1)
            spans = tuple(None if n == 1 else next(long) for n in source.shape)
        elif node.name == "max" and source.scalar == -math.inf:
            source = node.inputs[1]
        elif _always_chooses_last(node):
            source = node.inputs[-1]  # Skip a constant select, like `jnp.var`'s NaN-if-empty one.
        else:
            break
        value, spans = source, _where_long(spans, source.shape)
    return value, spans


def _always_chooses_last(node: Node) -> bool:
    if node.name != "select_n" or len(node.inputs) != 3:
        return False
    return bool(node.inputs[0].scalar) and node.inputs[1].scalar is not None


def in_order(spans: Spans) -> bool:
    """Whether `spans`, the result axis that each axis of a value maps to, has no transposition."""
    long = [axis for axis in spans if axis is not None]
    return long == sorted(long)


def _only_adds_or_drops_axes(node: Node, source: Value, value: Value) -> bool:
    if node.name != "squeeze" and (node.name != "reshape" or node.params["dimensions"]):
        return False
    return [n for n in source.shape if n != 1] == [n for n in value.shape if n != 1]


def _captured(found: Found, name: str, item: object) -> Iterator[Found]:
    if found.get(name, item) == item:
        yield found | {name: item}


def operand(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
    """Match a float `value` of the whole pattern's result shape, and capture it as "x"."""
    if value.shape == found["shape"] and spans == _own_axes(value.shape) and value.is_float:
        yield from _captured(found, "x", without_copies(value))


def parameter(name: str) -> Pattern:
    """Match an array that is no known scalar. Save it, and its axes in the result, as `name`."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is None and in_order(spans):
            yield from _captured(found, name, (value, spans))

    return match


def number(name: str) -> Pattern:
    """Match any scalar constant, and capture it as a float under `name`."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is not None:
            yield from _captured(found, name, float(value.scalar))

    return match


def constant(wanted: float) -> Pattern:
    """Match a scalar constant that equals `wanted`, to within the last place of its dtype."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is not None:
            exact = wanted * 2 % 1 == 0 or not value.is_float
            slack = 0 if exact else 2.0 ** -min(format_of(value).fraction_bits, 23)
            if abs(float(value.scalar) - wanted) <= slack * abs(wanted):
                yield found

    return match


def either(*options: Pattern) -> Pattern:
    """Match whatever any of the patterns matches."""
    return lambda *state: (found for option in options for found in option(*state))


def _all_fit(
    patterns: Sequence[Pattern], values: Sequence[Value], spans: Spans, found: Found
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for first in patterns[0](values[0], _where_long(spans, values[0].shape), found):
        yield from _all_fit(patterns[1:], values[1:], spans, first)


def step(name: str, *operands: Pattern, **params: object) -> Pattern:
    """Match the element-wise primitive `name`. If it commutes, operands match in either order."""
    orders = [operands, operands[::-1]] if name in ("add", "mul", "max") else [operands]

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = without_broadcasts(value, spans)
        node = value.made_by(name)
        if node and len(node.inputs) == len(operands) and params.items() <= node.params.items():
            for order in orders:
                yield from _all_fit(order, node.inputs, spans, found)

    return match


def jax_function(name: str, *operands: Pattern) -> Pattern:
    """Match a call of JAX's element-wise function `name`, which has its own derivative rule."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if (node := value.made_by("custom_jvp_call")) and len(node.inputs) == len(operands):
            function, file = jaxprs.function_of(jaxprs.called_body(node.equation))
            if file and function == name:
                yield from _all_fit(operands, node.inputs, spans, found)

    return match


def widened(pattern: Pattern) -> Pattern:
    """Match `pattern`, or a cast of it to a wider float."""
    return lambda value, *rest: pattern(cast_from(value, widening=True) or value, *rest)


def reduced(name: str, pattern: Pattern) -> Pattern:
    """Match the reduction `name` of `pattern`, broadcast back. Its axes are captured as "axes"."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = without_broadcasts(value, spans)
        node, shape = value.made_by(name), found["shape"]
        if not node or node.inputs[0].shape != shape:
            return
        axes = tuple(sorted(map(int, node.params["axes"])))
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        if axes and spans == _where_long(kept, value.shape):
            for with_axes in _captured(found, "axes", axes):
                yield from widened(pattern)(node.inputs[0], _own_axes(shape), with_axes)

    return match


def narrowed(pattern: Pattern) -> Pattern:
    """Match `pattern`, or a narrowing cast of it, as after JAX sums 16-bit floats in float32."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = without_broadcasts(value, spans)
        return pattern(cast_from(value, widening=False) or value, spans, found)

    return match


def mean(pattern: Pattern) -> Pattern:
    """Match the mean of `pattern`, and capture the axes that it is taken over as "axes"."""

    def count(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if is_count(value, math.prod(found["shape"][axis] for axis in found["axes"])):
            yield found

    return narrowed(step("div", reduced("reduce_sum", pattern), count))


def is_count(value: Value, count: int) -> bool:
    """Whether a value is a constant equal to `count` as float32 holds it, and not zero."""
    return value.scalar is not None and float(value.scalar) == float(np.float32(count)) != 0
