"""Internal formats: how a tensor's elements lie in memory."""

from typing import Any

import numpy as np

from npu_emu.core.layouts import Layout, base_layout
from npu_emu.npu.errors import coded, warn_once
from npu_emu.npu.tensor import Tensor
from npu_emu.state.store import current_settings


def _checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            coded(f"Expected an ne.Tensor, but got {type(tensor).__name__}.", "invalid type")
        )
    return tensor


def get_npu_format(tensor: Tensor) -> Layout:
    """A tensor's storage format.

    >>> str(ne.npu.get_npu_format(ne.empty((1, 3, 8, 8))))
    'NCHW'
    """
    return _checked(tensor)._layout


def reachable(wanted: Any, rank: int, dtype: Any) -> Layout:
    """The format that a request leads to."""
    if isinstance(wanted, Tensor):
        return get_npu_format(wanted)
    if wanted not in list(Layout) or wanted == Layout.UNDEFINED:
        names = ", ".join(f"{layout} ({layout.value})" for layout in Layout if layout >= 0)
        raise ValueError(
            coded(
                f"Unknown format {wanted!r}. Choose from ne.npu.Format: {names}.", "invalid value"
            )
        )
    layout, settings = Layout(wanted), current_settings()
    if not layout.is_internal:
        return layout
    if layout.is_nz and rank < 2:
        warn_once("NZ needs two axes, so this tensor stays ND.")
        return Layout.ND
    # The 950 has no such switch, and its cast does not ask.
    if not settings.allow_internal_format and settings.hardware.operator_compiler != "never":
        warn_once(
            "Internal formats are off, so the base format is used. "
            "Set npu.config.allow_internal_format = True."
        )
        return base_layout(rank)
    return base_layout(rank) if dtype == np.float64 else layout


def npu_format_cast(tensor: Tensor, acl_format: Any) -> Tensor:
    """The same values in another storage format, whose padding counts in memory.

    Between formats that are only labels, the tensor itself is relabelled and returned.

    >>> ne.npu.config.allow_internal_format = True
    >>> nz = ne.npu.npu_format_cast(ne.empty((17, 40), "float16"), ne.npu.Format.FRACTAL_NZ)
    >>> nz.shape, nz.storage().shape
    ((17, 40), (3, 2, 16, 16))
    """
    storage, layout = _checked(tensor).storage(), reachable(acl_format, tensor.ndim, tensor.dtype)
    if tensor._view:
        return (
            tensor
            if layout == tensor._layout
            else Tensor._holding(storage.owner, tensor._read(), layout)
        )
    if layout == storage.layout or not (layout.is_internal or storage.layout.is_internal):
        storage.layout = layout
        return tensor
    if not storage.is_written:
        return Tensor._allocate(storage.owner, tensor.shape, tensor.dtype, layout)
    return Tensor._holding(storage.owner, storage.read(), layout)


def npu_format_cast_(tensor: Tensor, acl_format: Any) -> Tensor:
    """`npu_format_cast`, in place.

    >>> x = ne.npu.npu_format_cast_(ne.empty((1, 3, 8, 8)), ne.npu.Format.NHWC)
    >>> str(ne.npu.get_npu_format(x))
    'NHWC'
    """
    result = npu_format_cast(tensor, acl_format)
    tensor._storage, tensor._view = result._storage, result._view
    return tensor
