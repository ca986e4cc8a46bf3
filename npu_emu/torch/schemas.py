"""What an operator's schema says about a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from npu_emu.torch import private
from npu_emu.torch.private import Operator

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Function = Callable[..., Any]


@functools.cache
def aten_name(op: Operator) -> str:
    """The name that an operator shares with its in-place form, or "" if it is not in `aten`.

    Another library's operator may have any name, so its name says nothing about it.
    """
    return private.operator_name(op).removesuffix("_") if op.namespace == "aten" else ""


@functools.cache
def argument_names(op: Operator) -> tuple[str, ...]:
    """The names of all of an operator's arguments, in order."""
    return tuple(x.name for x in private.schema(op).arguments)


@functools.cache
def out_names(op: Operator) -> tuple[str, ...]:
    """The names of an operator's `out=` arguments."""
    return tuple(x.name for x in private.schema(op).arguments if x.is_out)


@functools.cache
def written_names(op: Operator) -> tuple[str, ...]:
    """The names of the arguments that an operator writes to, in place or as `out=`."""
    arguments = private.schema(op).arguments
    return tuple(x.name for x in arguments if x.alias_info and x.alias_info.is_write)


def by_name(op: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """A call's positional and keyword arguments, in one dictionary by name."""
    return dict(zip(argument_names(op), args, strict=False), **kwargs)


def with_tensors(
    change: Callable[[str, torch.Tensor], torch.Tensor], op: Operator, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """A call's arguments, with `change(name, tensor)` in the place of each tensor."""
    changed = {
        name: private.tree_map_only(torch.Tensor, functools.partial(change, name), x)
        for name, x in by_name(op, args, kwargs).items()
    }
    return list(changed.values())[: len(args)], {name: changed[name] for name in kwargs}


@functools.cache
def functional_form(op: Operator) -> Operator | None:
    """For an in-place or `out=` operator, the one that returns its result instead."""

    def inputs(op: Operator) -> list[str]:
        return [str(x.type) for x in private.schema(op).arguments if not x.is_out]

    has_results = out_names(op) or private.schema(op).returns
    if not (aten_name(op) and written_names(op) and has_results):
        return None
    forms = private.overloads(getattr(torch.ops.aten, aten_name(op), None))
    pure = (x for x in forms if not written_names(x) and inputs(x) == inputs(op))
    return next(filter(private.is_dispatched, pure), None)
