"""Reading `npu_grouped_matmul`'s `group_list`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from npu_emu.torch.api.operators.arguments import integers, values_of
from npu_emu.torch.api.operators.checks import check_dtype, check_limit, warn_of
from precision.adapter.fused import GROUPED_LIMITS

NAME = "npu_grouped_matmul"
TOTALS, COUNTS, PAIRS = 0, 1, 2  # The values of `group_list_type`.


class Split(NamedTuple):
    """An axis of `length`, cut into consecutive runs: run i has `sizes[i]` rows of `groups[i]`."""

    groups: np.ndarray
    sizes: np.ndarray
    length: int

    @classmethod
    def whole(cls, length: int) -> "Split":
        """An axis that is all one group."""
        return cls(np.zeros(1, int), np.array([length]), length)

    @classmethod
    def read(cls, group_list: torch.Tensor | Sequence[int], kind: int, length: int) -> "Split":
        """Read a `group_list` of the `group_list_type` `kind`, for an axis of `length`."""
        if isinstance(group_list, torch.Tensor):
            check_dtype(NAME, [torch.int64], group_list=group_list)
            values = values_of(group_list)
        else:
            values = np.array(integers(group_list, "group_list"), np.int64)
        if kind not in (TOTALS, COUNTS, PAIRS):
            raise ValueError(f"{NAME}'s group_list_type is 0, 1 or 2, not {kind!r}.")
        entry = (2,) if kind == PAIRS else ()
        if not (values.ndim and values.size and values.shape[1:] == entry):
            form = "[E, 2]" if kind == PAIRS else "[E]"
            raise ValueError(f"{NAME} needs a group_list of {form}, not {values.shape}.")
        most = GROUPED_LIMITS.groups
        check_limit(NAME, "a group count", len(values), most, "Make several calls.")

        groups, sizes = values.T if kind == PAIRS else (np.arange(len(values)), values)
        sizes = np.diff(sizes, prepend=0) if kind == TOTALS else sizes
        if (groups < 0).any() or (groups >= len(groups)).any():
            raise ValueError(f"{NAME}'s group_list names a group outside 0 to {len(groups) - 1}.")
        if (sizes < 0).any() or sizes.sum() > length:
            raise ValueError(
                f"{NAME} cannot split an axis of {length} into {sizes.tolist()}. "
                f"{_what_a_list_holds(kind)}"
            )
        return cls(groups, sizes, length)

    def warn_if_short(self, x: torch.Tensor, kind: int) -> None:
        """Report a split of an axis of `x` that leaves rows over. `kind` is as in `read`."""
        if (total := self.sizes.sum()) < self.length:
            problem = (
                f"The groups cover {total} of {self.length} rows, and a device skips the rest."
            )
            remedy = f"Make them cover all. {_what_a_list_holds(kind)}"
            warn_of(NAME, x, problem, remedy, "fused.grouped_total")

    def by_row(self) -> torch.Tensor:
        """Each row's group, on the host. Rows after the last run get the number of groups."""
        groups = np.full(self.length, len(self.groups), np.int32)
        groups[: self.sizes.sum()] = np.repeat(self.groups, self.sizes)
        return torch.from_numpy(groups)

    def pieces(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """A view of each run of `rows`."""
        return list(rows[: self.sizes.sum()].split(self.sizes.tolist()))


def _what_a_list_holds(kind: int) -> str:
    held = ("running totals", "counts", "(group, count) pairs")[kind]
    return f"With group_list_type={kind}, group_list holds {held}."
