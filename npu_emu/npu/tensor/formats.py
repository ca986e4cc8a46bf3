"""Internal formats: how a tensor's elements lie in memory."""

from npu_emu.core.layouts import Layout
from npu_emu.npu.errors import invalid_type
from npu_emu.npu.tensor import rules
from npu_emu.npu.tensor.device_array import Tensor


def _checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise invalid_type(f"Expected an ne.Tensor, but got {type(tensor).__name__}.")
    return tensor


def get_npu_format(tensor: Tensor) -> Layout:
    """The storage format of `tensor`.

    >>> str(ne.npu.get_npu_format(ne.empty((1, 3, 8, 8))))
    'NCHW'
    """
    return _checked(tensor)._layout


def npu_format_cast(tensor: Tensor, acl_format: int | Tensor) -> Tensor:
    """The values of `tensor` in another storage format, whose padding counts in memory.

    `acl_format` is an `ne.npu.Format`, its number, or a tensor whose format to take. Between base
    formats, such as ND and NCHW, the tensor itself is relabelled and returned.

    >>> ne.npu.config.allow_internal_format = True
    >>> nz = ne.npu.npu_format_cast(ne.empty((17, 40), "float16"), ne.npu.Format.FRACTAL_NZ)
    >>> nz.shape, nz.storage().shape
    ((17, 40), (3, 2, 16, 16))
    """
    storage = _checked(tensor).storage()
    if isinstance(acl_format, Tensor):
        layout = acl_format._layout
    else:
        layout = rules.granted_layout(acl_format, tensor.ndim, tensor.dtype)
    if tensor._view:
        is_same = layout == tensor._layout
        return tensor if is_same else Tensor._holding(storage.owner, tensor._read(), layout)
    if rules.only_relabels(storage.layout, layout):
        storage.layout = layout
        return tensor
    if not storage.is_written:
        return Tensor._allocate(storage.owner, tensor.shape, tensor.dtype, layout)
    return Tensor._holding(storage.owner, storage.read(), layout)


def npu_format_cast_(tensor: Tensor, acl_format: int | Tensor) -> Tensor:
    """Change the storage format of `tensor` to `acl_format`: `npu_format_cast`, in place.

    >>> x = ne.npu.npu_format_cast_(ne.empty((1, 3, 8, 8)), ne.npu.Format.NHWC)
    >>> str(ne.npu.get_npu_format(x))
    'NHWC'
    """
    result = npu_format_cast(tensor, acl_format)
    tensor._storage, tensor._view = result._storage, result._view
    return tensor
