"""`torch.func` on the device.

A transform hands its function wrappers: plain tensors that say they are on the CPU, and whose calls
would miss autocast and the operators that stay whole. While one runs, a mode gives each wrapper of
a device tensor the device's class, so that its calls take the same path as any others.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.execution.gradients import KernelFunction, Pullback, differentiable
from npu_emu.torch.features.refusals import NO_GRAPHS
from npu_emu.torch.routing import function_calls
from npu_emu.torch.tensors.tensor import Tensor, index_of, tensors_in
from npu_emu.torch.tensors.transfers import REPLACED, CopyToDevice, moved

Function = Callable[..., Any]


def _claim_wrappers(*values: Any) -> bool:
    """Give wrappers their class, as `index_of` does, and say whether any value is on a device."""
    return bool({index_of(x) for x in tensors_in(values)} - {None})


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function, kwargs = REPLACED.get(function, function), kwargs or {}
        was_plain = bool(args) and type(args[0]) is torch.Tensor
        is_on_device = _claim_wrappers(*args, *kwargs.values())
        if was_plain and isinstance(args[0], Tensor):  # Python took the member of a CPU tensor.
            name = getattr(function, "__name__", "")
            if name == "__get__" and (attribute := getattr(function.__self__, "__name__", None)):
                return getattr(args[0], attribute)
            if name in vars(Tensor) and function is getattr(torch.Tensor, name):
                return getattr(Tensor, name)(*args, **kwargs)
        if function is private.apply_transformed:
            with self:  # The function's own calls are the ones to see.
                result = torch.overrides.redispatch_function(function, kinds, args, kwargs)
        elif is_on_device and function_calls.is_made_of_calls(function):
            with self:  # Its inner calls make wrappers too.
                result = function_calls.call(Tensor, function, kinds, args, kwargs)
        else:
            result = function(*args, **kwargs)
        _claim_wrappers(result)
        return result


_MODE: Any = _Mode()


def entering(original: Function) -> Function:
    """The function by which a transform begins."""

    @functools.wraps(original)
    def enter(*args: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _MODE.__enter__()
        return original(*args)

    return enter


def leaving(original: Function) -> Function:
    """The function by which a transform ends."""

    @functools.wraps(original)
    def leave() -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _MODE.__exit__(None, None, None)
        return original()

    return leave


class _Copy(CopyToDevice):
    @staticmethod
    def forward(x: torch.Tensor, index: int | None) -> Any:  # type: ignore[override]
        return moved(x, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.source, ctx.target = index_of(inputs[0]), inputs[1]

    @staticmethod
    def vmap(info: Any, axes: Any, x: torch.Tensor, index: int | None) -> Any:
        return moved(x, index), axes[0]


class _Kernel(KernelFunction):
    @staticmethod
    def forward(function: Function, _: Any, __: Any, *operands: Any) -> Any:  # type: ignore[override]
        # The quicker way and the rule for masks have closed over wrappers, so they are left out.
        return differentiable(function, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[3:])
        ctx.count = len(output) if isinstance(ctx.function, Pullback) else 1
        ctx.mark_non_differentiable(*output[ctx.count :])

    @staticmethod
    def vmap(info: Any, axes: Any, function: Function, _: Any, __: Any, *operands: Any) -> Any:
        """One launch for each sample, which so has the bits that it has by itself."""
        if not info.batch_size:
            raise NotImplementedError("npu-emu cannot vmap this operator over an empty batch.")

        def sample(i: int) -> Any:
            pairs = zip(operands, axes[3:], strict=True)
            parts = (x if axis is None else x.select(axis, i) for x, axis in pairs)
            return differentiable(function, *parts)

        return tuple(map(torch.stack, zip(*map(sample, range(info.batch_size)), strict=True))), 0


# Transforms take only functions with `setup_context`, which would slow every other call.
_TRANSFORMABLE: dict[type, type] = {CopyToDevice: _Copy, KernelFunction: _Kernel}


def transformable(function: type) -> type:
    """The form of an autograd function that the running transforms can take."""
    if function not in _TRANSFORMABLE:
        return function
    if private.is_making_graph():  # It would not see their work, and take results for constants.
        raise NotImplementedError(NO_GRAPHS)
    if not private.is_transforming():
        return function
    if private.is_functionalizing():
        raise NotImplementedError(
            "npu-emu cannot functionalize a copy between devices, or an operator that the chip "
            "runs whole, such as a norm, a loss or attention."
        )
    return _TRANSFORMABLE[function]
