"""Running a program on concrete arrays, one operator at a time.

Within one executable, XLA copies a function for each of its call sites, and optimises every copy.
So here each distinct operator is compiled by itself, and so is each distinct sequence of equations
between two operators. Weights are operands, so all programs share these kernels.
"""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from npu_emu.core.tracing.compiling import MOST_COMPILED, kernel_config
from npu_emu.core.tracing.walker import Body
from npu_emu.dispatch import executors
from npu_emu.dispatch.call import Call, operator_p, retyped
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.primitive import anonymous, computed
from npu_emu.state.context import Context
from npu_emu.state.store import call_without_store
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED, Environment, Graph, Node, Place, Value

Function = Callable[..., Any]

# Graph nodes that run directly from Python: compiling each would only add an XLA executable.
_IN_PYTHON = (EMULATED, "debug_callback")
# These primitives may run in NumPy. Others, such as random samplers, could differ there from XLA.
_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate")

# Traced operators, shared by all programs. Held weakly, as compile caches keep recent ones alive.
_kernels: weakref.WeakValueDictionary[Hashable, Function] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


class _Launch(NamedTuple):
    run: Function
    inputs: Sequence[Value]
    outputs: Sequence[Value]


class Kernels:
    """Makes functions of concrete arrays from a graph's nodes, to be run under `context`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.made: set[Function] = set()

    def of(self, node: Node) -> Function:
        """A function from all the operands of `node` to all its results."""
        if _runs_alone(node):
            return self.alone(node).run
        return self.in_place_of(node, lambda *xs: jaxprs.rebind(node.equation, xs), None)

    def in_place_of(self, node: Node, run: Function, variant: Hashable) -> Function:
        """`run`, traced once for all nodes like `node`. Each `variant` stands for one such use."""

        def traced(*operands: Array) -> Any:
            key, types = (jaxprs.identity(node.equation), variant), map(jax.typeof, operands)
            return self.kernel(key, run, list(types), _suits_numpy(node))(*operands)

        return traced

    def alone(self, node: Node) -> _Launch:
        """The launch of one of the chip's operators, or of a node that runs from Python."""
        if node.name in _IN_PYTHON:
            return _Launch(functools.partial(_apply, node), node.inputs, node.outputs)
        call = node.params["call"]
        nameless = anonymous(call)
        suits_numpy = call.context.settings.accumulate is self._context.settings.accumulate
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs]
        with kernel_config():
            kernel = self.kernel(
                nameless, functools.partial(computed, nameless), types, suits_numpy
            )
        return _Launch(functools.partial(_operate, call, kernel), node.inputs, node.outputs)

    def together(self, nodes: Sequence[Node]) -> _Launch:
        """One launch for consecutive `nodes`, which gives the values that other nodes read."""
        inside, read = set(nodes), dict.fromkeys(x for node in nodes for x in node.inputs)
        inputs = [x for x in read if x.node not in inside and not _is_number(x)]
        made = [x for node in nodes for x in node.outputs]
        outputs = [x for x in made if not inside.issuperset(x.users)]

        def run(*arguments: Array) -> list[Array]:
            values = Environment(zip(inputs, arguments, strict=True))
            values.run(nodes, lambda node: jaxprs.rebind(node.equation, values.of(node.inputs)))
            return values.of(outputs)

        names: dict[Value, Hashable] = {x: i for i, x in enumerate([*inputs, *made])}
        names |= {x: (x.aval, x.scalar.tobytes()) for x in read if _is_number(x)}
        form = [(jaxprs.identity(node.equation), *map(names.get, node.inputs)) for node in nodes]
        key = (*form, tuple(map(names.get, outputs)))
        suits_numpy = all(map(_suits_numpy, nodes))
        return _Launch(
            self.kernel(key, run, [x.aval for x in inputs], suits_numpy), inputs, outputs
        )

    def kernel(self, key: Hashable, run: Function, types: Any, suits_numpy: bool) -> Function:
        """A trace of `run`, cached by `key` and `types`. Equal keys must mean equal functions."""
        # A frozenset caches its hash. The weak cache needs it at exit, when `types` cannot hash.
        key = frozenset([(key, *types)])
        if (kernel := _kernels.get(key)) is None:
            kernel = _kernels[key] = jaxprs.replaying(run, types)
        self.made.add(kernel)
        execute = functools.partial(executors.execute, kernel, only_operators=suits_numpy)
        return lambda *operands: call_without_store(execute, [operands, self._context])


