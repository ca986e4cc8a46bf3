"""`ne.Tensor`, its memory and its factories, and the rules that it shares with PyTorch's."""

from npu_emu.npu.tensor.device_array import Tensor, _OnHost, _restore
from npu_emu.npu.tensor.factories import empty, tensor

__all__ = ["Tensor", "empty", "tensor"]

_restore.__module__ = _OnHost.__module__ = __name__  # Pickles refer to both by this package's name.
