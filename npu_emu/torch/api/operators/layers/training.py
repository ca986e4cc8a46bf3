"""torch_npu's own linear layer, cross-entropy and AdamW step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.dispatch.arguments import integer
from npu_emu.dispatch.python_numbers import rounded_on_host
from npu_emu.ops.fused import training
from npu_emu.torch.api.operators.arguments import number, view_of
from npu_emu.torch.api.operators.checks import (
    FLOATS,
    check_dtype,
    check_limit,
    current_chip,
    warn_of,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import Tensors, with_own_backward
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.tensors.tensor import NAME, dtype_name
from precision.adapter.fused import ADAMW_NUMBERS, MOST_CROSS_ENTROPY_ROWS
from precision.adapter.numbers import Handling
from precision.errors import UnsupportedOnChip, choose
from precision.formats import Format, data_type
from precision.policy.numbers import handling_of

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
        target: int64 labels, `[N]`. One that is out of range raises.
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
    ignored = integer(ignore_index, "ignore_index")
    _check_labels(target, input.shape[1], ignored)
    smoothing = number(name, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if lse_square_scale_for_zloss or return_zloss:
        raise UnsupportedOnChip(
            f"{name} on {current_chip().name} does not support a z-loss. Leave out "
            "lse_square_scale_for_zloss and return_zloss, and compute it with torch.logsumexp."
        )

    options = {"reduction": reduction, "ignored": ignored, "smoothing": smoothing}
    is_weighted = weight is not None or ignored != _DEFAULT_IGNORED

    def backward(dy: Tensor, *saved: Tensor | None) -> Tensor:
        if smoothing or (reduction == "mean" and is_weighted):
            _warn_of_undocumented_gradient(dy)
        return differentiable(dispatched(training.cross_entropy_gradient, **options), dy, *saved)[0]

    function = dispatched(training.cross_entropy, **options)
    loss, log_prob = with_own_backward(name, function, backward, input, target, weight)
    return loss, log_prob, input.new_empty(0), input.new_empty(0)


def _check_classes(x: Tensor, target: Tensor, weight: Tensor | None) -> None:
    name = "npu_cross_entropy_loss"
    is_weight_right = weight is None or weight.shape == x.shape[1:]
    if x.dim() != 2 or not x.shape[1] or target.shape != x.shape[:1] or not is_weight_right:
        shapes = ", ".join(str(tuple(y.shape)) for y in (x, target, weight) if y is not None)
        raise ValueError(f"{name} takes input [N, C], target [N] and weight [C], not {shapes}.")
    check_limit(name, "an N", len(x), MOST_CROSS_ENTROPY_ROWS, "Split the batch.")


def _check_labels(target: Tensor, classes: int, ignored: int) -> None:
    if (labels := view_of(target)) is None:
        return
    stray = labels[(labels != ignored) & ((labels < 0) | (labels >= classes))]
    if stray.size:
        raise IndexError(
            f"npu_cross_entropy_loss: target holds {stray[0]}, but there are {classes} classes. "
            "To leave a label out, give it as ignore_index."
        )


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

    given = (beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon)
    numbers = [number(name, "each of its first seven arguments", x) for x in given]
    _check_betas(grad, beta1=float(beta1), beta2=float(beta2))
    hyperparameters = torch.tensor(numbers, dtype=torch.float32, device="cpu")
    function = dispatched(training.adamw_step, maximize=bool(maximize))
    with torch.no_grad():
        results = differentiable(function, *out, grad, largest, hyperparameters)
        return tuple(old.copy_(new) for old, new in zip(out, results, strict=True))


def _check_betas(grad: Tensor, **betas: float) -> None:
    """Report each of the `betas` that is rounded up to 1, beside the gradient `grad`."""
    format = data_type(dtype_name(grad.dtype))
    assert isinstance(format, Format)
    if handling_of(ADAMW_NUMBERS, format, origins.here().settings) is not Handling.ROUNDED:
        return
    for argument, beta in betas.items():
        if beta < 1 == rounded_on_host(beta, format):
            problem = (
                f"A device rounds {argument}={beta:g} to 1 in {format}, so its moment never "
                "changes, and the first step divides 0 by 0."
            )
            remedy = "Give the gradient in float32."
            warn_of("npu_apply_adam_w", grad, problem, remedy, ADAMW_NUMBERS.fact)
