"""The backward kernels of `ne`'s operators, for PyTorch's autograd."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
import torch

from npu_emu.accuracy.overflows.marks import Rule
from npu_emu.core.formulas import numbers
from npu_emu.dispatch import executors
from npu_emu.dispatch.call import scattered, selected
from npu_emu.dispatch.dispatcher import narrowed
from npu_emu.state.context import Context
from npu_emu.state.store import is_emulating, scoped
from npu_emu.torch import private
from npu_emu.torch.execution import origins, overflow_tracking
from npu_emu.torch.execution.launch import launch_or_defer
from npu_emu.torch.execution.shadows import following
from npu_emu.torch.schemas import Args, Function
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import adopt, tensors_in


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["function"], meta_fields=["wanted"]
)
@dataclasses.dataclass(frozen=True)
class Pullback:
    """The VJP of `function`: maps `(*operands, *result_gradients)` to the `wanted` gradients."""

    function: Function
    wanted: tuple[bool, ...] = (True,)

    def __call__(self, *arrays: object) -> list[jax.Array]:
        static, words = numbers.split(self, floats=not is_emulating())
        operands = [narrowed(x) if isinstance(x, np.ndarray) else x for x in (*arrays, *words)]
        with scoped({"replaying": True}) as context:
            return executors.execute(_pull(static, context), operands, context)


@functools.lru_cache(maxsize=1024)
def _pull(static: Pullback, context: Context) -> Function:
    """Build the VJP function. It is cached per `context`, as JAX's tracing reads the settings."""
    wanted = static.wanted

    def pull(*given: Any) -> list[jax.Array]:
        pullback, arrays = numbers.joined(static, given)
        operands, gradients = arrays[: len(wanted)], list(arrays[len(wanted) :])

        def forward(*changing: jax.Array) -> list[jax.Array]:
            results = pullback.function(*scattered(changing, wanted, operands))
            return jax.tree.leaves(results)[: len(gradients)]

        return list(jax.vjp(forward, *selected(operands, wanted))[1](gradients))

    return pull


def save_for_backward(ctx: Any, function: Function, operands: Args, results: Args) -> None:
    """Record on autograd's `ctx` what `KernelFunction.backward` needs."""
    ctx.function = function
    ctx.save_for_backward(*operands)
    # Unless `function` is a VJP, results after the first are statistics, with no gradient.
    ctx.count = len(results) if isinstance(function, Pullback) else 1
    ctx.mark_non_differentiable(*results[ctx.count :])


class KernelFunction(torch.autograd.Function):
    """The autograd function of an operator that has one forward and one backward kernel."""

    @staticmethod
    def forward(ctx: Any, function: Function, fuses: bool, rule: Any, *operands: Any) -> Any:
        def run() -> tuple[torch.Tensor, ...]:
            origin = origins.of_operands(list(tensors_in(operands)))
            with on_host_deferred(), origins.running(origin):
                launch = functools.partial(launch_or_defer, function, *operands, fuses=fuses)
                results = following.kernel(function, operands, launch)
                return tuple(adopt(x, origin.device) for x in tensors_in([results]))

        results = overflow_tracking.kernel(operands, rule, run)
        save_for_backward(ctx, function, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        wanted = ctx.needs_input_grad[3:]
        pullback = Pullback(ctx.function, wanted)
        found = differentiable(pullback, *ctx.saved_tensors, *gradients[: ctx.count])
        return None, None, None, *scattered(found, wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            "npu-emu has no forward-mode derivative of an operator that the chip runs whole, such "
            "as a norm, a loss or attention. Use reverse mode: grad, vjp or jacrev."
        )


def differentiable(
    function: Function,
    *operands: torch.Tensor | None,
    fuses: bool = False,
    rule: Callable[[], Rule] | None = None,
) -> tuple[torch.Tensor, ...]:
    """Run a function of arrays on device tensors, and give it a node in autograd.

    With `fuses`, `torch.compile` may fuse `function` with others. For operators that mask out
    elements, as attention does, `rule()` maps overflowed operand elements to affected results.
    """
    return KernelFunction.apply(function, fuses, rule, *operands)  # type: ignore[no-untyped-call]


def through_autograd(forward: Function, dy: torch.Tensor, *operands: torch.Tensor) -> Any:
    """For a backward operator that we lack: run its forward pass again, and differentiate that."""
    key = private.DispatchKey
    with (
        private.set_key_excluded(key.AutogradFunctionality, False),
        private.set_key_excluded(key.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [x.detach().requires_grad_() for x in operands]
        return torch.autograd.grad(forward(*leaves), leaves, dy.detach(), materialize_grads=True)
