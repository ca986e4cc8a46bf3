"""`torch.autocast("npu")`: Ascend's lists, applied in PyTorch's dispatcher.

The switch and the dtype live in the store of settings, to which PyTorch's setters also write.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from npu_emu import npu
from npu_emu.dispatch.autocast import unsafe_to_autocast
from npu_emu.torch import private
from npu_emu.torch.tensors.tensor import NAME, dtype_name, tensors_in
from precision.operators.autocast import PYTORCH

_KEY = private.DispatchKey.AutocastPrivateUse1
_POLICIES = {name: policy for policy, names in PYTORCH.items() for name in names.split()}
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


class _Thread(threading.local):
    def __init__(self) -> None:
        # As in PyTorch, a weight is cast once in a block, so its gradients add up in that dtype.
        self.weights: dict[int, tuple[torch.Tensor, object, torch.Tensor]] = {}


_thread = _Thread()


def get_autocast_dtype() -> torch.dtype:
    """The dtype that autocast lowers to in this thread."""
    return getattr(torch, npu.get_autocast_dtype().name)


@contextlib.contextmanager
def only_ours(enabled: bool) -> Iterator[None]:
    """Underneath they are CPU tensors, so the dispatcher must be told whose lists apply."""
    with private.set_key_excluded(_KEY, not enabled), private.include_key(_KEY):
        yield


def _is_eligible(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def _cast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    if not _is_eligible(x) or x.dtype == dtype:
        return x
    is_weight = (
        x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not private.is_view(x)
    )
    if not (is_weight and torch.is_autocast_enabled(NAME) and torch.is_autocast_cache_enabled()):
        return x.to(dtype)
    state = (dtype, private.version(x), torch.is_grad_enabled())
    if id(x) not in _thread.weights or _thread.weights[id(x)][1] != state:
        _thread.weights[id(x)] = (x, state, x.to(dtype))
    return _thread.weights[id(x)][2]


def cast_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments of one of PyTorch's operators, as its list wants them."""
    policy, given = _POLICIES.get(name), [*args, *kwargs.values()]
    if policy == "banned":
        raise unsafe_to_autocast(name)
    is_told = policy == "float32 unless told" and any(isinstance(x, torch.dtype) for x in given)
    dtypes = {x.dtype for x in tensors_in(given) if _is_eligible(x)}
    if policy is None or is_told or (policy == "widest" and len(dtypes) < 2):
        return args, kwargs
    dtype = get_autocast_dtype() if policy == "autocast dtype" else torch.float32
    return private.tree_map_only(torch.Tensor, functools.partial(_cast, dtype), (args, kwargs))


def _casting(op: Any, *args: Any, **kwargs: Any) -> Any:
    with private.set_key_excluded(_KEY, True):
        args, kwargs = cast_arguments(private.operator_name(op), args, kwargs)
        return op(*args, **kwargs)


def _also(store: Callable[[Any], None], original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def setter(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if args[1:] and args[0] == NAME:
            store(args[1])

    return setter


switch_setter = functools.partial(_also, npu.set_autocast_enabled)
dtype_setter = functools.partial(_also, lambda dtype: npu.set_autocast_dtype(dtype_name(dtype)))


def cache_clearer(original: Callable[[], None]) -> Callable[[], None]:
    """`torch.clear_autocast_cache`."""

    @functools.wraps(original)
    def clear() -> None:
        original()
        _thread.weights.clear()

    return clear


def register() -> None:
    """Give PyTorch's dispatcher the lists."""
    _libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _POLICIES:
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if not private.schema(op).is_mutable and private.is_dispatched(op):
                _libraries[1].impl(op, functools.partial(_casting, op), "AutocastPrivateUse1")
