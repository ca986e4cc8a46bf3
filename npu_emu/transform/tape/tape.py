"""Running a compiled program node by node, with its loops unrolled and its branches taken."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.core.tracing.compiling import kernel_config
from npu_emu.core.tracing.walker import Body, scan_layout
from npu_emu.state.store import current_context
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import EMULATED, Graph, Node, Place, Value
from npu_emu.transform.graph.taps import tap_p
from npu_emu.transform.tape.arithmetic import Arithmetic, Run

# A longer loop is one step of the tape. Unrolled, it would cost far more than the program does.
MOST_TURNS = 128
_EINSUM = re.compile(r"[A-Za-z. ]*(,|->)[A-Za-z., >-]*")


@dataclasses.dataclass(eq=False)
class Cell:
    """An array of a run, with the `step` that made it. An input or a constant has no step.

    If it is a loop's stacked results, `parts` are the results of the turns.
    """

    array: Array
    step: "Step | None" = None
    parts: "Sequence[Cell]" = ()


@dataclasses.dataclass(eq=False)
class Step:
    """The `index`th call of a run. `name` is that of the chip's node that it is part of, if any."""

    index: int
    name: str | None
    run: Run
    inputs: Sequence[Cell]
    outputs: Sequence[Cell] = ()


class Site(NamedTuple):
    """Where a program computes a value: its named scopes, its pass, and the user's "file:line"."""

    scopes: tuple[str, ...]
    backward: bool
    source: str


class Turn(NamedTuple):
    """The `number`th turn of a loop, or branch of a `cond`, inside `depth` named scopes."""

    depth: int
    number: int


class Tap(NamedTuple):
    """The `cell` that holds the result of a `kind` of primitive or operator, in some `turns`."""

    site: Site
    turns: tuple[Turn, ...]
    kind: str
    cell: Cell


class _Frame(NamedTuple):
    """The loops around a jaxpr, and the named scopes around the call of its `emulate`."""

    turns: tuple[Turn, ...] = ()
    scopes: tuple[str, ...] = ()


