"""`empty_with_format`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.types import Device

from npu_emu.core.layouts import Layout
from npu_emu.npu.errors import invalid_value
from npu_emu.npu.tensor import rules
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.tensors import storages
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import (
    NAME,
    adopt,
    dtype_name,
    lay_out,
    no_such_tensors,
    npu_index,
)


@operator
def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device = None,
    pin_memory: bool | None = None,
    acl_format: int = Layout.ND,
    base_addr_aligned_kb: int | None = None,
) -> torch.Tensor:
    """A tensor with unwritten values, in a storage format whose padding counts in memory.

    Args:
        size, dtype, layout: As in `torch.empty`.
        device: An NPU, by default the current one.
        pin_memory: A device's memory cannot be pinned.
        acl_format: A `torch_npu.Format`, or its number.
        base_addr_aligned_kb: It has no effect, as addresses are not a device's.

    >>> torch.npu.config.allow_internal_format = True
    >>> nz = torch_npu.empty_with_format((17, 40), dtype=torch.half, device="npu", acl_format=29)
    >>> str(torch_npu.get_npu_format(nz))
    'FRACTAL_NZ'
    """
    index = npu_index(NAME if device is None else device)
    if index is None or pin_memory:
        raise invalid_value("empty_with_format makes only npu tensors, which cannot be pinned.")
    if layout not in (None, torch.strided):
        raise NotImplementedError(no_such_tensors(str(layout).removeprefix("torch.")))
    pattern = torch.empty(size, dtype=dtype, device="meta")
    granted = rules.granted_layout(acl_format, pattern.dim(), np.dtype(dtype_name(pattern.dtype)))
    storages.check_room_on(index, pattern.nbytes)
    with on_host_deferred():
        return adopt(lay_out(torch.empty_like(pattern, device="cpu"), index, granted), index)
