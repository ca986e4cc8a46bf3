"""Matrix products and convolutions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import Array
from torch import Tensor

import npu_emu as ne
from npu_emu.dispatch.call import scattered
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions
from npu_emu.npu.tensor.rules import product_layout
from npu_emu.ops.cube.matmul import LIBRARY_MATMUL
from npu_emu.state.context import Context
from npu_emu.torch import private
from npu_emu.torch.execution import memory_check, origins
from npu_emu.torch.execution.gradients import Pullback
from npu_emu.torch.execution.launch import bound, dispatched, launch
from npu_emu.torch.kernels.registry import composite, instead_of, kernel
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import lay_out
from precision.adapter.products import PROMOTES_TWO_DTYPES
from precision.modes import Execution
from precision.policy.kernel_choice import eager_choice

# `ne`'s convolutions, by the number of axes of the weight.
_FORWARD: dict[int, Function] = {3: ne.conv1d, 4: ne.conv2d, 5: ne.conv3d}
_TRANSPOSED = {3: ne.conv_transpose1d, 4: ne.conv_transpose2d, 5: ne.conv_transpose3d}


def _check(ranks: tuple[int, ...], a: Tensor, b: Tensor) -> None:
    """Raise for the ranks, sizes and dtypes that PyTorch refuses, but `ne` would accept."""
    batches = {len(x) for x in (a, b) if x.dim() == 3}
    is_alike = (a.dim(), b.dim()) == ranks and len(batches) <= 1
    if not is_alike or a.shape[-1] != b.shape[-2 if ranks[1] > 1 else 0]:
        raise ValueError("The operands do not agree.")
    if a.dtype != b.dtype:
        promotes = eager_choice(PROMOTES_TWO_DTYPES, origins.current().settings)
        if not (promotes and all(x.is_floating_point() and x.itemsize > 1 for x in (a, b))):
            raise TypeError("The dtypes differ.")


def _check_one_dtype(*operands: object) -> None:
    if len({x.dtype for x in operands if isinstance(x, Tensor)}) > 1:
        raise TypeError("The dtypes differ.")


def _product(function: Function, *operands: Tensor) -> Tensor:
    """Launch a matrix product, and give the result the storage format that it has on a device."""
    y, origin = launch(function, *operands), origins.current()
    if y.dtype != torch.float16 or memory_check.in_workspace.value:
        return y
    layout = product_layout(origin.settings, y.ndim, [x.shape for x in operands])
    return y if layout is None else lay_out(y, origin.device, layout)


def _weight_gradient(context: Context, a: Array, b: Array) -> Array:
    return LIBRARY_MATMUL(context, CubeOptions(), a, b, left_transposed=True)


def _rows_times(a: Tensor, b: Tensor) -> Tensor:
    is_transposed = a.T.is_contiguous() and not a.is_contiguous()
    if origins.in_backward() and is_transposed:
        return _product(dispatched(_weight_gradient), a, b)
    return _product(ne.matmul, a, b)


@kernel("mm")
def _mm(a: Tensor, b: Tensor, out_dtype: object = None) -> Tensor:
    _check((2, 2), a, b)
    return NotImplemented if out_dtype else _rows_times(a, b)


@kernel("bmm.default")
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    _check((3, 3), a, b)
    (batch, m, k), n = a.shape, b.shape[2]
    if not b.stride(0):  # `b` is one matrix, which `torch.matmul` broadcast over the batch.
        return _rows_times(a.reshape(-1, k), b[0]).view(batch, m, n)
    return _product(ne.matmul, a, b)


def _vectors(ranks: tuple[int, int], a: Tensor, b: Tensor) -> Tensor:
    _check(ranks, a, b)
    return launch(ne.matmul, a, b)


kernel("mv")(lambda a, b: _vectors((2, 1), a, b))
kernel("dot vdot")(lambda a, b: _vectors((1, 1), a, b))


def _with_one_dtype(function: Function, *operands: Tensor, **named: Tensor) -> Tensor:
    _check_one_dtype(*operands, *named.values())
    return function(*operands, **named)


# `matmul` takes two dtypes, and PyTorch hands its vectors to these operators. Called by their own
# names, they refuse two dtypes.
for _function in (torch.mv, torch.dot, torch.vdot, Tensor.mv, Tensor.dot, Tensor.vdot):
    instead_of(_function)(functools.partial(_with_one_dtype, _function))


def _added(
    ranks: tuple[int, int], addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    _check_one_dtype(addend, a, b)
    _check(ranks, a, b)
    shape = (*a.shape[:-1], b.shape[-1]) if b.dim() > 1 else a.shape[:-1]
    if torch.broadcast_shapes(addend.shape, shape) != shape:
        raise ValueError("The addend is larger than the product.")
    function = ne.addmm if beta == alpha == 1 else bound(ne.addmm, beta=beta, alpha=alpha)
    return _product(function, addend, a, b)


kernel("addmm.default")(lambda *xs, **factors: _added((2, 2), *xs, **factors))
kernel("baddbmm.default")(lambda *xs, **factors: _added((3, 3), *xs, **factors))
kernel("addmv")(lambda *xs, **factors: _added((2, 1), *xs, **factors))


@composite("addbmm")
def _addbmm(addend: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


class _Geometry(NamedTuple):
    """The arguments that PyTorch's convolutions and their backward kernel share, in order."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def convolution(self, x: Tensor, weight: Tensor) -> Function | None:
        """npu_emu's convolution function, or None for a case only PyTorch's CPU kernels accept."""
        fits = not self.transposed or all(
            more < max(step, gap)
            for more, step, gap in np.broadcast(self.output_padding, self.stride, self.dilation)
        )
        if not fits or not weight.numel() or 0 in x.shape[1:]:
            return None
        if weight.dim() not in _FORWARD:
            raise ValueError("A weight has three to five axes.")
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        if self.transposed:
            options["output_padding"] = self.output_padding
        function = (_TRANSPOSED if self.transposed else _FORWARD)[weight.dim()]
        return bound(function, groups=self.groups, **options)


