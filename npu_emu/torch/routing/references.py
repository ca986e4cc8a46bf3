"""Running device tensors on PyTorch's own CPU kernels, as a reference for the chip.

The tensors stay on the device, so that a model's `.npu()`, its autocast and its random draws mean
what they mean on the chip. Only the arithmetic is replaced.
"""

import enum

import torch

from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import generators
from npu_emu.torch.kernels.draws import survivors
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import tensors_in


class Arithmetic(enum.Enum):
    """What computes the operators of device tensors, in a run that is compared with others."""

    EMULATED = enum.auto()
    CPU = enum.auto()
    REORDERED_CPU = enum.auto()  # Products are summed in another order.
    FLOAT64 = enum.auto()


arithmetic = PerThread[Arithmetic | None](None)  # None outside a comparison.

_aten = torch.ops.aten
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
# For each matrix product, the position of its left factor among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_SUM_PRODUCTS = (*_PRODUCTS, "convolution", "convolution_backward")


def is_on_cpu() -> bool:
    """Whether PyTorch's CPU kernels stand in for the chip's."""
    return arithmetic.value not in (None, Arithmetic.EMULATED)


def held_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a tensor that the program asks to have `dtype`."""
    return torch.float64 if arithmetic.value is Arithmetic.FLOAT64 and dtype in _NARROW else dtype


def run(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """The result of `op` in the current `arithmetic`, or NotImplemented for the usual route."""
    if op is _aten.bernoulli_.float and kwargs.get("generator") is None:
        # Chips differ in whether attention is fused, so its dropout must draw alike either way.
        with on_host():
            return args[0].copy_(survivors(args[0].shape, 1 - [*args, 0.5][1]))
    name = schemas.aten_name(op)
    if not (is_on_cpu() and name) or generators.takes_generator(op):
        return NotImplemented
    with on_host():
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            kept = survivors(args[0].shape, args[1])
            return args[0] * kept / (1 - args[1]), kept
        if arithmetic.value is Arithmetic.FLOAT64:
            return _in_float64(op, args, kwargs)
        try:
            if arithmetic.value is Arithmetic.REORDERED_CPU and name in _SUM_PRODUCTS:
                return _reordered(op, name, args, kwargs)
            return op(*args, **kwargs)
        except RuntimeError:  # The CPU lacks some dtypes, and mixtures of them, that a chip takes.
            return NotImplemented


def _in_float64(op: Operator, args: Args, kwargs: Kwargs) -> object:
    def widened(x: object) -> object:
        if isinstance(x, torch.Tensor):
            return x.double() if x.dtype in _NARROW else x
        if isinstance(x, list):
            return list(map(widened, x))
        return held_as(x) if isinstance(x, torch.dtype) else x

    written, names = schemas.written_names(op), schemas.argument_names(op)
    given = [x if name in written else widened(x) for name, x in zip(names, args, strict=False)]
    named = {name: x if name in written else widened(x) for name, x in kwargs.items()}
    result = op(*given, **named)
    return result if written else widened(result)


def _reordered(op: Operator, name: str, args: Args, kwargs: Kwargs) -> object:
    """Run a 16-bit product by float32's kernel, and a wider one with its terms in reverse order."""
    dtype, *others = {x.dtype for x in tensors_in(args)}
    if schemas.written_names(op) or others or dtype not in _NARROW:
        return op(*args, **kwargs)
    if dtype != torch.float32:
        result = op(*private.tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return private.tree_map_only(torch.Tensor, lambda x: x.to(dtype), result)
    given = list(args)
    if (left := _PRODUCTS.get(name)) is not None:
        given[left : left + 2] = args[left].flip(-1), args[left + 1].flip(-2)
    elif name == "convolution" and not args[6] and args[8] == 1:  # Neither transposed nor grouped.
        given[:2] = args[0].flip(1), args[1].flip(1)
    return op(*given, **kwargs)
