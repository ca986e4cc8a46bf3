"""A user's program, in whichever framework, as something that the accuracy tools can run."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from npu_emu.transform.api import emulate


class FrontEnd(NamedTuple):
    """A framework other than JAX.

    Attributes:
        runnable: As the function of that name, but None for a program that is not its own.
        plain: Its containers as tuples and dicts. Anything else stays as it is.
    """

    runnable: Callable[..., Callable[[], Any] | None]
    plain: Callable[[Any], Any]


front_ends: list[FrontEnd] = []


def runnable(
    fn: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[], Any]:
    """A function that runs `fn(*args)` on the emulated chip, to its end."""
    for front_end in front_ends:
        if run := front_end.runnable(fn, args, options):
            return run
    torch = sys.modules.get("torch")
    if torch and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in (fn, *args)):
        raise TypeError("For a PyTorch program, first import npu_emu.torch.")
    emulated = emulate(fn, **options)
    return lambda: jax.block_until_ready(emulated(*args))


def plain(result: Any) -> Any:
    """A program's result, in containers that JAX knows."""
    for front_end in front_ends:
        result = front_end.plain(result)
    return result