class Tape:
    """One run of a jaxpr that has no arguments, and calls emulated functions.

    Attributes:
        steps: Every call, in order.
        taps: The values that the program's taps marked, in order.
        results: The jaxpr's results.
    """

    def __init__(self, body: Body, arithmetic: Arithmetic) -> None:
        self.steps: list[Step] = []
        self.taps: list[Tap] = []
        self._runner = functools.cache(arithmetic)
        self._graphs: dict[tuple[int, Node | None], tuple[Graph, list[Node]]] = {}
        self._place = Place(current_context())
        with kernel_config():
            self.results = self._run(body, None, _Frame(), [])

    def _run(
        self, body: Body, caller: Node | None, frame: _Frame, arguments: Sequence[Cell]
    ) -> list[Cell]:
        if (key := (id(body), caller)) not in self._graphs:
            place = caller.place if caller else self._place
            if caller and caller.name == EMULATED:
                place = caller.params["program"].place
            graph = Graph(body, place, checkpoints=True, reruns=True)
            self._graphs[key] = graph, graph.needed()
        graph, nodes = self._graphs[key]
        cells = dict(zip(graph.inputs, arguments, strict=True))

        def read(values: Sequence[Value]) -> list[Cell]:
            return [cells[x] if x in cells else Cell(_constant(x)) for x in values]

        for node in nodes:
            results = self._apply(node, frame, read(node.inputs))
            cells.update(zip(node.outputs, results, strict=True))
        return read(graph.outputs)

    def _apply(self, node: Node, frame: _Frame, operands: list[Cell]) -> Sequence[Cell]:
        params, bodies = node.params, jaxprs.bodies(node.equation)
        if node.name == tap_p.name:
            site = Site(_scopes(frame, node), params["backward"], params["source"])
            self.taps.append(Tap(site, frame.turns, params["kind"], operands[0]))
            return []
        if node.name == EMULATED:
            inside = frame._replace(scopes=_scopes(frame, node))
            return self._run(params["program"].compiled, node, inside, operands)
        if node.name == "cond":
            branch = int(operands[0].array)
            return self._run(bodies[branch], node, _turned(frame, node, branch), operands[1:])
        if node.name == "scan" and 0 < params["length"] <= MOST_TURNS:
            return self._scan(node, frame, operands)
        # A `while` whose condition is an array is under `vmap`, where each item stops by itself.
        if node.name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(node, frame, operands)
        return self._whole(node, operands)

    def _whole(self, node: Node, operands: Sequence[Cell]) -> Sequence[Cell]:
        name = node.place.node
        if node.name in jaxprs.CONTROL_FLOW:
            name = "/".join([*node.place.scopes, node.name])
        return self._step(name, self._runner(node), operands)

    def _step(self, name: str | None, run: Run, operands: Sequence[Cell]) -> Sequence[Cell]:
        self.steps.append(step := Step(len(self.steps), name, run, operands))
        step.outputs = [Cell(x, step) for x in run(*(x.array for x in operands))]
        return step.outputs

    def _scan(self, node: Node, frame: _Frame, operands: list[Cell]) -> Sequence[Cell]:
        (body,), (shared, carried) = jaxprs.bodies(node.equation), scan_layout(node.equation)
        state, order = operands[shared : shared + carried], -1 if node.params["reverse"] else 1
        rows = []
        for number in range(node.params["length"])[::order]:
            items = [self._item(x, number) for x in operands[shared + carried :]]
            arguments = [*operands[:shared], *state, *items]
            results = self._run(body, node, _turned(frame, node, number), arguments)
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *map(self._stacked, zip(*rows[::order], strict=True))]

    def _item(self, stack: Cell, number: int) -> Cell:
        if stack.parts:
            return stack.parts[number]
        return self._step(None, lambda x: [_on_host(x)[number]], [stack])[0]

    def _stacked(self, parts: Sequence[Cell]) -> Cell:
        def stack(*arrays: Array) -> list[Any]:
            return [(jnp if _is_key(arrays[0]) else np).stack(arrays)]

        (cell,) = self._step(None, stack, parts)
        cell.parts = parts
        return cell

    def _while(self, node: Node, frame: _Frame, operands: list[Cell]) -> Sequence[Cell]:
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        (condition, body), state = jaxprs.bodies(node.equation), operands[second:]
        for number in range(MOST_TURNS):
            turn = _turned(frame, node, number)
            if not self._run(condition, node, turn, [*operands[:first], *state])[0].array:
                return state
            state = self._run(body, node, turn, [*operands[first:second], *state])
        return self._whole(node, [*operands[:second], *state])


def _scopes(frame: _Frame, node: Node) -> tuple[str, ...]:
    """The user's scopes around `node`. Those that `einsum` names after its formula are JAX's."""
    return (*frame.scopes, *(name for name in node.place.scopes if not _EINSUM.fullmatch(name)))


def _turned(frame: _Frame, loop: Node, number: int) -> _Frame:
    turn = Turn(len(_scopes(frame, loop)), number)
    return frame._replace(turns=(*frame.turns, turn))


def _is_key(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _on_host(x: Array) -> Any:
    """`x` in NumPy, where indexing compiles nothing. Random keys cannot go there."""
    return x if _is_key(x) else np.asarray(x)


def _constant(value: Value) -> Any:
    given = value.given
    return given if isinstance(given, Array | jax.Ref) else np.asarray(given, value.dtype)


def replayed(wanted: Sequence[Cell], given: Callable[[Cell], Any]) -> list[Array]:
    """The arrays of the `wanted` cells, had each cell held `given(cell)` where that is not None."""
    arrays: dict[Cell, Array] = {}
    steps: set[Step] = set()
    pending = list(wanted)
    while pending:
        if (cell := pending.pop()) in arrays or cell.step is None:
            continue
        if (array := given(cell)) is not None:
            arrays[cell] = array
        elif cell.step not in steps:
            steps.add(cell.step)
            pending += cell.step.inputs
    with kernel_config():
        for step in sorted(steps, key=lambda step: step.index):
            if not arrays.keys().isdisjoint(step.inputs):
                results = step.run(*(arrays.get(cell, cell.array) for cell in step.inputs))
                for cell, array in zip(step.outputs, results, strict=True):
                    arrays.setdefault(cell, array)
    return [arrays.get(cell, cell.array) for cell in wanted]
