"""Which rule a PyTorch call's Python numbers follow: the operator's own, or a `_foreach_`'s."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.state.threads import PerThread
from npu_emu.torch.execution import origins
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Args, Function, Kwargs
from precision.adapter import numbers
from precision.adapter.numbers import NumberRule
from precision.policy.numbers import rules_apply

# While one kernel of a device's runs as several operators: the rule for all of their numbers.
_enclosing = PerThread[NumberRule | None](None)


def within_kernel() -> contextlib.AbstractContextManager[None]:
    """A `with` block for operators that stand for one kernel, whose numbers stay in float32."""
    return _enclosing.set(numbers.WITHIN_KERNEL)


def in_force(rule: NumberRule | None) -> NumberRule | None:
    """The rule for a number of the running operator, whose own rule for it is `rule`."""
    return None if origins.current().compiled else _enclosing.value or rule


def goes_through_aclnn() -> bool:
    """Whether a device would run the current operator by aclnn, and not in a generated kernel."""
    origin = origins.current()
    return not origin.compiled and rules_apply(origin.settings)


def _number_argument(args: Args, kwargs: Kwargs, position: int) -> object:
    """A `_foreach_` call's argument at `position`, or else its first by a keyword for numbers."""
    named = (kwargs[name] for name in ("scalar", "scalars", "value", "other") if name in kwargs)
    return args[position] if args[position:] else next(named, 1)


def _by_form(
    one: NumberRule | None, several: NumberRule | None, position: int = 1
) -> Callable[[Args, Kwargs], NumberRule | None]:
    """Choose the rule `one` if the argument at `position` is a single number, else `several`."""

    def choose(args: Args, kwargs: Kwargs) -> NumberRule | None:
        return one if isinstance(_number_argument(args, kwargs, position), int | float) else several

    return choose


# By `_foreach_` function, the choice of its rule. With None, a device loops over plain operators.
_FOREACH = {
    "add": _by_form(numbers.FOREACH_SCALAR, numbers.FOREACH),
    "mul": _by_form(numbers.FOREACH_SCALAR, numbers.FOREACH),
    "addcmul": _by_form(numbers.FOREACH_SCALAR, numbers.FOREACH, position=3),
    "div": _by_form(numbers.FOREACH, numbers.FOREACH),
    "sub": _by_form(numbers.FOREACH_ALIKE, numbers.FOREACH_ALIKE),
    "addcdiv": _by_form(numbers.FOREACH_ALIKE, None, position=3),
    "lerp": _by_form(numbers.FOREACH_WEIGHT, numbers.FOREACH_WEIGHT),
}


def _foreach(function: Function, choose: Function, /, *args: Any, **kwargs: Any) -> object:
    """Run a `_foreach_` function, which PyTorch does by a loop, with its kernel's rule in force."""
    if not numbers.HAS_FOREACH_KERNELS.on(origins.here().settings.hardware):
        return NotImplemented
    with _enclosing.set(_enclosing.value or choose(args, kwargs)):
        return function(*args, **kwargs)


for _name, _choose in _FOREACH.items():
    for _full_name in (f"_foreach_{_name}", f"_foreach_{_name}_"):
        _packet = getattr(torch.ops.aten, _full_name)
        _overloads = [getattr(_packet, name) for name in _packet.overloads()]
        for _function in (getattr(torch, _full_name), _packet, *_overloads):
            instead_of(_function)(functools.partial(_foreach, _function, _choose))
