"""The three forms of `npu_grouped_matmul`: pairs, groups of rows, and groups of K."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from npu_emu.ops.fused.grouped_layers import depth_layer
from npu_emu.torch.api.operators.checks import FLOATS, current_chip
from npu_emu.torch.api.operators.experts.group_lists import NAME, Split
from npu_emu.torch.api.operators.experts.grouped_parameters import Parameters
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.tensors.tensor import dtype_name
from precision.errors import UnsupportedOnChip
from precision.formats import data_type


def is_transposed(x: Tensor) -> bool:
    """Whether each matrix of `x` has several rows and columns, and is stored by columns."""
    (m, n), strides = x.shape[-2:], x.stride()[-2:]
    return min(m, n) > 1 and strides[0] == 1 < strides[1]


@dataclasses.dataclass(frozen=True)
class GroupedCall:
    """A checked call's operands, and the three ways to multiply them."""

    x: Sequence[Tensor]
    parameters: Parameters
    by_token: Sequence[Tensor]
    group_list: Tensor | Sequence[int] | None
    group_list_type: int
    joins: bool  # Whether all groups' results go in one tensor.
    result: torch.dtype

    def by_pairs(self) -> list[Tensor]:
        """Multiply each tensor of `x` by its own weight."""
        if self.parameters.is_stacked or len(self.x) != len(self.parameters.weight):
            raise ValueError(f"{NAME} needs a [K, N] weight for each of the {len(self.x)} in x.")
        groups: Iterable[int] = range(len(self.x))
        if self.group_list is not None:
            lengths = [len(rows) for rows in self.x]
            split = self._split(sum(lengths))
            if (sizes := split.sizes.tolist()) != lengths:
                raise ValueError(f"{NAME}'s group_list gives {sizes} rows, but x has {lengths}.")
            groups = split.groups
        results = self._pairs(groups, self.x, self.by_token)
        if self.joins and (len({y.shape[1:] for y in results}) > 1 or results[0].dim() > 2):
            raise ValueError(f"{NAME} can join only matrices of one N. Give split_item=0.")
        return [torch.cat(results)] if self.joins else results

    def _pairs(
        self, groups: Iterable[int], x: Sequence[Tensor], by_token: Sequence[Tensor]
    ) -> list[Tensor]:
        """Multiply each tensor of `x` by the weight that its entry of `groups` names."""
        return [
            self.parameters.of_group(group).applied(
                rows, Split.whole(math.prod(rows.shape[:-1])), factors, self.result
            )
            for group, rows, factors in itertools.zip_longest(groups, x, by_token)
        ]

    def by_rows(self) -> list[Tensor]:
        """Multiply each group of the rows of one matrix by its own weight."""
        (x,), parameters = self.x, self.parameters
        if x.dim() != 2:
            raise ValueError(f"{NAME} splits the rows of a matrix, not of {tuple(x.shape)}.")
        if is_transposed(x) and not (chip := current_chip()).is_reference:
            raise UnsupportedOnChip(
                f"{NAME} on {chip.name} cannot split the rows of a transposed x. "
                "Copy it with .contiguous()."
            )
        split = self._split(len(x))
        if len(split.sizes) != parameters.group_count:
            counts = f"{len(split.sizes)} groups, but {parameters.group_count} weights"
            raise ValueError(f"{NAME} has {counts}.")
        if not self.joins and len({w.shape for w in parameters.weight}) > 1:
            by_token = [piece for factors in self.by_token for piece in split.pieces(factors)]
            return self._pairs(split.groups, split.pieces(x), by_token)
        y = parameters.applied(x, split, next(iter(self.by_token), None), self.result)
        return [y] if self.joins else [piece.clone() for piece in split.pieces(y)]

    def by_depth(self) -> list[Tensor]:
        """Multiply two matrices over each group of K alone."""
        (x, *other_x), (weight, *others), chip = self.x, self.parameters.weight, current_chip()
        if x.dtype not in FLOATS or weight.dtype != x.dtype or self.parameters.bias:
            raise UnsupportedOnChip(
                f"{NAME} on {chip.name} takes group_type=2 only for floats, without a bias. "
                "Dequantise the operands first, and add a bias to the result."
            )
        if other_x or others or (x.dim(), weight.dim()) != (2, 2) or x.shape[1] != len(weight):
            raise ValueError(f"{NAME} with group_type=2 takes one x [M, K] and one weight [K, N].")
        if min(x.shape) > 1 and not (is_transposed(x) or chip.is_reference):
            raise UnsupportedOnChip(
                f"{NAME} on {chip.name} with group_type=2 needs x as a transposed view. "
                "Pass x.t().contiguous().t()."
            )
        split, type = self._split(len(weight)), data_type(dtype_name(self.result))
        function = dispatched(depth_layer, count=len(split.sizes), result=type)
        (y,) = differentiable(function, x, weight, split.by_row())
        return [y] if self.joins else [piece.clone() for piece in y]

    def _split(self, length: int) -> Split:
        assert self.group_list is not None
        split = Split.read(self.group_list, self.group_list_type, length)
        split.warn_if_short(self.x[0], self.group_list_type)
        return split