class Stepwise:
    """A traced program as a function of concrete arrays, run as a series of small executables.

    Args:
        body: A jaxpr of the chip's operators, and of JAX primitives that only move data.
        place: The emulator's settings, and the named scopes, around `body`.
        declared: The abstract values that the results of `body` must have.
    """

    def __init__(self, body: Body, place: Place, declared: Sequence[Any]) -> None:
        graph = Graph(body, place, checkpoints=True, reruns=True)
        self._inputs, self._outputs = graph.inputs, list(graph.outputs)
        self._kernels = Kernels(place.context)
        self._launches = [*self._launches_of(graph), *self._ending(declared)]
        last_reads = {x: i for i, step in enumerate(self._launches) for x in step.inputs}
        self._constants = {
            x: frozen_copy(x.given, x.aval) for x in last_reads if x.given is not None
        }
        self._freed: list[list[Value]] = [[] for _ in self._launches]
        for value in last_reads.keys() - self._outputs:
            self._freed[last_reads[value]].append(value)

    @property
    def stays_compiled(self) -> bool:
        """Whether all of this program's XLA executables fit in the cache at once."""
        return len(self._kernels.made) <= MOST_COMPILED

    def __call__(self, *arguments: Array) -> list[Array]:
        values = self._constants | dict(zip(self._inputs, arguments, strict=True))
        for (run, inputs, outputs), freed in zip(self._launches, self._freed, strict=True):
            values.update(zip(outputs, run(*map(values.__getitem__, inputs)), strict=True))
            for value in freed:
                del values[value]
        return [values[value] for value in self._outputs]

    def _launches_of(self, graph: Graph) -> Iterator[_Launch]:
        nodes = graph.needed(must_run=lambda node: bool(node.equation.effects))
        for is_alone, group in itertools.groupby(_without_retyped_numbers(nodes), _runs_alone):
            run = list(group)
            yield from map(self._kernels.alone, run) if is_alone else [self._kernels.together(run)]

    def _ending(self, declared: Sequence[Any]) -> Iterator[_Launch]:
        """Yield copy operations that make each output a new array of its `declared` type."""
        seen = set()
        for position, (value, aval) in enumerate(zip(self._outputs, declared, strict=True)):
            if value.node is None or value in seen or aval.weak_type:
                self._outputs[position] = copy = Value(aval)
                run = functools.partial(_as_declared, aval)
                yield _Launch(self._kernels.kernel(aval, run, [value.aval], False), [value], [copy])
            seen.add(value)


def frozen_copy(constant: Any, aval: Any) -> Any:
    """A device copy of a closed-over constant, safe from later changes to its NumPy array.

    A function's traces for different shapes share one copy of its weights.
    """
    if isinstance(constant, Array | jax.Ref):
        return constant
    values = np.array(constant, aval.dtype, order="C")
    key = (values.shape, values.dtype, hashlib.blake2b(values.ravel().view(np.uint8).data).digest())
    if (copy := _copies.get(key)) is None:
        with jax.core.eval_context():
            copy = _copies[key] = jax.device_put(values)
    return copy


def _suits_numpy(node: Node) -> bool:
    return node.name in _RESHAPING and node.output.is_float


def _is_number(value: Value) -> bool:
    return value.node is None and value.is_literal


def _without_retyped_numbers(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.name == "convert_element_type" and node.output.is_literal:
            (number,) = node.inputs
            # Converting a literal to its own dtype changes only its weak typing, so is dropped.
            if _is_number(number) and number.dtype == node.output.dtype:
                node.output.node, node.output.given = None, number.given
                continue
        yield node


def _runs_alone(node: Node) -> bool:
    if node.name != operator_p.name:
        return node.name in _IN_PYTHON
    # Profilers and dumps need callbacks in a jointly compiled program, for true times and order.
    return not node.params["call"].context.run.watchers


def _as_declared(aval: Any, x: Array) -> list[Array]:
    return [retyped(x, aval.dtype, aval.weak_type)]


def _apply(node: Node, *operands: Array) -> list[Array]:
    jax.effects_barrier()  # A compiled loop's host callbacks may still be running.
    return jaxprs.rebind(node.equation, operands)


def _operate(call: Call, kernel: Function, *operands: Array) -> Sequence[Array]:
    """Run `kernel`, then report overflows from Python, so that like calls can share its code."""
    with jax.enable_x64(True):
        results, events, measured = kernel(*operands)
    if jax.tree.leaves((events, measured)):
        jax.effects_barrier()
        with kernel_config(), jax.disable_jit():
            events = jax.tree.map(np.asarray, events)
            callbacks.report(call, operands, results, events, None, measured)
    return results
