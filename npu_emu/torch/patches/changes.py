"""The terms in which the tables of patches are written."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

Change = Callable[[Any], Any]  # Makes a replacement from PyTorch's attribute (None if absent).
# A name, as "module" or "module:Class", is patched when the script imports that module.
Owner = type | types.ModuleType | str
Reasons = dict[str, dict[Owner, Mapping[str, Change]]]  # Patches by purpose, owner and attribute.


def each(names: str, change: Change) -> dict[str, Change]:
    """The same change for each of the attributes in `names`, which spaces separate."""
    return dict.fromkeys(names.split(), change)


def replaced_by(**members: object) -> dict[str, Change]:
    """Changes that set each named attribute to the given value, whatever it was."""
    return {name: functools.partial(lambda new, _: new, new) for name, new in members.items()}
