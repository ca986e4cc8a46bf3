"""`npu_grouped_matmul`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.ops.fused.grouped_matmul import GROUPED_MATMUL
from npu_emu.torch.api.dtypes import DtypeArgument, dtype_argument
from npu_emu.torch.api.operators.checks import (
    FLOATS,
    check_dtype,
    check_limit,
    check_operands,
    current_chip,
)
from npu_emu.torch.api.operators.experts.group_lists import NAME, PAIRS
from npu_emu.torch.api.operators.experts.grouped_forms import GroupedCall, is_transposed
from npu_emu.torch.api.operators.experts.grouped_parameters import Parameters
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import without_gradient
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter.fused import GROUPED_FORMS, GROUPED_LIMITS
from precision.errors import NoRule, UnsupportedOnChip
from precision.policy import has_kernel

TensorList = Sequence[Tensor] | None

_NO_SPLIT, _SPLITS_ROWS, _SPLITS_DEPTH = -1, 0, 2  # The values of `group_type`.


@operator
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: TensorList = None,
    scale: TensorList = None,
    offset: TensorList = None,
    antiquant_scale: TensorList = None,
    antiquant_offset: TensorList = None,
    per_token_scale: TensorList = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: TensorList = None,
    activation_quant_scale: TensorList = None,
    activation_quant_offset: TensorList = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DtypeArgument = None,
    x_dtype: DtypeArgument = None,
    weight_dtype: DtypeArgument = None,
    scale_dtype: DtypeArgument = None,
    per_token_scale_dtype: DtypeArgument = None,
) -> list[Tensor]:
    """GroupedMatmul: `x[i] @ weight[i] + bias[i]` for each group. It has no gradient.

    In int8 it gives `(x @ weight + bias) * scale * per_token_scale`. With int8 weights alone, they
    are first turned into `(weight + antiquant_offset) * antiquant_scale`.

    Args:
        x: One `[M, K]`, or a tensor for each group.
        weight: One `[E, K, N]`, or E of `[K, N]`. To split K, one `[K, N]`.
        bias: One `[E, N]`, or E of `[N]`: float16 for float16, int32 for int8, or else float32.
        scale: Likewise. In float32 or bfloat16 for a 16-bit result, or int64 for an int8 one.
        antiquant_scale, antiquant_offset: Likewise, or with an axis for equal runs of K before N.
        per_token_scale: A float32 `[M]` for each tensor of `x`.
        group_list: An int64 tensor that splits the axis. A Python list takes no `group_type`.
        split_item: 0 or 1 gives a tensor for each group, and 2 or 3 gives one tensor.
        group_type: -1 for independent pairs, 0 to split M, or 2 to split K, which gives
            `[E, M, N]` and needs `x` as a transposed view.
        group_list_type: 0 for running totals, 1 for counts, or 2 for (group, count) pairs.
        output_dtype: By default that of `x`.
        tuning_config: It changes only a device's speed.
        x_dtype, weight_dtype, scale_dtype, per_token_scale_dtype: Only the tensors' own dtypes.
        offset, act_type, activation_input, activation_quant_scale, activation_quant_offset: These
            are not emulated, and raise.

    >>> x, weight = torch.ones(3, 1).npu(), torch.tensor([[[2.0]], [[5.0]]]).npu()
    >>> ends = torch.tensor([1, 3]).npu()
    >>> torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, group_type=0, split_item=2)
    [tensor([[2.],
            [5.],
            [5.]], device='npu:0')]
    """
    lists = (weight, bias, scale, antiquant_scale, antiquant_offset)
    if any(isinstance(own, Tensor) for own in (x, per_token_scale, *lists)) or not (x and weight):
        raise TypeError(f"{NAME} takes lists of tensors, and x and weight must not be empty.")
    parameters, by_token = Parameters(*(own or () for own in lists)), per_token_scale or ()
    operands = [tensor for own in (x, by_token, *parameters) for tensor in own]
    check_operands(NAME, *operands, *tensors_in([group_list]))
    _check_emulated(
        offset=offset,
        act_type=act_type,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
    )
    declared = {
        "x_dtype": (x_dtype, x),
        "weight_dtype": (weight_dtype, weight),
        "scale_dtype": (scale_dtype, parameters.scale),
        "per_token_scale_dtype": (per_token_scale_dtype, by_token),
    }
    for argument, (dtype, tensors) in declared.items():
        if dtype is not None and any(t.dtype != _dtype(dtype, argument) for t in tensors):
            raise NoRule(f"{NAME} is not emulated for a {argument} other than the tensor's own.")
    if isinstance(group_list, Sequence):
        newer = (group_type, tuning_config, *(dtype for dtype, _ in declared.values()))
        if any(value is not None for value in newer):
            raise TypeError(
                f"With a Python list as group_list, {NAME} takes no group_type, tuning_config or "
                "operand dtypes. Give group_list as an int64 tensor."
            )
        group_type, group_list = (_SPLITS_ROWS, group_list) if group_list else (_NO_SPLIT, None)
    if split_item not in range(4):
        raise ValueError(f"{NAME}'s split_item is 0, 1, 2 or 3, not {split_item!r}.")

    result = x[0].dtype if output_dtype is None else _dtype(output_dtype, "output_dtype")
    _check_form(x, group_type, group_list is not None, group_list_type)
    _check_tensors(x, parameters, by_token, result)
    joins = split_item >= 2
    call = GroupedCall(x, parameters, by_token, group_list, group_list_type, joins, result)
    if group_type == _SPLITS_DEPTH:
        run = call.by_depth
    else:
        run = call.by_rows if group_list is not None and len(x) == 1 else call.by_pairs
    return list(without_gradient(NAME, run, *operands))


def _dtype(value: int | torch.dtype, argument: str) -> torch.dtype:
    name = dtype_argument(value, argument)
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise NoRule(f"{NAME} is not emulated for the {argument} {name}.")
    return dtype


def _check_emulated(**arguments: TensorList | int) -> None:
    for argument, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NoRule(f"{NAME} is not emulated with {argument}. Apply it to the result instead.")


def _check_form(x: Sequence[Tensor], group_type: int | None, has_list: bool, kind: int) -> None:
    """Raise unless the chip has `group_type`, with a `group_list` of the type `kind` or none."""
    chip = current_chip()
    if not has_kernel(GROUPED_MATMUL, chip):
        raise UnsupportedOnChip(f"{chip.name} has no {NAME}. Multiply each group with torch.mm.")
    if group_type not in (_NO_SPLIT, _SPLITS_ROWS, _SPLITS_DEPTH):
        raise UnsupportedOnChip(
            f"{NAME} on {chip.name} cannot take group_type={group_type}. Give -1 for independent "
            "pairs, 0 to split M, or 2 to split K."
        )
    forms = GROUPED_FORMS.on(chip)
    if group_type not in forms.group_types:
        raise UnsupportedOnChip(
            f"{NAME} on {chip.name} cannot take group_type={group_type}. Use torch.mm."
        )
    check_dtype(NAME, [torch.float16] if forms.only_float16 else [*FLOATS, torch.int8], x=x[0])
    if group_type == _NO_SPLIT and has_list:
        raise ValueError(f"{NAME} with group_type={group_type} takes no group_list.")
    if group_type != _NO_SPLIT and not has_list and len(x) == 1:
        raise ValueError(f"{NAME} with group_type={group_type} needs a group_list.")
    if has_list and kind == PAIRS and (x[0].dtype, group_type) != (torch.int8, _SPLITS_ROWS):
        raise UnsupportedOnChip(
            f"{NAME} on {chip.name} takes group_list_type=2 only for int8 and group_type=0. "
            "Give running totals or counts."
        )


def _check_tensors(
    x: Sequence[Tensor], parameters: Parameters, by_token: Sequence[Tensor], result: torch.dtype
) -> None:
    for rows in x:
        check_dtype(NAME, [x[0].dtype], x=rows)
    for factors in by_token:
        check_dtype(NAME, [torch.float32], per_token_scale=factors)
    if GROUPED_FORMS.on(current_chip()).only_float16:
        check_dtype(NAME, [torch.float16], weight=parameters.weight[0])
    parameters.check_dtypes(x[0].dtype, result, bool(by_token))
    parameters.check_shapes()
    if not all(2 <= rows.dim() <= GROUPED_LIMITS.axes for rows in x):
        shapes = [tuple(rows.shape) for rows in x]
        raise ValueError(f"{NAME} takes x of 2 to {GROUPED_LIMITS.axes} axes, not {shapes}.")
    if by_token and len(by_token) != len(x):
        raise ValueError(f"{NAME} needs a per_token_scale for each of the {len(x)} tensors of x.")
    longest, most = max(len(x), len(parameters.weight)), GROUPED_LIMITS.tensors
    check_limit(NAME, "a list length", longest, most, "Stack the weights as [E, K, N].")
    inner = max(y.shape[-2 if is_transposed(y) else -1] for y in (*x, *parameters.weight))
    check_limit(NAME, "an innermost axis", inner, GROUPED_LIMITS.inner_axis, "Split that axis.")
