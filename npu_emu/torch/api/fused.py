"""torch_npu's fused operators, such as `npu_rms_norm` and `npu_fusion_attention`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array

import npu_emu as ne
from npu_emu.dispatch.call import type_of
from npu_emu.npu.errors import coded
from npu_emu.ops.cube.attention import Attention
from npu_emu.ops.vector.elementary import ROTARY
from npu_emu.ops.vector.normalization import RMS_NORM_WITH_SCALE
from npu_emu.state.context import Context
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.kernels.composites import attention
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import index_of
from precision.errors import NoRule, UnsupportedOnChip, choose
from precision.formats import FLOAT32

_NO_LIMIT = 2**31 - 1
_STATISTIC_COPIES = 8  # The device repeats each row's statistics to fill a 32-byte block.
# How each layout's axes, with the heads split out, become [B, N, S, D].
_LAYOUTS = {
    "BNSD": (0, 1, 2, 3),
    "BSND": (0, 2, 1, 3),
    "BSH": (0, 2, 1, 3),
    "SBH": (1, 2, 0, 3),
    "TND": None,
}


def _check(name: str, *tensors: torch.Tensor | None) -> None:
    for x in tensors:
        if x is not None and index_of(x) is None:
            where = getattr(x, "device", type(x).__name__)
            raise RuntimeError(coded(f"{name} takes npu tensors, but got {where}.", "invalid type"))
        if x is not None and x.dtype == torch.float64:
            raise UnsupportedOnChip(f"{name} cannot take float64. Convert it with .float().")


def _one_kernel(name: str, function: Function, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
    _check(name, *operands)
    return differentiable(function, *operands)


def _rms_norm(context: Context, x: Array, weight: Array, *, eps: float) -> object:
    if x.shape[x.ndim - weight.ndim :] != weight.shape or not weight.ndim:
        raise ValueError(f"npu_rms_norm: gamma's shape {weight.shape} is not the end of {x.shape}.")
    attributes = {"axes": tuple(range(-weight.ndim, 0)), "eps": eps}
    return RMS_NORM_WITH_SCALE.apply(context, [x, weight], attributes, [type_of(x), FLOAT32])


def npu_rms_norm(self: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6) -> Any:
    """RmsNorm over gamma's axes, and the reciprocal of each root mean square, in float32.

    >>> torch_npu.npu_rms_norm(torch.tensor([2.0, -2.0]).npu(), torch.ones(2).npu(), 0)
    (tensor([ 1., -1.], device='npu:0'), tensor([0.5000], device='npu:0'))
    """
    return _one_kernel("npu_rms_norm", dispatched(_rms_norm, eps=float(epsilon)), self, gamma)


def npu_swiglu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """SwiGlu: `silu(a) * b` for the two halves of an axis.

    >>> torch_npu.npu_swiglu(torch.tensor([50.0, 2.0]).npu())
    tensor([100.], device='npu:0')
    """
    return _one_kernel("npu_swiglu", bound(ne.swiglu, axis=dim), input)[0]


def npu_rotary_mul(
    input: torch.Tensor, r1: torch.Tensor, r2: torch.Tensor, rotary_mode: str = "half"
) -> torch.Tensor:
    """RotaryMul: `r1 * input + r2 * rotated(input)`, pairing halves or ("interleave") neighbours.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0]).npu()
    >>> torch_npu.npu_rotary_mul(x, torch.zeros_like(x), torch.ones_like(x))
    tensor([-3., -4.,  1.,  2.], device='npu:0')
    """
    interleaved = choose("rotary_mode", rotary_mode, {"half": False, "interleave": True})
    if not input.dim() or input.shape[-1] % 2:
        raise ValueError(f"npu_rotary_mul needs a last axis of even length, not {input.shape}.")
    function = dispatched(ROTARY, interleaved=interleaved)
    return _one_kernel("npu_rotary_mul", function, input, r1, r2)[0]


def _visible(
    mask: torch.Tensor | None, mode: int, queries: int, keys: int, before: int, after: int
) -> torch.Tensor | None:
    """Which keys each query sees. In sparse modes 2 to 4 the mode, not the mask, decides."""
    if mask is None:
        return None
    if mode < 2:
        return mask[..., :queries, :keys] == 0
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if mode == 2 else keys - queries)
    return torch.from_numpy((-before <= ahead) & (ahead <= after) if mode == 4 else ahead <= 0)


def npu_fusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    input_layout: str,
    pse: torch.Tensor | None = None,
    padding_mask: torch.Tensor | None = None,
    atten_mask: torch.Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
) -> tuple[Any, ...]:
    """FlashAttentionScore: `softmax(scale * (q @ k.T + pse)) @ v`. True in the mask hides a key.

    It returns the result, each row's maximum and sum, an empty tensor, and the seed, offset and
    size of the dropout mask. The arguments are torch_npu's; `input_layout` is BSH, SBH, BSND, BNSD
    or TND. `inner_precise`, `gen_mask_parallel` and `sync` have no effect.

    >>> q, v = torch.zeros(1, 2, 1).npu(), torch.tensor([[[2.0], [4.0]]]).npu()
    >>> torch_npu.npu_fusion_attention(q, q, v, 1, "BSH")[0].flatten()
    tensor([3., 3.], device='npu:0')
    """
    _check("npu_fusion_attention", query, key, value, pse, atten_mask)
    order = choose("input_layout", input_layout, _LAYOUTS)
    if {x.dim() for x in (query, key, value)} != {len(input_layout)}:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(
            f"The layout {input_layout} has {len(input_layout)} axes, unlike {shapes}."
        )
    if sparse_mode not in range(5) or prefix is not None or padding_mask is not None:
        raise NoRule("npu_fusion_attention is emulated for sparse_mode 0 to 4, with no prefix.")
    if not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob}.")
    how = Attention(float(scale), dropout=1 - keep_prob, scales_mask=True, statistics=True)
    state = ne.npu.get_rng_state(query.device).view("<i8")

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if q.shape[-3] != head_num:
            raise ValueError(f"head_num is {head_num}, but the query has {q.shape[-3]} heads.")
        visible = _visible(
            atten_mask, sparse_mode, q.shape[-2], k.shape[-2], pre_tockens, next_tockens
        )
        return attention(q, k, v, pse, visible, how, grouped=True)

    operands = (query, key, value)
    if order is None:
        if actual_seq_qlen is None or actual_seq_kvlen is None or pse is not None:
            raise ValueError("TND needs actual_seq_qlen and actual_seq_kvlen, and takes no pse.")
        ends = (actual_seq_qlen, actual_seq_kvlen, actual_seq_kvlen)
        sequences = (
            [x[start:end].transpose(0, 1) for start, end in itertools.pairwise([0, *own])]
            for x, own in zip(operands, ends, strict=True)
        )
        parts = [attend(*xs) for xs in zip(*sequences, strict=True) if xs[0].numel()]
        y, *rows = (torch.cat(part, 1).transpose(0, 1) for part in zip(*parts, strict=True))
    else:
        is_joined = input_layout.upper().endswith("H")
        if is_joined:
            width = query.shape[-1] // head_num
            shared = key.shape[-1] // width
            pairs = zip(operands, (head_num, shared, shared), strict=True)
            operands = tuple(x.unflatten(-1, (heads, -1)) for x, heads in pairs)
        y, *rows = attend(*(x.permute(order) for x in operands))
        y = y.permute([order.index(axis) for axis in range(4)])
        y = y.flatten(2) if is_joined else y
    y = y.contiguous()
    statistics = (x.repeat_interleave(_STATISTIC_COPIES, -1) for x in rows)
    drawn = int(ne.npu.get_rng_state(query.device).view("<i8")[1] - state[1])
    return y, *statistics, query.new_empty(0), *map(int, state), drawn
