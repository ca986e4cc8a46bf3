"""The table of kernels, by the names of PyTorch's operators."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel(NamedTuple):
    """A function of an operator's arguments. It returns `NotImplemented` for a case that it lacks.

    Attributes:
        function: It runs `on_host`, and returns CPU tensors.
        fuses: Whether it reads tensors only through `launch_flat`, `launch_rows` and `dense`.
        takes_any_dtype: Whether it also wants integers, float64 and empty tensors.
        is_composite: Whether it instead calls other operators, on device tensors.
    """

    function: Callable[..., Any]
    fuses: bool = False
    takes_any_dtype: bool = False
    is_composite: bool = False


_KERNELS: dict[str, Kernel] = {}


def kernel(names: str, **traits: bool) -> Callable[[Function], Function]:
    """Register a function for operators such as "add", or overloads such as "max.default"."""

    def register(function: Function) -> Function:
        _KERNELS.update(dict.fromkeys(names.split(), Kernel(function, **traits)))
        return function

    return register


composite = functools.partial(kernel, is_composite=True)


@functools.cache
def find(op: Any) -> Kernel | None:
    """An operator's kernel. Its `out=` forms have none, and run as the plain ones."""
    if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
        return None
    return _KERNELS.get(f"{op._opname}.{op._overloadname}") or _KERNELS.get(op._opname)
