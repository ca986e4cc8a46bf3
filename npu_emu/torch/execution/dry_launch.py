"""Launching `ne`'s operators in a dry run: they are traced and reported, but not computed."""

from typing import Any

import jax
import numpy as np
import torch

from npu_emu.dispatch import executors, refusals
from npu_emu.dispatch.observing import unjudged
from npu_emu.state.store import scoped
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.schemas import Args, Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.tensor import as_array, as_tensor, tensors_in


def launch(function: Function, operands: Args) -> Any:
    """The results of `function`, as CPU tensors. Call it where `launch` would call `function`.

    They are true only if they are small, and come from small operands whose values are known.
    """
    with private.without_dispatch():
        given = [placeholders.readable(x) if torch.is_tensor(x) else x for x in operands]
        arrays = list(map(as_array, given))
        with executors.shapes_only(unjudged.report):
            shapes = function(*arrays)
        results = jax.tree.map(
            lambda x: placeholders.blank(x.shape, getattr(torch, x.dtype.name)), shapes
        )
        made = jax.tree.leaves(results)
        is_unknown = any(map(placeholders.is_unknown, tensors_in([*operands, *made])))
        if not (is_unknown or origins.in_backward()):
            return jax.tree.map(as_tensor, _quietly(function, arrays))
        is_comparison = len(made) == 1 and made[0].dtype == torch.bool and made[0].numel()
        if is_comparison:  # Compare placeholders, so that checks for NaN and Inf find none.
            firsts = [x[(slice(1),) * x.ndim + (...,)] if hasattr(x, "ndim") else x for x in arrays]
            return placeholders.invent(made[0], bool(np.all(_quietly(function, firsts))))
        return jax.tree.map(placeholders.invent, results)


def _quietly(function: Function, arrays: Args) -> Any:
    with scoped({"recording": None, "watchers": None}), refusals.is_checked.set(True):
        return jax.tree.map(np.asarray, function(*arrays))
