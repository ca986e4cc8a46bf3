"""Acting on a module when it is first imported, so that we need not import it ourselves."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}  # By the module's name.


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the module `name` has been imported, which may be at once."""
    if name in sys.modules:
        action()
    else:
        _waiting.setdefault(name, []).append(action)


class _Watcher(importlib.abc.MetaPathFinder):
    """Gives each awaited module a loader that ends by running the actions that wait for it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        if not (spec := importlib.machinery.PathFinder.find_spec(name, path, target)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: types.ModuleType) -> None:
            execute(module)
            for action in _waiting.pop(name, ()):
                action()

        loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Watcher())
