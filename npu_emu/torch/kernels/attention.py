"""Attention as one operator, for PyTorch's function and for torch_npu's."""

import torch
from torch import Tensor

from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.ops.cube.attention import TRAINING, Attention, attend, attend_backward
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.tensors.host import on_host
from precision.modes import ImplMode


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    additive: Tensor | None,
    visible: Tensor | None,
    how: Attention,
    grouped: bool,
    *,
    kept: Tensor | None = None,
    sink: Tensor | None = None,
    averaged: Tensor | None = None,
    operator: VectorOperator = TRAINING,
    mode: ImplMode | None = None,
    may_average: bool = False,
) -> tuple[Tensor, ...]:
    """Run attention as one kernel. `additive` is added to the scores; `visible` masks keys.

    `kept` marks what dropout keeps, and is drawn here by default. The other arguments are those of
    `attend`. The boolean masks may be CPU tensors.
    """
    lengths = (q.shape[-2], k.shape[-2])
    with origins.running(origins.of_operands([q, k, v])), on_host():
        visible = _spanning(visible, lengths)
        if how.dropout and kept is None:
            kept = survivors((*q.shape[:-1], lengths[1]), how.dropout)
    flags = {"causal": False, "grouped": grouped, "may_average": may_average}
    function = dispatched(attend, how=how, operator=operator, mode=mode, **flags)
    operands = (q, k, v, additive, visible, kept, sink, averaged)
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"There are {k.shape[-2]} keys, but {v.shape[-2]} values.")
    return differentiable(function, *operands, rule=overflow_tracking.attention(additive, visible))


def attention_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    additive: Tensor | None,
    visible: Tensor | None,
    how: Attention,
    *rows: Tensor,
    kept: Tensor | None,
    sink: Tensor | None,
    averaged: Tensor | None,
) -> tuple[Tensor, ...]:
    """Run the backward kernel of `attention` alone. See `attend_backward` for `rows`."""
    with on_host():
        visible = _spanning(visible, (q.shape[-2], k.shape[-2]))
    operands = (q, k, v, additive, visible, kept, sink, averaged, *rows)
    with torch.no_grad():
        return differentiable(dispatched(attend_backward, how=how), *operands)


def _spanning(visible: Tensor | None, lengths: tuple[int, int]) -> Tensor:
    """A mask of visible keys, by default all, whose last two axes have the sizes `lengths`."""
    visible = torch.ones(1, 1, dtype=torch.bool) if visible is None else visible
    return visible.expand(*visible.shape[:-2], *lengths)
