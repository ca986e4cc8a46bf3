"""Where an operator comes from: its settings, module and line, which its gradient inherits."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from npu_emu.dispatch.sources import calling_line
from npu_emu.state.context import RunState
from npu_emu.state.store import Overrides, current_context, snapshot
from npu_emu.torch import private
from npu_emu.torch.tensors.tensor import layers

_KEY = "npu_emu.origin"
_paths: "weakref.WeakKeyDictionary[torch.nn.Module, Any]" = weakref.WeakKeyDictionary()


class Origin(NamedTuple):
    """What a `with` block or a caller adds to the settings of the process.

    Attributes:
        scope: The numerical settings of the enclosing `ne.settings` blocks.
        node: The module's path, if anything reads it.
        source: The user's line, if anything reads it.
        compiled: Whether it is inside `torch.compile`.
    """

    scope: Overrides = frozenset()
    node: str | None = None
    source: str | None = None
    compiled: bool = False


class _Thread(threading.local):
    compiled = False


_NOWHERE, _thread = Origin(), _Thread()


def in_backward() -> bool:
    """Whether autograd is running one of its nodes."""
    return private.current_node() is not None


def here() -> Origin:
    """The caller's origin. In a backward pass, it is that of the forward operator."""
    node = private.current_node()
    if node:
        origin: Origin = node.metadata.get(_KEY, _NOWHERE)
        # A checkpoint runs modules again, from within whichever node first needs their results.
        path = origin.source is not None and _module_path(again=True)
        return origin._replace(node=path, source=calling_line()) if path else origin
    context, scope = current_context(), _numerical(snapshot()[2])
    if not (context.run.is_watched or context.settings.has_rules_by_name):
        return Origin(scope, compiled=_thread.compiled)
    name = "/".join(filter(None, (context.settings.node, _module_path()))) or None
    return Origin(scope, name, calling_line(), _thread.compiled)


@contextlib.contextmanager
def compiled() -> Iterator[None]:
    """Mark a `with` block as compiled code."""
    before, _thread.compiled = _thread.compiled, True
    try:
        yield
    finally:
        _thread.compiled = before


def next_node() -> int:
    """The number that autograd will give this thread's next node."""
    return private.next_node_number()


def remember(results: Iterable[torch.Tensor], first: int) -> None:
    """Leave the origin on the nodes that a call has made, which are numbered from `first`."""
    nodes: list[Any] = [x.grad_fn for y in results for x in layers(y) if x.grad_fn is not None]
    if not nodes or (origin := here()) == _NOWHERE:
        return
    seen = set()
    while nodes:
        if (node := nodes.pop()) and node not in seen and private.node_number(node) >= first:
            seen.add(node)
            node.metadata[_KEY] = origin
            nodes += [before for before, _ in node.next_functions]


@functools.lru_cache(maxsize=256)
def _numerical(scope: Overrides) -> Overrides:
    return frozenset(item for item in scope if item[0] not in (*RunState._fields, "backward"))


def _module_path(again: bool = False) -> str:
    """The innermost running module's name within the outermost. The stack tells, with no hooks."""
    modules, frame = [], sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is private.MODULE_CALL:
            modules.append(frame.f_locals["self"])
    if not modules:
        return ""
    root = modules[-1]
    if again:
        holders = (known for known, names in _paths.items() if root in names)
        root = max(holders, key=lambda known: len(_paths[known]), default=root)
    if modules[0] not in _paths.get(root, ()):
        _paths[root] = weakref.WeakKeyDictionary({m: name for name, m in root.named_modules()})
    path = next(_paths[root][module] for module in modules if module in _paths[root])
    return ".".join(part for part in path.split(".") if part != private.COMPILED_CHILD)
