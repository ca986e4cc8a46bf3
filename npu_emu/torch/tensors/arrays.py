"""Between torch tensors and NumPy arrays. Call these `on_host`."""

from typing import Any

import numpy as np
import torch

from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import dtype_name


class _Memory:
    """A tensor's bytes, for NumPy. `numpy()` would forbid the storage ever to grow again."""

    def __init__(self, x: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{x.itemsize}",
            "data": (x.data_ptr(), False),
            "shape": tuple(x.shape),
            "strides": tuple(step * x.itemsize for step in x.stride()),
        }
        # JAX holds its arguments until some later call, which must not keep device memory in use.
        self.owner = None if isinstance(x.untyped_storage(), UntypedStorage) else x


def as_array(x: object) -> Any:
    """A NumPy view of a tensor, which the caller must keep alive. Other values pass through."""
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
