"""torch_npu's functions for storage formats, such as FRACTAL_NZ."""

import numpy as np
import torch

from npu_emu.core.layouts import Layout, base_layout
from npu_emu.npu.errors import invalid_type
from npu_emu.npu.tensor import rules
from npu_emu.torch.tensors.tensor import Tensor, dtype_name, lay_out, storage_of


def get_npu_format(tensor: torch.Tensor) -> Layout:
    """The storage format of `tensor`.

    >>> str(torch_npu.get_npu_format(torch.empty(1, 3, 8, 8, device="npu")))
    'NCHW'
    """
    if not isinstance(tensor, Tensor):
        raise invalid_type("Only an npu tensor has a format.")
    layout = storage_of(tensor).block.layout
    return base_layout(tensor.dim()) if layout is Layout.UNDEFINED else layout


def npu_format_cast(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    """`tensor` in the storage format `acl_format`, whose padding counts in memory.

    >>> torch.npu.config.allow_internal_format = True
    >>> nz = torch_npu.npu_format_cast(torch.ones(17, 40).half().npu(), torch_npu.Format.FRACTAL_NZ)
    >>> str(torch_npu.get_npu_format(nz))
    'FRACTAL_NZ'
    """
    old = get_npu_format(tensor)
    if isinstance(acl_format, torch.Tensor):
        new = get_npu_format(acl_format)
    else:
        new = rules.granted_layout(acl_format, tensor.dim(), np.dtype(dtype_name(tensor.dtype)))
    if rules.only_relabels(old, new):
        storage_of(tensor).block.layout = new
        return tensor
    return lay_out(tensor.clone(memory_format=torch.contiguous_format), tensor.get_device(), new)


def npu_format_cast_(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    """Change the storage format of `tensor` to `acl_format`, in place.

    >>> x = torch_npu.npu_format_cast_(torch.empty(1, 3, 8, 8).npu(), torch_npu.Format.NHWC)
    >>> str(torch_npu.get_npu_format(x))
    'NHWC'
    """
    tensor.data = npu_format_cast(tensor.detach(), acl_format)
    return tensor
