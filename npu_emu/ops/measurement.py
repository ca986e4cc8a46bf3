"""What a report needs to know of one run of an operator. It is computed beside the kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core import casts
from npu_emu.core.error_bounds import Steps, bounded
from npu_emu.core.totals import Totals
from npu_emu.ops.call import Arrays, Call, is_float, type_of
from precision.formats import FLOAT16, FLOAT32, FLOAT64, Format
from precision.lowering import Lowering, Variant
from precision.modes import Overflow, Unit
from precision.rounding import round_float
from precision.runtime_options import Recording
from precision.tolerances import Tolerance

MASK_LEVEL = -1e9  # Values from here down stand for -Inf, so it is no fault when they become it.
_MARGIN = 2.0  # The bounds are of first order, and a kernel may order its steps in another way.
_FLOAT16_STRETCHES = (Variant.FLOAT16_SHIFT, Variant.FLOAT16_MAXIMUM, Variant.FLOAT16_SCORES)


class Measures(NamedTuple):
    """Scalars. Those from `error` on need a reference, and are NaN without one.

    Attributes:
        overflows: How many steps overflowed; likewise `invalids` and `underflows`.
        overflowed: Whether an overflow or a NaN began here, and matters.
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


def relative_error(actual: Arrays, exact: Arrays) -> Array:
    """The L2 error over the L2 norm, where the float64 values are finite and no mask's."""
    totals = Totals()
    for got, want in zip(actual, exact, strict=True):
        _add_squares(totals, casts.wide(got), want)
    return _relative(totals.finish())


def _add_squares(totals: Totals, got: Array, want: Array) -> None:
    totals.sum(wrong=jnp.where(_is_plain(want), (got - want) ** 2, 0.0), right=_size(want) ** 2)


def _relative(total: dict[str, Array]) -> Array:
    ratio = jnp.sqrt(total["wrong"] / total["right"])
    return jnp.where(total["wrong"] == 0, 0.0, jnp.where(jnp.isnan(ratio), jnp.inf, ratio))


def measure(
    call: Call, recording: Recording, operands: Arrays, results: Arrays, counts: Array
) -> Array:
    """The `Measures`, as one float32 vector."""
    found = _range_events(call, operands, results, counts)
    if recording.reference and all(x.size for x in (*operands, *results)):
        found = _against_reference(call, recording, operands, results, found)
    return jnp.stack([jnp.asarray(x).astype(jnp.float32) for x in found])


def _is_plain(x: Array) -> Array:
    return jnp.isfinite(x) & (x > MASK_LEVEL)


def _size(x: Array) -> Array:
    return jnp.where(_is_plain(x), jnp.abs(x), 0.0)


def _narrowest(lowering: Lowering, result: Array) -> Format | None:
    """Of the formats that a result passes through, the one with the least range."""
    formats = (lowering.output, type_of(result)) if is_float(result) else ()
    return min((x for x in formats if isinstance(x, Format)), key=lambda x: x.max, default=None)


def _operand_format(lowering: Lowering) -> Format | None:
    return lowering.input if lowering.narrows_input and isinstance(lowering.input, Format) else None


def _headroom(lowering: Lowering, operands: Arrays, results: Arrays) -> Array:
    pairs = [(_narrowest(lowering, y), y) for y in results]
    if (format := _operand_format(lowering)) and format.max < FLOAT32.max / 2:
        pairs += [(format, x) for x in operands if is_float(x)]
    peaks = [(f, _size(casts.carrier(x)).max(initial=0.0)) for f, x in pairs if f]
    ratios = [peak.astype(jnp.float64) / format.max for format, peak in peaks]
    return -jnp.log2(functools.reduce(jnp.maximum, ratios, jnp.float64(0)))


def _range_events(call: Call, operands: Arrays, results: Arrays, counts: Array) -> Measures:
    lowering, (overflows, invalids, underflows) = call.lowering, counts
    inputs, outputs = ([casts.carrier(x) for x in xs if is_float(x)] for xs in (operands, results))
    format = _narrowest(lowering, results[0]) or FLOAT32

    def judged() -> tuple[Array, Array]:
        totals, none = Totals(), jnp.zeros(())
        totals.max(arrived=none, masked=none, topped=none)
        totals.sum(size=none)
        for x in inputs:
            totals.max(arrived=~jnp.isfinite(x), masked=x <= MASK_LEVEL)
        for y in outputs:
            totals.max(topped=~(y < format.max))
            totals.sum(size=_size(casts.wide(y)))
        total = totals.finish()
        is_mask = (total["masked"] > 0) & (total["topped"] == 0)
        began = ((overflows > 0) & ~is_mask) | ((invalids > 0) & (total["arrived"] == 0))
        # Each value that was lost was under half the smallest one.
        most = (
            underflows.astype(jnp.float64)
            * max(format.smallest, (_operand_format(lowering) or format).smallest)
            / 2
        )
        return began, jnp.where(most > 0, most / (most + total["size"]), 0.0)

    overflowed, lost = lax.cond(counts.any(), judged, lambda: (jnp.array(False), jnp.float64(0)))
    return Measures(
        overflows, invalids, underflows, overflowed, lost, _headroom(lowering, operands, results)
    )


