"""`npu_fusion_attention`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import npu_emu as ne
from npu_emu.ops.cube.attention import Attention
from npu_emu.torch.api.operators.registry import check_operands, operator
from npu_emu.torch.kernels.attention import attention
from precision.errors import NoRule, choose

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


@operator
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
    check_operands("npu_fusion_attention", query, key, value, pse, atten_mask)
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
