"""Tensors on the device, and the memory that they take there.

To PyTorch's C++ they are CPU tensors with ordinary storage. So views and in-place writes need no
code of ours, and an exception in the backward pass reaches Python. The device guard that PyTorch
gives a Python backend would abort the process instead.
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch.types import Device

from npu_emu.core.layouts import Layout
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor.rules import TYPE_NAMES, element_type, legacy_type_name
from npu_emu.state import dry, observers
from npu_emu.state.threads import PerThread
from npu_emu.torch import private
from npu_emu.torch.schemas import Args
from npu_emu.torch.tensors import placeholders, storages
from npu_emu.torch.tensors.host import on_host, on_host_deferred
from npu_emu.torch.tensors.storages import UntypedStorage
from precision.formats import data_type

NAME = "npu"
device_types = {NAME}  # The `torch.device` types that mean the NPU. `transfer_to_npu` adds "cuda".
_NOT_ON_EVERY_CHIP = {
    getattr(torch, name): data_type(name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
_refusal: PerThread[str | None] = PerThread(None)
_has_refused = PerThread(False)


@contextlib.contextmanager
def without_the_device(refusal: str) -> Iterator[None]:
    """A `with` block for PyTorch's compilers, in which using the NPU raises the error `refusal`."""
    with _refusal.set(refusal), _has_refused.set(False):
        try:
            yield
        finally:
            if _has_refused.value:  # PyTorch's compiler may have caught or reworded the refusal.
                raise NotImplementedError(refusal) from None


def check_device_is_usable() -> None:
    """Raise NotImplementedError where device tensors are banned (in `without_the_device`)."""
    if _refusal.value:
        _has_refused.value = True
        raise NotImplementedError(_refusal.value)


def no_such_tensors(kind: str) -> str:
    """The error message for a kind of tensor that a device lacks, such as "sparse"."""
    return f"npu-emu has no {kind} tensors on a device. Keep them on the CPU, or use plain ones."


class Copying(NamedTuple):
    """Tells overflow tracking that `source` is being copied outside PyTorch's dispatcher."""

    source: torch.Tensor


class Tensor(torch.Tensor):
    """A tensor on an emulated device. Importing `npu_emu.torch` sends its calls to `routing/`."""

    is_npu, is_cpu = True, False

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Make a `Parameter`, for libraries that call a parameter's own type to make another."""
        return torch.nn.Parameter(data, requires_grad)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self.get_device())

    def get_device(self) -> int:
        return storage_of(self).block.owner.index

    def _gradient(self) -> torch.Tensor | None:
        with private.without_functions():
            gradient = private.TensorBase.grad.__get__(self)
        # When PyTorch's C++ makes a gradient of zeros, it does so on the CPU: move it to the NPU.
        if gradient is not None and not isinstance(gradient, Tensor):
            self.grad = gradient = moved(gradient, self.get_device())
        return gradient

    grad = property(_gradient, private.TensorBase.grad.__set__, private.TensorBase.grad.__delete__)

    def cpu(self, *args: object, **kwargs: object) -> torch.Tensor:
        return private.TensorBase.cpu(moved(self, None), *args, **kwargs)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.cpu().numpy(force=True)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def type(self, dtype: Any = None, non_blocking: bool = False, **_: object) -> Any:
        if dtype is None:
            return legacy_type_name(dtype_name(self.dtype), str(self.dtype))
        return self.to(dtype) if isinstance(dtype, torch.dtype) else as_type(self, dtype)

    def as_subclass(self, cls: Any) -> Any:
        alias = torch.ops.aten.alias(self)
        alias.__class__ = device_class(cls)
        return alias

    def __dlpack_device__(self) -> Any:
        raise BufferError("npu-emu cannot share an npu tensor by DLPack. Copy it with .cpu().")

    def record_stream(self, stream: Any) -> None:
        storage_of(self).block.record_stream(stream)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        body = repr(self.detach().cpu()).removesuffix(")")
        body, comma, dtype = body.partition("dtype=")
        body = f"{body}device='{self.device}', {comma}{dtype}" if comma else body
        notes = [] if comma else [f"device='{self.device}'"]
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        heading = "Parameter containing:\n" if isinstance(self, torch.nn.Parameter) else ""
        return f"{heading}{', '.join([body, *notes])})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle as PyTorch's own types, so that the file loads without npu-emu."""
        check_readable(self)
        _begin_copy(self)
        state = {name: x for name, x in vars(self).items() if name != private.IS_PARAMETER}
        if isinstance(self, torch.nn.Parameter):
            parts: Args = (self.detach(), self.requires_grad, collections.OrderedDict())
            if not state:
                return private.rebuild_parameter, parts
            return private.rebuild_parameter_with_state, (*parts, state)
        with on_host():  # Pickle as a CPU tensor, whose storage still names the NPU.
            plain = self.detach().requires_grad_(self.requires_grad)
            vars(plain).update(state)
            return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the "
                "deepcopy protocol at the moment."
            )
        storage_of(self).check_holds(self)
        _begin_copy(self)
        storage = copy.deepcopy(storage_of(self), memo)
        with on_host():
            plain = self.detach().set_(storage, self.storage_offset(), self.size(), self.stride())
            result = private.make_subclass(type(self), plain, self.requires_grad)
        if not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


