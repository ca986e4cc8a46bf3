"""Convolutions.

There are three kernels: the output `y` from the image `x` and weight `w`, `x` from `y` and `w`, and
`w` from `x` and `y`. Each one's gradients are the other two. A kernel's role is what it computes.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube import convolution, product
from npu_emu.core.cube.convolution import Geometry
from npu_emu.core.cube.windows import Window
from npu_emu.core.machine import casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.arguments import (
    ArrayLike,
    Flags,
    Ints,
    Sizes,
    check_rank,
    check_shape,
    integer,
    ints,
    named,
)
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, Call, Partials, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import (
    CubeOptions,
    cotangent_operand,
    with_exact_bias,
)
from npu_emu.dispatch.operator_kinds.kernel_operator import cast_untyped, convert
from npu_emu.dispatch.operator_kinds.vector_operator import BIAS_ADD_GRAD, fit
from npu_emu.ops.cube.matmul import Bilinear, accumulate
from npu_emu.state.context import Context
from precision.formats import BlockFormat

# For each result (output y, or the gradient of image x or weight w): its operands and function.
_ROLES: dict[str, tuple[tuple[str, str], Callable[..., Array]]] = {
    "y": (("x", "w"), convolution.forward),
    "x": (("y", "w"), convolution.transposed),
    "w": (("x", "y"), convolution.filter_gradient),
}
_GRADIENT_ENDINGS = {"y": "", "x": "BackpropInput", "w": "BackpropFilter"}  # Conv2D suffixes.


class _Convolution(Bilinear):
    def __init__(self, name: str, role: str) -> None:
        self.name, self.role = name, role
        self.operand_roles, self.kernel = _ROLES[role]

    def __call__(
        self,
        context: Context,
        options: CubeOptions,
        geometry: Geometry,
        a: Array,
        b: Array,
        bias: Array | None = None,
    ) -> Array:
        lowering, result = options.lower(context, self.name, a, b, bias)
        attributes = (("options", options), ("geometry", geometry))
        call = Call(self, context, lowering, (result,), attributes)
        return call(a, b, *([] if bias is None else [bias]))[0]

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        lowering, geometry = call.lowering, call.options["geometry"]
        a, b = (casts.carrier(product.take_operand(machine, lowering, x, 1)) for x in operands[:2])
        multiply = functools.partial(self.kernel, machine, lowering, geometry, a, b)
        return accumulate(call, machine, multiply, operands[2:])

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        geometry = call.options["geometry"]
        return with_exact_bias(call, functools.partial(convolution.exact, geometry, self.role))

    def pullback(
        self, call: Call, operands: Arrays, results: Arrays, cotangents: Arrays, wanted: Flags
    ) -> Partials:
        context, geometry = call.context, call.options["geometry"]
        options = call.options["options"]._replace(out_type=None)
        known = dict(zip(self.operand_roles, operands, strict=False))
        known[self.role] = cotangent_operand(call, cotangents[0])

        def gradient(index: int) -> Array:
            if index == 2:
                return fit(context, cotangents[0], operands[2], BIAS_ADD_GRAD)
            role = self.operand_roles[index]
            operator = convolution_operator(len(geometry.image), role, _GRADIENT_ENDINGS[role])
            a, b = (known[name] for name in operator.operand_roles)
            value = operator(context, options, geometry, a, b)
            return convert(context, value, type_of(operands[index]))

        return [gradient(index) if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def fold(self, call: Call, operands: Arrays, mapped: Flags) -> Arrays | None:
        if self.role == "w" or any(mapped[1:]):
            return None
        images, *rest = operands
        batch = images.shape[0] * images.shape[1]
        (result,) = call(images.reshape(batch, *images.shape[2:]), *rest)
        return [result.reshape(*images.shape[:2], *result.shape[1:])]


@functools.cache
def convolution_operator(rank: int, role: str, ending: str) -> _Convolution:
    """The convolution over `rank` spatial axes whose result is the one that `role` names.

    `role` is "y" (the output), "x" (the image's gradient) or "w" (the weight's). The operator is
    named Conv2D or Conv3D, and then `ending`. A device runs 1-D as 2-D, and 4-D counts as 3-D.
    """
    return _Convolution(f"Conv{min(max(rank, 2), 3)}D{ending}", role)


def _convolve(
    context: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None,
    options: CubeOptions,
) -> Array:
    rank, transposed = len(stride), output_padding is not None
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    space = ", ".join("DHW"[-rank:])
    check_rank(x, (rank + 1, rank + 2), name, f"an input of [N, C, {space}] or [C, {space}]")
    layout = "[C, O / groups, *kernel]" if transposed else "[O, C / groups, *kernel]"
    check_rank(w, (rank + 2,), name, f"a weight of {layout}")
    context, (x, w, bias) = autocast(context, "Conv2D", x, w, bias)
    x, w = cast_untyped(context, x, w)
    images = x if x.ndim == rank + 2 else x[None]
    channels = len(w) if transposed else w.shape[1] * groups
    outputs = w.shape[1] * groups if transposed else len(w)
    if groups < 1 or len(w) % groups or images.shape[1] != channels or w.size == 0:
        raise ValueError(
            f"{name}: a weight of {w.shape}, {layout}, does not fit {x.shape} with groups={groups}."
        )
    check_shape(bias, (outputs,), f"{name}'s bias")
    if isinstance(options.operand_format, BlockFormat):
        raise ValueError(f"{name} has no MX form. Give operand_format the element format instead.")

    window = _window(name, w.shape[2:], stride, dilation, padding)
    if output_padding is None:
        operator, image = convolution_operator(rank, "y", ""), images.shape[2:]
        sizes = window.positions(image)
    else:
        limits = map(max, stride, dilation)
        if any(extra >= limit for extra, limit in zip(output_padding, limits, strict=True)):
            raise ValueError(
                f"{name}: output_padding must be less than the stride or the dilation."
            )
        # Take `output_padding` off the far edge's padding, so that as many windows fit as before.
        edges = zip(window.padding, output_padding, strict=True)
        margins = tuple((low, high - extra) for (low, high), extra in edges)
        window = dataclasses.replace(window, padding=margins)
        axes = zip(images.shape[2:], stride, window.reach, margins, strict=True)
        sizes = image = tuple((n - 1) * s + reach + 1 - sum(pad) for n, s, reach, pad in axes)
        operator = convolution_operator(rank, "x", "Transpose")
    if min(*sizes, *images.shape[2:]) < 1:
        raise ValueError(
            f"{name}: a kernel of {w.shape[2:]} leaves no output from an input of {x.shape}."
        )

    bias = None if bias is None else jnp.expand_dims(bias, range(1, rank + 1))
    result = operator(context, options, Geometry(window, groups, image), images, w, bias)
    return result if images is x else result[0]


def _window(name: str, size: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes | str) -> Window:
    if padding == "same" and set(stride) == {1}:
        reach = Window(size, stride, dilation, ()).reach
        return Window(size, stride, dilation, tuple((r // 2, r - r // 2) for r in reach))
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(
            f"{name}: padding takes ints, 'valid', or with stride 1 'same', not {padding!r}."
        )
    widths = (0,) * len(size) if isinstance(padding, str) else padding
    return Window(size, stride, dilation, tuple((width, width) for width in widths))


def _call(
    rank: int, operands: tuple[object, ...], stride: Ints, padding: Ints | str, dilation: Ints,
    groups: int, output_padding: Ints | None, *options: object,
) -> Array:  # fmt: skip
    by_name = isinstance(padding, str) and output_padding is None
    return dispatch(
        _convolve,
        *operands,
        stride=ints(stride, "stride", rank, least=1),
        padding=padding if by_name else ints(padding, "padding", rank, least=0),
        dilation=ints(dilation, "dilation", rank, least=1),
        groups=integer(groups, "groups"),
        output_padding=None
        if output_padding is None
        else ints(output_padding, "output_padding", rank, least=0),
        options=CubeOptions.parse(*options),
    )


def _forward(rank: int) -> Callable[..., Array]:
    def conv(
        input: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        allow_hf32: bool | None = None,
        out_dtype: object = None,
        operand_format: object = None,
        rounding: str | None = None,
    ) -> Array:
        """Convolve on the Cube, over the last one, two or three axes, as the name says.

        It rounds as `matmul` does, but float32 operands are rounded to HF32 by default.

        Args:
            input: `[N, C]` or `[C]`, and then the spatial axes.
            weight, bias: `[O, C / groups, *kernel]` and `[O]`, for O output channels.
            stride, dilation: The step between windows, and that between a window's elements. Each
                is an int, or one per axis.
            padding: How many zeros to add at each edge, or `"valid"`, or with stride 1 `"same"`.
            groups: How many groups of channels are convolved separately.
            allow_hf32: Overrides the `conv_allow_hf32` setting.
            out_dtype, operand_format, rounding: As in `matmul`.

        >>> ne.conv1d([[1.0, 2.0, 3.0]], [[[1.0, 10.0]]]).tolist()
        [[21.0, 32.0]]
        >>> x, w = np.full((1, 1, 1, 1), 1 + 2**-13), np.ones((1, 1, 1, 1))
        >>> ne.conv2d(x, w).item(), ne.conv2d(x, w, allow_hf32=False).item()
        (1.0, 1.0001220703125)
        >>> ne.conv3d(np.ones((1, 2, 3, 3, 3)), np.ones((1, 2, 3, 3, 3))).item()
        54.0
        """
        options = (allow_hf32, out_dtype, operand_format, rounding)
        return _call(rank, (input, weight, bias), stride, padding, dilation, groups, None, *options)

    return named(conv, f"conv{rank}d")


def _transposed(rank: int) -> Callable[..., Array]:
    def conv_transpose(
        input: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        allow_hf32: bool | None = None,
        out_dtype: object = None,
        operand_format: object = None,
        rounding: str | None = None,
    ) -> Array:
        """The transpose of `conv1d`, `conv2d` or `conv3d`: the gradient of that function's input.

        Args:
            input, bias, groups, allow_hf32, out_dtype, operand_format, rounding: As in `conv2d`.
            weight: `[C, O / groups, *kernel]`, for C input and O output channels.
            stride, padding, dilation: Those of the convolution that is transposed.
            output_padding: Lengthens each spatial axis of the result at its far end.

        >>> ne.conv_transpose1d([[1.0, 2.0]], [[[1.0, 10.0]]], stride=2).tolist()
        [[1.0, 10.0, 2.0, 20.0]]
        >>> ne.conv_transpose2d(np.ones((1, 4, 5, 5)), np.ones((4, 2, 3, 3)), stride=2).shape
        (1, 2, 11, 11)
        >>> ne.conv_transpose3d(np.ones((1, 1, 2, 2, 2)), np.ones((1, 1, 2, 2, 2))).max().item()
        8.0
        """
        options = (allow_hf32, out_dtype, operand_format, rounding)
        return _call(
            rank, (input, weight, bias), stride, padding, dilation, groups, output_padding, *options
        )

    return named(conv_transpose, f"conv_transpose{rank}d")


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
