"""`torch.func` on the device.

A transform wraps its inputs in plain tensors that say they are on the CPU, so calls on them would
miss autocast and `kernels/composites.py`. A `TorchFunctionMode` therefore sets the class of each
wrapper of a device tensor to our `Tensor`, so that calls on wrappers take the usual path.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.execution.gradients import KernelFunction, differentiable, save_for_backward
from npu_emu.torch.features.refusals import NO_GRAPHS
from npu_emu.torch.routing import function_calls
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import CopyToDevice, Tensor, index_of, moved, tensors_in
from npu_emu.torch.tensors.transfers import REPLACED


def _claim_wrappers(*values: object) -> bool:
    """Give `torch.func`'s wrappers of NPU tensors our class; say if any value is on an NPU."""
    return bool({index_of(x) for x in tensors_in(values)} - {None})


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function, kwargs = REPLACED.get(function, function), kwargs or {}
        was_plain = bool(args) and type(args[0]) is torch.Tensor
        is_on_device = _claim_wrappers(*args, *kwargs.values())
        if was_plain and isinstance(args[0], Tensor):  # Its class changed: look `function` up anew.
            name = getattr(function, "__name__", "")
            if name == "__get__" and (attribute := getattr(function.__self__, "__name__", None)):
                return getattr(args[0], attribute)
            if name in vars(Tensor) and function is getattr(torch.Tensor, name):
                return getattr(Tensor, name)(*args, **kwargs)
        if function is private.apply_transformed:
            with self:  # Keep this TorchFunctionMode on inside the autograd function.
                result = torch.overrides.redispatch_function(function, kinds, args, kwargs)
        elif is_on_device and function_calls.is_made_of_calls(function):
            with self:  # Stay in this mode, to see inner calls' `torch.func` wrapper tensors.
                result = function_calls.call(Tensor, function, kinds, args, kwargs)
        else:
            result = function(*args, **kwargs)
        _claim_wrappers(result)
        return result


_MODE: Any = _Mode()


def _switching_mode(switch: Callable[[], object], original: Function) -> Function:
    """Wrap a function that begins or ends a `torch.func` transform, to call `switch` first."""

    @functools.wraps(original)
    def call(*args: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            switch()
        return original(*args)

    return call


entering = functools.partial(_switching_mode, _MODE.__enter__)
leaving = functools.partial(_switching_mode, lambda: _MODE.__exit__(None, None, None))


class _Copy(CopyToDevice):
    @staticmethod
    def forward(x: torch.Tensor, index: int | None) -> Any:  # type: ignore[override]
        return moved(x, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.source, ctx.target = index_of(inputs[0]), inputs[1]

    @staticmethod
    def vmap(info: object, axes: list[int], x: torch.Tensor, index: int | None) -> Any:
        return moved(x, index), axes[0]


class _Kernel(KernelFunction):
    @staticmethod
    def forward(function: Function, _: bool, __: object, *operands: torch.Tensor) -> Any:  # type: ignore[override]
        # Unused: the fusion flag, and the overflow rule, which holds `torch.func` wrapper tensors.
        return differentiable(function, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_for_backward(ctx, inputs[0], inputs[3:], output)

    @staticmethod
    def vmap(
        info: Any, axes: Any, function: Function, _: bool, __: object, *operands: torch.Tensor
    ) -> Any:
        """Run `function` once per sample, so each result is bit-identical to an unbatched one."""
        if not info.batch_size:
            raise NotImplementedError("npu-emu cannot vmap this operator over an empty batch.")

        def sample(i: int) -> tuple[torch.Tensor, ...]:
            pairs = zip(operands, axes[3:], strict=True)
            parts = (x if axis is None else x.select(axis, i) for x, axis in pairs)
            return differentiable(function, *parts)

        return tuple(map(torch.stack, zip(*map(sample, range(info.batch_size)), strict=True))), 0


# autograd.Functions' twins with `setup_context`, which `torch.func` needs but which slows calls.
_TRANSFORMABLE: dict[type, type] = {CopyToDevice: _Copy, KernelFunction: _Kernel}


def transformable(function: type) -> type:
    """The `autograd.Function` `function`, or under `torch.func` its `setup_context` variant."""
    if function not in _TRANSFORMABLE:
        return function
    if private.is_making_graph():  # `make_fx` would take our kernels' results for constants.
        raise NotImplementedError(NO_GRAPHS)
    if not private.is_transforming():
        return function
    if private.is_functionalizing():
        raise NotImplementedError(
            "npu-emu cannot functionalize a copy between devices, or an operator that the chip "
            "runs whole, such as a norm, a loss or attention."
        )
    return _TRANSFORMABLE[function]