def _steps(call: Call) -> Steps:
    lowering, chip = call.lowering, call.context.settings.hardware
    compute = FLOAT16 if lowering.variant in _FLOAT16_STRETCHES else lowering.compute
    if lowering.site is None or not isinstance(compute, Format):
        return Steps(0.0, 0.0, 1, 0.0)
    floor = 2.0**compute.min_exponent if chip.flushing_instructions else compute.smallest
    between = lowering.input if lowering.unit is Unit.CUBE_AND_VECTOR else FLOAT64
    assert isinstance(between, Format)
    return Steps(_unit(compute), floor, lowering.group or 1, _unit(between))


def _unit(format: Format) -> float:
    return 2.0 ** -(format.fraction_bits + 1)


def _rounding_error(x: Array, format: object) -> Array | float:
    return jnp.abs(x) * _unit(format) + format.smallest if isinstance(format, Format) else 0.0


def _against_reference(
    call: Call, recording: Recording, operands: Arrays, results: Arrays, found: Measures
) -> Measures:
    totals, first = Totals(), casts.wide(results[0])
    totals.max(max=first, negated_min=-first)
    totals.sum(sum=first, squares=first**2)
    if definition := call.operator.definition(call):
        _compare(totals, call, definition, recording.tolerance, operands, results)
    total = totals.finish()
    found = found._replace(
        max=total["max"],
        min=-total["negated_min"],
        mean=total["sum"] / first.size,
        norm=jnp.sqrt(total["squares"]),
    )
    if not definition:
        return found

    parts = [name.removeprefix("lost ") for name in total if name.startswith("lost ")]
    lost = jnp.nan_to_num(jnp.stack([total[f"lost {x}"] / total[f"all {x}"] for x in parts])).max()
    # A step may overflow on its way to the right result, as a softmax's shift does.
    matters = (total["pole"] > 0) | (total["fill"] > 1) | (total["lowered_excess"] > 1)
    return found._replace(
        overflowed=found.overflowed & matters,
        lost=jnp.where(found.underflows > 0, lost, 0.0),
        headroom=-jnp.log2(total["fill"]),
        error=_relative(total),
        **{name: total[name] for name in ("max_error", "excess", "lowered_excess")},
    )


def _compare(
    totals: Totals,
    call: Call,
    definition: Callable[..., Arrays],
    tolerance: Tolerance | None,
    operands: Arrays,
    results: Arrays,
) -> None:
    """Judge the results against float64 on the operands as given, and as the kernel takes them."""
    lowering, steps, given = call.lowering, _steps(call), list(map(widened, operands))
    taken = _as_taken(totals, call, given)
    lowered, bounds = bounded(definition, steps, *taken)
    exact = definition(*given) if _operand_format(lowering) else lowered
    # A bias may be rounded, and added to a product that has been rounded already.
    bias = _size(given[2]).max() if lowering.unit is Unit.CUBE and given[2:] else None

    for position, (y, bound) in enumerate(zip(results, bounds, strict=True)):
        got, declared = casts.wide(y), type_of(y) if is_float(y) else None
        want, near = (xs[position].astype(jnp.float64) for xs in (exact, lowered))
        _add_squares(totals, got, want)
        _add_losses(totals, f"result {position}", want, got, _narrowest(lowering, y))
        # Saturation makes an operand that arrived infinite finite, and it may then overflow again.
        totals.max(pole=~jnp.isfinite(want) & ~(jnp.isfinite(near) & lowering.saturates))

        size = jnp.abs(want) if bias is None else 2 * (jnp.abs(want) + bias)
        in_float32 = bound * min(_unit(FLOAT32) / (steps.unit or 1), 1)
        plain = _MARGIN * (in_float32 + _rounding_error(size, declared))
        narrow = plain + _MARGIN * (bound + _rounding_error(size + jnp.abs(near), lowering.output))
        judged = _is_plain(want) & _is_plain(near)
        totals.max(max_error=_ratio(judged, got - want, 1.0))
        if tolerance and isinstance(declared, Format):
            rtol, atol = tolerance.for_type(declared)
            near = want = round_float(want, declared).value
            narrow = plain = atol + rtol * jnp.abs(want)
        totals.max(excess=_ratio(judged, got - want, plain))
        totals.max(lowered_excess=_ratio(judged, got - near, narrow))


def _as_taken(totals: Totals, call: Call, given: Arrays) -> Arrays:
    lowering, settings, taken = call.lowering, call.context.settings, list(given)
    if format := _operand_format(lowering):
        saturate = settings.overflow is Overflow.SATURATION and settings.hardware.saturates(format)
        for position, x in enumerate(given[: 2 if lowering.unit is Unit.CUBE else None]):
            if is_float(x):
                taken[position] = round_float(x, format, lowering.input_rounding, saturate).value
                _add_losses(totals, f"operand {position}", x, taken[position], format)
    return taken


def _add_losses(
    totals: Totals, name: str, before: Array, after: Array, format: Format | None
) -> None:
    """How much of an array became zero, and how much of a format's range it fills."""
    size = _size(before)
    totals.sum(**{f"lost {name}": jnp.where(after == 0, size, 0.0), f"all {name}": size})
    totals.max(fill=size / (format.max if format else jnp.inf))


def _ratio(judged: Array, error: Array, bound: Array | float) -> Array:
    ratio = jnp.where(judged & (error != 0), jnp.abs(error / bound), 0.0)
    return jnp.where(jnp.isnan(ratio), jnp.inf, ratio)
