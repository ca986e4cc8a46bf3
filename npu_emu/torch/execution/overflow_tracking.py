"""Tracing overflowed values through PyTorch's operators, to report if they affect a result.

A mark is a flag on an element whose value an overflow has changed. Marks are kept in arrays beside
a storage, so views and in-place writes share the marks just as they share the values.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from npu_emu.accuracy.overflows import marks
from npu_emu.accuracy.overflows.marks import Marks, Rule
from npu_emu.accuracy.overflows.pending import UNCLAIMED, TrackedOverflow
from npu_emu.dispatch.call import selected
from npu_emu.dispatch.observing.damage import Damage
from npu_emu.state import dry, observers
from npu_emu.state.store import current_context
from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import fusion, origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import Copying, Tensor, as_array, storage_of, tensors_in

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isposinf", "isneginf"}
# Operators whose CPU kernel is rerun on the operands' overflow flags, so flags follow elements.
_COPY_OR_DISCARD = {
    *("where", "masked_fill", "tril", "triu", "index_put", "index_fill", "copy", "fill", "zero"),
    *("clone", "cat", "stack", "flip", "roll", "repeat", "select_scatter", "slice_scatter"),
}
_COPY_SOME = {"index", "index_select", "gather", "masked_select"}
_CHOOSERS = {"condition", "mask", "index", "indices"}  # Arguments that select what is copied.
_READ_NO_VALUE = {"empty_like", "zeros_like", "ones_like", "full_like"}

_ABS = torch.ops.aten.abs.default
_TOLERATES_MASKS = functools.partial(marks.tolerating, Damage.MASK)

# For each storage with overflowed elements: (itemsize, per-element flags for each overflow).
_marked: weakref.WeakKeyDictionary[object, tuple[int, list[Marks]]] = weakref.WeakKeyDictionary()
_begun = PerThread(0)  # Operators begun so far. A rise during one shows that it called others.


def operator(op: Operator, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
    """Return `run()`, which computes `op`, and flag the result's elements that overflows reach."""
    if not current_context().run.recording or dry.is_on:
        return run()
    read = {name: x for name, x in kwargs.items() if name not in schemas.out_names(op)}
    name = schemas.aten_name(op)
    operands = list(tensors_in([*args, *read.values()]))
    # `isfinite` calls `abs` and drops the result, so `abs`'s overflowed elements need no reader.
    return _follow(operands, lambda: _rule(op, name, args, kwargs), run, op is not _ABS)


def kernel(
    operands: Sequence[torch.Tensor | None], rule: Callable[[], Rule] | None, run: Callable[[], Any]
) -> Any:
    """Return `run()`, carrying marks on overflowed operand elements to its result by `rule()`."""
    if not current_context().run.recording or dry.is_on:
        return run()
    return _follow(operands, rule or _usual_rule, run, True)


def attention(mask: torch.Tensor | None, visible: torch.Tensor) -> Callable[[], Rule] | None:
    """How overflowed values spread through attention with an additive `mask` on `visible` keys."""
    if mask is None:
        return None
    return lambda: functools.partial(marks.attention, _values(mask), _values(visible) != 0)


def cross_entropy(scores: torch.Tensor, target: torch.Tensor) -> Callable[[], Rule] | None:
    """A rule that says whether overflowed `scores` affect the loss. None for soft targets."""
    if target.is_floating_point():
        return None
    return lambda: functools.partial(marks.cross_entropy, _values(scores), _values(target))


def _on_copy(message: Copying) -> None:
    """Count overflows in a tensor copied outside PyTorch's dispatcher as used: tracking ends."""
    if _marked and current_context().run.recording:
        marks.apply(_TOLERATES_MASKS, [_views(message.source)])


observers.subscribe(Copying, _on_copy)


def _values(x: torch.Tensor) -> np.ndarray:
    """A tensor's values in float32, or zeros while its operator is queued for fusion."""
    with on_host_deferred():
        return (
            np.zeros(x.shape, np.float32) if fusion.is_waiting(x) else np.array(as_array(x), "f4")
        )


def _follow(
    operands: Sequence[torch.Tensor | None],
    choose_rule: Callable[[], Rule],
    run: Callable[[], Any],
    must_be_read: bool,
) -> Any:
    given = [_views(x) for x in operands] if _marked else []
    # Choose how overflows propagate now, because `run` may overwrite the operands' values.
    rule = choose_rule() if any(given) else marks.any_use
    _begun.value += 1
    operators, overflows = _begun.value, UNCLAIMED.count
    result = run()
    if _begun.value != operators:  # `run` called other operators, which tracked the overflows.
        return result

    found = marks.apply(rule, given)
    first = result[0] if isinstance(result, tuple) and result else result
    if isinstance(first, Tensor):
        with on_host_deferred():
            is_new = UNCLAIMED.count != overflows and not fusion.is_waiting(first)
            claim = UNCLAIMED.claim(as_array(first), overflows) if is_new else None
        if claim:
            found[claim.overflow] = marks.first_marks(claim).reshape(first.shape)
        _write(first, found, must_be_read)
    else:
        for overflow, bits in found.items():
            overflow.did_harm |= bool(bits.any())
    return result


