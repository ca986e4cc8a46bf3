"""What a report needs to know of one run of an operator, and its range events among that."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core import casts
from npu_emu.core.totals import Totals
from npu_emu.ops.call import Arrays, Call, is_float, type_of
from precision.codes import format_of
from precision.formats import FLOAT32, Format
from precision.lowering import Lowering
from precision.modes import Unit

MASK_LEVEL = -1e9
# Masks reach a softmax through these. Elsewhere, so low a value is just a value.
_TAKE_MASKS = """Add AddN Sub Maximum ReduceMax Exp SoftmaxV2 LogSoftmaxV2 Cast Select Transpose
ConcatD GatherV2""".split()  # noqa: SIM905


class Measures(NamedTuple):
    """Scalars. Those from `error` on need a reference, and are NaN without one.

    Attributes:
        overflows: How many steps overflowed; likewise `invalids` and `underflows`.
        made_nan: Whether finite values, or masks, gave a NaN.
        overflowed: Whether an overflow began here, and matters.
        lost: The share of the result, or of an operand, that was lost to zero.
        headroom: The bits between the largest magnitude and the end of its format's range.
        error: The relative L2 error against float64.
        max_error: The largest absolute error.
        excess: The largest error over its bound, for the declared dtype.
        lowered_excess: The same, for the formats that the kernel really has.
        max: With `min`, `mean` and `norm`, of the first result.
    """

    overflows: Any
    invalids: Any
    underflows: Any
    made_nan: Any
    overflowed: Any
    lost: Any
    headroom: Any
    error: Any = jnp.nan
    max_error: Any = jnp.nan
    excess: Any = jnp.nan
    lowered_excess: Any = jnp.nan
    max: Any = jnp.nan
    min: Any = jnp.nan
    mean: Any = jnp.nan
    norm: Any = jnp.nan


def widened(x: Array) -> Array:
    """Floats as float64, and anything else as it is."""
    return casts.wide(x) if is_float(x) else x


def magnitude(x: Array) -> Array:
    """The absolute values, with 0 for Inf and NaN."""
    return jnp.where(jnp.isfinite(x), jnp.abs(x), 0.0)


def _takes_masks(call: Call) -> bool:
    return not call.context.backward and call.operator.name in _TAKE_MASKS


def is_mask(call: Call, x: Array) -> Array:
    """Where an array has a finite stand-in for -Inf, which may become -Inf with no fault."""
    if not _takes_masks(call) or format_of(x).bits < 16:
        return jnp.zeros(x.shape, bool)
    values = casts.carrier(x)
    return (values <= max(MASK_LEVEL, -format_of(x).max)) & jnp.isfinite(values)


def result_format(lowering: Lowering, result: Array) -> Format | None:
    """Of the formats that a result passes through, the one with the least range."""
    formats = (lowering.output, type_of(result)) if is_float(result) else ()
    return min((x for x in formats if isinstance(x, Format)), key=lambda x: x.max, default=None)


def operand_format(lowering: Lowering) -> Format | None:
    """The format that operands are narrowed to, if they are."""
    return lowering.input if lowering.narrows_input and isinstance(lowering.input, Format) else None


def share_lost(total: dict[str, Array]) -> Array:
    """The largest share among the totals named "lost x" and "all x"."""
    parts = [name.removeprefix("lost ") for name in total if name.startswith("lost ")]
    return jnp.nan_to_num(jnp.stack([total[f"lost {x}"] / total[f"all {x}"] for x in parts])).max()


def range_measures(call: Call, operands: Arrays, results: Arrays, counts: Array) -> Measures:
    """What the kernel's own counts tell. Arrays are read again only if there was an event."""
    lowering, (overflows, invalids, underflows, fresh_nans) = call.lowering, counts
    inputs, narrow = list(filter(is_float, operands)), operand_format(lowering)

    def judged() -> tuple[Array, Array, Array]:
        totals, format = Totals(), result_format(lowering, results[0]) or FLOAT32
        # Each result that was lost was under half the smallest value.
        most = underflows.astype(jnp.float64) * format.smallest / 2
        totals.sum(excused=jnp.zeros(()), **{"lost result": most, "all result": most})
        totals.max(infinite=jnp.zeros(()))
        for y in filter(is_float, results):
            totals.sum(**{"all result": magnitude(casts.wide(y))})
        for position, x in enumerate(inputs):
            # Saturated, a mask or an Inf is finite, and may overflow once more.
            saturated = jnp.isinf(casts.carrier(x)) & lowering.saturates & bool(narrow)
            chances = is_mask(call, x) * (1 + lowering.saturates) + saturated
            totals.sum(excused=chances * max(results[0].size / max(x.size, 1), 1.0))
            totals.max(infinite=casts.carrier(x) == jnp.inf)
            if narrow and lowering.unit is Unit.CUBE:  # Elsewhere the result shows what matters.
                size = magnitude(casts.wide(x))
                lost = jnp.where(size <= narrow.smallest / 2, size, 0.0)
                totals.sum(**{f"lost {position}": lost, f"all {position}": size})
        total = totals.finish()
        # A row that is all mask has no softmax.
        emptied = (invalids > 0) & (total["infinite"] == 0) & _takes_masks(call)
        return emptied | (fresh_nans > 0), overflows > total["excused"], share_lost(total)

    nothing = (jnp.array(False), jnp.array(False), jnp.float64(0))
    made_nan, overflowed, lost = lax.cond(counts.any(), judged, lambda: nothing)
    headroom = _headroom(call, inputs, results)
    return Measures(overflows, invalids, underflows, made_nan, overflowed, lost, headroom)


def _headroom(call: Call, inputs: Arrays, results: Arrays) -> Array:
    pairs = [(result_format(call.lowering, y), y) for y in results]
    if (narrow := operand_format(call.lowering)) and narrow.max < FLOAT32.max / 2:
        pairs += [(narrow, x) for x in inputs]
    sizes = [
        (f, jnp.where(is_mask(call, x), 0.0, magnitude(casts.carrier(x)))) for f, x in pairs if f
    ]
    fills = [size.max(initial=0.0).astype(jnp.float64) / format.max for format, size in sizes]
    return -jnp.log2(functools.reduce(jnp.maximum, fills, jnp.float64(0)))
