"""The table of kernels, by the names of PyTorch's operators."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from npu_emu.torch import private, schemas

F = TypeVar("F", bound=schemas.Function)


class Kernel(NamedTuple):
    """Our implementation of a PyTorch operator. It returns `NotImplemented` for a case it lacks.

    It may raise a `TypeError` or `ValueError` for arguments that PyTorch refuses, and the user then
    sees PyTorch's error. For any other arguments, such an error is a bug, and the user sees it.

    Attributes:
        function: Takes the operator's arguments, with tensors acting as CPU ones; returns CPU ones.
        fuses: Whether `torch.compile` may fuse it. Operands may then be uncomputed, so `function`
            reads values only through `launch_or_defer`, `dense` or an `on_host` block of its own.
        takes_any_dtype: Whether it is also called for integers, float64 and empty tensors.
        is_composite: Whether the function instead calls other operators, on device tensors.
    """

    function: schemas.Function
    fuses: bool = False
    takes_any_dtype: bool = False
    is_composite: bool = False


_KERNELS: dict[str, Kernel] = {}
REPLACEMENTS: dict[object, schemas.Function] = {}  # By the PyTorch function that each replaces.


def kernel(names: str, **traits: bool) -> Callable[[F], F]:
    """Register a function for operators such as "add", or overloads such as "max.default"."""

    def register(function: F) -> F:
        _KERNELS.update(dict.fromkeys(names.split(), Kernel(function, **traits)))
        return function

    return register


composite = functools.partial(kernel, is_composite=True)
fusing = functools.partial(kernel, fuses=True)


def instead_of(original: object) -> Callable[[F], F]:
    """Register a function to take the arguments of a PyTorch function, and run in its place."""

    def register(function: F) -> F:
        REPLACEMENTS[original] = function
        return function

    return register


@functools.cache
def find(op: private.Operator) -> Kernel | None:
    """An operator's kernel, or None. `out=` forms have none: they run their functional form."""
    if not schemas.aten_name(op) or schemas.out_names(op):
        return None
    name = private.operator_name(op)
    return _KERNELS.get(f"{name}.{private.overload_name(op)}") or _KERNELS.get(name)
