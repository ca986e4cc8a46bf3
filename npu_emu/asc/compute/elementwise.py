"""The element-wise arithmetic instructions. Three of them hide Python's names in this file."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_emu.asc.arithmetic import instruction as _op
from npu_emu.asc.compute.vectors import arguments, check_alike, constant, execute
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.values import dtypes
from npu_emu.dispatch.arguments import named as presented


def _bits(function: Callable[..., Host]) -> Callable[..., Host]:
    def on_integers(*operands: Host) -> Host:
        cores.current().require(operands[0].dtype.kind in "iu", "this instruction takes integers")
        return function(*operands)

    return on_integers


def _leaky_relu(x: Host, slope: Host) -> Host:
    is_positive = x >= 0  # Those lanes must not overflow in a product that they do not use.
    return _op("mul", x, np.where(is_positive, x.dtype.type(1), slope))


def _accumulate(total: Host, a: Host, b: Host) -> Host:
    return _op("mul_add", a.astype(total.dtype), b.astype(total.dtype), total)


def _instruction(
    name: str, operands: str, function: Callable[..., Host], formula: str, expected: str
) -> Callable[..., None]:
    reads_dst, tensors = "dst" in formula.partition("=")[2], operands.replace(" scalar", "").split()

    def instruction(*args: Any, **named: Any) -> None:
        given = arguments(name, f"dst {operands}", args, named)
        sources, dst = [given[key] for key in tensors], given["dst"]
        types = [getattr(tensor, "dtype", None) for tensor in (dst, sources[0])]
        widens = function is _accumulate and types == [dtypes.float32, dtypes.half]
        check_alike(name, *sources, *[dst] * (not widens))
        scalars = [constant(given["scalar"], sources[0])] if "scalar" in given else []
        execute(name, given, lambda *xs: function(*xs, *scalars), sources, reads_dst)

    dtype = "int16" if "bitwise" in name or "shift" in name else "half"
    call = ", ".join({"scalar": "2", "src1": "y"}.get(key, "x") for key in operands.split())
    return presented(
        instruction,
        name,
        f"""`{formula}`, for `(dst, {", ".join(operands.split())}, ...)`.

        Then come `count`, or `mask, repeat_times, repeat_params`.

        >>> with asc.interactive():
        ...     z, x, y = (asc.local(v, asc.{dtype}) for v in ([1, 1], [4, -1], [2, 4]))
        ...     asc.{name}(z, {call}, 2); z.numpy().tolist()
        {expected}
        """,
    )


def _same(name: str) -> Callable[..., Host]:
    return functools.partial(_op, name)


def _then_relu(function: Callable[..., Host]) -> Callable[..., Host]:
    return lambda *operands: _op("relu", function(*operands))


def _fused(dst: Host, a: Host, b: Host) -> Host:
    return _op("mul_add", a, dst, b)


def _binary(name: str, function: Callable[..., Host], formula: str, expected: str) -> Any:
    return _instruction(name, "src0 src1", function, f"dst = {formula}", expected)


def _unary(name: str, function: Callable[..., Host], formula: str, expected: str) -> Any:
    return _instruction(name, "src", function, f"dst = {formula}", expected)


def _by_scalar(name: str, function: Callable[..., Host], formula: str, expected: str) -> Any:
    return _instruction(name, "src scalar", function, f"dst = {formula}", expected)


add = _binary("add", _same("add"), "src0 + src1", "[6.0, 3.0]")
sub = _binary("sub", _same("sub"), "src0 - src1", "[2.0, -5.0]")
mul = _binary("mul", _same("mul"), "src0 * src1", "[8.0, -4.0]")
div = _binary("div", _same("div"), "src0 / src1", "[2.0, -0.25]")
max = _binary("max", _same("max"), "max(src0, src1)", "[4.0, 4.0]")
min = _binary("min", _same("min"), "min(src0, src1)", "[2.0, -1.0]")
add_relu = _binary("add_relu", _then_relu(_same("add")), "relu(src0 + src1)", "[6.0, 3.0]")
sub_relu = _binary("sub_relu", _then_relu(_same("sub")), "relu(src0 - src1)", "[2.0, 0.0]")
bitwise_and = _binary("bitwise_and", _bits(np.bitwise_and), "src0 & src1", "[0, 4]")
bitwise_or = _binary("bitwise_or", _bits(np.bitwise_or), "src0 | src1", "[6, -1]")
mul_add_dst = _binary("mul_add_dst", _accumulate, "src0 * src1 + dst", "[9.0, -3.0]")
fused_mul_add = _binary("fused_mul_add", _fused, "src0 * dst + src1", "[6.0, 3.0]")
fused_mul_add_relu = _binary(
    "fused_mul_add_relu", _then_relu(_fused), "relu(src0 * dst + src1)", "[6.0, 3.0]"
)
abs = _unary("abs", _same("abs"), "abs(src)", "[4.0, 1.0]")
relu = _unary("relu", _same("relu"), "max(src, 0)", "[4.0, 0.0]")
exp = _unary("exp", _same("exp"), "exp(src)", "[54.59375, 0.367919921875]")
ln = _unary("ln", _same("log"), "log(src)", "[1.38671875, nan]")
sqrt = _unary("sqrt", _same("sqrt"), "sqrt(src)", "[2.0, nan]")
rsqrt = _unary("rsqrt", _same("rsqrt"), "about 1 / sqrt(src)", "[0.4990234375, nan]")
reciprocal = _unary(
    "reciprocal", _same("reciprocal"), "about 1 / src", "[0.24951171875, -0.998046875]"
)
bitwise_not = _unary("bitwise_not", _bits(np.invert), "~src", "[-5, 0]")
adds = _by_scalar("adds", _same("add"), "src + scalar", "[6.0, 1.0]")
muls = _by_scalar("muls", _same("mul"), "src * scalar", "[8.0, -2.0]")
maxs = _by_scalar("maxs", _same("max"), "max(src, scalar)", "[4.0, 2.0]")
mins = _by_scalar("mins", _same("min"), "min(src, scalar)", "[2.0, -1.0]")
leaky_relu = _by_scalar(
    "leaky_relu", _leaky_relu, "src if src >= 0 else src * scalar", "[4.0, -2.0]"
)
axpy = _by_scalar("axpy", _accumulate, "src * scalar + dst", "[9.0, -1.0]")
shift_left = _by_scalar("shift_left", _bits(np.left_shift), "src << scalar", "[16, -4]")
shift_right = _by_scalar("shift_right", _bits(np.right_shift), "src >> scalar", "[1, -1]")
