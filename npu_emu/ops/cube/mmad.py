"""`mmad`: the matrix unit's bare instruction."""

import jax.numpy as jnp
from jax import Array

from npu_emu.dispatch.arguments import ArrayLike
from npu_emu.dispatch.call import Call, is_float
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.cube_operator import (
    parse_operand_format,
)
from npu_emu.dispatch.operator_kinds.kernel_operator import cast_untyped
from npu_emu.dispatch.operator_kinds.vector_operator import check_broadcast
from npu_emu.ops.cube.matmul import MMAD
from npu_emu.state.context import Context
from precision.chips.accumulators import Accumulator
from precision.formats import FLOAT32, BlockFormat, Format
from precision.formats.codes import format_of
from precision.policy import lower_mmad


def _mmad(
    context: Context,
    a: Array,
    b: Array,
    c: Array | None,
    *,
    operand_format: Format | BlockFormat | None,
    accumulator: Accumulator | None,
) -> Array:
    if a is None or b is None or min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"mmad takes [..., M, K] and [..., K, N], not {jnp.shape(a)} and {jnp.shape(b)}."
        )
    c = jnp.zeros((), jnp.float32) if c is None else c
    if not all(map(is_float, (a, b, c))):
        raise TypeError("mmad takes floating-point arrays. For integers, use matmul.")
    batch = check_broadcast("mmad", a.shape[:-2], b.shape[:-2], c.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if check_broadcast("mmad's c", c.shape, shape) != shape:
        raise ValueError(f"mmad's c of the shape {c.shape} does not fit a result of {shape}.")
    a, b = (a, b) if operand_format else cast_untyped(context, a, b)
    formats = (format_of(a), format_of(b))
    lowering = lower_mmad(formats, operand_format, accumulator, context.settings)
    return Call(MMAD, context, lowering, (FLOAT32,))(a, b, c)[0]


def mmad(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    operand_format: object = None,
    accumulator: Accumulator | None = None,
) -> Array:
    """The matrix unit's bare instruction: `c + a @ b` in float32, summed over K in order.

    No precision mode, HF32 switch, autocast or `accumulate` setting reaches it, and it has no
    derivative. Leading axes broadcast.

    Args:
        a: `[..., M, K]`, of floating-point numbers.
        b: `[..., K, N]`.
        c: The accumulator's first value, which is 0 by default. It broadcasts to the result.
        operand_format: What the operands are rounded to, such as `"tf32"`. By default they keep
            their dtype.
        accumulator: How the products are added. By default it is the chip's for that format.

    >>> a, b = np.float16([[2**-12, 2**-13]]), np.float16([[2**-12], [2**-12]])
    >>> for chip in "910B", "A100":
    ...     with ne.settings(chip=chip):
    ...         print(ne.mmad(a, b, 1.0).item())
    1.0000001192092896
    1.0
    """
    if not isinstance(accumulator, Accumulator | None):
        raise TypeError(f"accumulator takes an ne.Accumulator, not {accumulator!r}.")
    format = parse_operand_format(operand_format)
    return dispatch(_mmad, a, b, c, operand_format=format, accumulator=accumulator)
