"""`ne.tensor` and `ne.empty`, which make tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from npu_emu.dispatch.arguments import ints
from npu_emu.dispatch.dispatcher import as_host_array
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.tensor.device_array import Tensor, from_host
from npu_emu.npu.tensor.rules import element_type
from npu_emu.npu.tensor.storage import bytes_for


def tensor(data: Any, dtype: object = None, device: object = None) -> Tensor:
    """Copy `data` to a device. Python floats become float32, and arrays keep their dtype.

    The host converts to `dtype`, so nothing saturates. `.to(dtype)` is the chip's cast.
    `device` is an index or a name such as "npu:1"; by default that of `data`, or the current one.

    >>> with ne.settings(chip="910A"):
    ...     ne.tensor([1e5], "float16").item(), ne.tensor([1e5]).half().item()
    (inf, 65504.0)
    """
    owner = RUNTIME.device(data.device if isinstance(data, Tensor) and device is None else device)
    values = data._values() if isinstance(data, Tensor) else data
    traced = isinstance(values, jax.core.Tracer)
    values = values if traced else as_host_array(values)
    if dtype is None:
        plain_floats = not hasattr(data, "dtype") and values.dtype == np.float64
        dtype = np.float32 if plain_floats else values.dtype
    dtype = element_type(dtype)
    if traced:
        return Tensor._holding(owner, values.astype(dtype))
    owner.check_room(bytes_for(values.shape, dtype))
    return Tensor._holding(owner, from_host(values, dtype))


def empty(shape: int | Sequence[int], dtype: object = "float32", device: object = None) -> Tensor:
    """Allocate a tensor of `shape` and `dtype` on `device`, by default the current one.

    It takes no host memory until it is written, and floats read as NaN.

    >>> x = ne.empty((30, 1 << 30), "float16")
    >>> ne.npu.memory_allocated() >> 30
    60
    """
    owner = RUNTIME.device(device)
    return Tensor._allocate(owner, ints(shape, "shape", least=0), element_type(dtype))
