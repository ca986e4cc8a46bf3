"""The element-wise arithmetic instructions. In this file, `abs`, `max` and `min` are among them."""

import functools
from collections.abc import Callable

import numpy as np

from npu_emu import vector
from npu_emu.asc.compute.vectors import arguments, check_alike, constant, execute, with_two_forms
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.arithmetic import instruction as _op
from npu_emu.asc.values import dtypes
from npu_emu.dispatch.arguments import named as presented


def _bitwise(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def on_integers(*operands: np.ndarray) -> np.ndarray:
        cores.require(operands[0].dtype.kind in "iu", "this instruction takes integers")
        return function(*operands)

    return on_integers


def _leaky_relu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    is_positive = x >= 0  # Positives are multiplied by 1: `x * slope` might falsely overflow.
    return _op(vector.mul, x, np.where(is_positive, x.dtype.type(1), slope))


def _accumulate(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _op(vector.mul_add, a.astype(total.dtype), b.astype(total.dtype), total)


def _instruction(
    operands: str, name: str, function: Callable[..., np.ndarray], formula: str, expected: str
) -> Callable[..., None]:
    """Make an instruction. Its docstring shows `formula`, and an example that gives `expected`."""
    reads_dst = function in (_accumulate, _fused, _fused_relu)
    tensors = [key for key in operands.split() if key != "scalar"]

    def instruction(*args: object, **named: object) -> None:
        given = arguments(name, f"dst {operands}", args, named)
        sources, dst = [given[key] for key in tensors], given["dst"]
        types = [getattr(tensor, "dtype", None) for tensor in (dst, sources[0])]
        widens = function is _accumulate and types == [dtypes.float32, dtypes.half]
        check_alike(name, *(sources if widens else [*sources, dst]))
        scalars = [constant(given["scalar"], sources[0])] if "scalar" in given else []
        execute(name, given, lambda *xs: function(*xs, *scalars), sources, reads_dst)

    dtype = "int16" if "bitwise" in name or "shift" in name else "half"
    call = ", ".join({"scalar": "2", "src1": "y"}.get(key, "x") for key in operands.split())
    doc = f"""Element-wise `dst = {formula}`: `(dst, {", ".join(operands.split())}, ...)`.

    >>> with asc.interactive():
    ...     z, x, y = (asc.local(v, asc.{dtype}) for v in ([1, 1], [4, -1], [2, 4]))
    ...     asc.{name}(z, {call}, 2); z.numpy().tolist()
    {expected}
    """
    return with_two_forms(presented(instruction, name, doc))


def _plain(function: Callable[..., object]) -> Callable[..., np.ndarray]:
    return functools.partial(_op, function)


def _then_relu(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *operands: _op(vector.relu, function(*operands))


def _fused(dst: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _op(vector.mul_add, a, dst, b)


_fused_relu = _then_relu(_fused)
_binary = functools.partial(_instruction, "src0 src1")
_unary = functools.partial(_instruction, "src")
_by_scalar = functools.partial(_instruction, "src scalar")

add = _binary("add", _plain(vector.add), "src0 + src1", "[6.0, 3.0]")
sub = _binary("sub", _plain(vector.sub), "src0 - src1", "[2.0, -5.0]")
mul = _binary("mul", _plain(vector.mul), "src0 * src1", "[8.0, -4.0]")
div = _binary("div", _plain(vector.div), "src0 / src1", "[2.0, -0.25]")
max = _binary("max", _plain(vector.max), "max(src0, src1)", "[4.0, 4.0]")
min = _binary("min", _plain(vector.min), "min(src0, src1)", "[2.0, -1.0]")
add_relu = _binary("add_relu", _then_relu(_plain(vector.add)), "relu(src0 + src1)", "[6.0, 3.0]")
sub_relu = _binary("sub_relu", _then_relu(_plain(vector.sub)), "relu(src0 - src1)", "[2.0, 0.0]")
bitwise_and = _binary("bitwise_and", _bitwise(np.bitwise_and), "src0 & src1", "[0, 4]")
bitwise_or = _binary("bitwise_or", _bitwise(np.bitwise_or), "src0 | src1", "[6, -1]")
mul_add_dst = _binary("mul_add_dst", _accumulate, "src0 * src1 + dst", "[9.0, -3.0]")
fused_mul_add = _binary("fused_mul_add", _fused, "src0 * dst + src1", "[6.0, 3.0]")
fused_mul_add_relu = _binary(
    "fused_mul_add_relu", _fused_relu, "relu(src0 * dst + src1)", "[6.0, 3.0]"
)
abs = _unary("abs", _plain(vector.abs), "abs(src)", "[4.0, 1.0]")
relu = _unary("relu", _plain(vector.relu), "max(src, 0)", "[4.0, 0.0]")
exp = _unary("exp", _plain(vector.exp), "exp(src)", "[54.59375, 0.367919921875]")
ln = _unary("ln", _plain(vector.log), "log(src)", "[1.38671875, nan]")
sqrt = _unary("sqrt", _plain(vector.sqrt), "sqrt(src)", "[2.0, nan]")
rsqrt = _unary("rsqrt", _plain(vector.rsqrt), "about 1 / sqrt(src)", "[0.4990234375, nan]")
reciprocal = _unary(
    "reciprocal", _plain(vector.reciprocal), "about 1 / src", "[0.24951171875, -0.998046875]"
)
bitwise_not = _unary("bitwise_not", _bitwise(np.invert), "~src", "[-5, 0]")
adds = _by_scalar("adds", _plain(vector.add), "src + scalar", "[6.0, 1.0]")
muls = _by_scalar("muls", _plain(vector.mul), "src * scalar", "[8.0, -2.0]")
maxs = _by_scalar("maxs", _plain(vector.max), "max(src, scalar)", "[4.0, 2.0]")
mins = _by_scalar("mins", _plain(vector.min), "min(src, scalar)", "[2.0, -1.0]")
leaky_relu = _by_scalar(
    "leaky_relu", _leaky_relu, "src if src >= 0 else src * scalar", "[4.0, -2.0]"
)
axpy = _by_scalar("axpy", _accumulate, "src * scalar + dst", "[9.0, -1.0]")
shift_left = _by_scalar("shift_left", _bitwise(np.left_shift), "src << scalar", "[16, -4]")
shift_right = _by_scalar("shift_right", _bitwise(np.right_shift), "src >> scalar", "[1, -1]")
