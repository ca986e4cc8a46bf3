"""Where inference attention finds each sequence's tokens: side by side, end to end, or in pages."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_emu.torch.api.operators.arguments import values_of
from npu_emu.torch.api.operators.attention import layouts
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.layouts import PACKED, TOKENS
from npu_emu.torch.api.operators.attention.lengths import from_totals, per_batch
from precision.adapter.attention import INFERENCE_LIMITS, BlockSizes

_FACT = "attention.paging"


class Lengths(NamedTuple):
    """The argument `name` of sequences' lengths, and how many tokens follow each, if given."""

    name: str
    values: Sequence[int] | None = None
    padding: Tensor | None = None

    @property
    def is_padded(self) -> bool:
        """Whether the sequences end alike, instead of starting at the first token."""
        return self.values is not None and self.padding is not None


class Spans(NamedTuple):
    """Where each sequence starts on the axis of tokens, and how long it is."""

    starts: Sequence[int]
    lengths: Sequence[int]
    is_packed: bool

    def take(self, x: Tensor, members: slice) -> Tensor:
        """The tokens in `x`, `[B, N, S, D]`, of the sequences `members`, whose spans are alike."""
        rows = x if self.is_packed or members == slice(0, len(x)) else x[members]
        start, length = self.starts[members.start], self.lengths[members.start]
        return rows if length == x.shape[TOKENS] else rows.narrow(TOKENS, start, length)

    def scores_from(self, sequence: int) -> int:
        """The position of a sequence's first token in masks and biases."""
        return 0 if self.is_packed else self.starts[sequence]


def spans(checks: Checks, x: Tensor, layout: str, given: Lengths, may_overrun: bool) -> Spans:
    """The sequences in `x`. With `may_overrun`, one that padding pushes out of `x` is empty."""
    tokens = x.shape[TOKENS]
    if layout == PACKED:
        if given.padding is not None:
            raise checks.error("The layout TND takes no padding sizes.")
        lengths = from_totals(checks, given.name, given.values, tokens, INFERENCE_LIMITS.sequences)
        return Spans(list(itertools.accumulate(lengths[:-1], initial=0)), lengths, True)
    lengths = per_batch(checks, given.name, given.values, len(x), tokens)
    if given.padding is not None and given.values is None:
        problem = f"A device ignores a padding size without {given.name}."
        checks.warn(problem, "Give each sequence's length too.", "attention.padding_size")
    if given.padding is None or given.values is None:
        return Spans([0] * len(x), lengths, False)
    end = tokens - max(int(values_of(given.padding).item()), 0)
    if max(lengths) > end and not may_overrun:
        raise checks.error(
            f"{given.name} reaches {max(lengths)}, but the padding leaves {end} of {tokens} tokens."
        )
    lengths = [length if length <= end else 0 for length in lengths]
    return Spans([max(end - length, 0) for length in lengths], lengths, False)


class Paging(NamedTuple):
    """A call's `block_table` and `block_size`, and the block sizes that a device takes for it."""

    table: Tensor
    size: int
    legal: BlockSizes

    def by_head(self, checks: Checks, name: str, cache: Tensor, layout: str, heads: int) -> Tensor:
        """View the argument `name`, a paged cache, as `[blocks, N, block_size, D]`."""
        own = "BNSD" if cache.dim() == 4 and layout in ("BNSD", PACKED) else "BSH"
        if cache.dim() != len(own) or cache.shape[own.index("S")] != self.size:
            raise checks.error(
                f"A paged {name} is [blocks, {self.size}, N * D], or in the layouts BNSD and TND "
                f"also [blocks, N, {self.size}, D], not {list(cache.shape)}."
            )
        return layouts.by_head(checks, name, cache, own, heads)

    def pages(self, checks: Checks, given: Lengths, batch: int, blocks: int) -> "Pages":
        """Look up `batch` sequences of the `given` lengths, in a cache of `blocks` blocks."""
        table, size, (step, most) = self
        if size < 1 or size % step or size > (most or size):
            limit = f" up to {most}" if most else ""
            problem = f"block_size must be a multiple of {step}{limit} here, not {size}."
            checks.reject(problem, "Lay the cache out in such blocks.", _FACT)
        if table.dtype != torch.int32 or table.dim() != 2 or len(table) != batch:
            raise checks.error(
                f"block_table must be int32 of [{batch}, blocks], not {table.dtype} of "
                f"{list(table.shape)}."
            )
        if given.values is None or given.padding is not None:
            raise checks.error(f"With block_table, pass {given.name} and no kv_padding_size.")
        lengths = per_batch(checks, given.name, given.values, batch, table.shape[1] * size)
        rows = zip(values_of(table), lengths, strict=True)
        used = [row[: math.ceil(length / size)] for row, length in rows]
        if stray := [int(entry) for row in used for entry in row if not 0 <= entry < blocks]:
            problem = (
                f"block_table names block {stray[0]}, but the cache has {blocks}. A device reads "
                "whatever memory is there."
            )
            checks.warn(problem, f"Give each of the tokens in {given.name} a block.", _FACT)
        return Pages([row.clip(0, blocks - 1) for row in used], lengths)


class Pages(NamedTuple):
    """The blocks of a paged cache that each sequence uses, and its length."""

    blocks: Sequence[np.ndarray]
    lengths: Sequence[int]

    def take(self, cache: Tensor, members: slice) -> Tensor:
        """The tokens in `cache` of the equally long sequences `members`, as `[B, N, S, D]`."""
        blocks = cache[torch.from_numpy(np.stack(self.blocks[members])).long()]
        return blocks.transpose(1, 2).flatten(2, 3).narrow(TOKENS, 0, self.lengths[members.start])

    def scores_from(self, sequence: int) -> int:
        """The position of a sequence's first token in masks and biases."""
        return 0
