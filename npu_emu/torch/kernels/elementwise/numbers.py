"""Which rule a PyTorch call's Python numbers follow: the operator's own, or a `_foreach_`'s."""

import contextlib
import functools
from typing import Any

import torch

from npu_emu.state.threads import PerThread
from npu_emu.torch.execution import origins
from npu_emu.torch.kernels.registry import instead_of
from npu_emu.torch.schemas import Function
from precision.adapter import numbers
from precision.adapter.numbers import ForeachRules, NumberRule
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


def _foreach(function: Function, rules: ForeachRules, /, *args: Any, **kwargs: Any) -> object:
    """Run a `_foreach_` function, which PyTorch does by a loop, with its kernel's rule in force."""
    if not numbers.HAS_FOREACH_KERNELS.on(origins.settings_here().hardware):
        return NotImplemented
    named = (kwargs[name] for name in ("scalar", "scalars", "value", "other") if name in kwargs)
    argument = args[rules.position] if args[rules.position :] else next(named, 1)
    rule = rules.one if isinstance(argument, int | float) else rules.several
    with _enclosing.set(_enclosing.value or rule):
        return function(*args, **kwargs)


for _name, _rules in numbers.FOREACH_RULES.items():
    for _full_name in (f"_foreach_{_name}", f"_foreach_{_name}_"):
        _packet = getattr(torch.ops.aten, _full_name)
        _overloads = [getattr(_packet, name) for name in _packet.overloads()]
        for _function in (getattr(torch, _full_name), _packet, *_overloads):
            instead_of(_function)(functools.partial(_foreach, _function, _rules))
