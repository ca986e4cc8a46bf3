"""The state that a PyTorch program can reach, lent to each run and then put back as it was."""

import collections
import contextlib
import functools
import inspect
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from npu_emu import npu
from npu_emu.torch import private
from npu_emu.torch.drift.weight_memory import WeightMemory
from npu_emu.torch.routing.references import held_as
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import (
    NAME,
    Tensor,
    adopt,
    index_of,
    lay_out,
    npu_index,
    storage_of,
    tensors_in,
)

# Objects of these packages, such as loggers and locks, hold no state of a model's.
_NOT_STATE = (sys.stdlib_module_names - {"types"}) | {"npu_emu", "precision", "jax", "_pytest"}
_Setter = Callable[[object], None]


def rebuilt(old: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, of the same class as `old`. It is `old` if the items are the same."""
    if all(map(operator.is_, old, items)):
        return old
    return type(old)(*items) if hasattr(old, "_replace") else type(old)(items)


def _replaced(x: object, copies: Mapping[int, torch.Tensor]) -> object:
    """A tensor's copy from `copies`, which are by id, or a tuple with its tensors replaced so."""
    if isinstance(x, tuple):
        return rebuilt(x, [_replaced(item, copies) for item in x])
    return copies.get(id(x), x)


class State:
    """The tensors, modules and containers that a call reaches, through arguments and closures.

    Attributes:
        call: The function, its arguments and its keywords. Within `lent`, their tensors are copies.
        modules: Every module, with its name in the outermost one.
        tensors: Every tensor, by its id.
    """

    def __init__(
        self, fn: Callable[..., object], args: Sequence[object], keywords: Mapping[str, object]
    ) -> None:
        self.call: list[Any] = _unbound(fn, tuple(args), dict(keywords))
        self.tensors: dict[int, torch.Tensor] = {}
        self._seen: set[int] = set()
        self._slots: list[tuple[_Setter, object]] = []  # The places that hold tensors.
        self._contents: list[tuple[Any, Any]] = []  # Each container, and a shallow copy of it.
        self._generators: list[torch.Generator] = []
        self._labels: dict[torch.nn.Module, str] = {}
        self._memory = WeightMemory()

        self._visit(self.call[0], "")
        self._visit_closure(getattr(self.call[0], "__func__", self.call[0]))
        own = dict(self.tensors)
        self._visit(self.call, "")
        self.modules = _named(self._labels, getattr(self.call[0], "__self__", self.call[0]))
        # A model that is on a device keeps its other tensors on the CPU on purpose.
        is_placed = any(isinstance(x, Tensor) for x in own.values())
        given = [x for m in self.modules for x in (*m.parameters(False), *m.buffers(False))]
        given += tensors_in([*self.call[1], *self.call[2].values()])
        self._stay = {key for key, x in own.items() if is_placed or not x.dim()}
        self._stay -= set(map(id, given))

    @contextlib.contextmanager
    def lent(self) -> Iterator[dict[int, torch.Tensor]]:
        """A block in which each tensor is a copy on the device. It gives them by `tensors`' keys.

        Afterwards all containers and random generators are as they were.
        """
        indices = (x.get_device() for x in self.tensors.values() if isinstance(x, Tensor))
        default = next(indices, npu_index(NAME))
        places = self._memory.places(self.tensors)
        copies = {
            key: _copy(x, None if key in self._stay else default, places.get(key))
            for key, x in self.tensors.items()
        }

        with contextlib.ExitStack() as undo:
            undo.callback(npu.set_rng_state_all, npu.get_rng_state_all())
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            for generator in (torch.default_generator, *self._generators):
                undo.callback(generator.set_state, generator.get_state())
            undo.callback(torch.clear_autocast_cache)  # It would keep the copies alive.
            undo.callback(self._restore)
            for put, value in self._slots:
                put(_replaced(value, copies))
            yield copies

    def _restore(self) -> None:
        for container, contents in self._contents:
            if container or contents:
                _refill(container, contents)
        for put, value in self._slots:
            put(value)

    def _hold(self, put: _Setter, value: object, label: str) -> None:
        if self._visit(value, label):
            self._slots.append((put, value))

    def _visit(self, value: Any, label: str) -> bool:
        """Note all that `value` reaches. Return whether it is a tensor, or a tuple with one."""
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            return True
        if isinstance(value, tuple):
            return sum(self._visit(x, label) for x in value) > 0
        if isinstance(value, str | int | float | None) or id(value) in self._seen:
            return False
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._contents.append((value, dict(value)))
            for key, x in value.items():
                self._hold(functools.partial(operator.setitem, value, key), x, str(key))
        elif isinstance(value, list | collections.deque):
            self._contents.append((value, list(value)))
            for i, x in enumerate(value):
                self._hold(
                    functools.partial(operator.setitem, value, i), x, label and f"{label}.{i}"
                )
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif inspect.ismethod(value):
            self._visit(value.__self__, label)
        elif isinstance(value, torch.nn.Module):
            self._labels[value] = label or type(value).__name__
            self._visit(vars(value), label)
        elif _may_hold_state(value):
            self._visit(vars(value), label)
        return False

    def _visit_closure(self, fn: object) -> None:
        """Note what a function reads besides its arguments, and so for its file's functions."""
        if not isinstance(fn, types.FunctionType) or id(fn.__code__) in self._seen:
            return
        self._seen.add(id(fn.__code__))
        for name, put, value in _variables(fn):
            if isinstance(value, types.FunctionType):
                is_wrapped = value is getattr(fn, "__wrapped__", None)
                if is_wrapped or value.__globals__ is fn.__globals__:
                    self._visit_closure(value)
            # A plain list or dict with nothing of PyTorch's in it is the caller's log or counter.
            elif not isinstance(value, list | dict) or any(
                isinstance(x, torch.Tensor | torch.nn.Module) for x in private.tree_leaves(value)
            ):
                self._hold(put, value, name)


def _unbound(fn: Any, args: tuple[object, ...], keywords: dict[str, object]) -> list[Any]:
    """A call, with what a `partial` or a tensor's method has bound made into arguments."""
    if isinstance(fn, functools.partial):
        return _unbound(fn.func, (*fn.args, *args), fn.keywords | keywords)
    if not isinstance(owner := getattr(fn, "__self__", None), torch.Tensor):
        return [fn, args, keywords]
    name = fn.__name__
    return [lambda x, /, *rest, **named: getattr(x, name)(*rest, **named), (owner, *args), keywords]


def _variables(fn: types.FunctionType) -> Iterator[tuple[str, _Setter, object]]:
    """The name, setter and value of each outer variable of `fn`, and of its defaults."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, functools.partial(setattr, cell, "cell_contents"), cell.cell_contents
    codes = [fn.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        for name in filter(fn.__globals__.__contains__, code.co_names):
            yield name, functools.partial(fn.__globals__.__setitem__, name), fn.__globals__[name]
    yield "", functools.partial(setattr, fn, "__defaults__"), fn.__defaults__


def _may_hold_state(x: object) -> bool:
    package = str(type(x).__module__).partition(".")[0]
    is_code = isinstance(x, type | types.ModuleType) or inspect.isroutine(x)
    return package not in _NOT_STATE and not is_code and hasattr(x, "__dict__")


def _refill(container: Any, contents: Any) -> None:
    """Give a dict, list or deque the `contents` that it had, if it has others."""
    is_dict = isinstance(container, dict)
    now, then = ([*x, *x.values()] if is_dict else x for x in (container, contents))
    if len(now) == len(then) and all(map(operator.is_, now, then)):
        return
    container.clear()
    if is_dict:
        for key, x in contents.items():  # A `ModelOutput` has no `update`.
            container[key] = x
    else:
        container.extend(contents)


def _named(labels: Mapping[torch.nn.Module, str], main: object) -> dict[torch.nn.Module, str]:
    """Each module's path. Among several models, all but `main` have their labels in front."""
    children = {child for module in labels for child in module.children()}
    roots = [module for module in labels if module is main or module not in children]
    names: dict[torch.nn.Module, str] = {}
    for number, root in enumerate(roots):
        prefix = "" if root is main or len(roots) == 1 else labels[root]
        if prefix in names.values():
            prefix += f"#{number}"
        for path, module in root.named_modules(prefix=prefix):
            parts = (part for part in path.split(".") if part != private.COMPILED_CHILD)
            names.setdefault(module, ".".join(parts))
    return names


def _copy(x: torch.Tensor, default_device: int | None, place: torch.Tensor | None) -> torch.Tensor:
    """A new leaf with the values of `x`, in the memory of the CPU tensor `place` if that is given.

    It is on the device of `x`, or if that has none, on `default_device`.
    """
    if torch.nn.parameter.is_lazy(x) or x.is_meta:
        raise ValueError("The model has tensors with no values. Load it, or run a lazy one once.")
    if private.is_dtensor_class(type(x)):
        raise NotImplementedError("drift takes no sharded model. Give it the whole model.")
    index = default_device if index_of(x) is None else index_of(x)
    with on_host():
        plain = x.detach()
        copy = plain.to(held_as(x.dtype), copy=True) if place is None else place.copy_(plain)
        if index is not None:
            copy = adopt(copy, index)
            if isinstance(x, Tensor) and (layout := storage_of(x).block.layout).is_nz:
                lay_out(copy, index, layout)
    if isinstance(x, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, x.requires_grad)
    vars(copy).update(vars(x))
    return copy.requires_grad_(x.requires_grad)
