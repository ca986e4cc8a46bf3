"""Matrix products and convolutions."""

import itertools
from typing import Any

import numpy as np
import torch

import npu_emu as ne
from npu_emu.dispatch.call import scattered
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions
from npu_emu.ops.cube.matmul import MATMUL
from npu_emu.state.context import Context
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import Pullback
from npu_emu.torch.execution.launch import Function, bound, dispatched, launch
from npu_emu.torch.kernels.registry import composite, kernel


def _check(ranks: tuple[int, ...], *operands: torch.Tensor) -> None:
    """`ne` broadcasts, and promotes, where PyTorch refuses."""
    batches = {len(x) for x in operands[-2:] if x.dim() == 3}
    given = tuple(x.dim() for x in operands[-2:])
    if given != ranks or len(batches) > 1 or len({x.dtype for x in operands}) > 1:
        raise ValueError("The operands do not agree.")
    if operands[-2].shape[-1] != operands[-1].shape[-2 if ranks[1] > 1 else 0]:
        raise ValueError("The operands do not agree.")


def _with_bias(a: Any, b: Any, bias: Any = None) -> Any:
    return ne.matmul(a, b, bias=bias)


def _weight_gradient(context: Context, a: Any, b: Any) -> Any:
    return MATMUL(context, CubeOptions(), a, b, left_transposed=True)


def _rows_times(a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    is_turned = a.T.is_contiguous() and not a.is_contiguous()
    if origins.in_backward() and is_turned and not bias:
        return launch(dispatched(_weight_gradient), a, b)
    return launch(_with_bias, a, b, *bias)


@kernel("mm")
def _mm(a: torch.Tensor, b: torch.Tensor, out_dtype: Any = None) -> Any:
    _check((2, 2), a, b)
    return NotImplemented if out_dtype else _rows_times(a, b)


@kernel("bmm.default")
def _bmm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    _check((3, 3), a, b)
    (batch, m, k), n = a.shape, b.shape[2]
    if not b.stride(0):  # One matrix, which `matmul` has repeated.
        return _rows_times(a.reshape(-1, k), b[0]).view(batch, m, n)
    return launch(ne.matmul, a, b)


def _vectors(ranks: tuple[int, int], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    _check(ranks, a, b)
    return launch(ne.matmul, a, b)


kernel("mv")(lambda a, b: _vectors((2, 1), a, b))
kernel("dot vdot")(lambda a, b: _vectors((1, 1), a, b))


def _added(
    ranks: tuple[int, int], addend: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1
) -> Any:
    _check(ranks, addend, a, b)
    shape = (*a.shape[:-1], *b.shape[-1:][: b.dim() - 1])
    if torch.broadcast_shapes(addend.shape, shape) != shape:
        raise ValueError("The addend is larger than the product.")
    if ranks == (2, 2) and beta == alpha == 1 and addend.shape == b.shape[1:]:
        return _rows_times(a, b, addend)
    return launch(bound(ne.addmm, beta=beta, alpha=alpha), addend, a, b)


kernel("addmm.default")(lambda *xs, **factors: _added((2, 2), *xs, **factors))
kernel("baddbmm.default")(lambda *xs, **factors: _added((3, 3), *xs, **factors))
kernel("addmv")(lambda *xs, **factors: _added((2, 1), *xs, **factors))


@composite("addbmm")
def _addbmm(addend: Any, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _convolving(
    weight: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Function:
    name = f"conv{'_transpose' * transposed}{weight.dim() - 2}d"
    if not hasattr(ne, name):
        raise ValueError("A weight has three to five axes.")
    more = {"output_padding": extra} if transposed else {}
    return bound(
        getattr(ne, name), stride=stride, padding=padding, dilation=dilation, groups=groups, **more
    )


def _is_plain(
    x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any
) -> bool:
    """Whether `ne` has a convolution. Some of PyTorch's CPU kernels take more."""
    fits = not transposed or all(
        more < max(step, gap) for more, step, gap in np.broadcast(extra, stride, dilation)
    )
    return fits and weight.numel() > 0 and 0 not in x.shape[1:]


@kernel("convolution _convolution")
def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> torch.Tensor:
    if any(other is not None and other.dtype != x.dtype for other in (weight, bias)):
        raise TypeError("The dtypes differ.")
    if not _is_plain(x, weight, *geometry[:5]):
        return NotImplemented
    return launch(_convolving(weight, *geometry[:6]), x, weight, bias)


@kernel("convolution_backward")
def _convolution_backward(dy: Any, x: Any, weight: Any, bias_sizes: Any, *rest: Any) -> Any:
    *geometry, wanted = rest
    if not _is_plain(x, weight, *geometry[:5]):
        return NotImplemented
    bias = torch.zeros(dy.shape[1], dtype=dy.dtype) if wanted[2] else None
    pullback = Pullback(_convolving(weight, *geometry), tuple(wanted))
    return tuple(scattered(launch(pullback, x, weight, bias, dy), wanted))


@composite("_trilinear")
def _trilinear(*args: Any) -> torch.Tensor:
    """The product of three tensors, each with axes added, summed over some."""
    operands, added, summed = args[:3], args[3:6], args[6]
    axes = range(operands[0].dim() + len(added[0]))
    own = ([axis for axis in axes if axis not in new] for new in added)
    pairs = itertools.chain(*zip(operands, own, strict=True))
    return torch.einsum(*pairs, [axis for axis in axes if axis not in summed])


@composite("_grouped_mm")
def _grouped(a: Any, b: Any, ends: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A product for each expert. `ends` splits the operands that are matrices."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if ends is None:
        return a @ b
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if b.dim() == 2:
        return _grouped(b.mT, a.mT, ends).mT
    products = [a[span] @ weight for span, weight in zip(spans, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - spans[-1].stop, b.shape[-1])])
