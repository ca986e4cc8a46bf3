"""Scatter-adds. The host computes the flat indices, and the emulated chip adds in their order."""

import numpy as np
import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.ops.vector.indexing import add_at
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.cpu_fallback import FORMATS
from npu_emu.torch.execution.gradients import Pullback
from npu_emu.torch.execution.launch import bound, launch
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.elementwise.pointwise import pointwise
from npu_emu.torch.kernels.registry import composite, kernel
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.tensor import as_array, dtype_name
from precision.adapter.norms import INDEX_ADD, IndexAdd
from precision.policy.kernel_choice import eager_choice


def accumulated(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """A copy of `x` with `values` added at `places`, which index its flattened elements."""
    if values.dtype != x.dtype:
        raise TypeError("The dtypes differ.")
    flat = (t.ravel() for t in (x, places, values.expand(places.shape)))
    return launch(bound(add_at, axis=0, kernels=INDEX_ADD.pytorch), *flat).view(x.shape)


def _places(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def _scaled(source: Tensor, alpha: float, rounded: IndexAdd) -> Tensor:
    """`alpha * source`, in float32 unless `index_add` rounds its products."""
    if rounded in (IndexAdd.PRODUCTS, IndexAdd.EVERY_STEP):
        return pointwise(ne.mul, source, alpha)
    if rounded is IndexAdd.ALPHA:
        alpha = converted(torch.tensor(alpha, dtype=torch.float32), source.dtype).item()
    return pointwise(ne.mul, converted(source, torch.float32), alpha)


@kernel("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    if source.dtype != x.dtype:
        raise TypeError("The dtypes differ.")
    if not (x.dim() and source.dim()):
        return NotImplemented
    kernels = eager_choice(INDEX_ADD, origins.current().settings)
    if alpha != 1:
        source = _scaled(source, alpha, kernels.given(FORMATS[dtype_name(x.dtype)], dim % x.dim()))
    sums = launch(bound(add_at, axis=dim, kernels=kernels), x, torch.atleast_1d(index), source)
    return converted(sums, x.dtype)


@kernel("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    used = source[tuple(map(slice, index.shape))] if source.dim() else source
    return accumulated(x, _places(x).gather(dim, index), used)


@kernel("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, *_: object) -> Tensor:
    return accumulated(x, torch.ops.aten.index(_places(x), indices), values)


@kernel("put")
def _put(x: Tensor, index: Tensor, source: Tensor, *_: object) -> Tensor:
    return accumulated(x, _places(x).take(index), source.reshape(index.shape))


@composite("scatter.reduce scatter.value_reduce")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str) -> Tensor:
    terms = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_add(dim, index, terms) if reduce == "add" else NotImplemented


@composite("scatter_reduce")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    total = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.long)
    return total / counts.scatter_add(dim, index, torch.ones_like(index)).clamp(min=1)


def _rows_of(weight: Array, index: Array) -> Array:
    return ne.embedding(index, weight)


@kernel("embedding_dense_backward")
def _embedding_backward(
    dy: Tensor, index: Tensor, rows: int, frozen: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        return NotImplemented
    # Embedding rows absent from `index` get zero gradient, so sum only into the other rows.
    named, places = np.unique(as_array(placeholders.readable(index)).ravel(), return_inverse=True)
    terms = dy.reshape(len(places), -1).masked_fill(index.reshape(-1, 1) == frozen, 0)
    table = terms.new_zeros(min(len(places), rows), terms.shape[1])
    (sums,) = launch(Pullback(_rows_of, (True, False)), table, torch.from_numpy(places), terms)
    gradient = terms.new_zeros(rows, terms.shape[1])
    return gradient.index_copy_(0, torch.from_numpy(named).long(), sums[: len(named)])
