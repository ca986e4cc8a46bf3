"""PyTorch's CPU kernels in a dry run: small tensors are computed, and large ones only sized."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from npu_emu.torch import private, schemas
from npu_emu.torch.private import DispatchKey, Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.placeholders import is_hollow, is_invented, is_large

_PICKS_POSITIONS = ("argmax", "argmin", "multinomial")
_READ_NO_VALUE = frozenset(
    """empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full""".split()  # noqa: SIM905
)
_CHANGE_NO_VALUE = ("set", "resize", "resize_as", "_unsafe_view", "is_same_size", "is_set_to")
_KEEP_THE_VALUE = ("any", "all", "_is_all_true", "_is_any_true", "clone", "_to_copy", "copy")
# Operators whose results are never larger than their operands, or are never written.
_NEVER_GROW = frozenset(
    "_local_scalar_dense clone copy _to_copy empty fill zero any all sum cumsum".split()  # noqa: SIM905
)


class DryRunWarning(UserWarning):
    """A dry run has guessed a size that depends on values, or has not written a file.

    >>> with ne.dry_run(), pytest.warns(npu_emu.torch.DryRunWarning, match="nonzero"):
    ...     _ = torch.nn.Linear(2, 2).npu().weight.exp().nonzero()
    """

    __module__ = "npu_emu.torch"


class _Mode(private.LightDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        key = DispatchKey.CompositeImplicitAutograd
        if op.is_view and private.has_kernel(op, key):  # Such as `reshape`, which may copy.
            with self:
                return private.call_kernel(op, key, *args, **kwargs or {})
        with private.without_dispatch():
            return _run(op, args, kwargs or {})


@contextlib.contextmanager
def skipping_large_tensors() -> Iterator[None]:
    """A block in which device tensors act as CPU ones, but no kernel touches a large tensor."""
    mode: Any = _Mode
    with (
        private.set_key_excluded(DispatchKey.Python, False),
        private.set_key_excluded(DispatchKey.PythonTLSSnapshot, False),
        contextlib.nullcontext() if isinstance(private.dispatch_mode(), _Mode) else mode(),
    ):
        yield


def _tensors(values: object) -> list[torch.Tensor]:
    return [x for x in private.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _run(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    name = schemas.aten_name(op)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _CHANGE_NO_VALUE
    operands = _tensors((args, kwargs))
    is_meta = any(x.is_meta for x in operands) or str(kwargs.get("device")) == "meta"
    if is_view or is_meta or op.namespace == "c10d":
        return op(*args, **kwargs)

    named = schemas.by_name(op, args, kwargs)
    written = _tensors([named.get(x) for x in schemas.written_names(op)])
    read = [] if name in _READ_NO_VALUE else operands
    is_unknown = any(map(placeholders.is_unknown, read))
    if torch.Tag.dynamic_output_shape in op.tags:
        _warn_of_guessed_size(name, _tensors(named["indices"]) if name == "index" else read, named)

    would_spoil = is_unknown and any(map(placeholders.is_spared, written))
    is_skipped = would_spoil or any(map(is_large, read)) or any(map(is_hollow, written))
    may_grow = name not in _NEVER_GROW and not (written and not schemas.out_names(op))
    sized = _on_meta(op, args, kwargs) if is_skipped or may_grow else None
    if sized and (is_skipped or any(map(is_large, _tensors(sized[0])))):
        result = _invented(op, args, kwargs, *sized)
    else:
        result = _computed(op, args, kwargs, written)
        for x in _tensors([result, written]):
            if is_unknown:
                placeholders.mark_invented(x)
    if name in _PICKS_POSITIONS and is_unknown:
        dim = -1 if name == "multinomial" else named.get("dim")
        x = args[0]
        placeholders.invent_positions(
            result, x.numel() if dim is None or not x.dim() else x.size(dim)
        )
    return result


def _warn_of_guessed_size(name: str, deciding: Sequence[torch.Tensor], named: Kwargs) -> None:
    if name in ("index", "masked_select"):
        deciding = [x for x in deciding if x.dtype == torch.bool]
    if any(map(is_invented, deciding)) and named.get("output_size") is None:
        warnings.warn(
            f"The size of the result of {name} depends on values that a dry run does not have. It "
            "follows from the placeholders (floats are 1, and top-k takes positions in turn), so "
            "a real run may need other amounts of memory.",
            DryRunWarning,
            stacklevel=1,  # Always this location, so that Python warns once for each operator.
        )


def _computed(op: Operator, args: Args, kwargs: Kwargs, written: Sequence[torch.Tensor]) -> Any:
    """Run the CPU's kernel, with placeholders for the hollow tensors that it reads."""

    def given(x: torch.Tensor) -> torch.Tensor:
        if not is_hollow(x) or any(x is target for target in written):
            return x
        values = placeholders.readable(x)
        return values if is_large(x) else torch.empty_like(x).copy_(values)

    for x in written:
        placeholders.restore_afterwards(x)
    args, kwargs = private.tree_map_only(torch.Tensor, given, (args, kwargs))
    return op(*args, **kwargs)


