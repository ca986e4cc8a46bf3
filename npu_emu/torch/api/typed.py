"""The legacy typed classes, such as `torch.npu.FloatTensor` and `torch.npu.HalfStorage`."""

from typing import Any

import torch

from npu_emu.npu.errors import coded, warn_once
from npu_emu.npu.tensor import TYPE_NAMES
from npu_emu.torch import private
from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import NAME, Tensor


class _TypedClass(type):
    dtype: torch.dtype
    is_npu, is_cuda, is_sparse, layout = True, False, False, torch.strided

    def _make(cls, args: tuple[Any, ...], device: Any) -> torch.Tensor:
        options: dict[str, Any] = {"dtype": cls.dtype, "device": NAME if device is None else device}
        if all(isinstance(arg, int) for arg in args) or isinstance(args[0], torch.Size):
            return torch.empty(*args or (0,), **options)
        return torch.as_tensor(*args, **options)


class _TensorClass(_TypedClass):
    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        warn_once("The typed tensor constructors are discouraged. Use torch.tensor(device='npu').")
        return cls._make(args, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype == cls.dtype


class _StorageClass(_TypedClass):
    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return private.typed_storage(cls._make(args, device))

    def __instancecheck__(cls, instance: object) -> bool:
        if not isinstance(instance, torch.TypedStorage):
            return False
        is_ours = isinstance(private.untyped_storage(instance), UntypedStorage)
        return is_ours and instance.dtype == cls.dtype

    def from_buffer(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            coded("from_buffer: Not available for NPU storage", "feature not supported")
        )


CLASSES = {
    f"{short}{ending}": kind(
        f"{short}{ending}", (), {"dtype": getattr(torch, dtype), "__module__": "torch.npu"}
    )
    for dtype, short in TYPE_NAMES.items()
    for ending, kind in (("Tensor", _TensorClass), ("Storage", _StorageClass))
}
