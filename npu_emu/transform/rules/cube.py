"""`dot_general` and `conv_general_dilated`, in every form, as the Cube's operators."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_emu.core.cube.convolution import Geometry, mirrored_weights
from npu_emu.core.cube.product import as_matrices
from npu_emu.core.cube.windows import Window
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.ops.cube.convolution import convolution_operator
from npu_emu.ops.cube.matmul import BATCH_MATMUL, MATMUL
from npu_emu.state.context import Context
from npu_emu.transform.graph.nodes import Node
from npu_emu.transform.rules.operation import Operation, storable
from precision.formats import FLOAT32
from precision.policy import TENSOR_FORMATS


def takes_integers(node: Node) -> bool:
    """Whether a product of integers is the quantised kind that the Cube runs."""
    operands = {value.dtype for value in node.inputs[:2]}
    return operands == {np.dtype(np.int8)} and node.output.dtype == np.int32


def prepared(
    context: Context, node: Node, operator: str, *operands: Array
) -> tuple[Context, CubeOptions, list[Array]]:
    """Autocast a product's operands to one dtype. Any other result dtype goes in the options."""
    result = storable(node.output.dtype)
    if node.output.is_float:
        operands = tuple(x if is_float(x) else convert(context, x, result) for x in operands)
    context, operands = autocast(context, operator, *operands)
    types = {type_of(x) for x in operands}
    if len(types) > 1 and not types.isdisjoint(TENSOR_FORMATS):
        # A backward matmul casts a float32 gradient to the other operand's dtype, like ne.matmul.
        narrowest = min(types.intersection(TENSOR_FORMATS), key=lambda format: format.bits)
        common = narrowest if context.backward and FLOAT32 in types else FLOAT32
        operands = tuple(convert(context, x, common) for x in operands)
    follows = (
        all(x.dtype == node.output.dtype for x in node.inputs[:2]) and result in TENSOR_FORMATS
    )
    return context, CubeOptions(out_type=None if follows else result), list(operands)


def dot_general(node: Node) -> Operation:
    """A MatMul, or with batch axes a BatchMatMul. K runs over the summed axes in their order."""
    return whole_product(node, node.params["dimension_numbers"])


def whole_product(node: Node, dimensions: lax.DotDimensionNumbers) -> Operation:
    """The product of the first two inputs of `node`, over the axes that `dimensions` names."""
    _, (batch_axes, _) = dimensions
    operator = BATCH_MATMUL if batch_axes else MATMUL

    def apply(context: Context, a: Array, b: Array) -> Array:
        context, options, (a, b) = prepared(context, node, operator.name, a, b)
        a, b, shape = as_matrices(a, b, dimensions)
        return operator(context, options, a, b).reshape(shape)

    return Operation(operator.name, node.inputs[:2], apply)


def conv_general_dilated(node: Node) -> Operation:
    """A convolution, or where the image is dilated, a transposed one."""
    params = node.params
    image_axes, weight_axes, result_axes = params["dimension_numbers"]
    shape = tuple(node.output.shape[axis] for axis in result_axes)
    rank, batch_groups = len(shape) - 2, params["batch_group_count"]
    groups = params["feature_group_count"] * batch_groups
    # A convolution with no spatial axes is given one, of length 1.
    stride, spacing, dilation = (
        tuple(map(int, params[key])) or (1,)
        for key in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = tuple((int(low), int(high)) for low, high in params["padding"]) or ((0, 0),)
    transposed = set(spacing) != {1}
    operator = convolution_operator(rank, *(("x", "Transpose") if transposed else ("y", "")))

    def apply(context: Context, x: Array, w: Array) -> Array:
        context, options, (x, w) = prepared(context, node, "Conv2D", x, w)
        if 0 in (x.size, w.size, *shape):
            return jnp.zeros(node.output.shape, node.output.dtype)
        x, w = (x.transpose(image_axes), w.transpose(weight_axes))
        x, w = (x, w) if rank else (x[..., None], w[..., None])
        if batch_groups > 1:  # Each group of images becomes a group of channels.
            x = x.reshape(batch_groups, -1, *x.shape[1:]).swapaxes(0, 1)
            x = x.reshape(len(x), -1, *x.shape[3:])
        window = Window(w.shape[2:], stride, dilation, padding)
        if transposed:
            geometry, w = _as_transposed(window, spacing, groups, x.shape[2:], w)
            y = operator(context, options, geometry, x, w)
            y = lax.slice(y, (0,) * y.ndim, y.shape, (1, 1, *stride))
        else:
            y = operator(context, options, Geometry(window, groups, x.shape[2:]), x, w)
        return y.reshape(shape).transpose(np.argsort(result_axes).tolist())

    return Operation(operator.name, node.inputs, apply)


def _as_transposed(
    window: Window, spacing: tuple[int, ...], groups: int, lengths: tuple[int, ...], w: Array
) -> tuple[Geometry, Array]:
    """The convolution whose transpose slides `window`, with stride 1, over a dilated image."""
    edges = list(zip(window.padding, window.reach, strict=True))
    padding = tuple((reach - low, reach - high) for (low, high), reach in edges)
    image = tuple(
        (n - 1) * step + 1 + sum(widths) - reach
        for n, step, (widths, reach) in zip(lengths, spacing, edges, strict=True)
    )
    forward = Window(window.size, spacing, window.dilation, padding)
    return Geometry(forward, groups, image), mirrored_weights(w, groups)