def _on_meta(op: Operator, args: Args, kwargs: Kwargs) -> tuple[Any, dict[int, Any]] | None:
    """The result of `op`'s meta kernel, and each operand with its pattern, by the pattern's id.

    It is None if shapes alone do not tell the result, or if the call is bad.
    """
    pairs: dict[int, Any] = {}

    def pattern(x: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        pairs[id(meta)] = x, meta
        return meta

    placed = {**kwargs, "device": "meta"} if "device" in schemas.argument_names(op) else kwargs
    patterns, named = private.tree_map_only(torch.Tensor, pattern, (args, placed))
    try:
        return op(*patterns, **named), pairs
    except Exception:  # The CPU's kernel runs instead, and raises PyTorch's own error if need be.
        return None


def _invented(op: Operator, args: Args, kwargs: Kwargs, result: Any, pairs: dict[int, Any]) -> Any:
    """Turn a meta kernel's `result` into CPU placeholders, and skip the call's writes."""
    value = functools.cache(lambda: _uniform_result(op, args, kwargs))

    def filled(x: torch.Tensor) -> torch.Tensor:
        return placeholders.invent(x, 1 if x.is_floating_point() else value())

    named = schemas.by_name(op, args, kwargs)
    for x, meta in pairs.values():
        if any(x is y for y in _tensors([named.get(name) for name in schemas.written_names(op)])):
            filled(x if x.shape == meta.shape else x.resize_(meta.shape))

    def made(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) in pairs:
            return pairs[id(meta)][0]
        storage = placeholders.unwritten(meta.untyped_storage().nbytes())
        empty = torch.empty(0, dtype=meta.dtype, device="cpu")
        return filled(empty.set_(storage, meta.storage_offset(), meta.shape, meta.stride()))

    return private.tree_map_only(torch.Tensor, made, result)


def _uniform_result(op: Operator, args: Args, kwargs: Kwargs) -> float:
    """What `op` gives for placeholders, if one element tells, and otherwise 0.

    So `isnan(x).any()` is False, and `(x == x).all()` True.
    """
    name = schemas.aten_name(op)
    if name in ("ones", "ones_like", "new_ones"):
        return 1
    if not (torch.Tag.pointwise in op.tags or name in _KEEP_THE_VALUE):
        return 0

    def one(x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return torch.empty(0, dtype=x.dtype, device="cpu")
        first = placeholders.readable(x)[(slice(1),) * x.dim()]
        return first.clone()

    args, kwargs = private.tree_map_only(torch.Tensor, one, (args, kwargs))
    try:
        return _tensors(op(*args, **kwargs))[0].ravel()[0].item()
    except (RuntimeError, IndexError):  # Such as a division of placeholders by zero.
        return 0