@kernel("convolution _convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    _check_one_dtype(x, weight, bias)
    function = _Geometry(*rest[:6]).convolution(x, weight)
    return launch(function, x, weight, bias) if function else NotImplemented


@kernel("convolution_backward")
def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _: object, *rest: Any) -> object:
    *geometry, wanted = rest
    if not (function := _Geometry(*geometry).convolution(x, weight)):
        return NotImplemented
    bias = torch.zeros(dy.shape[1], dtype=dy.dtype) if wanted[2] else None
    return tuple(scattered(launch(Pullback(function, tuple(wanted)), x, weight, bias, dy), wanted))


@composite("_trilinear")
def _trilinear(*args: Any) -> Tensor:
    """`aten._trilinear`: unsqueeze three tensors, multiply them, and sum over the given axes."""
    operands, added, summed = args[:3], args[3:6], args[6]
    axes = range(operands[0].dim() + len(added[0]))
    own = ([axis for axis in axes if axis not in new] for new in added)
    pairs = itertools.chain(*zip(operands, own, strict=True))
    return torch.einsum(*pairs, [axis for axis in axes if axis not in summed])


@composite("_grouped_mm")
def _grouped(
    a: Tensor, b: Tensor, ends: Any = None, bias: Any = None, out_dtype: object = None
) -> Tensor:
    """A matmul per MoE expert. `ends` holds the end offset of each expert's part of a 2-D input."""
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


@instead_of(private.nn.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or not input.dim() or (weight.dim(), bias.dim()) != (2, 1):
        return private.nn.linear(input, weight, bias)
    # PyTorch adds the bias after the matmul for a strided input. A graph has no strides.
    is_strided = input.dim() != 2 and not input.is_contiguous()
    if is_strided and origins.settings_here().execution is Execution.EAGER:
        return private.nn.linear(input, weight, bias)
    rows = torch.addmm(bias, input.reshape(input.shape[:-1].numel(), input.shape[-1]), weight.t())
    return private.unsafe_view(rows, (*input.shape[:-1], len(weight)))
