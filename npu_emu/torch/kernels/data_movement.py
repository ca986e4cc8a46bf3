"""The operators that round nothing. PyTorch's CPU kernels run them on the storage.

Those kernels would convert operands of mixed dtypes, so the Cast operator does that beforehand.
"""

import functools

import torch
from torch import Tensor

from npu_emu.torch import private, schemas
from npu_emu.torch.execution import cpu_fallback
from npu_emu.torch.kernels.casts import converted, may_have_overflowed
from npu_emu.torch.kernels.elementwise import fills
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor as DeviceTensor
from npu_emu.torch.tensors.tensor import tensors_in

_VIEWS = """_unsafe_view lift_fresh _has_compatible_shallow_copy_type is_same_size is_set_to
_has_same_storage_numel is_pinned"""
_COPIES = """clone cat stack block_diag index _unsafe_index index_select gather embedding take
masked_select masked_fill masked_scatter index_copy index_fill index_put _index_put_impl
_unsafe_index_put put scatter scatter_reduce index_reduce where flip roll rot90 repeat
repeat_interleave tril triu diag_embed constant_pad_nd reflection_pad1d reflection_pad2d
reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
channel_shuffle im2col upsample_nearest1d upsample_nearest2d upsample_nearest3d
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d
max_unpool3d select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward
slice_backward diagonal_backward masked_scatter_backward unsafe_split unsafe_split_with_sizes
_chunk_cat _pack_padded_sequence _unsafe_masked_index _local_scalar_dense set
complex fill"""
_BLANKS = "empty_like new_empty new_empty_strided resize resize_as"
_CONSTANTS = """zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full
_new_zeros_with_same_feature_meta eye"""
_RANGES = "arange range linspace logspace"
_CHOICES = """isnan isinf isposinf isneginf signbit logical_not logical_and logical_or logical_xor
any all equal isin nonzero nonzero_static count_nonzero _unique _unique2 unique_dim
unique_consecutive searchsorted bucketize argmax argmin kthvalue median nanmedian mode cummax cummin
_cummax_helper _cummin_helper copysign nextafter nan_to_num sign sgn heaviside frexp fmax fmin
adaptive_max_pool2d adaptive_max_pool3d _assert_async _is_all_true _is_any_true
_nested_tensor_from_mask_left_aligned"""
_KINDS = {
    **dict.fromkeys(_VIEWS.split(), "view"),
    **dict.fromkeys(_COPIES.split(), "copy"),
    **dict.fromkeys(_BLANKS.split(), "blank"),
    **dict.fromkeys(_CONSTANTS.split(), "constant"),
    **dict.fromkeys(_RANGES.split(), "range"),
    **dict.fromkeys(_CHOICES.split(), "choice"),
}
# Values of `accumulate` or `reduce` with which a scatter does arithmetic.
_SUMS = (True, "add", "multiply", "sum", "mean", "prod")
# The arguments that hold indices or masks, which are never cast. All others hold values.
_POSITIONS = frozenset(("index", "indices", "mask", "condition", "sorter", "lengths", "repeats"))


@functools.cache
def _kind(op: Operator) -> str | None:
    name = schemas.aten_name(op)
    return "copy" if name and torch.Tag.view_copy in op.tags else _KINDS.get(name)


@functools.cache
def is_view(op: Operator) -> bool:
    """Whether an operator only makes a view, or asks about shapes, and so reads no element."""
    name = schemas.aten_name(op)
    is_composite = private.has_kernel(op, private.DispatchKey.CompositeImplicitAutograd)
    in_place = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    return bool(name and (op.is_view or in_place) and not is_composite) or _kind(op) == "view"


def is_blank(op: Operator) -> bool:
    """Whether an operator gives memory without values, as `empty_like` does."""
    return _kind(op) == "blank"


def makes_values(op: Operator) -> bool:
    """Whether an operator only allocates or fills a tensor, and reads none of its old values."""
    is_fill = schemas.aten_name(op) in ("fill", "uniform", "normal", "random")
    return is_fill or _kind(op) in ("blank", "constant", "range")


def only_moves_values(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call only copies, selects, compares or creates values, with no accumulation."""
    if not _kind(op):
        return False
    given = schemas.by_name(op, args, kwargs)
    return given.get("accumulate", given.get("reduce")) not in _SUMS


def move(op: Operator, args: Args, kwargs: Kwargs, by_functional_form: Function) -> object:
    """Run a data-movement operator on the CPU, after casting its operands to one dtype."""
    kind, given = _kind(op), schemas.by_name(op, args, kwargs)
    if kind == "range":
        return _range(op, args, kwargs)
    values = list(tensors_in(x for name, x in given.items() if name not in _POSITIONS))
    if kind not in ("copy", "choice") or not _would_convert(op, values):
        result = cpu_fallback.run(op, args, kwargs)
        fills.report_if_lost(given.get("value", given.get("fill_value")), result)
        return result

    made = _trial(op, args, kwargs)
    # `copy_` and `cat(out=)` cast their inputs straight to the destination's dtype.
    is_direct = kind == "copy" and ("tensors" in given or not schemas.out_names(op))
    if schemas.written_names(op) and not is_direct:
        return by_functional_form(op, args, kwargs)
    if made is not None and (kind == "copy" or made.is_floating_point or made.is_complex):
        dtype = made
    elif schemas.aten_name(op).startswith("logical_"):
        dtype = torch.bool
    else:  # A comparison or search: compute in the operands' promoted dtype, not the result's.
        dtype = torch.result_type(*values)

    def cast(name: str, x: Tensor) -> Tensor:
        # A 0-d CPU tensor is a scalar. Other CPU tensors here are device tensors made in C++.
        is_on_device = isinstance(x, DeviceTensor) or x.dim()
        return converted(x, dtype) if is_on_device and name not in _POSITIONS else x

    with on_host():
        return cpu_fallback.run(op, *schemas.with_tensors(cast, op, args, kwargs))


def _would_convert(op: Operator, values: list[Tensor]) -> bool:
    if not any(map(cpu_fallback.is_inexact, values)):
        return schemas.aten_name(op) == "copysign"  # Only `copysign` makes floats of integers.
    return len({x.dtype for x in values}) > 1


def _trial(op: Operator, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """Run `op` on scratch operands, to learn its first result's dtype or raise PyTorch's error."""

    def stand_in(name: str, x: Tensor) -> Tensor:
        if name in schemas.written_names(op):
            return x.clone()
        # A CPU kernel raises if a one-element operand is beyond the result's range. A device
        # converts it instead, and this trial needs no values, so zeros stand in for it.
        is_single = isinstance(x, DeviceTensor) and x.numel() == 1 and name not in _POSITIONS
        return torch.zeros_like(x) if is_single else x

    with on_host():
        result = cpu_fallback.run(op, *schemas.with_tensors(stand_in, op, args, kwargs))
    return next((x.dtype for x in tensors_in([result])), None)


def _range(op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
    """Run `arange` or its like. A result that overflows is remade in float64, and Cast down."""
    with on_host():
        result = op(*args, **kwargs)
        if may_have_overflowed(result):
            wide = torch.empty(0, dtype=torch.float64)
            change = {"out": wide} if schemas.out_names(op) else {"dtype": wide.dtype}
            exact = op(*args, **{**kwargs, **change})
            result.copy_(converted(exact, result.dtype).view(result.shape))
        return result
