"""Convolutions.

An image `x`, weights `w` and a result `y` are tied by one trilinear form. Each of the three
kernels computes one of them from the other two, so each kernel's gradients are the other two.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube import convolution
from npu_emu.core.cube import product as cube
from npu_emu.core.cube.convolution import Geometry
from npu_emu.core.cube.windows import Window
from npu_emu.core.machine import casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.arguments import (
    ArrayLike,
    Ints,
    check_rank,
    check_shape,
    integer,
    ints,
    named,
)
from npu_emu.dispatch.autocast import autocast
from npu_emu.dispatch.call import Arrays, Call, Operator, Partials, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import (
    BILINEAR_WITH_BIAS,
    CubeOptions,
    cotangent_operand,
    with_exact_bias,
)
from npu_emu.dispatch.operator_kinds.kernel_operator import alike, convert
from npu_emu.dispatch.operator_kinds.vector_operator import BIAS_ADD_GRAD, fit
from npu_emu.ops.cube.matmul import bilinear_tangent
from npu_emu.state.context import Context
from precision.formats import BlockFormat

# For what is computed: its operands, its kernel, and the ending of its operator type.
_ROLES: dict[str, tuple[str, Callable[..., Array], str]] = {
    "y": ("xw", convolution.forward, ""),
    "x": ("yw", convolution.transposed, "BackpropInput"),
    "w": ("xy", convolution.filter_gradient, "BackpropFilter"),
}


class _Convolution(Operator):
    linear_in = BILINEAR_WITH_BIAS

    def __init__(self, name: str, role: str) -> None:
        self.name, self.role = name, role
        self.operand_roles, self.kernel, _ = _ROLES[role]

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
        call = Call(
            self, context, lowering, (result,), (("options", options), ("geometry", geometry))
        )
        return call(a, b, *([] if bias is None else [bias]))[0]

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        lowering = call.lowering
        a, b = (casts.carrier(cube.take_operand(machine, lowering, x, 1)) for x in operands[:2])
        product = functools.partial(self.kernel, machine, lowering, call.options["geometry"], a, b)
        return [
            cube.with_bias(
                machine, lowering, product, next(iter(operands[2:]), None), *call.result_types
            )
        ]

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        geometry = call.options["geometry"]
        return with_exact_bias(call, functools.partial(convolution.exact, geometry, self.role))

    def pushforward(self, call: Call, operands: Arrays, tangents: Partials) -> Arrays:
        return [bilinear_tangent(call, operands, tangents)]

    def pullback(
        self,
        call: Call,
        operands: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: Sequence[bool],
    ) -> Partials:
        context, geometry = call.context, call.options["geometry"]
        options = call.options["options"]._replace(out_type=None)
        known = dict(zip(self.operand_roles, operands, strict=False))
        known[self.role] = cotangent_operand(call, cotangents[0])

        def gradient(index: int) -> Array:
            if index == 2:
                return fit(context, cotangents[0], operands[2], BIAS_ADD_GRAD)
            role = self.operand_roles[index]
            operator = convolution_operator(len(geometry.image), role, _ROLES[role][2])
            value = operator(
                context, options, geometry, *(known[name] for name in operator.operand_roles)
            )
            return convert(context, value, type_of(operands[index]))

        return [gradient(index) if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def fold(self, call: Call, operands: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        if self.role == "w" or any(mapped[1:]):
            return None
        images, *rest = operands
        (result,) = call(
            images.reshape(images.shape[0] * images.shape[1], *images.shape[2:]), *rest
        )
        return [result.reshape(*images.shape[:2], *result.shape[1:])]


@functools.cache
def convolution_operator(rank: int, role: str, ending: str) -> _Convolution:
    """The operator that computes `role`. 1-D runs as 2-D on a device, and we take 4-D as 3-D."""
    return _Convolution(f"Conv{min(max(rank, 2), 3)}D{ending}", role)


def _convolve(
    context: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...] | str,
    dilation: tuple[int, ...],
    groups: int,
    output_padding: tuple[int, ...] | None,
    options: CubeOptions,
) -> Array:
    rank, transposed = len(stride), output_padding is not None
    name, space = f"conv{'_transpose' * transposed}{rank}d", ", ".join("DHW"[-rank:])
    check_rank(x, (rank + 1, rank + 2), name, f"an input of [N, C, {space}] or [C, {space}]")
    layout = "[C, O / groups, *kernel]" if transposed else "[O, C / groups, *kernel]"
    check_rank(w, (rank + 2,), name, f"a weight of {layout}")
    context, (x, w, bias) = autocast(context, "Conv2D", x, w, bias)
    x, w = alike(context, x, w)
    images = x if x.ndim == rank + 2 else x[None]
    channels, outputs = (
        (len(w), w.shape[1] * groups) if transposed else (w.shape[1] * groups, len(w))
    )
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
        if any(
            extra >= max(s, d) for extra, s, d in zip(output_padding, stride, dilation, strict=True)
        ):
            raise ValueError(
                f"{name}: output_padding must be less than the stride or the dilation."
            )
        axes = zip(
            images.shape[2:], stride, window.reach, window.padding, output_padding, strict=True
        )
        sizes = image = tuple(
            (n - 1) * s + reach + 1 - sum(pad) + extra for n, s, reach, pad, extra in axes
        )
        # The extra rows lie where padding would have been, so no further window fits over them.
        edges = zip(window.padding, output_padding, strict=True)
        window = dataclasses.replace(
            window, padding=tuple((low, high - extra) for (low, high), extra in edges)
        )
        operator = convolution_operator(rank, "x", "Transpose")
    if min(*sizes, *images.shape[2:]) < 1:
        raise ValueError(
            f"{name}: a kernel of {w.shape[2:]} leaves no output from an input of {x.shape}."
        )

    bias = None if bias is None else jnp.expand_dims(bias, range(1, rank + 1))
    result = operator(context, options, Geometry(window, groups, image), images, w, bias)
    return result if images is x else result[0]


def _window(
    name: str,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    padding: Any,
) -> Window:
    if padding == "same" and set(stride) == {1}:
        reach = Window(size, stride, dilation, ()).reach
        return Window(size, stride, dilation, tuple((r // 2, r - r // 2) for r in reach))
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(
            f"{name}: padding takes ints, 'valid', or with stride 1 'same', not {padding!r}."
        )
    widths = (0,) * len(size) if padding == "valid" else padding
    return Window(size, stride, dilation, tuple((width, width) for width in widths))


def _call(
    rank: int, operands: tuple[Any, ...], stride: Ints, padding: Any, dilation: Ints, groups: int,
    output_padding: Ints | None, *options: Any,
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


def _forward(rank: int, doc: str) -> Callable[..., Array]:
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
        out_dtype: Any = None,
        operand_format: Any = None,
        rounding: str | None = None,
    ) -> Array:
        options = (allow_hf32, out_dtype, operand_format, rounding)
        return _call(rank, (input, weight, bias), stride, padding, dilation, groups, None, *options)

    return named(conv, f"conv{rank}d", doc)


def _transposed(rank: int, doc: str) -> Callable[..., Array]:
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
        out_dtype: Any = None,
        operand_format: Any = None,
        rounding: str | None = None,
    ) -> Array:
        options = (allow_hf32, out_dtype, operand_format, rounding)
        return _call(
            rank, (input, weight, bias), stride, padding, dilation, groups, output_padding, *options
        )

    return named(conv_transpose, f"conv_transpose{rank}d", doc)


conv1d = _forward(
    1,
    """As `conv2d`, for `[N, C, W]`.

    >>> ne.conv1d([[1.0, 2.0, 3.0]], [[[1.0, 10.0]]]).tolist()
    [[21.0, 32.0]]
    """,
)
conv2d = _forward(
    2,
    """Convolve `[N, C, H, W]` with a weight of `[O, C / groups, kH, kW]` on the Cube.

    The positional arguments are PyTorch's, and the keyword arguments are `matmul`'s. float32
    operands are rounded to HF32 by default.

    >>> x, w = np.full((1, 1, 1, 1), 1 + 2**-13), np.ones((1, 1, 1, 1))
    >>> ne.conv2d(x, w).item(), ne.conv2d(x, w, allow_hf32=False).item()
    (1.0, 1.0001220703125)
    """,
)
conv3d = _forward(
    3,
    """As `conv2d`, for `[N, C, D, H, W]`.

    >>> ne.conv3d(np.ones((1, 2, 3, 3, 3)), np.ones((1, 2, 3, 3, 3))).item()
    54.0
    """,
)
conv_transpose1d = _transposed(
    1,
    """As `conv_transpose2d`, for `[N, C, W]`.

    >>> ne.conv_transpose1d([[1.0, 2.0]], [[[1.0, 10.0]]], stride=2).tolist()
    [[1.0, 10.0, 2.0, 20.0]]
    """,
)
conv_transpose2d = _transposed(
    2,
    """The transpose of `conv2d`, with a weight of `[C, O / groups, kH, kW]`.

    >>> ne.conv_transpose2d(np.ones((1, 4, 5, 5)), np.ones((4, 2, 3, 3)), stride=2).shape
    (1, 2, 11, 11)
    """,
)
conv_transpose3d = _transposed(
    3,
    """As `conv_transpose2d`, for `[N, C, D, H, W]`.

    >>> ne.conv_transpose3d(np.ones((1, 1, 2, 2, 2)), np.ones((1, 1, 2, 2, 2))).max().item()
    8.0
    """,
)