def _begin_copy(x: torch.Tensor) -> None:
    with on_host():
        observers.publish(Copying(x))


class CopyToDevice(torch.autograd.Function):
    """A copy between the host and a device, or between two devices."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: int | None) -> torch.Tensor:
        if private.is_batched_by_autograd(x):
            raise NotImplementedError(
                "npu-emu has no is_grads_batched=True or vectorize=True. Use torch.func.jacrev."
            )
        ctx.source, ctx.target = index_of(x), index
        if (local := private.local_part(x)) is not x:
            return private.with_local_part(x, moved(local.detach(), index))
        if ctx.source is not None:
            check_readable(x)
            if index is None:
                RUNTIME.note_synchronizing()
        with on_host():
            observers.publish(Copying(x))
            if x.is_meta:
                raise NotImplementedError("Cannot copy out of meta tensor; no data!")
            if index is not None and x.layout is torch.strided:
                storages.check_room_on(index, x.nbytes)
            copy = _dry_copy(x, index) if dry.is_on else x.detach().clone()
            if not dry.is_on and ctx.source is None and placeholders.is_hollow(x):
                raise RuntimeError(placeholders.LEFT_OVER)
            return copy if index is None else adopt(copy, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return moved(gradient, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return moved(tangent, ctx.target)


def _dry_copy(x: torch.Tensor, index: int | None) -> torch.Tensor:
    """A dry run's copy of `x` for a device, or for the CPU, whose kernels may read all of it."""
    if index is None and placeholders.is_large(x):
        return placeholders.hollow_like(x)
    return x.detach().clone()


def moved(x: torch.Tensor, index: int | None) -> torch.Tensor:
    """`x` on the device with this index, or on the CPU if `index` is None."""
    return x if index_of(x) == index else CopyToDevice.apply(x, index)  # type: ignore[no-untyped-call]


def as_type(x: torch.Tensor, legacy: str | type) -> torch.Tensor:
    """`x` as a legacy type, such as `torch.npu.HalfTensor` or "torch.FloatTensor"."""
    name = legacy if isinstance(legacy, str) else f"{legacy.__module__}.{legacy.__name__}"
    module, _, kind = name.rpartition(".")
    dtypes = {f"{short}Tensor": getattr(torch, dtype) for dtype, short in TYPE_NAMES.items()}
    if kind not in dtypes:
        raise ValueError(f"invalid type: {name!r}")
    if module.removeprefix("torch.") not in device_types:
        return x.cpu().to(dtypes[kind])
    return x.to(x.device if is_on_device(x) else NAME, dtypes[kind])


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
    members: dict[str, object] = {"_host_class": host_class}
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
    with private.without_functions():
        storage: Any = (layers(x)[-1] if private.is_wrapper(x) else x).untyped_storage()
        return storage


