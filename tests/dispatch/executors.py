"""Every operator on both executors, on each chip, dtype and overflow mode: `make executors`."""

import collections
import itertools
import math
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.extend.core import jaxprs_in_params

import npu_emu as ne
from npu_emu.core import numpy_executor
from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.npu import overflow
from npu_emu.ops.vector import elementary
from npu_emu.state.store import current_context
from tests.ops.cases import CASES, HALF_ONLY, ROW, Case, X, Y
from tests.oracles import same_bits


def together(functions, *operands, **attributes):
    """One case of several operators. Each has its own operands, or JAX would sum the gradients."""
    count = len(operands)

    def call(*xs):
        parts = (xs[i : i + count] for i in range(0, len(xs), count))
        return [f(*part, **attributes) for f, part in zip(functions, parts, strict=True)]

    return Case(call, None, operands * len(functions))


def unnamed(operators, *operands, **attributes):
    """The same for operators that `ne` has no function for."""
    return together([partial(dispatch, x) for x in operators], *operands, **attributes)


_OF_TWO = [elementary.FUNCTIONS[name] for name in ("atan2", "rem")]
_OF_ONE = [f for f in elementary.FUNCTIONS.values() if f not in _OF_TWO]
_TARGETS = ("float32", "float16", "int32", "int8", "uint8")
EVERY_CASE = CASES | HALF_ONLY
EVERY_CASE |= {
    "rarer functions": unnamed([*_OF_ONE, elementary.LOG2, elementary.LOG10, elementary.TRUNC], X),
    "of two": unnamed([*_OF_TWO, elementary.FLOOR_MOD, *elementary.COMPARISONS.values()], X, Y),
    "of three": unnamed([elementary.AXPY, elementary.LERP], X, Y, ROW),
    "of four": unnamed([elementary.ADDCMUL, elementary.ADDCDIV], X, Y, ROW, X[:, :1]),
    "scans": unnamed(elementary.SCANS.values(), X, axis=-1),
    "round": unnamed([elementary.ROUND], X * 2, method=jax.lax.RoundingMethod.TO_NEAREST_EVEN),
    "rotary": unnamed([elementary.ROTARY], X, Y, ROW, interleaved=True),
    "cast": together([partial(ne.cast, dtype=dtype) for dtype in _TARGETS], X * 99),
}
CHIPS = ("910B", "910A", "310P", "A3", "950", "H100", "cpu")
DTYPES = ("float32", "float16", "bfloat16")
MODES = ("inf_nan", "saturation")


class Trial(NamedTuple):
    name: str
    chip: str
    dtype: str
    mode: str

    def __str__(self):
        return " ".join(self)


TRIALS = [Trial(*x) for x in itertools.product(EVERY_CASE, CHIPS, DTYPES, MODES)]


def inputs(arrays, dtype):
    """The arrays as they are, then with the ends of the range among them, then with Inf and NaN."""
    info, generator = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    ends = np.float64([0, info.max, info.smallest_subnormal, info.tiny, math.sqrt(info.max)])
    for specials, share in ([0], 0), ([*ends, *-ends], 0.3), ([np.inf, -np.inf, np.nan, -0.0], 0.1):
        chosen = ((generator.random(x.shape) < share, x) for x in arrays)
        yield [
            np.where(mask, generator.choice(specials, x.shape), x).astype(dtype)
            for mask, x in chosen
        ]


def both_passes(case):
    """The results, and the gradients that the results themselves give as cotangents."""

    def floats(*operands):
        results = jax.tree.leaves(case.call(*operands))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)], results

    def function(*operands):
        ys, pullback, results = jax.vjp(floats, *operands, has_aux=True)
        return [*results, *pullback([jnp.flip(y) for y in ys])]

    return function


def outcome(executor, function, operands):
    overflow.lower_flag()
    with executors.only(executor), ne.range_events() as events:
        results = executors.execute(function, operands, current_context())
    return results, events.by_operator, overflow.flag_is_raised()


def instructions(jaxpr):
    """What a program does, without the names of its chip and settings."""
    for step in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        opener = numpy_executor.OPENERS.get(step.primitive)
        bodies = [opener(step)] if opener else list(jaxprs_in_params(step.params))
        params = "" if bodies else sorted(x for x in step.params.items() if not callable(x[1]))
        yield f"{step.primitive}{params}{[getattr(x, 'val', x.aval) for x in step.invars]}"
        for body in bodies:
            yield from instructions(body)


def compare(trial, seen=None):
    """Check one trial, and say how it went. Programs that have been `seen` are not run again."""
    case = EVERY_CASE[trial.name]
    function, given = both_passes(case), list(inputs(case.operands, trial.dtype))
    try:
        with ne.settings(chip=trial.chip, overflow=trial.mode), ne.range_events():
            program = (trial.name, *instructions(jax.make_jaxpr(function)(*given[0])))
    except ne.UnsupportedOnChip:
        return "refused"
    if seen is not None:
        if hash(program) in seen:
            return "the same program as another"
        seen.add(hash(program))
    with ne.settings(chip=trial.chip, overflow=trial.mode):
        for operands in given:
            (ours, *our_events), (theirs, *events) = (
                outcome(executor, function, operands) for executor in ("host", "xla")
            )
            for got, want in zip(ours, theirs, strict=True):
                same_bits(got, want)
            assert our_events == events
            with executors.only("host"):  # By itself, an operator may share a trace among shapes.
                alone = jax.tree.leaves(case.call(*operands))
            for got, want in zip(alone, theirs, strict=False):
                same_bits(got, want)
    return "equal"


def endings_of(name):
    """How each of an operator's trials went."""
    endings, seen = collections.Counter(), set()
    for trial in (trial for trial in TRIALS if trial.name == name):
        try:
            endings[compare(trial, seen)] += 1
        except AssertionError as error:
            endings["different"] += 1
            print(trial, error)
    jax.clear_caches()
    print(name, dict(endings), flush=True)
    return endings


def main(names):
    total = sum(map(endings_of, names or EVERY_CASE), collections.Counter())
    print("In all", dict(total))
    return total["different"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
