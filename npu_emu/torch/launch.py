"""Calling `ne`'s operators on tensors, in so few shapes that compiling stays rare.

XLA compiles for each shape, and a model that generates text has a new one at every step. So
operands are padded to a few sizes, in ways that change no bit in the Cube's order, and raise no
flag. While anything counts or records operands, they keep their own shapes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from npu_emu.ops.dispatch import dispatch
from npu_emu.ops.padding import bucket, padded
from npu_emu.torch import fusion, host, sites
from npu_emu.torch.arrays import as_array, as_tensor, empty_for

Function = Callable[..., Any]

_SHORT, _LONG = 1 << 12, 1 << 16  # Element-wise work goes in pieces of one of these lengths.
_LEAST_ROWS = 16


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Function
    leading: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...]

    def __call__(self, *operands: Any) -> Any:
        return self.function(*self.leading, *operands, **dict(self.attributes))


def bound(function: Function, /, *leading: Any, **attributes: Any) -> Function:
    """`functools.partial`, but equal to its like, so that it can be a key to compiled code."""
    frozen = ((name, tuple(x) if isinstance(x, list) else x) for name, x in attributes.items())
    return _Bound(function, leading, tuple(frozen))


def dispatched(body: Function, /, **attributes: Any) -> Function:
    """An operator, or a body of them, as a function of arrays."""
    return bound(dispatch, body, **attributes)


def may_pad() -> bool:
    """Whether nothing would notice padding."""
    origin = sites.current().origin
    runtime = sites.settings_for(origin).runtime
    return not (runtime.sees_operands or origin.compiled)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, for a kernel that may be given the result of a fused one."""
    if not x.is_contiguous():
        fusion.flush()
    return x.contiguous()


def run(function: Function, *arrays: Any) -> Any:
    """`function(*arrays)` at the current site, as NumPy arrays."""
    host.note_work()
    with sites.under_settings():
        return jax.tree.map(np.asarray, function(*arrays))


def launch(function: Function, *operands: Any) -> Any:
    """Run a function of arrays on tensors, numbers and Nones, in their own shapes."""
    fusion.flush()
    return jax.tree.map(as_tensor, run(function, *map(as_array, operands)))


def _unpadded(function: Function, *operands: Any) -> Any:
    return (fusion.defer if sites.current().origin.compiled else launch)(function, *operands)


def launch_flat(function: Function, *operands: Any, fuses: bool = True) -> Any:
    """The same for an element-wise function, whose operands broadcast."""
    if not may_pad():
        return (_unpadded if fuses else launch)(function, *operands)
    fusion.flush()
    arrays = list(map(as_array, operands))
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    count = math.prod(shape)
    most = _SHORT if count <= _LONG else _LONG

    def flattened(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or (x.ndim == 0 and shape):
            return x
        return np.broadcast_to(x, shape).reshape(-1)

    def piece(x: Any, start: int) -> Any:
        if not np.ndim(x):
            return x
        part = x[start : start + most]
        return padded(part, [most], float(part[0]))

    flat, starts = list(map(flattened, arrays)), range(0, count, most)
    with sites.under_settings():
        pieces = [function(*(piece(x, start) for x in flat)) for start in starts]
        pieces = jax.tree.map(np.asarray, pieces)

    def joined(*parts: Any) -> torch.Tensor:
        result = empty_for(shape, parts[0].dtype)
        target = as_array(result).reshape(-1)
        for start, part in zip(starts, parts, strict=True):
            target[start : start + most] = part[: count - start]
        return result

    return jax.tree.map(joined, *pieces)


def launch_rows(
    function: Function, rows: Sequence[torch.Tensor], *shared: Any, fill: float | None = None
) -> torch.Tensor:
    """The same for a function that takes each row of some matrices by itself.

    `fill` is a value that may lengthen the rows without changing the result.
    """
    if not may_pad():
        return _unpadded(function, *rows, *shared)
    fusion.flush()
    count, length = rows[0].shape
    is_short = length <= _SHORT
    height = bucket(count, _LEAST_ROWS if is_short else 1)
    width = length if fill is None else bucket(length, 64)
    arrays = (padded(padded(as_array(x), [width], fill), [height, width], None) for x in rows)
    result = jax.tree.leaves(run(function, *arrays, *map(as_array, shared)))[0]
    return as_tensor(result[tuple(map(slice, (count, length)[: result.ndim]))])
