"""torch_npu's operators that send tokens to experts, and merge what the experts give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.dispatch.arguments import integer
from npu_emu.ops.fused import routing
from npu_emu.torch.api.operators.arguments import values_of
from npu_emu.torch.api.operators.checks import (
    FLOATS,
    check_dtype,
    check_limit,
    check_operands,
    current_chip,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import Tensors, linear_kernel, without_gradient
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from precision.adapter.fused import ROUTING_LIMITS
from precision.errors import UnsupportedOnChip

_FEWER = "Send each token to fewer experts."


@operator
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> Tensors:
    """The `k` largest shares of a softmax over the experts, those experts, and `row_idx`.

    The shares are not renormalised, and have no gradient. Ties go to the lower expert.
    `row_idx[r, j]` is `j * rows + r`.

    Args:
        x: Logits, `[rows, E]` or `[B, S, E]`.
        finished: A bool for each row. A row where it is true gets the expert E.
        k: How many experts each row gets.

    >>> x = torch.tensor([[0.0, -99.0, 0.0]]).half().npu()
    >>> [y.tolist() for y in torch_npu.npu_moe_gating_top_k_softmax(x, k=2)]
    [[[0.5, 0.5]], [[0, 2]], [[0, 1]]]
    """
    name = "npu_moe_gating_top_k_softmax"
    check_operands(name, x, finished)
    check_dtype(name, FLOATS, x=x)
    check_dtype(name, [torch.bool], finished=finished)
    if x.dim() not in (2, 3) or not 0 < k <= x.shape[-1]:
        raise ValueError(
            f"{name} takes [rows, E] or [B, S, E] and 0 < k <= E, not {tuple(x.shape)} and k={k}."
        )
    check_limit(name, "a k", k, ROUTING_LIMITS.gated, _FEWER)
    if finished is None:
        finished = torch.zeros(x.shape[:-1], dtype=torch.bool, device="cpu")
    elif finished.shape != x.shape[:-1]:
        shapes = f"{tuple(x.shape[:-1])}, not {tuple(finished.shape)}"
        raise ValueError(f"{name} needs finished of {shapes}.")
    function = dispatched(routing.GATING, k=integer(k, "k"))
    return without_gradient(name, lambda: differentiable(function, x, finished), x)


def _check_not_padded(name: str, padded_mode: bool, restore_shape: object = None) -> None:
    if padded_mode or restore_shape:
        argument = "padded_mode" if padded_mode else "restore_shape"
        raise UnsupportedOnChip(
            f"{name} on {current_chip().name} does not support {argument}. Leave it out, or move "
            "padded tokens with index_select and index_add."
        )


@operator
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> Tensors:
    """A copy of each token for each of its experts, sorted by expert, and where each copy went.

    The second result is int32 `[T * k]`, for `npu_moe_token_unpermute`. It lists dropped rows too.

    Args:
        tokens: `[T, H]`.
        indices: Each token's experts, `[T]` or `[T, k]`.
        num_out_tokens: How many rows to keep, or if negative to drop. None and 0 keep all.
        padded_mode: A device does not support it.

    >>> tokens, experts = torch.tensor([[1.0], [2.0]]).npu(), torch.tensor([[2, 0], [1, 0]]).npu()
    >>> [y.flatten().tolist() for y in torch_npu.npu_moe_token_permute(tokens, experts)]
    [[1.0, 2.0, 2.0, 1.0], [3, 0, 2, 1]]
    """
    name = "npu_moe_token_permute"
    _check_not_padded(name, padded_mode)
    check_dtype(name, FLOATS, tokens=tokens)
    check_dtype(name, [torch.int32, torch.int64], indices=indices)
    experts = indices[:, None] if indices.dim() == 1 else indices
    if (
        (tokens.dim(), experts.dim()) != (2, 2)
        or len(tokens) != len(experts)
        or not experts.size(1)
    ):
        shapes = f"{tuple(tokens.shape)} and {tuple(indices.shape)}"
        raise ValueError(f"{name} takes tokens [T, H] and indices [T] or [T, k], not {shapes}.")
    count, largest = experts.numel(), int(values_of(experts).max(initial=0))
    check_limit(name, "a k", experts.shape[1], ROUTING_LIMITS.permuted, _FEWER)
    check_limit(name, "a number of indices", count, ROUTING_LIMITS.sort_key, "Split the batch.")
    check_limit(name, "an index", largest, ROUTING_LIMITS.sort_key, "Number the experts from 0.")
    kept = len(range(count)[: num_out_tokens or None])
    return linear_kernel(name, dispatched(routing.PERMUTE, kept=kept), tokens, experts)


@operator
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """For each token, the weighted sum of its k rows: in order, in float32, and rounded once.

    Dropped rows, and rows whose probability is 0, are skipped.

    Args:
        permuted_tokens: `[rows, H]`.
        sorted_indices: The second result of `npu_moe_token_permute`.
        probs: The weights, `[T, k]`. Without them k is 1, so no rows are summed.
        padded_mode, restore_shape: A device does not support them.

    >>> rows, places = torch.tensor([[2.0], [8.0]]).npu(), torch.tensor([1, 0]).int().npu()
    >>> torch_npu.npu_moe_token_unpermute(rows, places, torch.tensor([[0.25, 0.5]]).npu())
    tensor([[3.]], device='npu:0')
    """
    name = "npu_moe_token_unpermute"
    _check_not_padded(name, padded_mode, restore_shape)
    check_dtype(name, FLOATS, permuted_tokens=permuted_tokens, probs=probs)
    check_dtype(name, [torch.int32], sorted_indices=sorted_indices)
    if probs is None:
        probs = torch.ones(sorted_indices.numel(), 1, dtype=torch.float32, device="cpu")
    operands = (permuted_tokens, sorted_indices, probs)
    ranks = tuple(x.dim() for x in operands)
    if ranks != (2, 1, 2) or probs.numel() != len(sorted_indices) or not probs.shape[1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in operands)
        raise ValueError(f"{name} takes [rows, H], [T * k] and probs of [T, k], not {shapes}.")
    check_limit(name, "a k", probs.shape[1], ROUTING_LIMITS.permuted, _FEWER)
    if (least := values_of(sorted_indices).min(initial=0)) < 0:
        raise IndexError(
            f"{name}: sorted_indices holds {least}. To drop a row, give it an index past the last."
        )
    places = sorted_indices.reshape(probs.shape)
    function = dispatched(routing.UNPERMUTE)
    if probs.requires_grad:  # Only their gradient reads the tokens.
        return differentiable(function, permuted_tokens, probs, places)[0]
    return linear_kernel(name, function, permuted_tokens, probs, places)[0]
