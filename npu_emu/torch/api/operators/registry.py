"""The table of torch_npu's own operators."""

from npu_emu.torch.kernels.registry import F
from npu_emu.torch.schemas import Function

OPERATORS: dict[str, Function] = {}


def operator(function: F) -> F:
    """Offer a function, under its own name, in `torch_npu` and in `torch.ops.npu`."""
    OPERATORS[function.__name__] = function
    return function
