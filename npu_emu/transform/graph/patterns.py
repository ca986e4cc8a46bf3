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

Spans = tuple[int | None, ...]  # For each axis of a value, the result's axis. None if of length 1.
Found = dict[str, Any]  # What has been captured, and the result's "shape".
Pattern = Callable[[Value, Spans, Found], Iterator[Found]]


def matches(pattern: Pattern, root: Value) -> Iterator[Found]:
    """Each way in which `root` is the pattern's formula."""
    return pattern(root, _own_axes(root.shape), {"shape": root.shape})


def _own_axes(shape: tuple[int, ...]) -> Spans:
    return _where_long(range(len(shape)), shape)


def _where_long(spans: Sequence[int | None], shape: tuple[int, ...]) -> Spans:
    return tuple(None if n == 1 else axis for axis, n in zip(spans, shape, strict=False))


def same(value: Value) -> Value:
    """The value, before any steps that change nothing about it."""
    while (node := value.made_by("copy", "convert_element_type")) and (
        node.inputs[0].dtype == value.dtype
    ):
        value = node.inputs[0]
    return value


def cast_from(value: Value, *, widening: bool) -> Value | None:
    """The operand, if `value` is a cast between floats in that direction."""
    node = same(value).made_by("convert_element_type")
    if not (node and value.is_float and (source := node.inputs[0]).is_float):
        return None
    gain = value.dtype.itemsize - source.dtype.itemsize
    return source if gain and (gain > 0) == widening else None


def laid_out(value: Value, spans: Spans) -> tuple[Value, Spans]:
    """Look through broadcasts, added axes, and choices that were settled while tracing."""
    while node := (value := same(value)).node:
        source = node.inputs[0] if node.inputs else value
        if node.name == "broadcast_in_dim":
            spans = tuple(spans[axis] for axis in node.params["broadcast_dimensions"])
        elif _only_moves_ones(node.name, node.params, source, value):
            long = (axis for axis, n in zip(spans, value.shape, strict=True) if n != 1)
            spans = tuple(None if n == 1 else next(long) for n in source.shape)
        elif node.name == "max" and source.scalar == -math.inf:
            source = node.inputs[1]
        elif _always_chooses_last(node):
            source = node.inputs[-1]  # `jnp.var` has this, to give NaN for no elements.
        else:
            break
        value, spans = source, _where_long(spans, source.shape)
    return value, spans


def _always_chooses_last(node: Node) -> bool:
    if node.name != "select_n" or len(node.inputs) != 3:
        return False
    return bool(node.inputs[0].scalar) and node.inputs[1].scalar is not None


def in_order(spans: Spans) -> bool:
    """Whether a value reaches the result without being transposed."""
    long = [axis for axis in spans if axis is not None]
    return long == sorted(long)


def _only_moves_ones(name: str, params: dict[str, Any], source: Value, value: Value) -> bool:
    if name not in ("reshape", "squeeze") or (name == "reshape" and params["dimensions"]):
        return False
    return [n for n in source.shape if n != 1] == [n for n in value.shape if n != 1]


def _captured(found: Found, name: str, item: Any) -> Iterator[Found]:
    if found.get(name, item) == item:
        yield found | {name: item}


def operand(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
    """The formula's one full-sized operand, as "x"."""
    if value.shape == found["shape"] and spans == _own_axes(value.shape) and value.is_float:
        yield from _captured(found, "x", same(value))


def parameter(name: str) -> Pattern:
    """An array that is not known to be constant, with its spans."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is None and in_order(spans):
            yield from _captured(found, name, (value, spans))

    return match


def number(name: str) -> Pattern:
    """Any constant, as a float."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is not None:
            yield from _captured(found, name, float(value.scalar))

    return match


def constant(wanted: float) -> Pattern:
    """A constant, to within the last place of its dtype."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if value.scalar is not None:
            exact = wanted * 2 % 1 == 0 or not value.is_float
            slack = 0 if exact else 2.0 ** -min(format_of(value).fraction_bits, 23)
            if abs(float(value.scalar) - wanted) <= slack * abs(wanted):
                yield found

    return match


def either(*options: Pattern) -> Pattern:
    """Any of several patterns."""
    return lambda *state: (found for option in options for found in option(*state))


def _all_fit(
    patterns: Sequence[Pattern], values: Sequence[Value], spans: Spans, found: Found
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for first in patterns[0](values[0], _where_long(spans, values[0].shape), found):
        yield from _all_fit(patterns[1:], values[1:], spans, first)


def step(name: str, *operands: Pattern, **params: Any) -> Pattern:
    """An element-wise primitive. The operands of a symmetric one may come in either order."""
    orders = [operands, operands[::-1]] if name in ("add", "mul", "max") else [operands]

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = laid_out(value, spans)
        node = value.made_by(name)
        if node and len(node.inputs) == len(operands) and params.items() <= node.params.items():
            for order in orders:
                yield from _all_fit(order, node.inputs, spans, found)

    return match


def jax_function(name: str, *operands: Pattern) -> Pattern:
    """An element-wise function of JAX's that has its own derivative rule."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if (node := value.made_by("custom_jvp_call")) and len(node.inputs) == len(operands):
            function, file = jaxprs.function_of(jaxprs.called_body(node.equation))
            if file and function == name:
                yield from _all_fit(operands, node.inputs, spans, found)

    return match


def widened(pattern: Pattern) -> Pattern:
    """The pattern, perhaps cast to a wider float."""
    return lambda value, *rest: pattern(cast_from(value, widening=True) or value, *rest)


def reduced(name: str, pattern: Pattern) -> Pattern:
    """A reduction of a full-sized value over "axes", spread back along them."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = laid_out(value, spans)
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
    """The pattern, perhaps cast back down, as JAX does after it sums 16-bit floats in float32."""

    def match(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        value, spans = laid_out(value, spans)
        return pattern(cast_from(value, widening=False) or value, spans, found)

    return match


def mean(pattern: Pattern) -> Pattern:
    """A mean over "axes"."""

    def count(value: Value, spans: Spans, found: Found) -> Iterator[Found]:
        if is_count(value, math.prod(found["shape"][axis] for axis in found["axes"])):
            yield found

    return narrowed(step("div", reduced("reduce_sum", pattern), count))


def is_count(value: Value, count: int) -> bool:
    """Whether a value is a constant number of elements."""
    return value.scalar is not None and float(value.scalar) == float(np.float32(count)) != 0
