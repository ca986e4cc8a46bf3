"""Reading a jaxpr, JAX's form of a traced program, and the one loop that interprets jaxprs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

Body = Jaxpr | ClosedJaxpr  # A closed jaxpr also holds the values of its constants.
T = TypeVar("T")

# The primitives that only call an inner jaxpr, each with the parameter that holds that jaxpr.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def opened(body: Body) -> tuple[Jaxpr, Sequence[Any]]:
    """Split an open or closed jaxpr into the open jaxpr and the values of its constants."""
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def types_of(variables: Iterable[Any]) -> list[ShapedArray]:
    """The shape and dtype of each of a jaxpr's variables or literals."""
    return [variable.aval for variable in variables]


def body_of_call(equation: JaxprEqn) -> Body | None:
    """The jaxpr that an equation such as `jit` calls, or None for a primitive not in `CALLS`."""
    key = CALLS.get(equation.primitive.name)
    return equation.params[key] if key else None


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are shared by all steps, and how many are carried."""
    body, _ = opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried


def walk(
    body: Body,
    arguments: Sequence[T],
    constant: Callable[[Any, Var | Literal], T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
    inline: Callable[[JaxprEqn], Body | None] = lambda equation: None,
    skip_unused: bool = False,
) -> list[T]:
    """Interpret a jaxpr in order, with any kind of value `T`, and return the values of its results.

    Args:
        body, arguments: The jaxpr, and a value for each of its inputs.
        constant: Makes the value of a constant or literal, from its array and its variable.
        apply: Makes the values of an equation's results from those of its operands.
        inline: Gives a body to walk in an equation's place, or None to `apply` the equation.
        skip_unused: Whether to leave out the equations that no result of their body depends on.
    """
    jaxpr, constants = opened(body)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {v: constant(x, v) for v, x in zip(jaxpr.constvars, constants, strict=True)}

    def read(atoms: Sequence[Var | Literal]) -> list[T]:
        return [constant(x.val, x) if isinstance(x, Literal) else values[x] for x in atoms]

    equations = jaxpr.eqns
    if skip_unused:
        wanted = _variables(jaxpr.outvars)
        equations = needed(equations, wanted, lambda x: _variables(x.invars), lambda x: x.outvars)
    for equation in equations:
        operands, inner = read(equation.invars), inline(equation)
        if inner is None:
            results = apply(equation, operands)
        else:
            results = walk(inner, operands, constant, apply, inline, skip_unused)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def needed(
    steps: Sequence[T],
    results: Iterable[Hashable],
    inputs_of: Callable[[T], Iterable[Hashable]],
    outputs_of: Callable[[T], Iterable[Hashable]],
    must_run: Callable[[T], object] = lambda step: False,
) -> list[T]:
    """The steps that `must_run`, and those that they or the `results` depend on, in order."""
    live, kept = set(results), []
    for step in reversed(steps):
        if must_run(step) or live.intersection(outputs_of(step)):
            kept.append(step)
            live.update(inputs_of(step))
    return kept[::-1]
