"""What runs on DTensors in place of the functions that a device keeps whole, such as attention.

DTensor would take those apart into the CPU's operators. Here each rank runs the whole function on
its shard, and an axis that the function mixes is gathered first.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.kernels.registry import REPLACEMENTS
from npu_emu.torch.routing import function_calls
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import Tensor, tensors_in

Operands = list[Any]  # DTensors, whose package is imported only once a script has one.


def _before_normalised(x: torch.Tensor, shape: Any, *_: object) -> int:
    return x.dim() - (1 if isinstance(shape, int) else len(shape))


def _batch_and_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> int:
    if private.is_context_parallel(query):
        raise NotImplementedError(
            "npu-emu has no context_parallel, which needs CUDA's attention kernels. Shard the "
            "batch or the heads instead."
        )
    return query.dim() - 2 if query.dim() == key.dim() == value.dim() else 0


# From a function's arguments: along how many leading axes of the first it works independently.
_INDEPENDENT_AXES: dict[Function, Callable[..., int]] = {
    private.nn.scaled_dot_product_attention: _batch_and_heads,
    torch.layer_norm: _before_normalised,
    torch.rms_norm: _before_normalised,
    torch.group_norm: lambda *_: 1,
    torch.instance_norm: lambda *_: 1,
    torch.nn.functional.local_response_norm: lambda *_: 1,
    torch.batch_norm: lambda *_: 0,
}
_LOSSES = (
    private.nn.cross_entropy_loss,
    private.nn.nll_loss_nd,
    private.nn.mse_loss,
    private.nn.smooth_l1_loss,
    private.nn.binary_cross_entropy,
    torch.binary_cross_entropy_with_logits,
)


def _is_distributed(x: object) -> bool:
    return private.is_dtensor_class(type(x))


def _own_axis(x: torch.Tensor, first: torch.Tensor, axis: int | None) -> int | None:
    """The axis of `x` that lines up with an `axis` of `first`, unless `x` is broadcast along it."""
    if axis is None or (own := axis + x.dim() - first.dim()) < 0:
        return None
    return own if x.size(own) > 1 or first.size(axis) == 1 else None


def _kept_axes(operands: Operands, independent: int) -> list[int | None]:
    """For each dimension of the mesh, the axis of the first operand that may stay sharded."""
    from torch.distributed.tensor import Shard

    first = operands[0]
    axes = [p.dim if type(p) is Shard and p.dim < independent else None for p in first.placements]

    def splits_alike(axis: int | None) -> bool:  # Keys may have fewer heads than queries.
        shards = math.prod(
            n for n, a in zip(first.device_mesh.shape, axes, strict=True) if a == axis
        )
        sizes = {x.size(own) for x in operands if (own := _own_axis(x, first, axis)) is not None}
        return len(sizes) == 1 or not any(size % shards for size in sizes)

    return [axis if splits_alike(axis) else None for axis in axes]


def _on_shards(function: Function, independent: int, /, *args: Any, **kwargs: Any) -> Any:
    """Run `function` on each rank's part of its DTensors, and make a DTensor of the result.

    Only the first `independent` axes of the first operand may stay sharded.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    operands: Operands = list(tensors_in([*args, *kwargs.values()]))
    meshes = {x.device_mesh for x in operands if _is_distributed(x)}
    takes_plain = private.replicates_plain_tensors()
    if len(meshes) > 1 or not (takes_plain or all(map(_is_distributed, operands))):
        return NotImplemented  # DTensor raises its own error.
    (mesh,), first = meshes, operands[0]
    if mesh.get_coordinate() is None:
        return NotImplemented
    kept = _kept_axes(operands, independent) if _is_distributed(first) else [None] * mesh.ndim
    placements = [Replicate() if axis is None else Shard(axis) for axis in kept]

    def local(x: Any) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        own = [_own_axis(x, first, axis) for axis in kept]
        wanted = [Replicate() if axis is None else Shard(axis) for axis in own]
        # An operand that is whole on each rank gets a term of its gradient from each shard.
        of_gradient = [
            Partial() if p.is_replicate() and of_first.is_shard() else p
            for p, of_first in zip(wanted, placements, strict=True)
        ]
        whole: Any = x if _is_distributed(x) else DTensor.from_local(x, mesh)
        if list(whole.placements) != wanted:  # Its backward pass would add up those terms early.
            whole = whole.redistribute(mesh, wanted)
        return whole.to_local(grad_placements=of_gradient)

    named = {name: local(x) for name, x in kwargs.items()}
    result = function_calls.call(Tensor, function, (Tensor,), tuple(map(local, args)), named)
    sizes = [first.size(axis) if axis in kept else n for axis, n in enumerate(result.shape)]
    whole = torch.empty(sizes, device="meta")
    return DTensor.from_local(
        result.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def _by_independent_axes(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        given = inspect.signature(REPLACEMENTS[function]).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    independent = _INDEPENDENT_AXES[function](*given.args)
    return _on_shards(function, independent, *given.args, **given.kwargs)


def _loss(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A loss of sharded operands is left to DTensor's rules for its steps, or `loss_parallel`'s."""
    operands: Operands = list(filter(_is_distributed, tensors_in([*args, *kwargs.values()])))
    if all(p.is_replicate() or p.is_partial() for x in operands for p in x.placements):
        return _on_shards(function, 0, *args, **kwargs)
    return NotImplemented


# The other replacements only call PyTorch's functions, so they take DTensors as they are.
KERNELS: dict[object, Function] = {
    **REPLACEMENTS,
    **{f: functools.partial(_by_independent_axes, f) for f in _INDEPENDENT_AXES},
    **{f: functools.partial(_loss, f) for f in _LOSSES},
}
