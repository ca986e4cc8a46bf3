"""Moving several tensors into one flat buffer."""

from collections.abc import Sequence

import torch

from npu_emu.npu.errors import invalid_parameter
from npu_emu.torch.tensors.tensor import index_of

__all__ = ["npu_combine_tensors"]


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor | None], require_copy_value: bool = True
) -> torch.Tensor | None:
    """Make tensors into views of one new flat tensor, and return that, or None if it is empty.

    Args:
        list_of_tensor: Tensors of one dtype, on one device.
        require_copy_value: Whether they keep their values. Otherwise they become zeros.

    >>> a, b = torch.ones(2).npu(), torch.zeros(1).npu()
    >>> torch_npu.utils.npu_combine_tensors([a, b]).add_(1).tolist(), b.tolist()
    ([2.0, 2.0, 1.0], [1.0])
    """
    tensors = [x for x in list_of_tensor if x is not None and index_of(x) is not None]
    if len(tensors) != len(list_of_tensor):
        raise invalid_parameter("Tensors to combine must be on the NPU, and none may be None.")
    if len({(x.dtype, x.device) for x in tensors}) > 1:
        raise invalid_parameter("Tensors to combine must have the same dtype and device.")
    sizes = [x.numel() for x in tensors]
    if not sum(sizes):
        return None
    flat = tensors[0].new_zeros(sum(sizes))
    for x, piece in zip(tensors, flat.split(sizes), strict=True):
        place = piece.view(x.shape)
        x.data = place.copy_(x) if require_copy_value else place
    return flat
