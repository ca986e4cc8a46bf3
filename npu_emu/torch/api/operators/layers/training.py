"""torch_npu's own linear layer, cross-entropy and AdamW step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.dispatch.arguments import integer
from npu_emu.ops.fused import training
from npu_emu.torch.api.operators.checks import (
    FLOATS,
    check_dtype,
    check_limit,
    current_chip,
    warn_of,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import Tensors, one_kernel
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.tensors.tensor import NAME
from precision.adapter.fused import MOST_CROSS_ENTROPY_ROWS
from precision.errors import UnsupportedOnChip, choose

_REDUCTIONS = {name: name for name in ("mean", "sum", "none")}
_DEFAULT_IGNORED = -100


@operator
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias` by `mm` or `addmm`, for matrices only. Autocast leaves it alone.

    >>> x, weight = torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]]).npu()
    >>> torch_npu.npu_linear(x, weight, torch.tensor([0.5]).npu()).tolist()
    [[11.5]]
    """
    check_dtype("npu_linear", FLOATS, input=input, weight=weight, bias=bias)
    if (input.dim(), weight.dim()) != (2, 2):
        raise ValueError(
            f"npu_linear takes two matrices, not {tuple(input.shape)} and {tuple(weight.shape)}. "
            "Merge the leading axes with reshape, or use F.linear."
        )
    with torch.autocast(NAME, enabled=False):
        return input.mm(weight.t()) if bias is None else torch.addmm(bias, input, weight.t())


@operator
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = _DEFAULT_IGNORED,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> Tensors:
    """CrossEntropyLoss as one kernel: the loss, the log-probabilities, and two empty tensors.

    The loss is `[1]`, or `[N]` for "none". Its backward pass reads the rounded log-probabilities.

    Args:
        input: Logits, `[N, C]`.
        target: int64 labels, `[N]`. One that is out of range gives NaN.
        weight: A float32 factor for each class.
        reduction: "mean", "sum" or "none".
        ignore_index: A label that does not count.
        label_smoothing: The share of the target that is spread evenly over all classes.
        lse_square_scale_for_zloss, return_zloss: A device does not support them.

    >>> x, target = torch.tensor([[0.0, -200.0]]).npu(), torch.tensor([1]).npu()
    >>> [y.tolist() for y in torch_npu.npu_cross_entropy_loss(x, target)]
    [[200.0], [[0.0, -200.0]], [], []]
    """
    name, reduction = "npu_cross_entropy_loss", choose("reduction", reduction, _REDUCTIONS)
    check_dtype(name, FLOATS, input=input)
    check_dtype(name, [torch.int64], target=target)
    check_dtype(name, [torch.float32], weight=weight)
    _check_classes(input, target, weight)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if lse_square_scale_for_zloss or return_zloss:
        raise UnsupportedOnChip(
            f"{name} on {current_chip().name} does not support a z-loss. Leave out "
            "lse_square_scale_for_zloss and return_zloss, and compute it with torch.logsumexp."
        )

    options = {"reduction": reduction, "ignored": integer(ignore_index, "ignore_index")}
    function = dispatched(training.cross_entropy, smoothing=float(label_smoothing), **options)
    loss, log_prob = one_kernel(name, function, input, target, weight)
    is_weighted = weight is not None or ignore_index != _DEFAULT_IGNORED
    if loss.requires_grad and (label_smoothing or (reduction == "mean" and is_weighted)):
        loss.register_hook(_warn_of_undocumented_gradient)
    return loss, log_prob, input.new_empty(0), input.new_empty(0)


def _check_classes(x: Tensor, target: Tensor, weight: Tensor | None) -> None:
    name = "npu_cross_entropy_loss"
    is_weight_right = weight is None or weight.shape == x.shape[1:]
    if x.dim() != 2 or not x.shape[1] or target.shape != x.shape[:1] or not is_weight_right:
        shapes = ", ".join(str(tuple(y.shape)) for y in (x, target, weight) if y is not None)
        raise ValueError(f"{name} takes input [N, C], target [N] and weight [C], not {shapes}.")
    check_limit(name, "an N", len(x), MOST_CROSS_ENTROPY_ROWS, "Split the batch.")


def _warn_of_undocumented_gradient(gradient: Tensor) -> None:
    problem = (
        "A device's backward pass is documented only without label_smoothing and, for the mean, "
        "with the default weight and ignore_index."
    )
    fact = "fused.cross_entropy_backward"
    warn_of("npu_cross_entropy_loss", gradient, problem, "Use F.cross_entropy.", fact)


@operator
def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Tensor] | None = None,
) -> Tensors:
    """One AdamW step, which overwrites and returns the tensors in `out`.

    All seven numbers are first rounded to the dtype of `grad`. So in float16 an `epsilon` of 1e-8
    is 0, and in bfloat16 a `beta2` of 0.999 is 1.

    Args:
        beta1_power, beta2_power: Each beta to the power of the number of steps before this one.
        lr, weight_decay, beta1, beta2, epsilon: As in `torch.optim.AdamW`.
        grad: The gradient.
        max_grad_norm: For `amsgrad`, the largest second moment so far. It is only read.
        amsgrad: Whether to divide by the larger of that and the new second moment.
        maximize: Whether to climb the gradient.
        out: The parameter, its first moment and its second moment.

    >>> var, m, v, grad = torch.tensor([[1.0], [0.0], [0.0], [2.0]]).npu()
    >>> numbers = (1, 1, 0.25, 1, 0.5, 0.75, 0)
    >>> _ = torch_npu.npu_apply_adam_w(*numbers, grad, None, False, False, out=(var, m, v))
    >>> var.item(), m.item(), v.item()
    (0.5, 1.0, 1.0)
    """
    name, largest = "npu_apply_adam_w", max_grad_norm if amsgrad else None
    if out is None or len(out) != 3:
        raise RuntimeError(f"{name} updates tensors in place, so it needs out=(var, m, v).")
    if amsgrad and largest is None:
        raise RuntimeError(f"{name} with amsgrad needs max_grad_norm, the largest v so far.")
    var, m, v = out
    check_dtype(name, FLOATS, var=var, m=m, v=v, grad=grad, max_grad_norm=largest)
    shapes = [tuple(x.shape) for x in (*out, grad, largest) if x is not None]
    if len(set(shapes)) > 1:
        raise ValueError(f"{name} takes tensors of one shape, not {', '.join(map(str, shapes))}.")

    numbers = (beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon)
    hyperparameters = torch.tensor(list(map(float, numbers)), dtype=torch.float32, device="cpu")
    function = dispatched(training.adamw_step, maximize=bool(maximize))
    with torch.no_grad():
        results = differentiable(function, *out, grad, largest, hyperparameters)
        return tuple(old.copy_(new) for old, new in zip(out, results, strict=True))
