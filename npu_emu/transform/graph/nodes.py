"""A program as a flat graph: calls are inlined, and each node knows where it stands."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from npu_emu.dispatch.call import operator_p
from npu_emu.dispatch.primitive import tangent_p
from npu_emu.state.context import Context
from npu_emu.state.store import StackNote
from npu_emu.transform.graph import jaxprs

SAMPLER = "jax.random"  # The name of a node that is a whole sampling function.
EMULATED = "npu_emulated"  # That of an emulated function, which has settings of its own.
OPERATORS = (operator_p.name, tangent_p.name)

# Steps through which a constant is still known, so that patterns can see it.
_SAME_CONSTANT = ("convert_element_type", "broadcast_in_dim", "reshape", "copy", "pvary", "stage")
_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "gt")},
    **dict.fromkeys(_SAME_CONSTANT, lambda x: x),
    "div": operator.truediv,
    "sqrt": np.sqrt,
}


class Place(NamedTuple):
    """What surrounds a node.

    Attributes:
        context: That of the operators that it becomes.
        scopes: The user's names, from the outside in.
        differentiated: Whether JAX has differentiated the code that it came from.
        internal: Whether it is our own work, such as a transpose inside `ne.linear`.
        node: The name of the operator that it is part of, once it has one.
    """

    context: Context
    scopes: tuple[str, ...] = ()
    differentiated: bool = False
    internal: bool = False
    node: str | None = None

    def within(self, stack: jaxprs.NameStack) -> "Place":
        """The place that a name stack leads to from here."""
        context, scopes, differentiated, internal, node = self
        backward = context.backward
        for name, is_transform in jaxprs.scopes_and_transforms(stack):
            if isinstance(name, StackNote):
                context, node = name.context or context, name.node or node
                internal |= name.internal
            elif is_transform:
                backward |= name == "transpose"
                differentiated |= name == "jvp"
            elif name == jaxprs.RECOMPUTED:
                backward = False
            else:
                scopes += (name,)
        return Place(context._replace(backward=backward), scopes, differentiated, internal, node)


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program.

    Attributes:
        node: What computes it. Inputs and constants have none.
        given: A constant's value.
        scalar: The number in every element, if the host can work it out. It is for matching.
        is_literal: Whether the program gives that number, and does not compute it.
        users: The nodes that read it, and None if the body returns it.
    """

    aval: Any
    node: "Node | None" = None
    given: Any = None
    scalar: Any = None
    is_literal: bool = False
    users: list["Node | None"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def is_float(self) -> bool:
        """Whether it holds real or complex floating-point numbers."""
        return self.dtype is not None and bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def varies(self) -> frozenset[Any]:
        """Inside `shard_map`, the axes along which it differs between shards."""
        return frozenset(self.aval.manual_axis_type.varying)

    def made_by(self, *names: str) -> "Node | None":
        """Its node, if that has one of the names."""
        return self.node if self.node and self.node.name in names else None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One equation. `stack` is relative to the graph's body, and `index` is its turn."""

    name: str
    equation: jaxprs.Equation
    inputs: list[Value]
    outputs: list[Value]
    place: Place
    stack: jaxprs.NameStack
    traceback: Any
    index: int

    def replaced(self) -> AbstractContextManager[None]:
        """A block whose equations take this one's place."""
        return jaxprs.standing_for(self.equation, self.stack, self.traceback)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a backward pass. An operator knows that of itself."""
        call = self.equation.params["call"] if self.name == operator_p.name else None
        return (call or self.place).context.backward

    @property
    def must_run(self) -> bool:
        """Whether it matters even if its results do not. An unused operator has no say."""
        return bool(self.equation.effects) and self.name not in OPERATORS


class Graph:
    """The nodes of one body, in order. Loops and branches keep their own bodies.

    So do checkpoints, unless `opens` has their `jaxprs.recomputes`.
    """

    def __init__(self, body: jaxprs.Body, place: Place, opens: Collection[bool] = ()) -> None:
        self._opens = opens
        self.nodes: list[Node] = []
        self.inputs = list(map(Value, jaxprs.input_types(body)))
        self.outputs = self._inline(body, self.inputs, place, jaxprs.EMPTY_STACK, None)
        for value in self.outputs:
            value.users.append(None)

    def _inline(
        self,
        body: jaxprs.Body,
        inputs: Sequence[Value],
        outer: Place,
        stack: jaxprs.NameStack,
        caller: Any,
    ) -> list[Value]:
        jaxpr, constants = jaxprs.opened(body)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, given=constant)

        def read(atom: Any) -> Value:
            return _literal(atom) if isinstance(atom, Literal) else values[atom]

        caller = caller if jaxprs.is_library(body) else None
        for equation in jaxpr.eqns:
            own, traceback = jaxprs.origin_of(equation)
            where = (outer.within(own), stack + own, caller or traceback)
            operands, name = list(map(read, equation.invars)), _name(equation)
            if name is None or jaxprs.recomputes(equation) in self._opens:
                results = self._inline(jaxprs.called_body(equation), operands, *where)
            else:
                results = self._add(Node(name, equation, operands, [], *where, len(self.nodes)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, node: Node) -> list[Value]:
        node.outputs = [Value(variable.aval, node) for variable in node.equation.outvars]
        for value in node.inputs:
            value.users.append(node)
        scalars = [value.scalar for value in node.inputs]
        is_known = node.name in _FOLDED and all(scalar is not None for scalar in scalars)
        # NumPy's integer arithmetic and conversions are not JAX's.
        if is_known and (node.output.is_float or node.name in ("gt", "pvary", "stage")):
            with np.errstate(all="ignore"):
                node.output.scalar = np.asarray(_FOLDED[node.name](*scalars)).astype(
                    node.output.dtype
                )
            node.output.is_literal = node.name in _SAME_CONSTANT and node.inputs[0].is_literal
        self.nodes.append(node)
        return node.outputs

    def needed(
        self,
        inputs_of: Callable[[Node], Iterable[Value]] = lambda node: node.inputs,
        must_run: Callable[[Node], bool] = lambda node: node.must_run,
    ) -> list[Node]:
        """The nodes that the outputs depend on, in order. Each is asked before its inputs."""
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if must_run(node) or live.intersection(node.outputs):
                nodes.append(node)
                live.update(inputs_of(node))
        return nodes[::-1]


class Environment(dict[Value, Any]):
    """The arrays of a graph's values, while it is being evaluated."""

    def __missing__(self, value: Value) -> Any:
        assert value.given is not None, value
        is_ready = isinstance(value.given, jax.Array) or value.dtype == jax.dtypes.float0
        return value.given if is_ready else jnp.asarray(value.given, value.dtype)

    def of(self, values: Iterable[Value]) -> list[Any]:
        """Several values' arrays."""
        return [self[value] for value in values]

    def run(self, nodes: Iterable[Node], apply: Callable[[Node], Sequence[Any]]) -> None:
        """Give each node's outputs the arrays that `apply` makes in its place."""
        for node in nodes:
            with node.replaced():
                self.update(zip(node.outputs, apply(node), strict=True))


def nodes_between(inputs: Sequence[Value], root: Node) -> list[Node] | None:
    """The nodes that lead from `inputs` to `root`, in order, or None if it needs more."""
    nodes, pending = {root}, list(root.inputs)
    while pending:
        if (value := pending.pop()) not in inputs and value.given is None:
            if value.node is None:
                return None
            pending += value.node.inputs if value.node not in nodes else ()
            nodes.add(value.node)
    return sorted(nodes, key=lambda node: node.index)


def _literal(atom: Any) -> Value:
    is_number = not atom.aval.shape and any(
        jnp.issubdtype(atom.aval.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)
    )
    with np.errstate(over="ignore"):
        scalar = np.asarray(atom.val).astype(atom.aval.dtype) if is_number else None
    return Value(atom.aval, given=atom.val, scalar=scalar, is_literal=is_number)


def _name(equation: jaxprs.Equation) -> str | None:
    """A node's name: its primitive's. A call that should be inlined has none."""
    name, body = equation.primitive.name, jaxprs.called_body(equation)
    if body is None or name in jaxprs.CUSTOM_CALLS | jaxprs.CONTROL_FLOW:
        return str(name)
    return SAMPLER if (jaxprs.function_of(body)[1] or "").startswith("random") else None
