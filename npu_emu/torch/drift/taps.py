"""Taps on the tensors that enter and leave each module, and on their gradients."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from npu_emu.torch import private
from npu_emu.torch.drift.state import rebuilt
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array

Path = tuple[object, ...]


class Point(NamedTuple):
    """A tensor at the boundary of a module. The same point on two sides is the same tensor."""

    module: str
    call: int  # How often the module had been called before.
    caller: str | None  # The module that called it.
    is_output: bool
    path: Path  # Its keys within the arguments or the result.
    is_gradient: bool = False

    @property
    def maker(self) -> str | None:
        """The module whose own work gives this value."""
        return self.module if self.is_output != self.is_gradient else self.caller

    @property
    def taker(self) -> str | None:
        """The module whose own work reads this value."""
        return self.caller if self.is_output != self.is_gradient else self.module


@dataclasses.dataclass
class _Call:
    """A running module, and each tensor that it was given: by id, with its stand-in and version."""

    module: str
    number: int
    caller: str | None
    inputs: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = dataclasses.field(
        default_factory=dict
    )


class Taps:
    """Shows `see` each tensor at a module's boundary. A subclass says what becomes of it.

    Attributes:
        calls: How often each module ran, in the order in which they first finished.
        parents: The modules that called others.
        idle: The modules that returned one of their inputs as it was.
    """

    def __init__(self, follows_gradients: bool) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        self.parents: set[str] = set()
        self.idle: set[str] = set()
        self._follows_gradients = follows_gradients
        self._begun: collections.Counter[str] = collections.Counter()
        self._stack: list[_Call] = []

    def see(self, point: Point, values: np.ndarray) -> np.ndarray | None:
        """Look at `values`, which are only lent. Return others to put in their place, or None."""
        raise NotImplementedError

    @contextlib.contextmanager
    def on(self, modules: Mapping[torch.nn.Module, str]) -> Iterator[None]:
        """A block in which `modules`, given with their names, are tapped."""
        with contextlib.ExitStack() as hooks:
            for module, name in modules.items():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    continue
                before = functools.partial(self._before, name)
                hooks.enter_context(
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._after, always_call=True))
            yield

    def call(self, fn: Callable[..., object], args: Any, keywords: Any) -> object:
        """Call `fn`, as the module "" if it is no module itself."""
        if isinstance(fn, torch.nn.Module) and not isinstance(fn, torch.jit.ScriptModule):
            return fn(*args, **keywords)
        args, keywords = self._before("", None, args, keywords)
        return self._after(None, (), fn(*args, **keywords))

    def _before(self, name: str, _: object, args: Any, keywords: Any) -> Any:
        caller = self._stack[-1].module if self._stack else None
        if caller not in (None, name):
            self.parents.add(caller)
        self._stack.append(call := _Call(name, self._begun[name], caller))
        self._begun[name] += 1

        def tapped(path: Path, x: torch.Tensor) -> torch.Tensor:
            if id(x) not in call.inputs:  # Attention asks whether its query `is` its key.
                given = self._tap(Point(name, call.number, caller, False, path), x)
                call.inputs[id(x)] = x, given, _version(given)
            return call.inputs[id(x)][1]

        return mapped(tapped, (args, keywords))

    def _after(self, _: object, __: object, result: object) -> object:
        call, outputs = self._stack.pop(), {}
        self.calls[call.module] += 1

        def tapped(path: Path, x: torch.Tensor) -> torch.Tensor:
            if id(x) not in outputs:
                point = Point(call.module, call.number, call.caller, True, path)
                outputs[id(x)] = x, self._tap(point, x)
            return outputs[id(x)][1]

        result, untouched = mapped(tapped, result), set()
        for original, given, version in call.inputs.values():
            if _version(given) == version:
                untouched.add(id(given))
            elif (written := tapped(("in place", len(outputs)), given)) is not original:
                original.copy_(written)  # The caller may rely on the write, and not on the result.
        if outputs and outputs.keys() <= untouched:
            self.idle.add(call.module)
        return result

    def _tap(self, point: Point, x: torch.Tensor) -> torch.Tensor:
        """`x`, or a copy that has the values which `see` chose, or whose gradient `see` gets."""
        if not _is_comparable(x):
            return x
        values = self._show(point, x)
        follows = self._follows_gradients and x.requires_grad and torch.is_grad_enabled()
        if values is None and not follows:
            return x
        copy = _copy(x, values)
        if follows:
            copy.register_hook(functools.partial(self._backward, point._replace(is_gradient=True)))
        return copy

    def _backward(self, point: Point, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or (values := self._show(point, gradient)) is None:
            return None
        return _copy(gradient, values)

    def _show(self, point: Point, x: torch.Tensor) -> np.ndarray | None:
        with on_host():
            return self.see(point, as_array(x.detach()))


def mapped(function: Callable[[Path, torch.Tensor], torch.Tensor], x: Any, path: Path = ()) -> Any:
    """`x`, with `function` applied to its tensors.

    Lists, dicts and dataclasses are changed in place, since a module may use one as a cache.
    """
    if isinstance(x, torch.Tensor):
        return function(path, x)
    if isinstance(x, tuple):
        return rebuilt(x, [mapped(function, item, (*path, i)) for i, item in enumerate(x)])
    if isinstance(x, list | dict):
        for key, item in list(x.items() if isinstance(x, dict) else enumerate(x)):
            if (new := mapped(function, item, (*path, key))) is not item:
                x[key] = new
    elif dataclasses.is_dataclass(x) and not isinstance(x, type | torch.nn.Module):
        for field in dataclasses.fields(x):
            item = getattr(x, field.name, None)
            if (new := mapped(function, item, (*path, field.name))) is not item:
                object.__setattr__(x, field.name, new)
    return x


def _is_comparable(x: torch.Tensor) -> bool:
    with private.without_functions():
        is_plain = x.layout is torch.strided and not (x.is_complex() or x.is_meta or x.is_nested)
    return is_plain and not (isinstance(x, torch.nn.Parameter) or private.is_transforming())


def _version(x: torch.Tensor) -> int:
    """How often `x` has been written. A tensor of `inference_mode` does not count."""
    with private.without_functions():
        return 0 if x.is_inference() else private.version(x)


def _copy(x: torch.Tensor, values: np.ndarray | None) -> torch.Tensor:
    """A copy of `x` that passes gradients on to it, and holds `values` if those are given."""
    # Outside `inference_mode`, so that the copy has a version.
    with (
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext()
    ):
        copy = x.clone()
    if values is not None:
        with on_host():
            as_array(copy.detach())[...] = values
    return copy
