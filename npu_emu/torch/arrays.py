"""Between torch tensors and NumPy arrays. Call these `on_host`."""

from typing import Any

import numpy as np
import torch

from npu_emu.torch.tensor import dtype_name

Host = np.ndarray[Any, Any]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_array(x: Any) -> Any:
    """A tensor's own memory. Anything else stays as it is."""
    if not isinstance(x, torch.Tensor):
        return x
    # NumPy has bfloat16 and the 8-bit floats from ml_dtypes, which PyTorch does not know of.
    words = x.detach().resolve_neg().view(_WORDS[x.itemsize])
    # `numpy()` forbids a storage ever to grow, which `out=` needs. DLPack lends it another.
    return torch._C._from_dlpack(torch._C._to_dlpack(words)).numpy().view(dtype_name(x.dtype))


def empty_for(shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
    """A CPU tensor for values of a NumPy dtype."""
    return torch.empty(shape, dtype=getattr(torch, dtype.name))


def as_tensor(values: Any) -> torch.Tensor:
    """A copy in PyTorch's own memory, which may then be written and resized."""
    tensor = empty_for(values.shape, values.dtype)
    as_array(tensor)[...] = values
    return tensor
