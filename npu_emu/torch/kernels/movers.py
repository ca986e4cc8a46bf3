"""The operators that round nothing. PyTorch's CPU kernels run them on the storage."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_VIEWS = """_unsafe_view lift_fresh _has_compatible_shallow_copy_type is_same_size is_set_to
is_pinned""".split()  # noqa: SIM905
_COPIES = """clone cat stack block_diag index _unsafe_index index_select gather embedding take
masked_select masked_fill masked_scatter index_copy index_fill index_put _index_put_impl
_unsafe_index_put put scatter scatter_reduce index_reduce where flip roll rot90 repeat
repeat_interleave tril triu diag_embed constant_pad_nd reflection_pad1d reflection_pad2d
reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
channel_shuffle im2col upsample_nearest1d upsample_nearest2d upsample_nearest3d
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d
max_unpool3d select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward
slice_backward diagonal_backward masked_scatter_backward unsafe_split unsafe_split_with_sizes
_chunk_cat _pack_padded_sequence _unsafe_masked_index _local_scalar_dense resize resize_as set
complex"""
_CONSTANTS = """fill zero empty_like zeros_like ones_like full_like new_empty new_empty_strided
new_zeros new_ones new_full _new_zeros_with_same_feature_meta arange range linspace logspace eye"""
_CHOICES = """isnan isinf isposinf isneginf signbit logical_not logical_and logical_or logical_xor
any all equal isin nonzero nonzero_static count_nonzero _unique _unique2 unique_dim
unique_consecutive searchsorted bucketize argmax argmin kthvalue median nanmedian mode cummax cummin
_cummax_helper _cummin_helper copysign nextafter nan_to_num sign sgn heaviside frexp fmax fmin
adaptive_max_pool2d adaptive_max_pool3d _assert_async _is_all_true _is_any_true
_nested_tensor_from_mask_left_aligned"""
_MOVERS = frozenset(f"{_COPIES} {_CONSTANTS} {_CHOICES}".split())
_SUMS = (True, "add", "multiply", "sum", "mean", "prod")


def is_defined(op: Any, key: Any) -> bool:
    """Whether PyTorch's dispatcher has a kernel for an operator under a key."""
    is_known = torch._C._dispatch_has_kernel(op.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def is_view(op: Any) -> bool:
    """Whether an operator reads no element."""
    is_composite = is_defined(op, torch._C.DispatchKey.CompositeImplicitAutograd)
    in_place = torch.Tag.inplace_view in op.tags and not op._opname.startswith("resize")
    return ((op.is_view or in_place) and not is_composite) or op._opname in _VIEWS


def overwrites(op: Any) -> bool:
    """Whether it replaces every element of its first operand."""
    return op is torch.ops.aten.copy_.default


@functools.cache
def _combining_argument(op: Any) -> tuple[int, str] | None:
    arguments = enumerate(op._schema.arguments)
    return next(((i, x.name) for i, x in arguments if x.name in ("accumulate", "reduce")), None)


def is_mover(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call only moves, chooses or makes values."""
    if op._opname.removesuffix("_") not in _MOVERS:
        return torch.Tag.view_copy in op.tags
    if not (argument := _combining_argument(op)):
        return True
    position, name = argument
    return (args[position] if position < len(args) else kwargs.get(name)) not in _SUMS
