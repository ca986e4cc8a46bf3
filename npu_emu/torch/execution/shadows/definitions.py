"""A kernel's results in the float64 run, from the shadows of its operands.

PyTorch's operators are defined by its own float64 kernels, and the others by `ne`'s definitions.
Each function here is called before the chip's kernel, which may overwrite the operands.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from npu_emu.core.tracing.compiling import kernel_config
from npu_emu.dispatch import executors, refusals
from npu_emu.state.context import Context
from npu_emu.state.store import scoped
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.shadows.storing import read
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors.tensor import as_array, as_tensor, dtype_name, tensors_in
from npu_emu.transform.passes.in_float64 import in_float64

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # Tensors that the chip wrote, with their shadows.
Pairing = Callable[[Any], Pairs]  # Finds those, given what the chip's kernel returned.

# Their results depend on the format of an operand, or on its place in its storage.
_NOT_IN_FLOAT64 = ("nextafter", "frexp", "as_strided_copy", "as_strided_scatter")
_OF_THE_SCALER = ("found_inf", "grad_scale", "inv_scale")  # Float32 decisions of the chip's run.
_RUNNING_STATISTICS = ("running_mean", "running_var")  # Written, though no schema says so.


def unpaired(result: object) -> Pairs:
    """The `Pairing` of a kernel whose results start afresh from the chip's values."""
    return []


def of_operator(op: Operator, args: Args, kwargs: Kwargs) -> Pairing:
    """Run one of PyTorch's operators in float64."""
    name = schemas.aten_name(op)
    if name == "native_dropout":
        return _dropout(*args)
    if not name or name in _NOT_IN_FLOAT64 or torch.Tag.nondeterministic_seeded in op.tags:
        return unpaired
    given = schemas.by_name(op, args, kwargs)
    wide = private.tree_map_only((torch.Tensor, torch.dtype), _widened, given)
    wide |= {key: given[key].clone() for key in _OF_THE_SCALER if given.get(key) is not None}
    if "half_to_float" in wide:
        wide["half_to_float"] = False
    if name == "nan_to_num" and args[0].is_floating_point():
        largest = torch.finfo(args[0].dtype).max
        limits = {"posinf": largest, "neginf": -largest}
        wide |= {key: x for key, x in limits.items() if wide.get(key) is None}

    positional = schemas.argument_names(op)[: len(args)]
    named = {key: x for key, x in wide.items() if key not in positional}
    exact = op(*(wide[key] for key in positional), **named)
    changed = {*schemas.written_names(op), *_RUNNING_STATISTICS}.difference(_OF_THE_SCALER)
    written = [key for key in given if key in changed]
    before, after = ([values[key] for key in written] for values in (given, wide))
    return lambda result: _pairs([result, *before], [exact, *after])


def _widened(x: torch.Tensor | torch.dtype) -> torch.Tensor | torch.dtype:
    if isinstance(x, torch.Tensor):
        return read(x)
    return torch.float64 if x.is_floating_point else x


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Pairing:
    scaled = read(x) if train is False or p == 1 else read(x) / (1 - p)
    return lambda result: [(result[0], scaled.where(result[1], 0))]


def of_scaling(tensors: Sequence[torch.Tensor], factor: float) -> Pairing:
    """Multiply `tensors` by `factor` in float64, for a kernel that does so in place."""
    scaled = [read(x) * factor for x in tensors]
    return lambda _: _pairs(list(tensors), scaled)


def _pairs(actual: Any, exact: Any) -> Pairs:
    """The floating-point tensors in `actual`, each once, with their counterparts in `exact`."""
    found = zip(private.tree_leaves(actual), private.tree_leaves(exact), strict=False)
    pairs = {id(x): (x, y.double()) for x, y in found if _correspond(x, y)}
    return list(pairs.values())


def _correspond(x: object, y: object) -> bool:
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return False
    return x.is_floating_point() and y.is_floating_point() and x.shape == y.shape and x.numel() > 0


def of_function(function: Function, operands: Sequence[torch.Tensor | None]) -> Pairing:
    """Run in float64 a function of arrays that is made of `ne`'s operators."""
    types = tuple(x if x is None else _type_of(x) for x in operands)
    shadows = [x if x is None else read(x) for x in operands]
    overrides = {**origins.current().overrides(), "recording": None}
    with scoped(overrides) as context, refusals.is_checked.set(True), executors.for_numpy():
        exact = _definition(function, types, context)
        with kernel_config():
            arrays = executors.execute(exact, list(map(as_array, shadows)), context)
    values = [as_tensor(np.asarray(x)) for x in arrays]
    return lambda results: _pairs(list(tensors_in([results])), values)


def _type_of(x: torch.Tensor) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(dtype_name(x.dtype)))
    return jax.ShapeDtypeStruct(tuple(x.shape), dtype)


@functools.lru_cache(maxsize=1024)
def _definition(
    function: Function, types: tuple[jax.ShapeDtypeStruct | None, ...], context: Context
) -> Function:
    """`function` in float64. It is cached per `context`, as JAX's tracing reads the settings."""
    return in_float64(function, types)
