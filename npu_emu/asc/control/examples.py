"""A decorator that appends a one-call doctest to a function's docstring."""

import inspect
from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])


def example(arguments: str = "", gives: str = "") -> Callable[[Function], Function]:
    """Append a doctest in which the function, called with `arguments`, prints `gives`."""

    def decorate(function: Function) -> Function:
        call = f">>> with asc.interactive():\n...     asc.{function.__name__}({arguments})"
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{call}\n{gives}"
        return function

    return decorate
