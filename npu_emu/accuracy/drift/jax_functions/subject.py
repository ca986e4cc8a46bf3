"""Running a JAX function on each side."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from npu_emu.accuracy.drift.distances import pooled, result_distance
from npu_emu.accuracy.drift.jax_functions.gradients import with_gradients
from npu_emu.accuracy.drift.jax_functions.modules import module_drifts
from npu_emu.accuracy.drift.sides import Side, yardstick
from npu_emu.accuracy.drift.subjects import Measurement
from npu_emu.accuracy.programs import Keywords
from npu_emu.core.tracing.walker import Body, walk
from npu_emu.transform.api import emulate
from npu_emu.transform.arguments import Skeleton, Static, split, static_keys
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED
from npu_emu.transform.graph.taps import wants_taps
from npu_emu.transform.tape.arithmetic import Arithmetic, as_the_chip, in_float64
from npu_emu.transform.tape.tape import Tape
from precision.errors import UnsupportedOnChip
from precision.policy.settings import SETTING_NAMES

# The options of `emulate` that say how to read the function. The others are the chip's alone.
_FOR_BOTH_SIDES = ("recognise", "host_fallback")


class _Outcome(NamedTuple):
    """A function's result and its arguments' gradients, as host arrays."""

    result: object
    gradients: Sequence[np.ndarray]


class _Traced(NamedTuple):
    """A function's call on one side, as a jaxpr without arguments, and the form of its results."""

    side: Side
    body: Body
    shape: Skeleton

    def taped(self, arithmetic: Arithmetic = as_the_chip) -> tuple[Tape, _Outcome]:
        with self.side.applied():
            tape = Tape(self.body, arithmetic)
        return tape, self._outcome([cell.array for cell in tape.results])

    def unemulated(self) -> _Outcome:
        """The outcome in JAX's own arithmetic, one primitive at a time."""

        def source(equation: JaxprEqn) -> Body | None:
            return equation.params["source"] if equation.primitive.name == EMULATED else None

        with self.side.applied():
            return self._outcome(walk(self.body, [], lambda x, _: x, jaxprs.rebind, source))

    def _outcome(self, arrays: Sequence[Any]) -> _Outcome:
        return _Outcome(*self.shape.filled(list(map(_on_host, arrays))))


@dataclasses.dataclass(frozen=True)
class JaxFunction:
    """`fn(*args, **keywords.model)`, as a subject of `drift`."""

    fn: Callable[..., object]
    args: Sequence[object]
    keywords: Keywords

    def result(self, side: Side) -> object:
        """Run once on `side`, and return the result as a pytree of host arrays."""
        traced = self._traced(side, gradients=False, tapped=False)
        if side.arithmetic == "cpu":
            return traced.unemulated().result
        return traced.taped(in_float64 if side.arithmetic == "float64" else as_the_chip)[1].result

    def measure(self, chip: Side, other: Side, gradients: bool | None) -> Measurement:
        """Compare the sides, scope by scope. `gradients` is as for `drift`."""
        on_chip = self._traced(chip, gradients)
        our_tape, ours = on_chip.taped()
        if other.arithmetic == "float64":
            their_tape, theirs = on_chip.taped(in_float64)
            another_order = other  # Its settings are those of the CPU's profile.
        else:
            on_other = self._traced(other, gradients)
            their_tape, theirs = on_other.taped()
            if other.arithmetic == "cpu":
                # Only an emulated run lines up with the chip's, so the modules use the profile's.
                theirs = on_other.unemulated()
            another_order = yardstick(dataclasses.replace(other, arithmetic="emulated"))
        try:
            _, reordered = self._traced(another_order, gradients, tapped=False).taped()
        except UnsupportedOnChip:  # The CPU lacks an operator that the function calls by name.
            reordered = theirs

        def gradient_error(outcome: _Outcome) -> float | None:
            pairs = list(zip(outcome.gradients, theirs.gradients, strict=False))
            return pooled(pairs).error if pairs else None

        with chip.applied():
            modules = module_drifts(our_tape, their_tape, other.arithmetic == "float64")
        noise = result_distance(reordered.result, theirs.result).error
        errors = gradient_error(ours), gradient_error(reordered)
        return Measurement(ours.result, theirs.result, noise, modules, *errors)

    def _traced(self, side: Side, gradients: bool | None, tapped: bool = True) -> _Traced:
        given = self.keywords.options
        kept = _FOR_BOTH_SIDES if side.is_pinned else given.keys() - SETTING_NAMES
        options = {name: x for name, x in given.items() if name in kept}
        static = static_keys(
            self.fn, given.get("static_argnums", ()), given.get("static_argnames", ())
        )
        options["static_argnums"] = [key for key in static if isinstance(key, int)]
        options["static_argnames"] = [key for key in static if isinstance(key, str)]
        model = Static(self.fn) if jax.tree_util.all_leaves([self.fn]) else self.fn
        emulated = emulate(jax.tree_util.Partial(with_gradients, gradients, model), **options)
        shapes: list[Skeleton] = []

        def call() -> list[jax.Array]:
            arrays, shape = split(emulated(*self.args, **self.keywords.model))
            shapes.append(shape)
            return arrays

        with side.applied(), wants_taps.set(tapped):
            return _Traced(side, jaxprs.trace(call, []), shapes[0])


def _on_host(x: Any) -> np.ndarray:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)
