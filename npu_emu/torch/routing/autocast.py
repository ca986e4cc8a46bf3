"""`torch.autocast("npu")`: Ascend's lists of operators to cast, applied in PyTorch's dispatcher.

Whether autocast is on, and its dtype, are kept in `ne.npu`, which PyTorch's setters also update.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from npu_emu import npu
from npu_emu.dispatch.autocast import unsafe_to_autocast
from npu_emu.state import observers
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.tensors.tensor import NAME, dtype_name, tensors_in
from precision.operators import PYTORCH_AUTOCAST, Autocast

_KEY = private.DispatchKey.AutocastPrivateUse1
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
# As in PyTorch, a weight is cast once per autocast block, so its gradients sum in the cast's dtype.
_cast_weights = PerThread[dict[int, tuple[torch.Tensor, object, torch.Tensor]]]({})


class WeightCast(NamedTuple):
    """Tells the account of memory that autocast has made `copy` of a parameter."""

    copy: torch.Tensor


def get_autocast_dtype() -> torch.dtype:
    """The low-precision dtype that autocast casts to in this thread."""
    return getattr(torch, npu.get_autocast_dtype().name)


@contextlib.contextmanager
def only_ours(enabled: bool) -> Iterator[None]:
    """Inside the block, PyTorch's dispatcher applies Ascend's autocast lists if `enabled`.

    Emulated tensors are CPU tensors underneath, so the dispatcher would otherwise skip those lists.
    """
    with private.set_key_excluded(_KEY, not enabled), private.include_key(_KEY):
        yield


def _is_eligible(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def _copy(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = x.to(dtype)
    if isinstance(x, torch.nn.Parameter):
        observers.publish(WeightCast(copy))
    return copy


def _cast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    if not _is_eligible(x) or x.dtype == dtype:
        return x
    is_weight = (
        x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not private.is_view(x)
    )
    if not (is_weight and torch.is_autocast_enabled(NAME) and torch.is_autocast_cache_enabled()):
        return _copy(x, dtype)
    weights, state = _cast_weights.value, (dtype, private.version(x), torch.is_grad_enabled())
    if id(x) not in weights or weights[id(x)][1] != state:
        weights[id(x)] = (x, state, _copy(x, dtype))
    return weights[id(x)][2]


def cast_arguments(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Return `(args, kwargs)` of PyTorch's operator `name`, with tensors cast by autocast."""
    kind, given = PYTORCH_AUTOCAST.get(name), [*args, *kwargs.values()]
    if kind is Autocast.BANNED:
        raise unsafe_to_autocast(name)
    if kind is Autocast.FLOAT32_BY_DEFAULT and any(isinstance(x, torch.dtype) for x in given):
        return args, kwargs
    dtypes = {x.dtype for x in tensors_in(given) if _is_eligible(x)}
    if kind is None or (kind is Autocast.PROMOTE and len(dtypes) < 2):
        return args, kwargs
    dtype = get_autocast_dtype() if kind is Autocast.LOWER else torch.float32
    return private.tree_map_only(torch.Tensor, functools.partial(_cast, dtype), (args, kwargs))


def _cast_and_call(op: Callable[..., object], *args: object, **kwargs: object) -> object:
    with private.set_key_excluded(_KEY, True):
        args, kwargs = cast_arguments(private.operator_name(op), args, kwargs)
        return op(*args, **kwargs)


def _tee(store: Callable[[Any], None], original: Callable[..., None]) -> Callable[..., None]:
    """Wrap one of PyTorch's autocast setters, so that a value for "npu" also goes to `store`."""

    @functools.wraps(original)
    def setter(*args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        if args[1:] and args[0] == NAME:
            store(args[1])

    return setter


switch_setter = functools.partial(_tee, npu.set_autocast_enabled)
dtype_setter = functools.partial(_tee, lambda dtype: npu.set_autocast_dtype(dtype_name(dtype)))


def cache_clearer(original: Callable[[], None]) -> Callable[[], None]:
    """Wrap `torch.clear_autocast_cache`, so that it also drops this thread's cast weights."""

    @functools.wraps(original)
    def clear() -> None:
        original()
        _cast_weights.value.clear()

    return clear


def register() -> None:
    """Register a casting kernel with PyTorch's dispatcher for each operator on an autocast list."""
    _libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in PYTORCH_AUTOCAST:
        for op in private.overloads(getattr(torch.ops.aten, name)):
            if not private.schema(op).is_mutable and private.is_dispatched(op):
                _libraries[1].impl(op, functools.partial(_cast_and_call, op), "AutocastPrivateUse1")
