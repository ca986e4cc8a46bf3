"""For overflow reports: how much a program's outputs depend on each element of each result.

An overflowed element is harmless if `where` discards it, or if it is a mask value that a softmax
turns into 0. So this pass works backwards from each select and softmax, as a gradient would, but
propagates a weight that says how badly an element may be corrupted without harm.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.formulas.evaluation import DATA_MOVEMENT
from npu_emu.core.tracing.walker import Body, scan_layout
from npu_emu.dispatch.call import Operator, operator_p, scattered, selected
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.damage import (
    Damage,
    has_no_weight,
    is_ignored_by_attention,
    is_ignored_by_loss,
    tolerated_by_comparison,
)
from npu_emu.ops.cube.attention import INCREMENTAL, PROMPT, TRAINING
from npu_emu.ops.vector.activations import LOG_SOFTMAX, SOFTMAX
from npu_emu.ops.vector.arithmetic import EXP, SUB
from npu_emu.ops.vector.elementary import COMPARISONS
from npu_emu.ops.vector.indexing import SELECT
from npu_emu.ops.vector.losses import CROSS_ENTROPY, NLL
from npu_emu.ops.vector.reductions import REDUCE_MAX
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Environment, Graph, Node, Place, Value
from npu_emu.transform.rules import table

# A weight for each use of an element, indexed by the worst kind of overflow (`Damage`) that the use
# tolerates. Light weights never add up to a heavier one, so their sum shows the least tolerant use.
_WEIGHTS = (2.0**80, 2.0**40, 1.0, 0.0)
_USED, _MASKED = _WEIGHTS[Damage.NONE], _WEIGHTS[Damage.MASK]
_ADDITIVE_MASK = 4  # The mask's position among attention's operands.

Weight = Array | float
_LoopState = tuple[list[Array], list[Array]]  # Scan's carry; how much its constants matter.


class _Reach(enum.IntEnum):
    """Whether a value feeds a select or a softmax, directly or via element-wise operators."""

    NOTHING = 0
    SELECT = 1
    SOFTMAX = 2


class _Use(NamedTuple):
    """A graph node's read of an array. `weight()` is how much each element matters to the node."""

    reach: _Reach
    weight: Callable[[], Weight]


_PLAIN_USE = _Use(_Reach.NOTHING, lambda: _USED)


