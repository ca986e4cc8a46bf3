"""Checking the weights, biases and scales of `npu_grouped_matmul`, and applying them to rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_emu.ops.fused.grouped_layers import rows_layer
from npu_emu.torch.api.operators.checks import FLOATS, HALVES, check_dtype, current_chip
from npu_emu.torch.api.operators.experts.group_lists import NAME, Split
from npu_emu.torch.api.operators.quantisation.tensors import as_int32_pairs, is_packed
from npu_emu.torch.execution.gradients import differentiable
from npu_emu.torch.execution.launch import dispatched
from npu_emu.torch.tensors.tensor import dtype_name
from precision.errors import NoRule, UnsupportedOnChip
from precision.formats import data_type


class Parameters(NamedTuple):
    """Lists that are empty, or hold a tensor for each group, or one tensor of all the groups.

    They are the fields of `ops.fused.grouped_layers.Experts`, in the same order.
    """

    weight: Sequence[Tensor]
    bias: Sequence[Tensor]
    scale: Sequence[Tensor]
    antiquant_scale: Sequence[Tensor]
    antiquant_offset: Sequence[Tensor]

    @property
    def by_name(self) -> dict[str, Sequence[Tensor]]:
        """Each list, under the name of its argument."""
        return dict(zip(Parameters.__annotations__, self, strict=True))

    @property
    def is_stacked(self) -> bool:
        """Whether each list holds one tensor, whose first axis runs over the groups."""
        return self.weight[0].dim() == 3

    @property
    def group_count(self) -> int:
        """How many groups have a weight."""
        return len(self.weight[0] if self.is_stacked else self.weight)

    def of_group(self, index: int) -> "Parameters":
        """One group's parameters, if they are not stacked."""
        return Parameters(*(tensors[index : index + 1] for tensors in self))

    def check_shapes(self) -> None:
        """Raise unless the weights are matrices, and each other list has entries that fit them."""
        if {w.dim() for w in self.weight} != {2} and [w.dim() for w in self.weight] != [3]:
            given = [tuple(w.shape) for w in self.weight]
            raise ValueError(f"{NAME} takes one weight [E, K, N] or E of [K, N], not {given}.")
        for argument, tensors in list(self.by_name.items())[1:]:
            if tensors and len(tensors) != len(self.weight):
                counts = f"{len(self.weight)}, not {len(tensors)}"
                raise ValueError(f"{NAME} needs as many {argument} tensors as weights: {counts}.")
            for x, weight in zip(tensors, self.weight, strict=False):
                *leading, depth, width = weight.shape
                by_runs = argument.startswith("antiquant") and x.dim() == weight.dim()
                runs = [x.shape[-2]] if by_runs and x.numel() and not depth % x.shape[-2] else []
                if list(x.shape) != [*leading, *runs, width]:
                    shapes = f"{(*leading, width)}, not {tuple(x.shape)}"
                    raise ValueError(f"{NAME} needs {argument} of {shapes}.")
        for offset, scale in zip(self.antiquant_offset, self.antiquant_scale, strict=False):
            if offset.shape != scale.shape:
                raise ValueError(f"{NAME} needs antiquant_offset in the shape of antiquant_scale.")

    def check_dtypes(self, x: torch.dtype, result: torch.dtype, by_token: bool) -> None:
        """Raise unless these suit rows of the dtype `x`, a `result`, and any per-token scale."""
        weight = self.weight[0].dtype
        if weight == torch.int32:
            raise NoRule(f"{NAME} is not emulated for int4 packed in int32. Unpack it to int8.")
        bias = torch.float16 if x == torch.float16 else torch.float32
        allowed: dict[str, Sequence[torch.dtype]] = {"weight": [x], "bias": [bias]}
        results: Sequence[torch.dtype] = FLOATS
        needed = None
        if x == torch.int8:
            allowed |= {
                "bias": [torch.int32],
                "scale": [torch.float32, torch.bfloat16, torch.int64],
            }
            results, needed = self._int8_results(by_token), "scale" if by_token else None
        elif weight == torch.int8 and x in HALVES:
            allowed |= {"weight": [weight], "antiquant_scale": [x], "antiquant_offset": [x]}
            needed = "antiquant_scale"

        about = f"{NAME} on {current_chip().name}, for {dtype_name(x)} by {dtype_name(weight)},"
        for argument, tensors in self.by_name.items():
            if tensors and argument not in allowed:
                raise UnsupportedOnChip(f"{about} takes no {argument}. Leave it out.")
            if not tensors and argument == needed:
                raise UnsupportedOnChip(f"{about} needs {argument}.")
            for tensor in tensors:
                check_dtype(NAME, allowed[argument], **{argument: tensor})
                check_dtype(NAME, [tensors[0].dtype], **{argument: tensor})
        if by_token and x != torch.int8:
            raise UnsupportedOnChip(f"{about} takes no per_token_scale. Leave it out.")
        if result not in results:
            raise UnsupportedOnChip(
                f"{about} cannot give {dtype_name(result)} with these scales. Set output_dtype to "
                f"{' or '.join(map(dtype_name, results))}."
            )

    def _int8_results(self, by_token: bool) -> tuple[torch.dtype, ...]:
        if not self.scale:
            return (torch.int32,)
        if not is_packed(self.scale[0]):
            return HALVES
        if by_token:
            raise UnsupportedOnChip(
                f"{NAME} takes no per_token_scale beside an int64 scale. Give scale in float32."
            )
        return (torch.int8,)

    def applied(
        self, x: Tensor, split: Split, per_token_scale: Tensor | None, result: torch.dtype
    ) -> Tensor:
        """Each row of `x` times its group's weight, with its bias and scales, in dtype `result`."""
        depths = {w.shape[-2] for w in self.weight}
        if depths != {x.shape[-1]} or len({w.shape for w in self.weight}) > 1:
            shapes = f"{tuple(x.shape)} by {[tuple(w.shape) for w in self.weight]}"
            raise ValueError(f"{NAME} cannot multiply {shapes} into one tensor: K or N differs.")
        if per_token_scale is not None and per_token_scale.shape != (split.length,):
            shapes = f"({split.length},), not {tuple(per_token_scale.shape)}"
            raise ValueError(f"{NAME} needs per_token_scale of {shapes}.")

        lengths, type = tuple(map(len, self)), data_type(dtype_name(result))
        function = dispatched(rows_layer, lengths=lengths, result=type)
        tensors = (as_int32_pairs(tensor) for tensors in self for tensor in tensors)
        return differentiable(function, x, split.by_row(), per_token_scale, *tensors)[0]