def check_readable(x: torch.Tensor) -> None:
    """Raise if a device tensor's values were lost in a restart, or its memory freed."""
    storage = storage_of(x)
    storage.block.check_readable()
    storage.check_holds(x)


def index_of(x: object) -> int | None:
    """The index of the device of a tensor or DTensor, or None for anything that is not on one.

    As a side effect, a `torch.func` wrapper of a device tensor has its class set to our `Tensor`.
    """
    if type(x) is torch.Tensor and isinstance(layers(x)[-1], Tensor):
        x.__class__ = Tensor
    local = private.local_part(x)
    return local.get_device() if isinstance(local, Tensor) else None


def is_on_device(x: object) -> bool:
    """Whether `x` is a device tensor, or a DTensor that holds one."""
    return isinstance(x, Tensor) or isinstance(private.local_part(x), Tensor)


def npu_index(device: Device) -> int | None:
    """The index that a `device=` argument stands for, or None if it names no NPU."""
    if device is None:
        return None
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type not in device_types:
        return None
    check_device_is_usable()
    return RUNTIME.device(device.index).index


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors among arguments or results, and in their lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def adopt(x: torch.Tensor, index: int) -> torch.Tensor:
    """Turn a new CPU tensor into one on device `index`, without a copy. Call within `on_host()`."""
    if x.layout is not torch.strided:
        raise NotImplementedError(no_such_tensors(str(x.layout).removeprefix("torch.")))
    if x.dtype in _NOT_ON_EVERY_CHIP:
        element_type(_NOT_ON_EVERY_CHIP[x.dtype])
    storages.claim(x.untyped_storage(), index)
    return x if isinstance(x, Tensor) else private.make_subclass(Tensor, x)


def lay_out(x: torch.Tensor, index: int, layout: Layout) -> torch.Tensor:
    """Count the storage of `x` on device `index` in a storage format, and return `x`.

    The format sets the memory counted, with padding, and picks kernels. The real bytes stay ND.
    """
    block = storages.reserve(index, tuple(x.shape), np.dtype(dtype_name(x.dtype)), layout)
    storages.claim(storage_of(x), index, block)
    return x


def empty(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, index: int
) -> torch.Tensor:
    """A new tensor on the device `index`, with unwritten values."""
    storage = storages.allocate(index, storages.bytes_spanned(size, stride, dtype))
    with on_host_deferred():
        return adopt(torch.empty(0, dtype=dtype).set_(storage, 0, size, stride), index)


class _Memory:
    """Shows a tensor's bytes to NumPy. `Tensor.numpy()` would make the storage non-resizable."""

    def __init__(self, x: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{x.itemsize}",
            "data": (x.data_ptr(), False),
            "shape": tuple(x.shape),
            "strides": tuple(step * x.itemsize for step in x.stride()),
        }
        # Hold no device tensor: JAX keeps its arguments until a later call, pinning device memory.
        self.owner = None if isinstance(x.untyped_storage(), UntypedStorage) else x


def as_array(x: object) -> Any:
    """A NumPy view of a tensor, which the caller must keep alive. Other values pass through.

    Call this, `empty_for` and `as_tensor` inside an `on_host` block.
    """
    if not isinstance(x, torch.Tensor):
        return x
    if not x.numel():
        return np.empty(x.shape, dtype_name(x.dtype))
    return np.asarray(_Memory(x.resolve_neg().resolve_conj())).view(dtype_name(x.dtype))


def empty_for(shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
    """A CPU tensor for values of a NumPy dtype."""
    return torch.empty(shape, dtype=getattr(torch, dtype.name))


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """Copy an array into PyTorch's own memory, which may then be written and resized."""
    tensor = empty_for(values.shape, values.dtype)
    as_array(tensor)[...] = values
    return tensor
