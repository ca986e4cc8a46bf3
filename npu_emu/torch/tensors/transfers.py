"""The methods of a tensor that move it to a device or back: `to`, `type`, `npu` and `data`."""

from typing import Any

import torch
from torch.types import Device

from npu_emu.dispatch import refusals
from npu_emu.state.store import current_context
from npu_emu.torch import private
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import tensor
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import (
    Tensor,
    device_class,
    dtype_name,
    index_of,
    is_on_device,
    moved,
    npu_index,
)
from precision.adapter.refusals import DEVICE_CASTS_NON_BLOCKING_COPIES

_Base = private.TensorBase
_PINNED = "npu_emu_pinned"  # The attribute that marks a storage as pinned.
CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def may_name_a_device(x: object) -> bool:
    """Whether an argument has a type that can name a device."""
    return is_on_device(x) or (isinstance(x, str | int | torch.device) and not isinstance(x, bool))


def device_converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the device's Cast, and not the host, converts in a `non_blocking` transfer.

    If the chip lacks one of the dtypes, this reports a refusal, and leaves it to the host.
    """
    context, rule = current_context(), DEVICE_CASTS_NON_BLOCKING_COPIES
    chip = context.settings.hardware
    # Widening to float64 rounds nothing, and `to` on a device would give float32 instead.
    if target in (source, torch.float64) or not rule.on(chip):
        return False
    held = {type.dtype.name for type in chip.types if type.dtype}
    for dtype in (source, target):
        if dtype.is_floating_point and dtype.itemsize < 4 and dtype_name(dtype) not in held:
            problem = f"A non_blocking copy casts on the device, which lacks {dtype_name(dtype)}."
            refusals.refuse(context, "copy_", problem, "Convert on the CPU instead.", rule.fact)
            return False
    return True


def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's `Tensor.to`, which also knows the device "npu"."""
    if torch.compiler.is_dynamo_compiling():
        return self._host_to(*args, **kwargs)  # type: ignore[attr-defined]
    given = [*args, *kwargs.values()]
    named = next(filter(may_name_a_device, given), None)
    other = next((x for x in given if isinstance(x, torch.Tensor)), None)
    device = named if other is None else other.device
    index, source = npu_index(device), index_of(self)
    # DTensor infers shapes on fake tensors, which name a device and have no values to move.
    if device is None or index is source is None or type(self) is private.FakeTensor:
        return _Base.to(self, *args, **kwargs)

    dtype = next((x for x in given if isinstance(x, torch.dtype)), getattr(other, "dtype", None))
    switches = [x for x in args if isinstance(x, bool)]  # `non_blocking`, then `copy`.
    copies = kwargs.get("copy", any(switches[1:])) and index == source
    rest = {"dtype": dtype, "copy": copies, "memory_format": kwargs.get("memory_format")}
    if None in (source, index):
        if rest["memory_format"] in CHANNELS_LAST:
            refusals.refuse_channels_last(current_context(), "to")
        is_non_blocking = kwargs.get("non_blocking", any(switches[:1]))
        if is_non_blocking and dtype and device_converts(self.dtype, dtype):
            if source is None:
                return _Base.to(moved(_Base.to(self, **rest | {"dtype": None}), index), dtype)
            self = _Base.to(self, dtype)
    if source is None:  # A CPU tensor is cast on the host, where nothing saturates.
        return moved(_Base.to(self, **rest), index)
    return _Base.to(moved(self, index), **rest, **({"device": device} if index is None else {}))


def to_type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's `Tensor.type`, which also knows legacy types such as "torch.npu.HalfTensor"."""
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}."
    if any(name.startswith(f"torch.{kind}.") for kind in tensor.device_types):
        return tensor.as_type(self, dtype)
    return _Base.type(self, *([] if dtype is None else [dtype]), *args, **kwargs)


def to_type_of(self: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """PyTorch's `Tensor.type_as`, which also moves `self` to or from a device."""
    on_any = is_on_device(self) or is_on_device(other)
    return to(self, other) if on_any else _Base.type_as(self, other)


def to_device(
    self: torch.Tensor, device: Device = None, non_blocking: bool = False, **kwargs: object
) -> torch.Tensor:
    """`Tensor.npu`: the tensor on an NPU, by default the current one."""
    if npu_index(device := tensor.NAME if device is None else device) is None:
        raise RuntimeError(f"Invalid device, must be npu device: {device}")
    return to(self, device, non_blocking=non_blocking, **kwargs)


def is_pinned(self: torch.Tensor, device: Device = None) -> bool:
    """`Tensor.is_pinned`: whether the tensor's memory came from `pin_memory()`."""
    local = private.local_part(self)
    return _is_plain(local) and hasattr(local.untyped_storage(), _PINNED)


def pinned(self: torch.Tensor, device: Device = None) -> torch.Tensor:
    """`Tensor.pin_memory`: a copy in ordinary memory, which counts as pinned from then on."""
    if is_pinned(self):
        return self
    if _is_plain(local := private.local_part(copy := self.clone())):
        setattr(local.untyped_storage(), _PINNED, True)
    return copy


def _is_plain(x: torch.Tensor) -> bool:
    """Whether `x` is an ordinary dense tensor or parameter, with a storage that is no device's."""
    is_ordinary = type(x) in (torch.Tensor, torch.nn.Parameter) and not private.is_wrapper(x)
    return is_ordinary and x.layout is torch.strided


# Maps each of our replacements for a `torch.Tensor` method to PyTorch's original.
REPLACED: dict[object, Function] = {to: _Base.to, to_type: _Base.type, to_type_of: _Base.type_as}
FACTORY_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full"
HOST_METHODS = {
    f"_host_{name}": getattr(_Base, name) for name in f"to type type_as {FACTORY_METHODS}".split()
}


def set_data(self: torch.Tensor, data: torch.Tensor) -> None:
    """Set `self.data`, as `Module.to` does. `self` is not replaced, so tied weights stay tied."""
    if isinstance(self, Tensor) == isinstance(data, Tensor) or not isinstance(data, torch.Tensor):
        _Base.data.__set__(self, data)
        return
    own = type(self)
    is_parameter = vars(self).pop(private.IS_PARAMETER, False)
    host = torch.nn.Parameter if is_parameter else getattr(own, "_host_class", torch.Tensor)
    new = device_class(own) if isinstance(data, Tensor) else host
    gradient, hooks = self.grad, {name: getattr(self, name) for name in private.HOOKS}
    with on_host_deferred():
        replacement = private.make_subclass(new, data.detach(), self.requires_grad)
        private.swap_contents(self, replacement)
        self.__class__, replacement.__class__ = new, own
    if gradient is not None and gradient.shape == data.shape:
        self.grad = gradient.to(data)
    for name, registered in hooks.items():
        if registered:
            setattr(self, name, registered)