def with_uses_reported(place: Place, body: Body, arguments: Sequence[Array]) -> list[Array]:
    """Run the jaxpr `body`, and report which intermediate elements could overflow harmlessly."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return _Uses(place, body, is_whole_program=True).run(arguments)


class _Uses:
    """Weights for the elements of each value in a jaxpr: how much each affects its consumers."""

    def __init__(self, place: Place, body: Body, is_whole_program: bool = False) -> None:
        self.graph, self._is_whole_program = Graph(body, place), is_whole_program
        self._values = Environment()
        self._weights: dict[Value, Weight] = {}
        self._loops = {
            node: _Uses(node.place, node.params["jaxpr"])
            for node in self.graph.nodes
            if node.name == "scan"
        }
        self._weights_in_loops: dict[tuple[Node, int], Array] = {}
        self._uses: dict[Value, list[_Use]] = {}
        for node in reversed(self.graph.nodes):
            self._uses |= {value: self._uses_of(value) for value in node.outputs}
        self._uses |= {value: self._uses_of(value) for value in self.graph.inputs}

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        self._values.clear()
        self._weights.clear()
        self._values.update(zip(self.graph.inputs, arguments, strict=True))
        self._values.run(self.graph.nodes, self._apply)
        for node in reversed(self.graph.nodes):
            if _operator(node) and len(node.outputs) == 1 and self._reach(node.output):
                with node.replaced():
                    is_lighter = self._full_weight(node.output)[..., None] < jnp.float32(_WEIGHTS)
                    tolerated = is_lighter.sum(-1, jnp.int8)
                    callbacks.report_uses(node.params["call"], self._values[node.output], tolerated)
        return self._values.of(self.graph.outputs)

    def _apply(self, node: Node) -> Sequence[Array]:
        operands = self._values.of(node.inputs)
        if node in self._loops:
            return self._scan(node, operands)
        return jaxprs.rebind_bodies(
            node.equation, operands, lambda body, xs: _Uses(node.place, body).run(xs)
        )

    def _scan(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        """Run a scan, and find how much each element of its constants (say, a mask) matters."""
        loop, (shared, carried) = self._loops[node], scan_layout(node.equation)
        followed = [i for i, x in enumerate(loop.graph.inputs[:shared]) if loop._reach(x)]
        if not followed:
            return jaxprs.rebind_bodies(node.equation, operands, lambda _, xs: loop.run(xs))

        def step(state: _LoopState, items: list[Array]) -> tuple[_LoopState, list[Array]]:
            results = loop.run([*operands[:shared], *state[0], *items])
            weights = (loop._full_weight(loop.graph.inputs[i]) for i in followed)
            return (results[:carried], list(map(jnp.maximum, state[1], weights))), results[carried:]

        zeros = [jnp.zeros_like(operands[i], jnp.float32) for i in followed]
        start, items = list(operands[shared : shared + carried]), list(operands[shared + carried :])
        (state, weights), stacked = lax.scan(
            step, (start, zeros), items, node.params["length"], node.params["reverse"]
        )
        self._weights_in_loops |= {(node, i): x for i, x in zip(followed, weights, strict=True)}
        return [*state, *stacked]

    def _reach(self, value: Value) -> _Reach:
        return max((use.reach for use in self._uses[value]), default=_Reach.NOTHING)

    def _weight(self, value: Value) -> Weight:
        if value not in self._weights:
            uses = [_PLAIN_USE] if _PLAIN_USE in self._uses[value] else self._uses[value]
            self._weights[value] = sum((use.weight() for use in uses), 0.0)
        return self._weights[value]

    def _full_weight(self, value: Value) -> Array:
        return jnp.broadcast_to(jnp.float32(self._weight(value)), value.shape)

    def _uses_of(self, value: Value) -> list[_Use]:
        if not value.is_float:
            return [_PLAIN_USE]
        nodes = [node for node in dict.fromkeys(value.users) if node]
        uses = [
            (node, self._use(node, position))
            for node in nodes
            for position, x in enumerate(node.inputs)
            if x is value
        ]
        is_taken = _operator(value.node) is LOG_SOFTMAX or any(
            use.reach is _Reach.SOFTMAX for _, use in uses
        )
        # A score that a softmax has masked out has gradient 0. So it does no harm if the backward
        # pass reads that score, or the program returns it.
        kept = _Use(_Reach.NOTHING, lambda: _MASKED) if is_taken else _PLAIN_USE
        is_forward = not (value.node and value.node.is_backward)
        found = [kept if is_taken and is_forward and n.is_backward else use for n, use in uses]
        if None in value.users:
            is_residual = value.node is not None and value.node.place.differentiated
            found.append(kept if self._is_whole_program or is_residual else _PLAIN_USE)
        return found

    def _use(self, node: Node, position: int) -> _Use:
        value, operator = node.inputs[position], _operator(node)
        options = node.params["call"].options if operator else {}

        def x() -> Array:
            return self._values[value].astype(jnp.float32)

        def hidden(is_hidden: Array, otherwise: Weight = _USED) -> Array:
            return jnp.where(is_hidden, jnp.minimum(_MASKED, otherwise), jnp.float32(otherwise))

        if operator in (SOFTMAX, LOG_SOFTMAX):
            return _Use(_Reach.SOFTMAX, lambda: self._before_softmax(node, x(), options["axis"]))
        if operator is EXP and _operator(value.node) is SUB:  # A softmax written out.
            return _Use(
                _Reach.SOFTMAX, lambda: hidden(has_no_weight(x()), self._weight(node.output))
            )
        if operator is REDUCE_MAX:
            return _Use(_Reach.NOTHING, lambda: hidden(has_no_weight(x(), options["axes"])))
        if operator in (TRAINING, PROMPT, INCREMENTAL) and position == _ADDITIVE_MASK:
            return _Use(
                _Reach.SOFTMAX,
                lambda: hidden(is_ignored_by_attention(x(), self._values[node.inputs[3]])),
            )
        if operator in (CROSS_ENTROPY, NLL) and position == 0 and not options.get("smoothing"):
            return _Use(
                _Reach.SOFTMAX if operator is CROSS_ENTROPY else _Reach.NOTHING,
                lambda: hidden(is_ignored_by_loss(x(), self._values[node.inputs[2]])),
            )
        if operator in COMPARISONS.values() or node.name == "is_finite":
            return _Use(_Reach.NOTHING, lambda: jnp.float32(_WEIGHTS)[tolerated_by_comparison(x())])
        if operator is SELECT:
            reach = max(_Reach.SELECT, self._reach(node.output))
            return _Use(reach, lambda: _summed_to(value, self._chosen(node, position)))
        if operator and operator.pointwise:
            return _Use(
                self._reach(node.output), lambda: _summed_to(value, self._weight(node.output))
            )
        if node in self._loops and position < scan_layout(node.equation)[0]:
            loop = self._loops[node]
            if reach := loop._reach(loop.graph.inputs[position]):
                return _Use(reach, lambda: self._weights_in_loops[node, position])
        if node.name in _TRANSPOSABLE and table.only_moves_data(node):
            own = _Reach.SELECT if node.name == "select_n" else _Reach.NOTHING
            reach = max(own, *map(self._reach, node.outputs))
            return _Use(reach, functools.partial(self._before_movement, node, position))
        return _PLAIN_USE

    def _before_softmax(self, node: Node, scores: Array, axis: int) -> Array:
        after = self._full_weight(node.output)
        # An overflowed score with non-zero softmax weight spoils its row, so counts as used.
        row = after.max(axis, keepdims=True, initial=0.0)
        row = jnp.where(row >= _MASKED, _USED, row)
        own = after if _operator(node) is LOG_SOFTMAX else 0.0
        return jnp.where(has_no_weight(scores, axis), jnp.minimum(row, _MASKED) + own, row)

    def _chosen(self, select: Node, position: int) -> Array:
        is_chosen = self._values[select.inputs[2]] == (position == 0)
        return jnp.where(is_chosen, self._full_weight(select.output), 0.0)

    def _before_movement(self, node: Node, position: int) -> Weight:
        if node.name in _KEEP_ORDER:
            return self._weight(node.output)
        operands, is_float = self._values.of(node.inputs), [x.is_float for x in node.inputs]

        def move(*arrays: Array) -> list[Array]:
            return jaxprs.rebind(node.equation, scattered(arrays, is_float, operands))

        zeros = [jnp.zeros_like(x, jnp.float32) for x in selected(operands, is_float)]
        before = jax.vjp(move, *zeros)[1](list(map(self._full_weight, node.outputs)))
        return scattered(before, is_float)[position]


_KEEP_ORDER = ("copy", "stop_gradient", "name")
_TRANSPOSABLE = DATA_MOVEMENT | {"name", "scatter"}


def _operator(node: Node | None) -> Operator | None:
    return node.params["call"].operator if node and node.name == operator_p.name else None


def _summed_to(operand: Value, weight: Weight) -> Weight:
    if isinstance(weight, float) or weight.shape == operand.shape:
        return weight
    shape = jnp.broadcast_shapes(weight.shape, operand.shape)
    spread = functools.partial(jnp.broadcast_to, shape=shape)
    return jax.vjp(spread, jnp.zeros(operand.shape, jnp.float32))[1](spread(weight))[0]
