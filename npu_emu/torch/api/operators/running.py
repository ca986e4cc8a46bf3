"""Running an operator's kernels: with a gradient, without one, or for tensors on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec

import torch
from torch import Tensor

import npu_emu as ne
from npu_emu.dispatch.refusals import refuse
from npu_emu.torch import private
from npu_emu.torch.api.operators.checks import check_operands
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.gradients import Pullback, differentiable
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME, index_of, tensors_in

Tensors = tuple[Tensor, ...]
P = ParamSpec("P")


def one_kernel(name: str, function: Function, *operands: Tensor | None) -> Tensors:
    """Run the operator `name`, a `function` of arrays. Its first result has a gradient."""
    check_operands(name, *operands)
    return differentiable(function, *operands)


class _WithOwnBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, function: Function, _: Function, *operands: Tensor | None) -> Tensors:
        return differentiable(function, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.operator, _, ctx.gradient, _, *others = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output[1:], *others)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        of_others = ctx.needs_input_grad[4:]
        if any(of_others) or any(x is not None for x in later):
            raise NotImplementedError(
                f"{ctx.operator} has only a first derivative, for its first operand. Detach its "
                "other operands, or use PyTorch's operators."
            )
        dx = None if dy is None else ctx.gradient(dy, *ctx.saved_tensors)
        return None, None, None, dx, *(None for _ in of_others)


def with_own_backward(
    name: str, function: Function, backward: Function, x: Tensor, *others: Tensor | None
) -> Tensors:
    """Run the operator `name`, a `function` of arrays, without keeping `x` for its gradient.

    That gradient is `backward(dy, *later, *others)`, where `dy` is the gradient of the first
    result, and `later` are the other results. All are tensors.
    """
    apply: Callable[..., Tensors] = _WithOwnBackward.apply
    first, *later = apply(name, function, backward, x, *others)
    return first, *(y.detach() for y in later)


def linear_kernel(name: str, function: Function, x: Tensor, *others: Tensor) -> Tensors:
    """`with_own_backward` for a `function` that is linear in `x`, and takes `others` too."""
    pullback, shape = Pullback(function, (True, *(False for _ in others))), x.shape

    def backward(dy: Tensor, *saved: Tensor) -> Tensor:
        anything = dy.new_zeros(()).expand(shape)  # The gradient does not depend on `x`.
        return differentiable(pullback, anything, *saved[-len(others) :], dy)[0]

    return with_own_backward(name, function, backward, x, *others)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Sequence[Tensor]], *_: object) -> Tensors:
        ctx.operator = name
        # Autograd would forbid writing to a result that is a view.
        return tuple(x.detach() for x in run())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.operator} has no gradient in torch_npu. Call it in the forward method of a "
            "torch.autograd.Function with a backward of your own, or detach its operands."
        )


def without_gradient(
    name: str, run: Callable[[], Sequence[Tensor]], *operands: Tensor | None
) -> Tensors:
    """The results of `run()`, which reads `operands`. A backward pass through them raises."""
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)):
        return tuple(run())
    if private.is_transforming():
        raise NotImplementedError(f"{name} has no gradient. In torch.func, detach its operands.")
    return _WithoutGradient.apply(name, run, *operands)  # type: ignore[no-untyped-call]


def forward_kernel(name: str, function: Function, *operands: Tensor | None) -> Tensors:
    """Run the operator `name`, a `function` of arrays, which has no gradient."""
    check_operands(name, *operands)
    readable = [  # NumPy has no dtype for a pair of FP4 values.
        x.view(torch.uint8) if x is not None and x.dtype == torch.float4_e2m1fn_x2 else x
        for x in operands
    ]
    return without_gradient(name, lambda: differentiable(function, *readable), *operands)


def also_for_cpu_tensors(function: Callable[P, Tensors]) -> Callable[P, Tensors]:
    """Let an operator run, as a porting problem, when all its tensors are on the CPU.

    Some libraries call it wherever a model is, once they find `torch_npu`. It then runs on the
    device in float32, and its first result comes back in the dtype of its first tensor.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensors:
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not tensors or not all(index_of(x) is None and x.is_cpu for x in tensors):
            return function(*args, **kwargs)
        problem = "A device takes no CPU tensors here. Libraries pass them once they see torch_npu."
        remedy = "Move the model to the NPU, or run it in a process without torch_npu."
        refuse(origins.here().context(), function.__name__, problem, remedy, "frontend.cpu_tensors")
        with ne.settings(chip="cpu"):  # The chosen chip may lack the kernel.
            named = {name: _on_device(x) for name, x in kwargs.items()}
            first, *others = (y.cpu() for y in function(*map(_on_device, args), **named))
        return first.to(tensors[0].dtype), *others

    return call


def _on_device(argument: Any) -> Any:
    """A float tensor's copy on the current NPU, in float32. Anything else as it is."""
    is_float = isinstance(argument, Tensor) and argument.is_floating_point()
    return argument.float().to(NAME) if is_float else argument
