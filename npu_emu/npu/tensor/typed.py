"""The legacy typed classes of `ne.npu` and `torch.npu`, such as `FloatTensor`."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from npu_emu.npu.errors import coded, invalid_type, warn_once
from npu_emu.npu.tensor.device_array import Tensor
from npu_emu.npu.tensor.factories import empty, tensor
from npu_emu.npu.tensor.rules import TYPE_NAMES
from npu_emu.npu.tensor.storage import Storage


class FrontEnd(NamedTuple):
    """What legacy classes such as `FloatTensor` need to know of npu_emu's or PyTorch's tensors."""

    module: str  # The module in which `pickle` looks up classes such as `FloatTensor`.
    advice: str  # What to tell users to call instead of a constructor such as `FloatTensor`.
    layout: object
    dtype: Callable[[str], object]  # Gives the framework's dtype for a dtype's name.
    make: Callable[..., object]  # Makes a tensor from (legacy class, sizes or data, device).
    storage_of: Callable[[Any], object]
    is_tensor: Callable[[object], bool]
    is_storage: Callable[[object], bool]


class TypedClass(type):
    """A legacy class such as `FloatTensor`: a constructor and `isinstance` target for one dtype."""

    dtype: Any
    front_end: FrontEnd
    is_npu, is_cuda, is_sparse = True, False, False


class _TensorClass(TypedClass):
    def __call__(cls, *args: object, device: object = None) -> object:
        warn_once(f"The typed tensor constructors are discouraged. Use {cls.front_end.advice}.")
        return cls.front_end.make(cls, args, device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.front_end.is_tensor(instance) and instance.dtype == cls.dtype


class _StorageClass(TypedClass):
    def __call__(cls, *args: object, device: object = None) -> object:
        return cls.front_end.storage_of(cls.front_end.make(cls, args, device))

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.front_end.is_storage(instance) and instance.dtype == cls.dtype

    def from_buffer(cls, *args: object, **kwargs: object) -> NoReturn:
        message = "from_buffer: Not available for NPU storage"
        raise RuntimeError(coded(message, "feature not supported"))


def classes(dtype: str, front_end: FrontEnd) -> tuple[TypedClass, TypedClass]:
    """The legacy typed classes for `dtype`, such as `FloatTensor` and `FloatStorage`."""

    def make(kind: type[TypedClass], ending: str) -> TypedClass:
        name = TYPE_NAMES[dtype] + ending
        doc = f"""Makes {dtype} from sizes or data, and tests for it with `isinstance`.

        >>> ne.npu.{name}.dtype.name
        '{dtype}'
        """
        members = {"dtype": front_end.dtype(dtype), "layout": front_end.layout, "__doc__": doc}
        return kind(name, (), members | {"front_end": front_end, "__module__": front_end.module})

    return make(_TensorClass, "Tensor"), make(_StorageClass, "Storage")


def _make(kind: TypedClass, args: tuple[Any, ...], device: object) -> Tensor:
    if all(isinstance(arg, int) for arg in args):
        return empty(args or (0,), kind.dtype, device)
    if len(args) > 1:
        raise invalid_type(f"{kind.__name__} takes sizes, or one array of data.")
    return tensor(args[0], kind.dtype, device)


NE = FrontEnd(
    module="npu_emu.npu",
    advice="ne.tensor or ne.empty",
    layout="strided",
    dtype=np.dtype,
    make=_make,
    storage_of=Tensor.storage,
    is_tensor=lambda x: isinstance(x, Tensor),
    is_storage=lambda x: isinstance(x, Storage),
)
