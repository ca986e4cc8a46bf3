"""Flax NNX's objects, which share variables and change in place, as plain pytrees cannot."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from npu_emu.dispatch.call import scattered, selected
from npu_emu.transform.arguments import Static


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")  # If Flax NNX is not imported, no argument is an NNX object.


def _is_object(x: object) -> bool:
    return isinstance(x, _nnx().Pytree | _nnx().Variable)


def detach(tree: Any) -> tuple[Any, Callable[[Any], None]]:
    """Replace a pytree's NNX objects by their state; also return a function to write state back."""
    leaves, structure = jax.tree.flatten(tree, _is_object) if _nnx() else ([], None)
    flags = tuple(map(_is_object, leaves))
    if not any(flags):
        return (None, tree, None), lambda changes: None
    objects = selected(leaves, flags)
    definition, state = _nnx().split(objects)
    others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
    return (Static((structure, flags)), others, (definition, state)), (
        lambda changes: _nnx().update(objects, changes)
    )


def attach(detached: Any) -> tuple[Any, Callable[[], Any]]:
    """Rebuild the NNX objects that `detach` removed. Also return a getter of their changes."""
    layout, others, held = detached
    if layout is None:
        return others, lambda: None
    nnx, (structure, flags) = _nnx(), layout
    objects = nnx.merge(*held)

    def flat_state() -> dict[Any, Any]:
        return dict(nnx.to_flat_state(nnx.state(objects)))

    before = {path: jax.tree.leaves(x) for path, x in flat_state().items()}

    def changes() -> Any:
        changed = {
            path: x
            for path, x in flat_state().items()
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, [None])))
        }
        return nnx.from_flat_state(changed)

    return jax.tree.unflatten(structure, scattered(objects, flags, others)), changes
