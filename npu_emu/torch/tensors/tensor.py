"""Tensors on the device, and the memory that they take there.

To PyTorch's C++ they are CPU tensors with ordinary storage. So views and in-place writes need no
code of ours, and an exception in the backward pass reaches Python. The device guard that PyTorch
gives a Python backend would abort the process instead.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor import TYPE_NAMES, element_type
from npu_emu.torch import private
from npu_emu.torch.tensors.storages import UntypedStorage, allocate, bytes_spanned, claim
from precision.formats import data_type

NAME = "npu"
device_types = {NAME}  # `transfer_to_npu` adds "cuda".
without_functions = private.without_functions
_NOT_ON_EVERY_CHIP = {
    getattr(torch, name): data_type(name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}


class _Thread(threading.local):
    refusal: str | None = None
    has_refused = False


_thread = _Thread()


@contextlib.contextmanager
def without_the_device(refusal: str) -> Iterator[None]:
    """For code that one of PyTorch's compilers runs. To use the device there raises `refusal`."""
    before = _thread.refusal, _thread.has_refused
    _thread.refusal, _thread.has_refused = refusal, False
    try:
        yield
    finally:
        has_refused = _thread.has_refused
        _thread.refusal, _thread.has_refused = before
        if has_refused:  # The compiler may have reworded the error, or caught it.
            raise NotImplementedError(refusal) from None


def check_device_is_usable() -> None:
    """Refuse code that runs `without_the_device`."""
    if _thread.refusal:
        _thread.has_refused = True
        raise NotImplementedError(_thread.refusal)


def no_such_tensors(kind: str) -> str:
    """The refusal of a kind of tensor, such as "sparse"."""
    return f"npu-emu has no {kind} tensors on a device. Keep them on the CPU, or use plain ones."


class on_host:
    """Within it, device tensors are the CPU tensors that they are underneath."""

    def __enter__(self) -> None:
        self._guards = (without_functions(), private.without_dispatch())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


class Tensor(torch.Tensor):
    """A tensor on an emulated device."""

    is_npu, is_cpu = True, False

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """As `Parameter`, for libraries that call a parameter's own type to make another."""
        return torch.nn.Parameter(data, requires_grad)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self.get_device())

    def get_device(self) -> int:
        return storage_of(self).block.owner.index

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.cpu().numpy(force=True)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def type(self, dtype: Any = None, non_blocking: bool = False, **_: Any) -> Any:
        if dtype is None:
            return f"torch.npu.{TYPE_NAMES.get(dtype_name(self.dtype), self.dtype)}Tensor"
        return self.to(dtype) if isinstance(dtype, torch.dtype) else as_type(self, dtype)

    def as_subclass(self, cls: Any) -> Any:
        alias = torch.ops.aten.alias(self)
        alias.__class__ = device_class(cls)
        return alias

    def __dlpack_device__(self) -> Any:
        raise BufferError("npu-emu cannot share an npu tensor by DLPack. Copy it with .cpu().")

    def record_stream(self, stream: Any) -> None:
        storage_of(self).block.record_stream(stream)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        body = repr(self.detach().cpu()).removesuffix(")")
        body, comma, dtype = body.partition("dtype=")
        body = f"{body}device='{self.device}', {comma}{dtype}" if comma else body
        notes = [] if comma else [f"device='{self.device}'"]
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        heading = "Parameter containing:\n" * isinstance(self, torch.nn.Parameter)
        return f"{heading}{', '.join([body, *notes])})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else object.__format__(self, spec)


def as_type(x: torch.Tensor, legacy: Any) -> torch.Tensor:
    """`x` as a legacy type, such as `torch.npu.HalfTensor` or "torch.FloatTensor"."""
    name = legacy if isinstance(legacy, str) else f"{legacy.__module__}.{legacy.__name__}"
    module, _, kind = name.rpartition(".")
    dtypes = {f"{short}Tensor": getattr(torch, dtype) for dtype, short in TYPE_NAMES.items()}
    if kind not in dtypes:
        raise ValueError(f"invalid type: {name!r}")
    if module.removeprefix("torch.") not in device_types:
        return x.cpu().to(dtypes[kind])
    return x.to(x.device if isinstance(x, Tensor) else NAME, dtypes[kind])


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """The name that NumPy and `ne` know a dtype by."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def device_class(host_class: type) -> type:
    """The class that a parameter, or a user's kind of tensor, has while it is on a device."""
    if issubclass(host_class, Tensor):
        return host_class
    if host_class is torch.Tensor:
        return Tensor
    members: dict[str, Any] = {"_host_class": host_class}
    if lazy := getattr(host_class, "cls_to_become", None):
        members["cls_to_become"] = device_class(lazy)
        members["__repr__"] = host_class.__repr__
        members["__reduce_ex__"] = lambda x, _: (host_class, (x.requires_grad, x.device, x.dtype))
    return type(host_class.__name__, (Tensor, host_class), members)


def layers(x: torch.Tensor) -> list[torch.Tensor]:
    """A tensor and, if it is one of `torch.func`'s wrappers, all those inside it."""
    return [x, *layers(private.unwrapped(x))] if private.is_wrapper(x) else [x]


def storage_of(x: torch.Tensor) -> UntypedStorage:
    """A device tensor's storage."""
    with without_functions():
        storage: Any = (layers(x)[-1] if private.is_wrapper(x) else x).untyped_storage()
        return storage


def check_readable(x: torch.Tensor) -> None:
    """Refuse a device tensor whose values are lost or freed."""
    storage = storage_of(x)
    storage.block.check_readable()
    storage.check_holds(x)


def index_of(x: object) -> int | None:
    """A tensor's device, or None for anything that is on none.

    A wrapper that `torch.func` has put around a device tensor takes the device's class here.
    """
    if type(x) is torch.Tensor and isinstance(layers(x)[-1], Tensor):
        x.__class__ = Tensor
    return x.get_device() if isinstance(x, Tensor) else None


def npu_index(device: Any) -> int | None:
    """The index that a `device=` argument stands for, or None if it names no NPU."""
    if device is None:
        return None
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type not in device_types:
        return None
    check_device_is_usable()
    return RUNTIME.device(device.index).index


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among arguments or results, and in their lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def adopt(x: torch.Tensor, index: int) -> torch.Tensor:
    """A device tensor that shares the storage of a new CPU tensor. Call it `on_host`."""
    if x.layout is not torch.strided:
        raise NotImplementedError(no_such_tensors(str(x.layout).removeprefix("torch.")))
    if x.dtype in _NOT_ON_EVERY_CHIP:
        element_type(_NOT_ON_EVERY_CHIP[x.dtype])
    claim(x.untyped_storage(), index)
    return x if isinstance(x, Tensor) else private.make_subclass(Tensor, x)


def empty(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, index: int
) -> torch.Tensor:
    """A new tensor."""
    storage = allocate(index, bytes_spanned(size, stride, dtype))
    with on_host():
        return adopt(torch.empty(0, dtype=dtype).set_(storage, 0, size, stride), index)
