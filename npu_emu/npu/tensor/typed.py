"""The legacy typed classes, such as `FloatTensor` and `HalfStorage`."""

from typing import Any

import numpy as np

from npu_emu.npu.errors import coded, warn_once
from npu_emu.npu.tensor import TYPE_NAMES, Tensor, empty, tensor
from npu_emu.npu.tensor.storage import Storage


class _TypedClass(type):
    """A constructor and an `isinstance` target for one dtype."""

    dtype: np.dtype[Any]
    is_npu, is_sparse, layout = True, False, "strided"

    def _make(cls, args: tuple[Any, ...], device: Any) -> Tensor:
        if all(isinstance(arg, int) for arg in args):
            return empty(args or (0,), cls.dtype, device)
        if len(args) > 1:
            raise TypeError(
                coded(f"{cls.__name__} takes sizes, or one array of data.", "invalid type")
            )
        return tensor(args[0], cls.dtype, device)


class _TensorClass(_TypedClass):
    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        warn_once("The typed tensor constructors are discouraged. Use ne.tensor or ne.empty.")
        return cls._make(args, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype == cls.dtype


class _StorageClass(_TypedClass):
    def __call__(cls, *args: Any, device: Any = None) -> Storage:
        return cls._make(args, device).storage()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Storage) and instance.dtype == cls.dtype

    def from_buffer(cls, *args: Any, **kwargs: Any) -> Storage:
        raise RuntimeError(
            coded("from_buffer: Not available for NPU storage", "feature not supported")
        )


def _classes(dtype: str) -> tuple[Any, Any]:
    def make(kind: type[_TypedClass], name: str) -> _TypedClass:
        doc = f"""Makes {dtype} from sizes or data, and tests for it with `isinstance`.

        >>> ne.npu.{name}.dtype.name
        '{dtype}'
        """
        return kind(name, (), {"dtype": np.dtype(dtype), "__doc__": doc, "__module__": __name__})

    return make(_TensorClass, f"{TYPE_NAMES[dtype]}Tensor"), make(
        _StorageClass, f"{TYPE_NAMES[dtype]}Storage"
    )


BoolTensor, BoolStorage = _classes("bool")
ByteTensor, ByteStorage = _classes("uint8")
CharTensor, CharStorage = _classes("int8")
ShortTensor, ShortStorage = _classes("int16")
IntTensor, IntStorage = _classes("int32")
LongTensor, LongStorage = _classes("int64")
HalfTensor, HalfStorage = _classes("float16")
BFloat16Tensor, BFloat16Storage = _classes("bfloat16")
FloatTensor, FloatStorage = _classes("float32")
DoubleTensor, DoubleStorage = _classes("float64")
