"""Host memory for the copies of a model's weights, which all of `drift`'s runs use in turn."""

from collections.abc import Mapping

import numpy as np
import torch

from npu_emu.torch import private
from npu_emu.torch.routing.references import held_as
from npu_emu.torch.tensors.host import on_host

_ALIGNMENT = 64


class WeightMemory:
    """One buffer for all weights. Fresh pages for each run would cost as much as the run."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def places(self, tensors: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """An unwritten CPU tensor for each plain weight among `tensors`, in this run's dtype.

        Each has a storage of its own. The next call gives the same memory away again.
        """
        with on_host():
            weights = {key: x for key, x in tensors.items() if _is_plain_weight(x)}
            sizes = [x.numel() * held_as(x.dtype).itemsize for x in weights.values()]
            starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)])
            if len(self._buffer) < starts[-1]:
                self._buffer = np.empty(starts[-1], np.uint8)
            places = {}
            for (key, x), start, size in zip(weights.items(), starts, sizes, strict=False):
                as_bytes = torch.from_numpy(self._buffer[start : start + size])
                places[key] = as_bytes.view(held_as(x.dtype)).view(x.shape)
            return places


def _is_plain_weight(x: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(x) or private.is_dtensor_class(type(x)) or x.is_meta:
        return False
    is_dense = x.layout is torch.strided and x.numel() > 0 and x.is_contiguous()
    return is_dense and isinstance(x, torch.nn.Parameter)
