"""Reading the operators' arguments: tensors' values, numbers, lists of integers, and axes."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from npu_emu.dispatch.arguments import integer
from npu_emu.torch import private
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array, layers


def view_of(x: Tensor) -> np.ndarray | None:
    """A view of a device tensor's values, or None if `torch.vmap` maps over it."""
    stored = layers(x)[-1]
    if stored.shape != x.shape:
        return None
    with on_host(), private.without_transforms():
        return as_array(stored)


def values_of(x: Tensor) -> np.ndarray:
    """A copy of a device tensor's values. Unlike `x.cpu()`, it does not count as a transfer."""
    if (values := view_of(x)) is None:
        raise NotImplementedError(
            "torch.vmap cannot map over the indices, lengths or packed scales of a torch_npu "
            "operator. Give that argument in_dims=None, or use a loop."
        )
    return values.copy()


def integers(values: Sequence[int] | Tensor | None, argument: str) -> list[int]:
    """The entries of the list called `argument`, or none for None. A float among them raises."""
    entries = values.tolist() if isinstance(values, Tensor) else values
    return [] if entries is None else [integer(x, f"Each entry of {argument}") for x in entries]


def number(name: str, argument: str, value: float) -> float:
    """`value`, the operator `name`'s `argument`, as a float. A tensor of one element counts."""
    try:
        return float(value)
    except TypeError:
        raise TypeError(f"{name} needs a number for {argument}, not {value!r}.") from None


def self_or_input(name: str, self: Tensor | None, input: Tensor | None) -> Tensor:
    """The first operand of the operator `name`, which may be given under either keyword."""
    given = [x for x in (self, input) if x is not None]
    if len(given) != 1:
        raise TypeError(f"{name} takes its first operand once, as self or as input.")
    return given[0]


def axis_to_halve(name: str, x: Tensor, dim: int) -> int:
    """`dim` counted from the end. The operator `name` needs an even length of `x` along it."""
    if not -x.dim() <= dim < x.dim() or x.shape[dim] % 2:
        raise ValueError(f"{name} needs an even length along dim {dim}, not {tuple(x.shape)}.")
    return dim % x.dim() - x.dim()