def _view(x: torch.Tensor, bits: np.ndarray) -> np.ndarray:
    with on_host_deferred():
        return np.lib.stride_tricks.as_strided(bits[x.storage_offset() :], x.shape, x.stride())


def _marks_beside(x: torch.Tensor) -> list[Marks]:
    """For each overflow not yet known to be harmful, which elements of `x`'s storage it reached."""
    storage = storage_of(x)
    itemsize, found = _marked.get(storage, (x.itemsize, []))
    for own in found:  # After a resize or dtype change the flags misalign: assume harm was done.
        own.overflow.did_harm |= (itemsize, own.bits.size * itemsize) != (x.itemsize, len(storage))
    found[:] = [own for own in found if not own.overflow.did_harm]
    if not found:
        _marked.pop(storage, None)
    return found


def _views(x: torch.Tensor | None) -> dict[TrackedOverflow, np.ndarray]:
    found = _marks_beside(x) if isinstance(x, Tensor) else []
    return {own.overflow: _view(x, own.bits) for own in found}  # type: ignore[arg-type]


def _write(x: Tensor, found: Mapping[TrackedOverflow, np.ndarray], must_be_read: bool) -> None:
    for overflow, bits in found.items():
        beside = _marks_beside(x)
        own = next((own for own in beside if own.overflow is overflow), None)
        if own is None and bits.any():
            own = Marks(overflow, (len(storage_of(x)) // x.itemsize,))
            _marked[storage_of(x)] = (x.itemsize, [*beside, own])
        if own:
            own.write(_view(x, own.bits), bits, must_be_read)


def _usual_rule() -> Rule:
    # Backward may use attention scores that overflowed only where masked: their gradient is 0.
    return _TOLERATES_MASKS if origins.in_backward() else marks.any_use


def _rule(op: Operator, name: str, args: Args, kwargs: Kwargs) -> Rule:
    if name in _READ_NO_VALUE or name.startswith("new_"):
        return functools.partial(marks.tolerating, Damage.RANGE)
    if name in _COPY_OR_DISCARD | _COPY_SOME:
        return functools.partial(_run_on_marks, op, args, kwargs, name in _COPY_OR_DISCARD)
    if name in _COMPARISONS:
        return functools.partial(marks.comparison, list(map(_values, tensors_in(args))))
    x: Any = args[0] if args else None
    if name in ("_softmax", "_log_softmax"):
        return functools.partial(marks.softmax, _values(x), args[1], name == "_log_softmax")
    if name == "amax" or op is torch.ops.aten.max.dim:
        axes = tuple(np.ravel(args[1] if args[1:] else [])) or tuple(range(x.dim()))
        return functools.partial(marks.maximum, _values(x), axes)
    if name == "exp":
        return functools.partial(marks.exponential, _values(x))
    if name == "nan_to_num":
        return functools.partial(marks.replacement, _values(x))
    if op is _ABS:
        return marks.copied
    if name == "sub":
        return marks.subtraction
    is_pointwise = name == "_to_copy" or (name and torch.Tag.pointwise in op.tags)
    return (
        marks.pointwise if is_pointwise and len(private.schema(op).returns) == 1 else _usual_rule()
    )


def _run_on_marks(
    op: Operator, args: Args, kwargs: Kwargs, reads_all: bool, *given: np.ndarray
) -> np.ndarray | None:
    """Run a copying operator on flags that say which elements overflowed, instead of on values."""
    named = schemas.by_name(op, args, kwargs)
    if named.get("accumulate") or schemas.out_names(op):
        return None
    chooses = [name in _CHOOSERS for name, x in named.items() for _ in tensors_in([x])]
    if any(bits.any() for bits in selected(given, chooses)):
        return None
    remaining = iter(selected(given, [not flag for flag in chooses]))

    def marks_of(x: torch.Tensor) -> torch.Tensor:
        bits = next(remaining)
        inherited = marks.read(bits) if reads_all else marks.copied(bits)
        return torch.from_numpy(np.broadcast_to(inherited, x.shape).copy())

    def replaced(name: str, x: object) -> object:
        if name in _CHOOSERS:
            return x
        is_number = name == "value" and not isinstance(x, torch.Tensor)
        return 0 if is_number else private.tree_map_only(torch.Tensor, marks_of, x)

    with on_host_deferred():
        named = {name: replaced(name, x) for name, x in named.items()}
        positional = [named.pop(name) for name in schemas.argument_names(op)[: len(args)]]
        return op(*positional, **named).numpy()
