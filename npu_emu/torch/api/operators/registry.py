"""The table of torch_npu's own operators, and the checks that they share."""

import torch

from npu_emu.npu.errors import coded
from npu_emu.torch.kernels.registry import F
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import index_of
from precision.errors import UnsupportedOnChip

OPERATORS: dict[str, Function] = {}


def operator(function: F) -> F:
    """Offer a function, under its own name, in `torch_npu` and in `torch.ops.npu`."""
    OPERATORS[function.__name__] = function
    return function


def check_operands(name: str, *tensors: torch.Tensor | None) -> None:
    """Raise unless each of the operator `name`'s tensors is on the device, and is not float64."""
    for x in tensors:
        if x is not None and index_of(x) is None:
            where = getattr(x, "device", type(x).__name__)
            raise RuntimeError(coded(f"{name} takes npu tensors, but got {where}.", "invalid type"))
        if x is not None and x.dtype == torch.float64:
            raise UnsupportedOnChip(f"{name} cannot take float64. Convert it with .float().")
