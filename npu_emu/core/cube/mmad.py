"""The Cube's matrix instruction: the C++ kernel on a CPU, and elsewhere its definition in JAX."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from npu_emu.core import native
from npu_emu.core.cube import accumulation
from npu_emu.core.cube.accumulation import OperandFormats
from npu_emu.core.machine.instruction import Batched, Instruction
from npu_emu.core.native import cube
from precision.chips.accumulators import Accumulator


def mmad(
    a: Array, b: Array, start: Array, accumulator: Accumulator, formats: OperandFormats
) -> Array:
    """`start + a @ b` in float32, for `[batch, rows, columns]` arrays that are not empty.

    The operands hold values of `formats`. `start` is float32, and broadcasts.
    """
    return MMAD(a, b, start, accumulator=accumulator, formats=formats)[0]


def _natively(
    a: Array, b: Array, start: Array, *, accumulator: Accumulator, formats: OperandFormats
) -> Array:
    least, instruction_set = accumulation.least_exponents(formats), native.choice().instruction_set
    assert instruction_set is not None
    return cube.multiply(a, b, start, accumulator, least, instruction_set)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: object) -> Batched:
    """MMAD's rule for `vmap`: the mapped axis is merged into the batch axis."""
    mapped = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    leading = jnp.broadcast_shapes(*(x.shape[:2] for x in mapped))
    shape = (*leading, mapped[0].shape[2], mapped[1].shape[3])
    if 0 in shape:
        return [jnp.zeros(shape, jnp.float32)], [0]
    joined = (jnp.broadcast_to(x, leading + x.shape[2:]).reshape(-1, *x.shape[2:]) for x in mapped)
    return [MMAD(*joined, **params)[0].reshape(shape)], [0]


MMAD = Instruction(
    "mmad",
    lambda *operands, **params: [accumulation.by_accumulator(*operands, **params)],
    lambda a, b, start, **_: [((*a.shape[:2], b.shape[2]), jnp.dtype("float32"))],
)
MMAD.use_on_cpu(_natively, lambda *xs, **_: all(x.dtype in cube.OPERAND_DTYPES for x in xs))
batching.primitive_batchers[MMAD] = _batch
