"""A traced program as a function of NumPy arrays: each equation is given the rule that runs it."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from npu_emu.core.cube.mmad import MMAD
from npu_emu.core.machine.instruction import Instruction
from npu_emu.core.machine.step import STEP, Step
from npu_emu.core.numpy_executor import arithmetic, movement, steps
from npu_emu.core.numpy_executor.flattening import FlatProgram, flatten
from npu_emu.core.numpy_executor.pieces import piecewise
from npu_emu.core.numpy_executor.shortcuts import SHORTCUTS
from npu_emu.core.numpy_executor.tasks import Routine, Task, join_chains
from npu_emu.core.numpy_executor.values import (
    CARRIERS,
    Host,
    alike,
    compact,
    computable,
    spread,
    typed,
    whole,
)
from npu_emu.core.tracing.compiling import compiled, on_cpu
from npu_emu.core.tracing.configuration import kernel_config, scan_layout
from npu_emu.core.vector import reductions

Run = Callable[..., Sequence[Host]]

_LOOPS = (MMAD, reductions.RUNNING_SUM, reductions.SCATTER_ADD)
# Beyond either of these, Python takes longer over such a loop than XLA's compiler does.
_MOST_TURNS, _MOST_ELEMENTS = 256, 1 << 16


def keeps_subnormals() -> bool:
    """Whether this thread's arithmetic is IEEE's. `torch.set_flush_denormal` ends that."""
    return sys.float_info.min / 2 != 0


@dataclasses.dataclass(frozen=True)
class Plan:
    """A program that is ready to run. Its results may be views, even of its arguments.

    Attributes:
        run: The program, on values as the host holds them.
        dtypes: Those of its arguments.
        results: The abstract value of each result.
        takes_any_shape: Whether no rule in it reads an array's traced shape.
    """

    run: Run
    dtypes: Sequence[Any]
    results: Sequence[Any]
    takes_any_shape: bool

    @classmethod
    def of(cls, program: Any) -> "Plan":
        """The plan of a closed jaxpr."""
        flat = flatten(program)
        tasks = _tasks(flat)
        pairs = zip(tasks, flat.equations, strict=True)
        is_general = all(task.shape is not None or _ignores_shapes(x.traced) for task, x in pairs)
        dtypes = [x.dtype for x in program.in_avals]
        return cls(_joined(tasks, flat), dtypes, program.out_avals, is_general)

    def for_shape(self, shape: tuple[int, ...]) -> "Plan":
        """An element-wise plan that `takes_any_shape`, for operands that broadcast to `shape`."""
        results = [x.update(shape=shape) for x in self.results]
        return Plan(lambda *operands: piecewise(self.run, operands), self.dtypes, results, True)

    def __call__(self, *arguments: Any) -> list[np.ndarray[Any, Any]]:
        with np.errstate(all="ignore"):
            values = self.run(*map(_aligned, arguments, self.dtypes))
            return list(map(whole, values, self.results))


def _aligned(x: Any, dtype: Any) -> Host:
    """The native loops count strides in elements, which a field of a packed record would defeat."""
    x = np.asarray(x, dtype)
    return x if x.flags.aligned else x.copy()


def _tasks(flat: FlatProgram) -> list[Task]:
    tasks = []
    for traced, inputs, outputs in flat.equations:
        run, is_elementwise = _rule(traced)
        shape = traced.outvars[0].aval.shape if is_elementwise else None
        tasks.append(Task(run, inputs, outputs, shape))
    return tasks


def _joined(tasks: Sequence[Task], flat: FlatProgram) -> Routine:
    _, inputs, outputs, constants = flat
    return Routine(join_chains(tasks, outputs), inputs, outputs, constants)


def _routine(program: Any) -> Routine:
    flat = flatten(program)
    return _joined(_tasks(flat), flat)


def _asks_for_any(equation: Any) -> bool:
    """Whether it tests a whole mask, as the overflow flag does."""
    if equation.primitive.name != "reduce_or":
        return False
    mask, answer = equation.invars[0].aval, equation.outvars[0].aval
    return mask.dtype == bool and mask.size > 0 and not answer.ndim


def _ignores_shapes(equation: Any) -> bool:
    has_arrays = any(x.aval.ndim for x in (*equation.invars, *equation.outvars))
    return _asks_for_any(equation) or not has_arrays


def _rule(equation: Any) -> tuple[Run, bool]:
    """How to run an equation, and whether that takes each element by itself."""
    primitive, params = equation.primitive, equation.params
    name, avals = primitive.name, [atom.aval for atom in equation.invars]
    shapes, dtypes = [x.shape for x in avals], [x.dtype for x in avals]
    if isinstance(primitive, Instruction):
        return _instruction(primitive, params, avals), primitive.elementwise
    if name in _CONTROL:
        return _CONTROL[name](equation), False
    if _asks_for_any(equation):
        return lambda mask: [compact(mask).any()], False
    if name == "bitcast_convert_type" and equation.outvars[0].aval.shape != shapes[0]:
        return _checked(movement.reinterpret, lambda xs: map(whole, xs, avals), equation), False
    if exact := arithmetic.EXACT.get(name):
        if dtypes[-1] in CARRIERS:
            return lambda *xs: [exact(*map(computable, xs))], True
        return lambda *xs: [exact(*xs)], True
    if function := arithmetic.FUNCTIONS.get(name):
        return lambda *xs: [function(*map(typed, xs, dtypes))], True
    if other := arithmetic.ELEMENTWISE.get(name):
        return lambda *xs: [other(*map(typed, xs, dtypes), **params)], True
    if move := movement.MOVES.get(name):
        return _checked(move, lambda xs: map(spread, xs, shapes), equation), False
    if reduction := arithmetic.REDUCTIONS.get(name):
        return _checked(reduction, lambda xs: map(whole, xs, avals), equation), False
    return _by_xla(primitive, params, avals), False


def _checked(function: Callable[..., Any], prepare: Callable[..., Any], equation: Any) -> Run:
    """A rule that may leave a case to XLA."""
    primitive, params = equation.primitive, equation.params
    by_xla = _by_xla(primitive, params, [atom.aval for atom in equation.invars])

    def run(*operands: Host) -> Sequence[Host]:
        results = function(*prepare(operands), **params)
        if results is NotImplemented:
            return by_xla(*operands)
        return results if primitive.multiple_results else [results]

    return run


def _by_xla(primitive: Primitive, params: Any, avals: Sequence[Any]) -> Run:
    """For what the host has no rule for: compile that one equation."""

    def apply(*operands: Any) -> Any:
        return jax.tree.leaves(primitive.bind(*operands, **primitive.get_bind_params(params)))

    return lambda *operands: on_cpu(compiled(apply), list(map(whole, operands, avals)))


def _instruction(instruction: Instruction, params: Any, avals: Sequence[Any]) -> Run:
    shapes, dtypes = tuple(x.shape for x in avals), tuple(x.dtype for x in avals)
    if instruction is STEP:
        return _step(params["step"], dtypes)
    shortcut = SHORTCUTS.get(instruction, lambda *_, **__: NotImplemented)
    if instruction.elementwise:

        def by_element(*operands: Host) -> Sequence[Host]:
            results = shortcut(*operands, **params)
            is_left = results is NotImplemented
            return _by_element(instruction, params, dtypes, operands) if is_left else results

        return by_element

    @functools.cache
    def definition() -> Run:
        if instruction in _LOOPS and any(map(_is_long, avals)):
            return _by_xla(instruction, params, avals)
        return _routine(_traced(instruction, params, shapes, dtypes))

    def run(*operands: Host) -> Sequence[Host]:
        results = shortcut(*map(spread, operands, shapes), **params)
        return definition()(*operands) if results is NotImplemented else results

    return run


def _is_long(x: Any) -> bool:
    return x.size > _MOST_ELEMENTS or max(x.shape, default=0) > _MOST_TURNS


@functools.lru_cache(1024)
def _step(step: Step, dtypes: tuple[Any, ...]) -> Run:
    def defined(wanted: Step, operands: Sequence[Host]) -> Sequence[Host]:
        # What the host has computed already is rounded from float64.
        given = dtypes if wanted == step else [np.dtype(np.float64)] * len(operands)
        return _by_element(STEP, {"step": wanted}, given[: len(operands)], operands)

    return steps.take(step, defined)


def _traced(instruction: Instruction, params: Any, shapes: Any, dtypes: Any) -> Any:
    with kernel_config():
        types = map(jax.ShapeDtypeStruct, shapes, dtypes)
        return jax.make_jaxpr(lambda *xs: instruction.definition(*xs, **params))(*types)


def _by_element(
    instruction: Instruction, params: Any, dtypes: Any, operands: Any
) -> Sequence[Host]:
    """An element-wise definition is traced for scalars, and then takes arrays of any shape."""
    key = (instruction, tuple(params.items()), tuple(dtypes))
    routine, is_elementwise = _definition(*key, ((),) * len(operands))
    if not is_elementwise:
        routine, _ = _definition(*key, tuple(x.shape for x in operands))
    return routine(*operands)


@functools.lru_cache(1024)
def _definition(
    instruction: Instruction, params: Any, dtypes: Any, shapes: Any
) -> tuple[Run, bool]:
    flat = flatten(_traced(instruction, dict(params), shapes, dtypes))
    tasks = _tasks(flat)
    return _joined(tasks, flat), all(task.shape is not None for task in tasks)


def _cond(equation: Any) -> Run:
    branches = equation.params["branches"]
    routine = functools.cache(lambda index: _routine(branches[index]))
    return lambda index, *operands: routine(int(index))(*operands)


def _scan(equation: Any) -> Run:
    params, (shared, carried) = equation.params, scan_layout(equation)
    body, order = _routine(params["jaxpr"]), range(params["length"])
    shapes = [atom.aval.shape for atom in equation.invars[shared + carried :]]
    stacked = [variable.aval for variable in equation.outvars[carried:]]

    def run(*operands: Host) -> Sequence[Host]:
        carry = operands[shared : shared + carried]
        xs, rows = list(map(spread, operands[shared + carried :], shapes)), {}
        for index in reversed(order) if params["reverse"] else order:
            results = body(*operands[:shared], *carry, *(x[index] for x in xs))
            carry, rows[index] = tuple(results[:carried]), results[carried:]
        ys = (_stack([rows[i][j] for i in order], aval) for j, aval in enumerate(stacked))
        return [*carry, *ys]

    return run


def _stack(rows: Sequence[Host], aval: Any) -> Host:
    if len(rows) < 2:
        return rows[0] if rows else np.zeros((), aval.dtype)
    return np.stack([spread(x, aval.shape[1:]) for x in alike(*rows)])


def _callback(equation: Any) -> Run:
    callback, avals = equation.params["callback"], [atom.aval for atom in equation.invars]

    def run(*operands: Host) -> Sequence[Host]:
        # A listener may keep what it is given, and an operand may be a tensor's own memory.
        results = callback(*(np.array(x) for x in map(whole, operands, avals)))
        return list(map(np.asarray, results or ()))

    return run


_CONTROL = {"cond": _cond, "scan": _scan, "debug_callback": _callback, "pure_callback": _callback}
