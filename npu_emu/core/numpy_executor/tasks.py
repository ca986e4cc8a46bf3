"""Running a list of NumPy calls, whose operands and results are known by number."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_emu.core.numpy_executor.pieces import is_large, piecewise


class Task(NamedTuple):
    """One call, on arrays known by integer id. `shape` is the result shape, if element-wise."""

    run: Callable[..., Sequence[np.ndarray]]
    inputs: Sequence[int]
    outputs: Sequence[int]
    shape: tuple[int, ...] | None = None


class Routine:
    """A callable that runs NumPy operations (`tasks`) in order, freeing values after last use."""

    def __init__(
        self,
        tasks: Sequence[Task],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, np.ndarray],
    ) -> None:
        self._inputs, self._outputs, self._steps = inputs, outputs, []
        needed = set(outputs)
        for task in reversed(tasks):
            finished = {*task.inputs, *task.outputs} - needed
            self._steps.append((task.run, task.inputs, task.outputs, tuple(finished)))
            needed.update(task.inputs)
        self._steps.reverse()
        self._constants = {slot: x for slot, x in constants.items() if slot in needed}

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        values = self._constants.copy()
        values.update(zip(self._inputs, arguments, strict=True))
        for run, inputs, outputs, finished in self._steps:
            values.update(zip(outputs, run(*[values[slot] for slot in inputs]), strict=True))
            for slot in finished:
                del values[slot]
        return [values[slot] for slot in self._outputs]


def join_chains(tasks: Sequence[Task], outputs: Sequence[int]) -> list[Task]:
    """Fuse each chain of element-wise NumPy calls on large arrays into one that works in slices.

    The chain's intermediate arrays then never exist in full.
    """
    readers = collections.Counter(itertools.chain(outputs, *(task.inputs for task in tasks)))
    done: list[Task] = []
    chain: list[Task] = []
    for task in tasks:
        is_link = task.shape is not None and is_large(task.shape)
        follows = any(slot in earlier.outputs for earlier in chain for slot in task.inputs)
        if chain and task.shape != chain[0].shape and (follows or is_link):
            done.append(_joined(chain, readers))
            chain = []
        (chain if is_link else done).append(task)
    return [*done, _joined(chain, readers)] if chain else done


def _joined(chain: Sequence[Task], readers: Mapping[int, int]) -> Task:
    read = collections.Counter(slot for task in chain for slot in task.inputs)
    made = [slot for task in chain for slot in task.outputs]
    inputs = [slot for slot in read if slot not in made]
    outputs = [slot for slot in made if readers[slot] > read[slot]]
    routine = Routine(chain, inputs, outputs, {})
    return Task(lambda *operands: piecewise(routine, operands), inputs, outputs)
