"""The `aten` forms of norms and `nll_loss`, which also return what their backward kernels read.

Most calls never reach them, for `norms.py` and `losses.py` replace the functions that call them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.dispatch.refusals import check_parameters
from npu_emu.ops.vector.normalization.channels import group_norm_and_statistics
from npu_emu.ops.vector.normalization.rows import normalise_layer
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import Pullback
from npu_emu.torch.execution.launch import dispatched, launch
from npu_emu.torch.kernels.composites.losses import class_loss_of_arrays
from npu_emu.torch.kernels.registry import kernel
from precision.adapter import Rule, norms
from precision.policy.kernel_choice import eager_choice
from precision.policy.numbers import rules_apply


def _holds(rule: Rule[bool]) -> bool:
    return eager_choice(rule, origins.current().settings)


@kernel("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Sequence[Tensor]:
    if not _holds(norms.LAYER_NORM_SAVES_FLOAT32):
        return NotImplemented
    rule = norms.LAYER_NORM_PARAMETERS
    check_parameters("layer_norm", rule, x, (weight, bias), origins.current().context)
    function = dispatched(normalise_layer, shape=tuple(shape), eps=eps, saves=True)
    return tuple(launch(function, x, weight, bias))


@kernel("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Sequence[Tensor]:
    fits = x.shape[:2] == (samples, channels) and math.prod(x.shape[2:]) == area
    if not (fits and _holds(norms.GROUP_NORM_SAVES_INPUT_DTYPE)):
        return NotImplemented
    rule = norms.GROUP_NORM_PARAMETERS
    check_parameters("group_norm", rule, x, (weight, bias), origins.current().context)
    return launch(dispatched(group_norm_and_statistics, groups=groups, eps=eps), x, weight, bias)


def _suits_nll_loss(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    has_vector = weight is None or weight.dim() == 1
    return has_vector and target.dim() == x.dim() - 1 and rules_apply(origins.current().settings)


@kernel("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Sequence[Tensor]:
    if not _suits_nll_loss(x, target, weight):
        return NotImplemented
    check_parameters("nll_loss", norms.CLASS_WEIGHTS, x, (weight,), origins.current().context)
    loss = launch(class_loss_of_arrays(reduction, ignored, logits=False), x, target, weight)
    # The host may add up the total weight, for `_nll_loss_backward` does not read it.
    labels = target[target != ignored].long()
    is_kept = reduction or x.dim() == 1
    total = (len(labels) if weight is None else weight[labels].float().sum()) if is_kept else 0
    return loss, torch.as_tensor(total).to(x.dtype)


@kernel("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    if not _suits_nll_loss(x, target, weight):
        return NotImplemented
    function = class_loss_of_arrays(reduction, ignored, logits=False)
    return launch(Pullback(function, (True, False, False)), x, target, weight, dy)[0]
