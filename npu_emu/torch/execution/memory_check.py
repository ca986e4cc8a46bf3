"""Refusing a result that will not fit the device, before the host computes it or holds it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from npu_emu.npu.memory.config import SMALL_REQUEST
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.storages import check_room_on
from npu_emu.torch.tensors.tensor import tensors_in

Bound = Callable[..., float]  # Bounds a result's size, from a call's tensors and named arguments.
Tensors = Sequence[torch.Tensor]
Ints = Sequence[int]

_WIDEST = torch.complex128.itemsize
# Whether the results now being made are temporaries within an operator, and take no device memory.
in_workspace = PerThread(False)


def check_room(shape: Ints, dtype: np.dtype | torch.dtype) -> None:
    """Raise if the current operator's device cannot hold a result of this shape and dtype."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > SMALL_REQUEST and not in_workspace.value:
        check_room_on(origins.current().device, nbytes)


def check_operator(index: int, op: Operator, args: Args, kwargs: Kwargs, tensors: Tensors) -> None:
    """Raise if a device cannot hold a result of one of PyTorch's operators.

    PyTorch's meta kernels know the sizes, but are slow, so most calls get by with a cheap bound.
    """
    most = _most_elements(op, args, kwargs, tensors) * _WIDEST
    if most > SMALL_REQUEST and not RUNTIME.device(index).surely_fits(most):
        for nbytes in _new_storages(op, args, kwargs):
            check_room_on(index, nbytes)


def _new_storages(op: Operator, args: Args, kwargs: Kwargs) -> list[int]:
    """The sizes of the storages that a call will make or enlarge, if shapes alone tell."""

    def pattern(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    with on_host_deferred():
        outs = list(tensors_in(kwargs[name] for name in schemas.out_names(op)))
        placed = {**kwargs, "device": "meta"} if "device" in schemas.argument_names(op) else kwargs
        try:
            patterns, named = private.tree_map_only(torch.Tensor, pattern, (args, placed))
            results = list(tensors_in([op(*patterns, **named)]))
        except Exception:  # Result sizes depend on values, or the call is bad and will fail later.
            return []
        held = [x.untyped_storage().nbytes() for x in outs] or [0] * len(results)
        shared = {private.address(x.untyped_storage()) for x in tensors_in(patterns)}
        made = (x.untyped_storage() for x in results)
        return [
            new.nbytes()
            for new, old in zip(made, held, strict=False)
            if new.nbytes() > old and private.address(new) not in shared
        ]


def _most_elements(op: Operator, args: Args, kwargs: Kwargs, tensors: Tensors) -> int:
    """An upper bound on the elements in any new result of a call, or 0 if none is known.

    It only says which calls deserve a closer look. A bound that is too high costs a little time,
    and with one that is too low, a result is refused only after it has been computed.
    """
    bound = _bound(op)
    if bound is None:
        return 0
    if bound in (_broadcast, _joined):
        return int(bound(tensors))
    try:
        return int(bound(tensors, **schemas.by_name(op, args, kwargs)))
    except (ArithmeticError, LookupError, TypeError, ValueError):  # Bad arguments fail later.
        return 0


def _broadcast(tensors: Iterable[torch.Tensor]) -> int:
    shapes = {x.shape for x in tensors}
    if len(shapes) == 1:
        return shapes.pop().numel()
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _joined(tensors: Tensors) -> int:
    return sum(x.numel() for x in tensors)


def _indexed(_: Tensors, /, self: torch.Tensor, indices: Tensors, **rest: object) -> int:
    kept = (n for n, index in itertools.zip_longest(self.shape, indices) if index is None)
    return math.prod(kept) * _broadcast(index for index in indices if index is not None)


def _product(_: Tensors, /, **given: torch.Tensor) -> int:
    a, b = [x for name, x in given.items() if name != "out" and torch.is_tensor(x)][-2:]
    return math.prod(a.shape[:-1]) * b.shape[-1]


def _padded(
    _: Tensors, /, self: torch.Tensor, pad: Ints = (), padding: Ints = (), **rest: object
) -> int:
    sides = [max(n, 0) for n in pad or padding]
    grown = itertools.zip_longest(reversed(self.shape), sides[::2], sides[1::2], fillvalue=0)
    return math.prod(map(sum, grown))


def _range(_: Tensors, /, end: float, start: float = 0, step: float = 1, **rest: object) -> float:
    return (end - start) / step + 1


_BOUNDS: dict[str, Bound] = {
    "masked_fill where complex polar normal rsub floor_divide": _broadcast,
    "index _unsafe_index": _indexed,
    "mm bmm addmm baddbmm _int_mm": _product,
    "constant_pad_nd": _padded,
    "arange range": _range,
    "linspace logspace": lambda _, /, steps, **rest: steps,
    "randperm": lambda _, /, n, **rest: n,
    "eye": lambda _, /, n, m=0, **rest: n * (m or n),
    "tril_indices triu_indices": lambda _, /, row, col, **rest: 2 * row * col,
    "repeat": lambda _, /, self, repeats, **rest: self.numel() * math.prod(repeats),
    "embedding": lambda _, /, weight, indices, **rest: indices.numel() * weight.shape[-1],
    "embedding_dense_backward": lambda xs, /, num_weights, **rest: num_weights * xs[0].shape[-1],
    "index_select": lambda _, /, self, dim, index, **rest: (
        self.numel() // self.shape[dim] * index.numel()
    ),
    "diag_embed": lambda _, /, self, offset=0, **rest: (
        math.prod(self.shape[:-1]) * (self.shape[-1] + abs(offset)) ** 2
    ),
    "im2col": lambda _, /, self, kernel_size, **rest: self.numel() * math.prod(kernel_size),
    "block_diag addr _cdist_forward _euclidean_dist": lambda xs, /, **rest: _joined(xs) ** 2,
}
_BY_NAME = {name: bound for names, bound in _BOUNDS.items() for name in names.split()}
# Upper bounds on a result's element count, by shape argument. The first that a call has is used.
_BY_ARGUMENT: dict[str, Bound] = {
    "input_sizes": lambda _, /, input_sizes, **rest: math.prod(input_sizes),
    "input_size": lambda _, /, input_size, **rest: math.prod(input_size),
    "size": lambda _, /, size, **rest: math.prod(size),
    "output_size": lambda xs, /, output_size, **rest: (
        math.prod(xs[0].shape[:2]) * math.prod(output_size)
    ),
}


@functools.cache
def _bound(op: Operator) -> Bound | None:
    name = schemas.aten_name(op)
    is_in_place = schemas.written_names(op) and not schemas.out_names(op)
    # `_to_copy` may give float32 when asked for float64, so it checks for free memory itself.
    if not name or is_in_place or name == "_to_copy":
        return None
    if torch.Tag.pointwise in op.tags:
        return _broadcast
    if name.startswith(("reflection_pad", "replication_pad")) and "backward" not in name:
        return _padded
    told = (bound for x, bound in _BY_ARGUMENT.items() if x in schemas.argument_names(op))
    return next(told, None) or _BY_NAME.get(name, _joined)
